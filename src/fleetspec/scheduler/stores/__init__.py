"""Drivers for the stores that hold an agent's state outside its VM. See docs/stores.md.

The daemon calls `client.Stores`, which runs the PostgreSQL, Redis and command drivers in a worker
process. MCP listings (`mcp`) and the proxies for drills (`proxy`) run in the daemon itself.
"""
