"""The egress proxy: sockets in one VM's namespace that answer its DNS queries and connections.

The namespace's rules drop each SYN and send the proxy a copy. The proxy dials the destination from
the host, and reinjects the SYN with a mark that has it accepted or reset. So the guest's `connect`
succeeds only if the host's did, and while no scheduler runs, the guest just tries again.
"""

import asyncio
import contextlib
import ipaddress
import logging
import select
import socket
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

from fleetspec.contract import layout
from fleetspec.policy.egress import TLS_PORT, Allowed, Verdict
from fleetspec.scheduler.network import guarded, hello, names, netlink, relay
from fleetspec.scheduler.network.namespace import HAS_IPV6, Namespace
from fleetspec.scheduler.network.parking import Joined, Progress
from fleetspec.scheduler.network.poller import Poller
from fleetspec.scheduler.network.syn import Ends, Syn
from fleetspec.scheduler.network.traffic import Flow, Traffic

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 256
# A connection takes two descriptors. Once the host has CROWDED of them, a VM gets WHEN_CROWDED.
CROWDED, WHEN_CROWDED, MAX_ON_HOST = 8192, 16, 16384

_MAX_QUERIES = 64
_MAX_LOGGED_DENIALS = 32
_CONNECT_SECONDS = 30
_GUEST_WINDOW, _SERVER_WINDOW = 2**17, 2**20
_ONLY_PRIVATE = "a wildcard opens no private address; add the exact name to its `egress`"

_Result = TypeVar("_Result")


@dataclass(eq=False)
class _Connection:
    syn: Syn
    deadline: asyncio.TimerHandle
    flow: Flow
    names: list[str] = field(default_factory=list)  # those that had its address at its start
    server: socket.socket | None = None
    dialled: bool = False
    guest: socket.socket | None = None
    owes_hello: bool = False

    @property
    def progress(self) -> Progress:
        flow, owes_hello = self.flow, self.owes_hello
        return Progress(used_at=flow.used_at, awaits_reply=flow.awaits_reply, owes_hello=owes_hello)


