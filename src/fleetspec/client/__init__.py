"""The hosts' control API, called over SSH."""

from fleetspec.client.fleet import Answers, ask_hosts
from fleetspec.client.host import HostClient
from fleetspec.ssh.control import Response
from fleetspec.ssh.errors import HostError, NotProvisionedError, RefusedError, UnreachableError

__all__ = [
    "Answers",
    "HostClient",
    "HostError",
    "NotProvisionedError",
    "RefusedError",
    "Response",
    "UnreachableError",
    "ask_hosts",
]
