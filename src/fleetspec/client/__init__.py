"""The hosts' control API, called over SSH."""

from fleetspec.client.fleet import Answers, ask_hosts
from fleetspec.client.host import HostClient
from fleetspec.ssh.errors import RefusedError, UnreachableError

__all__ = ["Answers", "HostClient", "RefusedError", "UnreachableError", "ask_hosts"]
