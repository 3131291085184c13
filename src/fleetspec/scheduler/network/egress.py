"""One VM's way out. While it has no destination, its namespace's rules refuse all by themselves."""

from collections.abc import Callable, Iterable
from pathlib import Path

from fleetspec.contract import layout
from fleetspec.contract.risk import ServiceConfig
from fleetspec.policy.egress import Allowed
from fleetspec.scheduler.network import netlink, parking
from fleetspec.scheduler.network.gate import Gate
from fleetspec.scheduler.network.namespace import Namespace
from fleetspec.scheduler.network.traffic import Flow, Traffic
from fleetspec.scheduler.system.errors import OperationError, describe


class Egress:
    def __init__(self, namespace: Namespace, ticket: Path | None = None) -> None:
        """An adopted VM has a `ticket`: where the last scheduler may have noted what it parked."""
        self.traffic = Traffic()
        self._ticket = ticket
        self._namespace = namespace
        self._gate: Gate | None = None
        # Ports of the host's loopback that the guest reaches at its gateway's address.
        self.relayed: set[int] = set()
        self._marked_open: bool | None = None if ticket else False
        self._closed = False

    def allow(
        self,
        name: str,
        destinations: tuple[str, ...],
        services: Iterable[ServiceConfig] = (),
        fleet_addresses: Iterable[str] = (),
    ) -> None:
        """From now on, these and no others. `name` is the instance's, for the log."""
        if self._closed:
            return
        allowed = Allowed(destinations, (service.url for service in services), fleet_addresses)
        try:
            if not (destinations or self.relayed):
                self._shut()
            elif self._gate:
                self._gate.allow(name, allowed)
            else:
                self._gate = Gate(self._namespace, name, allowed, self.traffic)
            if self._gate:
                self._gate.relayed = self.relayed
            self._collect()
            self._mark(self._gate is not None)
        except OSError as error:
            raise OperationError(
                "failed", f"cannot set the egress of {name}: {describe(error)}"
            ) from None

    def flows(self) -> list[Flow]:
        """One for each open connection."""
        return self._gate.flows() if self._gate else []

    def hang_up(self) -> None:
        """Reset every open connection."""
        if self._gate:
            self._gate.hang_up()

    def park(self, ticket: Path, shelter: Callable[[int], None]) -> None:
        """For a scheduler that is about to exit."""
        if self._gate and (connections := self._gate.joined()):
            parking.park(connections, ticket, shelter)

    def close(self) -> None:
        self._closed = True
        self._shut()

    def _collect(self) -> None:
        ticket, self._ticket = self._ticket, None
        for joined in parking.collect(ticket) if ticket else ():
            if self._gate:
                self._gate.take_over(joined)
            else:
                for sock in joined.sockets:
                    sock.close()

    def _shut(self) -> None:
        gate, self._gate = self._gate, None
        if gate:
            gate.close()

    def _mark(self, is_open: bool) -> None:
        """The tap's group tells the rules whether to wait for a scheduler or to refuse."""
        if is_open != self._marked_open:
            with self._namespace.entered(), netlink.routing() as line:
                netlink.set_group(line, layout.TAP, layout.OPEN_GROUP if is_open else 0)
            self._marked_open = is_open
