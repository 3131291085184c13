"""Drivers for the stores that hold an agent's state outside its VM. See docs/stores.md.

The daemon calls `client.Stores`, which runs the PostgreSQL, Redis, Chroma and command drivers in a
worker process. MCP listings (`mcp`), the proxies for drills (`proxy`) and those for Chroma
(`chroma.proxy`) run in the daemon itself.

- Drivers run in one worker, which starts on demand and ends after ten idle minutes, so a host
  without stores loads no client.
- PostgreSQL is dumped from its catalog, because `pg_dump` must match the server and cannot rename a
  schema. A second role, ending in `_k`, does all work on tables, because that can run the agent's
  SQL.
- A restore's token is stored with the data, so a repeated switch happens once. A password derives
  from the instance's key and a counter, so raising the counter revokes it.
- A drill's memory holds the live password, so it reaches its stores through a proxy that admits one
  user.
- A store's fingerprint covers rows in any order, columns, functions' source and objects' names, but
  not sequences' positions or expressions' text.
- Pins are checked before a VM is loaded, so a blocked agent keeps its snapshot and takes no memory.
"""
