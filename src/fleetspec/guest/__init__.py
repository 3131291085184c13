"""What runs inside a VM: the supervisor, and the SDK for agents. Standard library only."""
