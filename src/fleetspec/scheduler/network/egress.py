"""One VM's egress. While it has no destination, its namespace's rules refuse every connection."""

from collections.abc import Callable, Iterable
from pathlib import Path

from fleetspec.contract import layout
from fleetspec.contract.risk import ServiceConfig
from fleetspec.policy.egress import Allowed
from fleetspec.scheduler.network import netlink, parking
from fleetspec.scheduler.network.namespace import Namespace
from fleetspec.scheduler.network.proxy import Proxy
from fleetspec.scheduler.network.traffic import Flow, Traffic
from fleetspec.scheduler.system.errors import OperationError, describe


class Egress:
    def __init__(self, namespace: Namespace, ticket: Path | None = None) -> None:
        """An adopted VM has a `ticket`, in which the last scheduler may list parked connections."""
        self.traffic = Traffic()
        self._ticket = ticket
        self._namespace = namespace
        self._proxy: Proxy | None = None
        # The port of the host's loopback that the guest reaches at each port of its gateway.
        self.relayed: dict[int, int] = {}
        self._marked_open: bool | None = None if ticket else False
        self._closed = False

    def allow(
        self,
        name: str,
        destinations: tuple[str, ...],
        services: Iterable[ServiceConfig] = (),
        fleet_addresses: Iterable[str] = (),
    ) -> None:
        """Allow these destinations and no others. `name` identifies the instance in the log."""
        if self._closed:
            return
        allowed = Allowed(destinations, (service.url for service in services), fleet_addresses)
        try:
            if not (destinations or self.relayed):
                self._shut()
            elif self._proxy:
                self._proxy.relayed = self.relayed  # Open connections are judged again below.
                self._proxy.allow(name, allowed)
            else:
                self._proxy = Proxy(self._namespace, name, allowed, self.traffic)
                self._proxy.relayed = self.relayed
            self._collect()
            self._mark(self._proxy is not None)
        except OSError as error:
            message = f"cannot set the egress of {name}: {describe(error)}"
            raise OperationError("failed", message) from None

    def flows(self) -> list[Flow]:
        """Return the traffic of each open connection."""
        return self._proxy.flows() if self._proxy else []

    def hang_up(self) -> None:
        """Reset every open connection."""
        if self._proxy:
            self._proxy.hang_up()

    def park(self, ticket: Path, shelter: Callable[[int], None]) -> None:
        """Keep the open connections for the next scheduler, before this one exits."""
        if self._proxy and (connections := self._proxy.joined()):
            parking.park(connections, ticket, shelter)

    def close(self) -> None:
        self._closed = True
        self._shut()

    def _collect(self) -> None:
        ticket, self._ticket = self._ticket, None
        for joined in parking.collect(ticket) if ticket else ():
            if self._proxy:
                self._proxy.take_over(joined)
            else:
                for sock in joined.sockets:
                    sock.close()

    def _shut(self) -> None:
        proxy, self._proxy = self._proxy, None
        if proxy:
            proxy.close()

    def _mark(self, is_open: bool) -> None:
        """The tap's group tells the rules whether to wait for a scheduler or to refuse."""
        if is_open != self._marked_open:
            with self._namespace.entered(), netlink.routing() as sock:
                netlink.set_group(sock, layout.TAP, layout.OPEN_GROUP if is_open else 0)
            self._marked_open = is_open
