"""The scheduler's one error for callers."""

import contextlib
import logging
from collections.abc import Iterator

from fleetspec.contract.control import RefusalCode
from fleetspec.contract.wording import one_line

UNTRUSTED = "the host does not trust its certificate; see Certificates in docs/security.md"


class OperationError(Exception):
    """An operation was refused or failed. The message says why, and what to do."""

    def __init__(self, code: RefusalCode, message: str, *, owner: str | None = None) -> None:
        super().__init__(message)
        self.owner = owner  # the host to ask instead
        self.code: RefusalCode = code
        self.for_applications = ""  # The message itself may name the host's files.

    @classmethod
    def public(cls, code: RefusalCode, message: str) -> "OperationError":
        """Return an error whose message an application may read."""
        error = cls(code, message)
        error.for_applications = message
        return error


class SilentGuestError(OperationError):
    """A guest did not answer a call, or its VM ended first."""


@contextlib.contextmanager
def logged(log: logging.Logger) -> Iterator[None]:
    """Log an operation's failure instead of raising it, for work that nobody waits for."""
    try:
        yield
    except OperationError as error:
        log.warning("%s", error)


def describe(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error) or type(error).__name__


def harmless(text: str, limit: int = 800) -> str:
    """Make a guest's words safe to show on one line of a terminal or a log."""
    return one_line(text[:limit])
