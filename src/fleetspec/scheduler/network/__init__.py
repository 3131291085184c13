"""Each VM's network namespace, and the only way out of it. docs/network.md has the whole path."""

from fleetspec.scheduler.network.egress import Egress
from fleetspec.scheduler.network.namespace import Namespace, build, prepare_spare

__all__ = ["Egress", "Namespace", "build", "prepare_spare"]