class Proxy:
    _on_host: ClassVar[set[_Connection]] = set()

    def __init__(self, namespace: Namespace, name: str, allowed: Allowed, traffic: Traffic) -> None:
        self._name = name
        self._traffic = traffic
        self._allowed = allowed
        self._connections: dict[Ends, _Connection] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        self._queries = 0
        self.relayed: dict[int, int] = {}  # See `Egress.relayed`.
        self._denials: set[str] = set()
        self._names = names.Names(self._spawn)
        with contextlib.ExitStack() as stack, namespace.entered():
            self._poller = stack.enter_context(contextlib.closing(Poller()))
            self._listener = stack.enter_context(_listener())
            self._resolver = stack.enter_context(_resolver())
            self._syns = stack.enter_context(_syns())
            families = (socket.AF_INET, socket.AF_INET6)[: 1 + HAS_IPV6]
            raw = (socket.SOCK_RAW, socket.IPPROTO_RAW)
            self._returns = {
                each: stack.enter_context(_nonblocking(each, *raw)) for each in families
            }
            self._sockets = stack.pop_all()
        self._watch(self._listener, self._accept)
        self._watch(self._resolver, self._take_query)
        self._watch(self._syns, self._take_syn)

    def allow(self, name: str, allowed: Allowed) -> None:
        self._name, self._allowed = name, allowed
        for connection in list(self._connections.values()):
            if connection.server:
                self._reconsider(connection)

    def flows(self) -> list[Flow]:
        return [each.flow for each in self._connections.values() if each.server]

    def joined(self) -> list[Joined]:
        return [
            Joined((guest_port, str(address), port), c.names, c.progress, (c.guest, c.server))
            for (guest_port, address, port), c in self._connections.items()
            if c.guest and c.server
        ]

    def take_over(self, joined: Joined) -> None:
        (guest_port, address, port), (guest, server) = joined.ends, joined.sockets
        ends = Ends(guest_port, ipaddress.ip_address(address), port)
        connection = self._begin(Syn(ends, packet=b"", sequence=b""))
        connection.names, connection.server = joined.names, server
        connection.owes_hello = joined.progress.owes_hello
        self._join(connection, guest, server)
        connection.flow.resume(joined.progress.used_at, awaits_reply=joined.progress.awaits_reply)
        self._reconsider(connection)

    def hang_up(self) -> None:
        for connection in list(self._connections.values()):
            self._end(connection)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self.hang_up()
        self._sockets.close()

    def _watch(self, sock: socket.socket, take: Callable[[], None]) -> None:
        def handle(_: int) -> None:
            # A lost or malformed packet is dropped, and the guest may send it again.
            with contextlib.suppress(OSError, ValueError):
                take()

        self._poller.watch(sock, select.EPOLLIN, handle)

    def _spawn(self, work: Coroutine[Any, Any, _Result]) -> asyncio.Task[_Result]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _take_query(self) -> None:
        datagram, asker = self._resolver.recvfrom(512)
        query = names.Query(datagram)
        if not self._allowed.name(query.name):
            self._log_denial(f"the name {query.name}", "it is not in its `egress`")
            self._resolver.sendto(query.answer([]), asker)
        elif self._queries < _MAX_QUERIES:
            self._queries += 1
            self._traffic.touched_at = time.monotonic()
            self._spawn(self._answer(query, asker))

    async def _answer(self, query: names.Query, asker: tuple[str, int]) -> None:
        try:
            addresses = await self._names.look_up(query.name)
        finally:
            self._queries -= 1
        with self._poller.charged(), contextlib.suppress(OSError):
            shown = addresses and [a for a in addresses if self._allowed.reveals(query.name, a)]
            if not shown:
                why = _ONLY_PRIVATE if addresses else "the host finds no address it may reach"
                self._log_denial(f"the name {query.name}", why)
            self._resolver.sendto(query.answer(shown), asker)

    def _take_syn(self) -> None:
        syn = Syn.parse(netlink.logged_packet(self._syns.recv(4096)))
        if syn is None:
            return
        if earlier := self._connections.get(syn.ends):
            # The guest has repeated its SYN, or the copy of a SYN has arrived late.
            if earlier.syn.sequence == syn.sequence:
                if earlier.dialled and not earlier.guest:
                    self._reinject(syn, layout.ADMITTED_MARK)
                return
            self._end(earlier)  # the guest has given it up, and uses the port again
        most = MAX_CONNECTIONS if len(self._on_host) < CROWDED else WHEN_CROWDED
        if len(self._connections) >= most or len(self._on_host) >= MAX_ON_HOST:
            self._log_denial("more connections", f"it has {len(self._connections)} open")
            self._reinject(syn, layout.REFUSED_MARK)
            return
        connection = self._begin(syn)
        connection.names = self._names.of(syn.ends.address)
        if guarded.stale(self._allowed, syn.ends.port) or self._names_to_recall(connection):
            self._spawn(self._look_up_and_dial(connection))
        else:
            self._dial(connection)

    def _begin(self, syn: Syn) -> _Connection:
        deadline = asyncio.get_running_loop().call_later(
            _CONNECT_SECONDS, lambda: self._refuse(self._connections[syn.ends])
        )
        flow = Flow(self._traffic, syn.ends.port, time.monotonic())
        connection = self._connections[syn.ends] = _Connection(syn, deadline, flow)
        self._on_host.add(connection)
        return connection

    def _names_to_recall(self, connection: _Connection) -> list[str]:
        """The guest may have learnt the address before it slept, or from an earlier scheduler."""
        denied = self._judge(connection).denial
        return self._allowed.exact_names(connection.syn.ends.port) if denied else []

    async def _look_up_and_dial(self, connection: _Connection) -> None:
        ends = connection.syn.ends
        await guarded.refresh(self._allowed, ends.port)
        await asyncio.gather(*map(self._names.look_up, self._names_to_recall(connection)))
        if connection in self._on_host:
            with self._poller.charged():
                connection.names = self._names.of(ends.address)
                self._dial(connection)

    def _is_relayed(self, connection: _Connection) -> bool:
        _, address, port = connection.syn.ends
        return port in self.relayed and str(address) == layout.HOST_ADDRESS

    def _judge(self, connection: _Connection) -> Verdict:
        if self._is_relayed(connection):
            return Verdict()
        _, address, port = connection.syn.ends
        return self._allowed.judge(address, port, connection.names, guarded.addresses)

    def _reconsider(self, connection: _Connection) -> None:
        """Ends a connection that the rules deny, at once or when the guarded names are known."""

        async def after_lookups() -> None:
            await guarded.refresh(self._allowed, connection.syn.ends.port)
            if connection in self._on_host and self._judge(connection).denial:
                self._end(connection)

        if self._judge(connection).denial:
            self._end(connection)
        elif guarded.stale(self._allowed, connection.syn.ends.port):
            self._spawn(after_lookups())

    def _dial(self, connection: _Connection) -> None:
        _, address, port = connection.syn.ends
        verdict = self._judge(connection)
        if port == TLS_PORT:
            connection.owes_hello = verdict.by_name
            if not verdict.by_name:
                connection.names = []  # Its hello is not read, so no name can vouch for it later.
        try:
            if verdict.denial:
                why = verdict.denial
            elif not (self._is_relayed(connection) or names.reachable(address)):
                why = "it is always denied, or the host has no route to it"
            else:
                self._traffic.touched_at = time.monotonic()
                connection.server = server = socket.socket(netlink.family(address))
                relay.tune(server, _SERVER_WINDOW)
                with contextlib.suppress(BlockingIOError):
                    if self._is_relayed(connection):
                        server.connect(("127.0.0.1", self.relayed[port]))
                    else:
                        server.connect((str(address), port))
                once = select.EPOLLOUT | select.EPOLLONESHOT
                self._poller.watch(server, once, lambda events: self._dialled(connection, events))
                return
        except OSError as error:
            why = str(error)
        self._log_denial(f"port {port} of {address}", why)
        self._refuse(connection)

    def _dialled(self, connection: _Connection, events: int) -> None:
        if events & select.EPOLLERR:
            self._refuse(connection)
        else:
            connection.dialled = True
            self._reinject(connection.syn, layout.ADMITTED_MARK)

    def _accept(self) -> None:
        guest, (_, guest_port, *_) = self._listener.accept()
        text, port, *_ = guest.getsockname()
        address = ipaddress.ip_address(text)
        address = getattr(address, "ipv4_mapped", None) or address
        connection = self._connections.get(Ends(guest_port, address, port))
        if connection and connection.server and connection.dialled and not connection.guest:
            self._join(connection, guest, connection.server)
        else:
            guest.close()

    def _join(self, connection: _Connection, guest: socket.socket, server: socket.socket) -> None:
        guest.setblocking(False)
        connection.guest = guest
        connection.deadline.cancel()
        connection.flow.awaits_reply = False
        if connection.owes_hello:
            hello.await_name(
                self._poller,
                guest,
                server,
                named=lambda name: self._spawn(self._check_name(connection, name)),
                failed=lambda cause: self._deny_hello(connection, cause),
            )
        else:
            self._relay(connection)

    def _relay(self, connection: _Connection) -> None:
        guest, server = connection.guest, connection.server
        assert guest and server
        connection.owes_hello = False
        relay.Relay(self._poller, guest, server, connection.flow, lambda: self._end(connection))

    async def _check_name(self, connection: _Connection, name: str) -> None:
        address = connection.syn.ends.address
        is_there = name in connection.names or (
            self._allowed.name(name, TLS_PORT)
            and address in (await self._names.look_up(name) or ())
        )
        if connection in self._on_host:
            with self._poller.charged():
                connection.names = [name] if is_there else []
                if self._judge(connection).denial:
                    self._deny_hello(connection, f"its TLS hello names {name}")
                else:
                    self._relay(connection)

    def _deny_hello(self, connection: _Connection, cause: str | None) -> None:
        if cause:
            why = f"{cause}; present the name that its `egress` allows there, or add a network rule"
            self._log_denial(f"port {TLS_PORT} of {connection.syn.ends.address}", why)
        self._end(connection)

    def _reinject(self, syn: Syn, mark: int) -> None:
        sock = self._returns[netlink.family(syn.ends.address)]
        with contextlib.suppress(OSError):
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, mark)
            sock.sendto(syn.packet, (str(syn.ends.address), 0))

    def _refuse(self, connection: _Connection) -> None:
        self._reinject(connection.syn, layout.REFUSED_MARK)
        self._end(connection)

    def _end(self, connection: _Connection) -> None:
        del self._connections[connection.syn.ends]
        self._on_host.remove(connection)
        connection.deadline.cancel()
        for sock in filter(None, (connection.guest, connection.server)):
            self._poller.discard(sock)

    def _log_denial(self, what: str, why: str) -> None:
        if what not in self._denials and len(self._denials) < _MAX_LOGGED_DENIALS:
            self._denials.add(what)
            log.info("%s was denied %s: %s", self._name, what, why)


def _nonblocking(family: int, kind: int, protocol: int = 0) -> socket.socket:
    return socket.socket(family, kind | socket.SOCK_NONBLOCK, protocol)


def _listener() -> socket.socket:
    sock = socket.socket(socket.AF_INET6 if HAS_IPV6 else socket.AF_INET)
    sock.setsockopt(socket.IPPROTO_IP, socket.IP_TRANSPARENT, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    relay.tune(sock, _GUEST_WINDOW)
    sock.bind(("", layout.RELAY_PORT))
    sock.listen(MAX_CONNECTIONS)
    return sock


def _resolver() -> socket.socket:
    sock = _nonblocking(socket.AF_INET, socket.SOCK_DGRAM)
    sock.setsockopt(socket.IPPROTO_IP, socket.IP_TRANSPARENT, 1)
    sock.bind((layout.HOST_ADDRESS, 53))
    return sock


def _syns() -> socket.socket:
    sock = _nonblocking(socket.AF_NETLINK, socket.SOCK_RAW, netlink.NETFILTER)
    netlink.follow_log(sock, layout.SYN_LOG_GROUP)
    return sock
