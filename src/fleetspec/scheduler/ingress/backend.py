"""All that the ingress needs from the scheduler."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from aiohttp import web

from fleetspec.contract.actions import Shown
from fleetspec.scheduler.ingress.addresses import Address
from fleetspec.scheduler.relay.forwarding import Exchange

# Sends a request to a leased instance, at the given path and query.
Forward = Callable[[Exchange, str], Awaitable[web.StreamResponse]]


class NotAnApprover(Exception):
    """The token or the signature is not an approver's."""


class Backend(Protocol):
    def is_member(self) -> bool:
        """Whether this host may run agents."""

    def lease(self, address: Address, client: str) -> AbstractAsyncContextManager[Forward]:
        """Wake an instance for a client, and keep it awake for the length of the block."""

    def conceal(self, name: str, text: str) -> tuple[str, str]:
        """Return an instance's name and a text about it, both without any user's key."""

    def check_approver(self, token: bytes) -> None:
        """Raise NotAnApprover unless the token is an approver's."""

    async def answer_approver(self, token: bytes, body: bytes) -> list[Shown]:
        """Carry out an approver's statement. Without a token, the body must be signed."""
