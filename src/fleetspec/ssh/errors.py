"""Errors from reaching a host. Every message starts with the host's name."""

from fleetspec.contract.control import RefusalCode
from fleetspec.contract.wording import inert
from fleetspec.errors import FleetspecError


class HostError(FleetspecError):
    def __init__(self, host: str, problem: str) -> None:
        super().__init__(f"{host}: {problem}")
        self.host = host
        self.problem = problem


class UnreachableError(HostError):
    """No connection could be made, or it broke."""


class DeadlineError(HostError):
    """A command took too long. It may still be running on the host."""


class UnknownHostKeyError(HostError):
    """No key is on record for the host. `key` is the one that it shows, or None for a jump host."""

    def __init__(self, host: str, problem: str, key: str | None = None) -> None:
        super().__init__(host, problem)
        self.key = key


class ChangedHostKeyError(HostError):
    """The host's key is revoked, or differs from the one on record."""


class AuthenticationError(HostError):
    """The host accepted none of the operator's keys."""


class SudoError(HostError):
    """The SSH user cannot become root."""


class NotProvisionedError(HostError):
    """`apply` has never finished on the host."""


class SchedulerDownError(HostError):
    """The scheduler is not running, or it hung up."""


class RefusedError(HostError):
    """The scheduler understood the call and declined it."""

    def __init__(
        self, host: str, code: RefusalCode, message: str, owner: str | None = None
    ) -> None:
        super().__init__(host, printable(message))
        self.code, self.owner = code, owner


def printable(text: str | bytes) -> str:
    """Make a host's output safe to print on a terminal."""
    if isinstance(text, bytes):
        text = text.decode(errors="replace")
    return inert("\n".join(text.strip().splitlines()))
