"""Each VM's network namespace, and the only way out of it. See docs/architecture.md."""

from fleetspec.scheduler.network.egress import Egress
from fleetspec.scheduler.network.namespace import Namespace, build, cookie_of, prepare_spare

__all__ = ["Egress", "Namespace", "build", "cookie_of", "prepare_spare"]
