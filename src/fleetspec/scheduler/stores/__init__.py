"""The stores outside an agent's VM. docs/stores.md says what each one promises.

The daemon uses `client`, `records`, `naming` and `mcp`. All else runs in the worker process.
"""
