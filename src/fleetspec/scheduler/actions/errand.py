"""An agent's call as the pipeline sees it, and the answers that the call can get."""

from typing import Literal, Protocol

from fleetspec.contract.actions import Intent
from fleetspec.contract.record import Record
from fleetspec.contract.wire import Attempt, Head
from fleetspec.scheduler.lifecycle.instance import Instance

Cause = Literal[
    "invalid",
    "forbidden",
    "no_such_service",
    "unsupported",
    "limited",
    "unreachable",
    "not_run",
    "rejected",
    "unknown_outcome",
    "reply_lost",
    "rolled_back",
]

ABANDONED = "its agent stopped asking"


class Denied(Exception):
    """The gateway refuses a call. The agent, and often its model, reads the message."""

    def __init__(self, cause: Cause, message: str, *, retry_after: int | None = None) -> None:
        super().__init__(message)
        self.cause: Cause = cause
        self.retry_after = retry_after


class Interrupted(Exception):
    """The service may have received the call, and its reply did not arrive whole."""


class Reply(Record, frozen=True, kw_only=True):
    head: Head
    body: bytes


class AgentCall(Protocol):
    instance: Instance
    attempt: Attempt
    abandoned: bool

    def given_up(self, intent: Intent) -> str | None:
        """Return why the call must not be sent, if the agent has hung up or cancelled it."""

    async def until_asked(self, *, coherent: bool) -> None:
        """Wake the agent, and wait until it asks for this call. Raise Denied if it never does."""
