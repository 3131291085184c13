"""This host's part in a cut: its members are checkpointed or restored in step with the others."""

import asyncio
import contextlib
import contextvars
from dataclasses import dataclass, field

from fleetspec.contract.control import MAX_CUT_MEMBERS, Cut, CutStep
from fleetspec.contract.manifest import Manifest
from fleetspec.scheduler.lifecycle import checkpoints, restoring
from fleetspec.scheduler.lifecycle.groups.gates import Gates, Party
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.system.refusal import Refused, describe

_LONGEST_LEASE = 300
_POLL_SECONDS = 2
# Two cuts with members in common, on two hosts, could otherwise wait for each other for ever.
_LOCK_SECONDS = 120


@dataclass
class Session:
    gates: Gates
    ended: bool = False
    checkpoints: list[Manifest] = field(default_factory=list)
    restored: list[tuple[Instance, str, str | None]] = field(default_factory=list)


class Cuts:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._sessions: dict[str, Session] = {}

    async def advance(self, step: CutStep) -> Session:
        """Open the gates that all have reached, and wait a while for the next."""
        session = self._sessions.get(step.cut.id) or self._begin(step)
        gates, loop = session.gates, asyncio.get_running_loop()
        gates.open(step.passed)
        deadline = loop.time() + min(_POLL_SECONDS, step.lease / 4)
        while not session.ended and loop.time() < deadline:
            if gates.reached > step.passed and not gates.failure:
                break
            await gates.next_change(deadline - loop.time())
        if session.ended and gates.failure:
            raise gates.failure
        return session

    def abandon(self, cut: Cut) -> None:
        if session := self._sessions.get(cut.id):
            session.gates.fail(Refused("conflict", "the cut was given up"))

    def _begin(self, step: CutStep) -> Session:
        if step.passed:
            raise Refused("unavailable", "the scheduler restarted during the cut; run it again")
        sound = step.here and len(set(step.here)) == len(step.here) <= MAX_CUT_MEMBERS
        if not (sound and 1 <= step.lease <= _LONGEST_LEASE):
            limits = f"1 to {MAX_CUT_MEMBERS} instances, and a lease of 1 to {_LONGEST_LEASE} s"
            raise Refused("invalid", f"a cut needs {limits}")
        session = self._sessions[step.cut.id] = Session(Gates(len(step.here), step.lease))
        # In the caller's context, for the audit trail.
        self._host.spawn(self._run(step, session), contextvars.copy_context())
        return session

    async def _run(self, step: CutStep, session: Session) -> None:
        try:
            async with contextlib.AsyncExitStack() as locks:
                members = await self._lock(step, locks)
                parts = (self._take_part(step, session, n, each) for n, each in enumerate(members))
                await asyncio.gather(*parts)
        except Refused as error:
            session.gates.fail(error)
        finally:
            session.ended = True
            session.gates.announce()
            forget = self._sessions.pop
            asyncio.get_running_loop().call_later(_LONGEST_LEASE, forget, step.cut.id)

    async def _lock(self, step: CutStep, locks: contextlib.AsyncExitStack) -> list[Instance]:
        found = [await self._host.find(name) for name in step.here]
        members = sorted(set(found), key=lambda member: member.row.id)
        if len(members) < len(found):
            raise Refused("invalid", "an instance is named twice; name each once")
        try:
            async with asyncio.timeout(_LOCK_SECONDS):
                # One slot for all, since none could give its own back before the others had one.
                await locks.enter_async_context(self._host.saving(members[0]))
                for member in members[1:]:
                    await locks.enter_async_context(member.changing())
        except TimeoutError:
            message = f"a member of the cut was busy for {_LOCK_SECONDS} s; run it again"
            raise Refused("unavailable", message) from None
        return members

    async def _take_part(
        self, step: CutStep, session: Session, number: int, member: Instance
    ) -> None:
        host, party = self._host, Party(step.cut, session.gates, number)
        try:
            if step.restore is None:
                saved = await checkpoints.create(host, member, "asked", step.name, party=party)
                session.checkpoints.append(saved)
            else:
                wanted = _checkpoint_of(host, member, step.restore)
                done = await restoring.restore(
                    host,
                    member,
                    wanted,
                    partial=step.partial,
                    allow_disk_only=step.allow_disk_only,
                    party=party,
                )
                session.restored.append((member, *done))
        except Exception as error:
            text, name = describe(error), member.row.name
            code = error.code if isinstance(error, Refused) else "failed"
            session.gates.fail(Refused(code, text if name in text else f"{name}: {text}"))


def _checkpoint_of(host: Host, member: Instance, cut: str) -> str:
    for checkpoint in host.database.checkpoints(member.row.id):
        if checkpoint.info.cut and checkpoint.info.cut.id == cut:
            return checkpoint.info.id
    raise Refused("unknown", f"{member.row.name} no longer has its checkpoint of that cut")
