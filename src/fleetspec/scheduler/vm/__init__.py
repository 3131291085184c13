"""Firecracker processes: their jails, their API and the connections to their guests."""
