"""Firecracker processes: their jails, their API and the line to their guests."""
