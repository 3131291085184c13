"""A declarative provisioner for fleets of AI agents in Firecracker microVMs."""

__version__ = "0.1.0"
