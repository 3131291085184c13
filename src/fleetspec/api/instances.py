"""The routes that involve more than one host, or no scheduler."""

import hashlib
import os
import time
from typing import Any

import msgspec

from fleetspec.api import owners
from fleetspec.api.owners import NOTHING, Session
from fleetspec.contract import api, control, cursors
from fleetspec.contract.api import Answer
from fleetspec.relay.rejections import RefusedError, Rejection

_RECEIPT_SECONDS = 3
_ERASURE_SECONDS = 600


async def list_instances(session: Session, wanted: api.Filter) -> Answer:
    """Merge the hosts' pages, as far as every one of them has read."""
    pages, missing = await session.ask_all(api.LIST, wanted)
    ends = [cursors.decode(page.next, tuple[str, str]) for page in pages if page.next]
    end = min(ends, default=None)
    found = {(each.agent, each.key): each for page in pages for each in page.instances}
    places = sorted(place for place in found if end is None or place <= end)
    if len(places) > wanted.limit:
        del places[wanted.limit :]
        end = places[-1]
    instances, following = [found[place] for place in places], end and cursors.encode(end)
    return _answer(api.Instances(instances=instances, next=following, missing_hosts=missing))


async def create(
    session: Session, creation: api.Creation, operation: api.Operation[Any, Any] = api.CREATE
) -> Answer:
    if session.access.agents and creation.agent not in session.access.agents:
        raise Rejection("forbidden", "that agent is not among this client's `agents`")
    named = api.Named(agent=creation.agent, key=creation.key)
    if creation.key or not session.hosts.others:
        return await owners.order_at_owner(session, operation, creation, named)
    # Any host with room may make a key. A repeated request must find the one that did.
    salt = session.receipt.key if session.receipt else os.urandom(8).hex()
    hosts = sorted(session.all_hosts, key=lambda h: hashlib.sha256(f"{salt}{h}".encode()).digest())
    if session.receipt:
        earlier, _ = await owners.search(session, hosts, api.Named(), _RECEIPT_SECONDS)
        hosts = [earlier] if earlier else hosts
    refusals = []
    for host in hosts:
        try:
            return await session.order(host, operation, creation)
        except RefusedError as error:
            if error.refused.code not in ("limited", "misdirected"):
                raise
            refusals.append(error)
    raise min(refusals, key=lambda error: error.refused.code != "limited")


async def erase(session: Session, _: api.Input) -> Answer:
    """Erase the copies that a recovery may have left on any host, and then the instance.

    In this order, a repeat needs no name, which the receipt of an erasure must not hold.
    """
    answer = await owners.order_at_owner(session, api.ERASABLE, NOTHING)
    named, are_gone = msgspec.json.decode(answer.body, type=api.Named | None), False
    if named:
        copies, missing = await session.ask_all(api.ERASE_COPIES, named, _ERASURE_SECONDS)
        are_gone = all(copies) and not missing
    answer = await owners.order_at_owner(session, api.ERASE, api.Erasure(copies_are_gone=are_gone))
    if not msgspec.json.decode(answer.body):
        message = "the instance is gone, but a host, store or bucket that may hold some of its data"
        advice = "was not reached; an operator must run `fleetspec agent erase` with its name"
        raise Rejection("incomplete", f"{message} {advice}")
    return Answer(status=204, body=b"")


async def mint(session: Session, wanted: api.NewToken) -> Answer:
    reader = Session(session.hosts, session.access, session.tenant, session.instance)
    await owners.locate(reader, api.Named())
    expires = int(time.time()) + 1 + wanted.lifetime
    path = f"/v1/tenants/{session.tenant}/instances/{session.instance}/-/"
    token = api.Token(
        token=session.hosts.mint(session.instance, expires, "call"), expires=expires, path=path
    )
    return _answer(token, 201)


async def tenant_usage(session: Session, _: api.Input) -> Answer:
    if session.access.agents:
        raise Rejection(
            "forbidden", "this covers every agent, so it needs a client with no `agents`"
        )
    shares, missing = await session.ask_all(api.TENANT_USAGE, NOTHING)
    sums = {
        key: sum(getattr(each, key) for each in shares) for key in control.Usage.__struct_fields__
    }
    return _answer(api.TenantUsage(**sums, missing_hosts=missing))


def _answer(reply: object, status: int = 200) -> Answer:
    return Answer(status=status, body=msgspec.json.encode(reply))
