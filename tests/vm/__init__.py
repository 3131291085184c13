"""Tests on a lab host that runs real Firecracker."""
