"""Sends an operation to the hosts that it concerns."""

import asyncio
import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

import msgspec

from fleetspec.contract import api
from fleetspec.contract.access import Access, Minted
from fleetspec.contract.api import Answer, Body, Input, Operation, Order, Receipt, Reply
from fleetspec.relay.rejections import RefusedError, Rejection

# A host that takes longer over a question for all hosts counts as missing.
ANSWER_SECONDS = 20.0

_MOST_REDIRECTS = 3
# The words of these refusals name nothing but the tenant's own instances and settings.
_TOLD = ("invalid", "unknown", "conflict", "limited")


class Hosts(Protocol):
    """The hosts that a caller can reach. A failure raises a Rejection or a RefusedError."""

    here: str
    others: tuple[str, ...]

    async def order(self, host: str, order: Order) -> Answer: ...

    async def control(self, host: str, call: str, request: bytes) -> bytes: ...

    def mint(self, instance: str, expires: int, scope: Minted) -> str: ...


@dataclass(frozen=True)
class Session:
    """What the operations of one request have in common."""

    hosts: Hosts
    access: Access
    tenant: str
    instance: str = ""  # an id
    receipt: Receipt | None = None
    wait: bool = True

    @property
    def all_hosts(self) -> tuple[str, ...]:
        return (self.hosts.here, *self.hosts.others)

    async def order(self, host: str, operation: Operation[Body, Reply], body: Body) -> Answer:
        order = Order(
            operation=operation.name,
            tenant=self.tenant,
            agents=self.access.agents,
            instance=self.instance,
            body=msgspec.json.encode(body),
            receipt=self.receipt,
            wait=self.wait,
        )
        return await self.hosts.order(host, order)

    async def ask(
        self, host: str, operation: Operation[Body, Reply], body: Body, seconds: float | None = None
    ) -> Reply | None:
        """Return None if the host is missing."""
        try:
            async with asyncio.timeout(seconds or ANSWER_SECONDS):
                answer = await self.order(host, operation, body)
        except RefusedError as error:
            if error.refused.code in ("invalid", "limited"):
                raise
            return None
        except (Rejection, TimeoutError):
            return None
        return msgspec.json.decode(answer.body, type=operation.reply)

    async def ask_all(
        self, operation: Operation[Body, Reply], body: Body, seconds: float | None = None
    ) -> tuple[list[Reply], tuple[str, ...]]:
        """Return the replies, and the hosts that are missing."""
        questions = (self.ask(host, operation, body, seconds) for host in self.all_hosts)
        replies = await asyncio.gather(*questions)
        missing = (host for host, own in zip(self.all_hosts, replies, strict=True) if own is None)
        return [reply for reply in replies if reply is not None], tuple(sorted(missing))


async def search(
    session: Session, hosts: Iterable[str], named: api.Named, seconds: float | None = None
) -> tuple[str | None, list[str]]:
    """Return the first host that has the instance or the receipt, and those found missing."""

    async def ask(host: str) -> tuple[str, bool | None]:
        return host, await session.ask(host, api.LOCATE, named, seconds)

    questions, missing = [asyncio.create_task(ask(host)) for host in hosts], list[str]()
    try:
        for question in asyncio.as_completed(questions):
            host, has_it = await question
            if has_it:
                return host, missing
            missing += [host] * (has_it is None)
    finally:
        for each in questions:
            each.cancel()
    return None, missing


async def locate(session: Session, named: api.Named) -> str:
    owner, missing = await search(session, session.all_hosts, named)
    if owner:
        return owner
    if missing:
        hosts = ", ".join(sorted(missing))
        raise Rejection("unavailable", f"the instance may be on a host that is missing: {hosts}")
    raise Rejection("unknown", "there is no such agent or key" if named.agent else "")


async def order_at_owner(
    session: Session, operation: Operation[Body, Reply], body: Body, named: api.Named | None = None
) -> Answer:
    """Try this host, and then the one that it names or that a search finds."""
    host, has_searched = session.hosts.here, not session.hosts.others
    for _ in range(_MOST_REDIRECTS):
        try:
            return await session.order(host, operation, body)
        except RefusedError as error:
            if error.refused.owner:
                host = error.refused.owner
            elif error.refused.code == "misdirected" and not has_searched:
                host, has_searched = await locate(session, named or api.Named()), True
            else:
                raise
    raise Rejection("unavailable", "the instance is moving to another host; try again")


@contextlib.contextmanager
def for_applications() -> Iterator[None]:
    """Turn a scheduler's refusal into what an application may be told."""
    try:
        yield
    except RefusedError as error:
        refused = error.refused
        kind = {"misdirected": "unknown", "damaged": "failed"}.get(refused.code, refused.code)
        message = refused.public or (refused.message if refused.code in _TOLD else "")
        if kind == "unavailable" and not message:
            message = "the instance or its host cannot do this now; try again, or read its logs"
        raise Rejection(kind, message, detail=refused.message) from None


NOTHING = Input()
