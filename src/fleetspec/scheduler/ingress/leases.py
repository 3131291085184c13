"""The leases of one worker of the ingress. Each keeps an instance awake for a request."""

import asyncio
import contextlib
import socket
from dataclasses import dataclass, field

from fleetspec.contract import workspace
from fleetspec.contract.ingress import Acquire, Address, Claim, Cut, Granted, Replied
from fleetspec.relay.link import Link
from fleetspec.scheduler import network
from fleetspec.scheduler.ingress.admission import Admission
from fleetspec.scheduler.ingress.refusals import refusal
from fleetspec.scheduler.lifecycle.callers import Callers
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.state.rows import Notice, instance_name
from fleetspec.scheduler.system import metrics
from fleetspec.scheduler.system.errors import OperationError
from fleetspec.scheduler.telemetry import audit
from fleetspec.scheduler.telemetry.spans import Span
from fleetspec.scheduler.telemetry.tallies import Tally


@dataclass
class _Lease:
    tenant: str
    agent: str
    is_waking: bool = False
    waiting: asyncio.Task[None] | None = None  # of a passive lease, for a wake
    held: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    sending: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    callers: Callers | None = None
    tally: Tally | None = None
    span: Span = field(default_factory=Span)
    notice: Notice | None = None  # It goes out with the reply.


