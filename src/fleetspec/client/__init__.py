"""The hosts' control API, called over SSH or through the ingress."""

from fleetspec.client.fleet import Answers, AnyFleet, ask_hosts, ask_schedulers
from fleetspec.client.host import HostClient
from fleetspec.client.schedulers import Scheduler
from fleetspec.ssh.errors import RefusedError, UnreachableError

__all__ = [
    "Answers",
    "AnyFleet",
    "HostClient",
    "RefusedError",
    "Scheduler",
    "UnreachableError",
    "ask_hosts",
    "ask_schedulers",
]
