"""The fault simulator: the real scheduler on fake VMs, in virtual time. Start at simulation.py."""
