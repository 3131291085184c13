"""This host's part in a cut: its members are checkpointed or restored in step with the others."""

import asyncio
import contextlib
import contextvars
from dataclasses import dataclass, field

from fleetspec.contract.control import MAX_CUT_MEMBERS, Cut, CutStep
from fleetspec.contract.manifest import Manifest
from fleetspec.scheduler.groups.barrier import Barrier, Member
from fleetspec.scheduler.lifecycle import checkpoints, restore
from fleetspec.scheduler.lifecycle.instance import Instance, LockedInstance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.system.errors import OperationError, describe

_LONGEST_LEASE = 300
_POLL_SECONDS = 2
# Two cuts with members in common, on two hosts, could otherwise wait for each other for ever.
_LOCK_SECONDS = 120


@dataclass
class Session:
    barrier: Barrier
    ended: bool = False
    checkpoints: list[Manifest] = field(default_factory=list)
    restored: list[tuple[Instance, str, str | None, int]] = field(default_factory=list)


class Cuts:
    def __init__(self, manager: InstanceManager) -> None:
        self._manager = manager
        self._sessions: dict[str, Session] = {}

    async def advance(self, step: CutStep) -> Session:
        """Let the members pass the steps that all hosts have reached, and wait for the next."""
        session = self._sessions.get(step.cut.id) or self._begin(step)
        barrier, loop = session.barrier, asyncio.get_running_loop()
        barrier.open(step.passed)
        deadline = loop.time() + min(_POLL_SECONDS, step.lease / 4)
        while not session.ended and loop.time() < deadline:
            if barrier.reached > step.passed and not barrier.failure:
                break
            await barrier.next_change(deadline - loop.time())
        if session.ended and barrier.failure:
            raise barrier.failure
        return session

    def abandon(self, cut: Cut) -> None:
        if session := self._sessions.get(cut.id):
            session.barrier.fail(OperationError("conflict", "the cut was given up"))

    def _begin(self, step: CutStep) -> Session:
        if step.passed:
            message = "the scheduler restarted during the cut; run it again"
            raise OperationError("unavailable", message)
        sound = step.here and len(set(step.here)) == len(step.here) <= MAX_CUT_MEMBERS
        if not (sound and 1 <= step.lease <= _LONGEST_LEASE):
            limits = f"1 to {MAX_CUT_MEMBERS} instances, and a lease of 1 to {_LONGEST_LEASE} s"
            raise OperationError("invalid", f"a cut needs {limits}")
        session = self._sessions[step.cut.id] = Session(Barrier(len(step.here), step.lease))
        # The task keeps the caller's context, so that the audit trail names the caller.
        self._manager.tasks.spawn(self._run(step, session), contextvars.copy_context())
        return session

    async def _run(self, step: CutStep, session: Session) -> None:
        try:
            async with contextlib.AsyncExitStack() as locks:
                members = await self._lock(step, locks)
                parts = (self._take_part(step, session, n, each) for n, each in enumerate(members))
                await asyncio.gather(*parts)
        except OperationError as error:
            session.barrier.fail(error)
        finally:
            session.ended = True
            session.barrier.announce()
            forget = self._sessions.pop
            asyncio.get_running_loop().call_later(_LONGEST_LEASE, forget, step.cut.id)

    async def _lock(self, step: CutStep, locks: contextlib.AsyncExitStack) -> list[LockedInstance]:
        manager = self._manager
        found = [await manager.registry.find(name) for name in step.here]
        if len(set(found)) < len(found):
            raise OperationError("invalid", "an instance is named twice; name each once")
        try:
            async with asyncio.timeout(_LOCK_SECONDS):
                await found[0].unlocked()  # so that no slot is tied up behind a long operation
                # The members share one slot: with one each, they could wait for each other.
                await locks.enter_async_context(manager.slots.save(found[0].row.tenant))
                members = await locks.enter_async_context(manager.lock_many(found))
        except TimeoutError:
            message = f"a member of the cut was busy for {_LOCK_SECONDS} s; run it again"
            raise OperationError("unavailable", message) from None
        for member in found:
            member.refuse_if_gone()
        return members

    async def _take_part(
        self, step: CutStep, session: Session, number: int, member: LockedInstance
    ) -> None:
        manager, participant = self._manager, Member(step.cut, session.barrier, number)
        try:
            if step.restore is None:
                saved = await checkpoints.create(
                    manager, member, "asked", step.name, participant=participant
                )
                session.checkpoints.append(saved)
            else:
                wanted = _checkpoint_of(manager, member, step.restore)
                allowed = {"partial": step.partial, "disk_only": step.allow_disk_only}
                done = await restore.restore(
                    manager, member, wanted, participant=participant, **allowed
                )
                session.restored.append((member, *done))
        except Exception as error:
            text, name = describe(error), member.row.name
            code = error.code if isinstance(error, OperationError) else "failed"
            session.barrier.fail(OperationError(code, text if name in text else f"{name}: {text}"))


def _checkpoint_of(manager: InstanceManager, member: Instance, cut: str) -> str:
    for checkpoint in manager.database.checkpoints(member.row.id):
        if checkpoint.info.cut and checkpoint.info.cut.id == cut:
            return checkpoint.info.id
    raise OperationError("unknown", f"{member.row.name} no longer has its checkpoint of that cut")
