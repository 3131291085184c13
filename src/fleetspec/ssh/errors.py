"""Errors from reaching a host. Every message starts with the host's name."""

from fleetspec.contract.control import RefusalCode
from fleetspec.contract.wording import one_line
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
    pass


class ChangedHostKeyError(HostError):
    pass


class AuthenticationError(HostError):
    pass


class SudoError(HostError):
    pass


class NotProvisionedError(HostError):
    pass


class SchedulerDownError(HostError):
    pass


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
    return "\n".join(map(one_line, text.strip().splitlines()))