class Leases:
    def __init__(self, manager: InstanceManager, admission: Admission, link: Link) -> None:
        self._manager, self._admission, self._link = manager, admission, link
        self._leases: dict[int, _Lease] = {}
        self.waking: set[asyncio.Task[None]] = set()

    def acquire(self, wanted: Acquire) -> None:
        lease = _Lease(wanted.address.tenant, wanted.address.agent, is_waking=True)
        self.release(wanted.number)
        self._leases[wanted.number] = lease
        task = self._manager.tasks.spawn(self._grant(wanted, lease))
        if wanted.is_passive:
            lease.waiting = task
        else:
            self.waking.add(task)
            task.add_done_callback(self.waking.discard)

    def claim(self, claim: Claim, line: socket.socket) -> None:
        """Take over a lease that an earlier scheduler granted, or else cut it."""
        instance = self._manager.registry.load_id(claim.instance)
        if instance is None or (callers := _callers_of(instance, line)) is None:
            self._link.send(Cut(number=claim.number))
            return
        row = instance.row
        lease = self._leases[claim.number] = _Lease(row.tenant, row.agent)
        with contextlib.suppress(OperationError):  # It was admitted once already.
            address = Address(tenant=row.tenant, agent=row.agent, key=row.key)
            lease.held.enter_context(self._admission.slot(address))
        self._hold(claim.number, lease, instance, callers, is_sending=claim.sending)

    def end_sending(self, number: int) -> None:
        if lease := self._leases.get(number):
            lease.sending.close()

    def count_reply(self, replied: Replied) -> None:
        if (lease := self._leases.get(replied.number)) is None:
            return
        lease.span.answered(replied.status)
        if lease.tally:
            lease.tally.note_request(replied.status, replied.agent_seconds)
        if replied.status is not None and lease.agent:
            metrics.REPLIES.labels(lease.tenant, lease.agent, f"{replied.status // 100}xx").inc()
            metrics.REPLY_SECONDS.labels(lease.tenant).observe(replied.total_seconds)
            if lease.callers and lease.notice:
                lease.callers.told = lease.notice

    def release(self, number: int) -> None:
        """A wake keeps its slot, so that callers who keep leaving cannot pile up work."""
        if (lease := self._leases.pop(number, None)) and not lease.is_waking:
            lease.held.close()
        elif lease and lease.waiting:
            lease.waiting.cancel()

    def release_all(self) -> None:
        for number in list(self._leases):
            self.release(number)

    async def _grant(self, wanted: Acquire, lease: _Lease) -> None:
        audit.actor.set(wanted.actor)
        try:
            lease.held.enter_context(self._admission.slot(wanted.address))
            if wanted.owner:
                lease.agent = ""  # The owner counts its replies.
                self._link.send(Granted(number=wanted.number, owner=wanted.owner))
            elif wanted.only_locates:
                await self._find(wanted)
                self._link.send(Granted(number=wanted.number))
            elif wanted.purpose:
                await self._open_workspace(wanted, wanted.purpose, lease)
            else:
                await self._wake(wanted, lease)
        except Exception as error:
            if isinstance(error, OperationError) and error.owner:
                self._link.send(Granted(number=wanted.number, owner=error.owner))
            else:
                self._leases.pop(wanted.number, None)
                lease.span.answered(None)
                self._link.send(refusal(wanted.number, error))
        finally:
            lease.is_waking = False
            if self._leases.get(wanted.number) is not lease:
                lease.held.close()

    async def _find(self, wanted: Acquire) -> Instance:
        registry, address = self._manager.registry, wanted.address
        if address.id:
            return await registry.by_id(address.tenant, wanted.agents, address.id)
        name = (address.tenant, address.agent, address.key)
        if wanted.purpose or wanted.only_locates:  # A mistyped name must not make a new user.
            return await registry.find(instance_name(*name))
        return await registry.route(*name, to_forks=wanted.reaches_forks)

    async def _open_workspace(
        self, wanted: Acquire, purpose: workspace.Purpose, lease: _Lease
    ) -> None:
        from fleetspec.scheduler.applications import workspaces

        instance = await self._find(wanted)
        callers = (await workspaces.admit(self._manager, instance, purpose, lease.held)).callers
        self._cut_with(callers, wanted.number, lease)
        granted = Granted(number=wanted.number, instance=instance.row.id, port=workspace.PORT)
        with callers.namespace.socket() as line:
            self._link.send(granted, line)

    async def _wake(self, wanted: Acquire, lease: _Lease) -> None:
        tracer = self._manager.audit.tracer
        lease.span = lease.held.enter_context(tracer.request(wanted.traceparent))
        with metrics.HELD_REQUESTS.labels(wanted.address.tenant).track_inprogress():
            (instance := await self._find(wanted)).refuse_if_portless()
            lease.span.concerns(instance.row)
            vm = await self._manager.admit(instance)
        self._hold(wanted.number, lease, instance, vm.callers, is_sending=wanted.sending)
        row, lease.notice = instance.row, instance.row.current_notice
        assert row.boot is not None
        granted = Granted(
            number=wanted.number,
            instance=row.id,
            port=vm.port or row.boot.port,
            patience=vm.callers.patience,
            notice=lease.notice.text if lease.notice else None,
            traceparent=lease.span.traceparent,
        )
        with vm.callers.namespace.socket() as line:
            self._link.send(granted, line)

    def _hold(
        self, number: int, lease: _Lease, instance: Instance, callers: Callers, *, is_sending: bool
    ) -> None:
        lease.agent, lease.callers = instance.row.agent, callers
        lease.tally = self._manager.tallies.for_requests(instance)
        lease.held.enter_context(self._manager.count_request(instance, callers))
        lease.held.enter_context(lease.sending)
        if is_sending:
            lease.sending.enter_context(callers.still_sending())
        self._cut_with(callers, number, lease)

    def _cut_with(self, callers: Callers, number: int, lease: _Lease) -> None:
        def cut(_: object) -> None:
            self._link.send(Cut(number=number))

        callers.cut.add_done_callback(cut)
        lease.held.callback(callers.cut.remove_done_callback, cut)


def _callers_of(instance: Instance, line: socket.socket) -> Callers | None:
    """Find the requests that share the socket's namespace, if a reply can still reach them."""
    cookie, row = network.cookie_of(line), instance.row
    if callers := instance.vm.callers if instance.vm else instance.held_callers:
        return callers if not callers.cut.done() and callers.namespace.cookie == cookie else None
    if row.held_in != cookie or instance.is_locked or instance.quarantined:
        return None
    instance.held_callers = Callers(network.Namespace.of_socket(line))
    instance.held_callers.kept_for = row.sleep
    return instance.held_callers
