"""What is built on the operator's machine and pushed to hosts."""

from fleetspec.images import pins
from fleetspec.images.artifacts import artifact_names, build
from fleetspec.images.scheduler import store_clients_name

__all__ = ["artifact_names", "build", "pins", "store_clients_name"]
