"""Egress on the real kernel: guest, VM, host and servers each have a namespace made here."""

import contextlib
import hashlib
import random
import select
import socket
import ssl
import threading

import dnslib
import pytest

from fleetspec.contract import layout
from fleetspec.scheduler.network import proxy
from fleetspec.scheduler.network.syn import Syn
from tests.native.egress_world import (
    PUBLIC,
    PUBLIC6,
    PUBLIC_TOO,
    World,
)
from tests.support import certificates
from tests.support.hellos import client_hello
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield World(stack, tmp_path_factory.mktemp("egress"))


@pytest.fixture
def server(world):
    """Ports 80 and 81 are open on every address, the host's too."""
    world.allow()
    with contextlib.ExitStack() as stack:
        listeners = [
            stack.enter_context(place.listen(port))
            for place in (world.outside, world.host)
            for port in (80, 81)
        ]
        yield listeners[0]


def is_reset(sock):
    with pytest.raises(ConnectionResetError):
        sock.recv(1)
    return True


def test_with_no_destination_all_is_refused_at_once(world, server):
    for address in ("10.77.0.2", "fd77::2", "10.77.0.1", layout.HOST_ADDRESS):
        assert not world.reaches(address, 80)
    assert [world.resolve("api.lab.test") for _ in range(5)] == [set()] * 5


def test_only_declared_addresses_and_ports_are_reached(world, server):
    world.allow("10.77.0.2/32:80", "[fd77::3/128]:81", "10.77.0.2/32:82")
    addresses = ("10.77.0.2", "10.77.0.3", "fd77::2", "fd77::3")
    reached = {(a, p) for a in addresses for p in (80, 81, 82) if world.reaches(a, p)}
    assert reached == {("10.77.0.2", 80), ("fd77::3", 81)}  # nothing listens on 82
    assert not world.reaches(layout.HOST_ADDRESS, layout.RELAY_PORT)
    with world.guest.socket(socket.AF_INET, socket.SOCK_DGRAM) as udp:
        udp.connect(("10.77.0.2", 80))
        udp.send(b"x")
        with pytest.raises(ConnectionRefusedError):
            udp.recv(1)


def test_the_host_is_never_reached_not_even_at_an_address_it_gains(world, server):
    names = [f"{name}.lab.test" for name in ("self", "loop", "mapped")]
    networks = ("0.0.0.0/0:80", "[::/0]:80", "10.0.0.0/8:80", "[fc00::/7]:80")
    world.allow(*networks, *(f"{name}:80" for name in names))
    assert world.reaches("10.77.0.3", 80) and world.reaches("fd77::3", 80)
    assert [world.resolve(name) for name in names] == [set()] * 3
    gained = "ip address {0} 10.77.0.3/32 dev lo; ip address {0} fd77::3/128 dev lo; "
    gained += "ip route {0} local 10.77.9.0/24 dev lo; ip route {0} local fd77:9::/64 dev lo"
    world.host.sh(gained.format("add"))
    try:
        own = ("10.77.0.1", "fd77::1", "10.77.0.3", "fd77::3", "10.77.9.9", "fd77:9::9")
        assert [a for a in (*own, layout.HOST_ADDRESS) if world.reaches(a, 80)] == []
    finally:
        world.host.sh(gained.format("del"))


def test_a_name_opens_its_addresses_on_its_port(world, server):
    world.allow("api.lab.test:80")
    assert world.resolve("API.lab.test") == {"10.77.0.2", "fd77::2"}
    assert world.resolve("other.lab.test") == world.resolve("x.api.lab.test") == set()
    assert world.reaches("10.77.0.2", 80) and world.reaches("fd77::2", 80)
    assert not (world.reaches("10.77.0.2", 81) or world.reaches("10.77.0.3", 80))
    # As after a sleep: the guest knows the address, and the scheduler does not.
    world.allow()
    world.allow("api.lab.test:80")
    assert world.reaches("fd77::2", 80)


def test_a_wildcard_covers_the_names_under_it(world, server):
    world.allow("*.cdn.lab.test:80")
    assert world.resolve("cdn.lab.test") == world.resolve("none.cdn.lab.test") == set()
    assert not world.reaches(PUBLIC, 80)
    assert world.resolve("a.cdn.lab.test") == {PUBLIC}
    assert world.reaches(PUBLIC, 80)
    assert len(world.resolve("many.cdn.lab.test")) == 8


def test_wide_rules_open_no_private_address_and_no_host_of_the_fleet(world, server):
    addresses = ("10.77.0.2", "fd77::2", PUBLIC, PUBLIC6, PUBLIC_TOO)
    hosts = ("@beta.cdn.lab.test", f"@{PUBLIC6}")
    world.allow("0.0.0.0/0:80", "[::/0]:80", "*.cdn.lab.test:80", *hosts)
    assert world.resolve("inner.cdn.lab.test") == set()
    assert world.resolve("beta.cdn.lab.test") == {PUBLIC_TOO}
    assert [a for a in addresses if world.reaches(a, 80)] == [PUBLIC]
    world.allow(
        "0.0.0.0/0:80", "api.lab.test:80", "beta.cdn.lab.test:80", f"[{PUBLIC6}]:80", *hosts
    )
    assert all(world.reaches(address, 80) for address in addresses)


def test_a_service_is_closed_under_wider_rules_also_to_an_open_connection(world, server):
    rules = ("10.77.0.0/24:80", "10.77.0.0/24:81", "api.lab.test:80")
    world.allow(*rules)
    kept, cut = world.joined(server), world.joined(server, "10.77.0.3")
    world.allow(*rules, "http://other.lab.test/mcp")
    assert all(map(is_reset, cut)) and not world.reaches("10.77.0.3", 80)
    assert world.reaches("10.77.0.3", 81)
    kept[1].sendall(b"!")
    assert kept[0].recv(1) == b"!"


@pytest.fixture
def https(world):
    world.allow()
    with world.outside.listen(443) as listener:
        yield listener


def dial_https(world, listener, first_bytes):
    near = world.connect(PUBLIC, 443)
    far = world.stack.enter_context(listener.accept()[0])
    far.settimeout(20)
    near.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    near.sendall(first_bytes)
    return near, far


def arrives(far, content):
    with far.makefile("rb") as received:
        return received.read(len(content)) == content


@pytest.mark.parametrize("version", ["-tls1_2", "-tls1_3"])
def test_openssl_reaches_the_allowed_name_and_no_other_at_its_address(world, https, version):
    pem = world.directory / "pem"
    pem.write_bytes(b"".join(certificates.issue()))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    world.allow("a.cdn.lab.test:443")

    def greeted(*options):
        command = ["openssl", "s_client", "-quiet", "-connect", f"{PUBLIC}:443", version, *options]
        client = world.start(*world.guest.enter, *command)
        with https.accept()[0] as far, contextlib.suppress(ConnectionResetError):
            far.settimeout(20)
            with context.wrap_socket(far, server_side=True) as secured:
                secured.sendall(b"welcome\n")
                return client.stdout.readline() == "welcome\n"
        return False

    assert greeted("-servername", "A.cdn.lab.test")
    assert not greeted("-servername", "b.cdn.lab.test") and not greeted("-noservername")


@pytest.mark.parametrize("name", ["b.cdn.lab.test", "api.lab.test", None, b"GET / HTTP/1.1\r\n"])
def test_no_byte_reaches_port_443_without_a_name_that_is_allowed_there(world, https, name):
    content = name if isinstance(name, bytes) else client_hello(name)
    world.allow("a.cdn.lab.test:443", "api.lab.test:443")
    assert all(map(is_reset, dial_https(world, https, content)))
    world.allow("a.cdn.lab.test:443", "198.51.100.0/24:443")
    near, far = dial_https(world, https, content)
    assert arrives(far, content)
    world.allow("a.cdn.lab.test:443")
    assert is_reset(near)


def test_only_an_exact_name_shares_the_address_of_a_service(world, https):
    service, hello = "https://b.cdn.lab.test/v1", client_hello("a.cdn.lab.test")
    world.allow("0.0.0.0/0:443", "*.cdn.lab.test:443", service)
    assert world.resolve("a.cdn.lab.test") and not world.reaches(PUBLIC, 443)
    world.allow("0.0.0.0/0:443", "*.cdn.lab.test:443", "a.cdn.lab.test:443", service)
    assert arrives(dial_https(world, https, hello)[1], hello)
    assert all(map(is_reset, dial_https(world, https, client_hello("b.cdn.lab.test"))))


def test_a_hello_that_a_restart_cuts_in_two_is_still_checked(world, https):
    world.allow("a.cdn.lab.test:443")
    good, bad = (client_hello(f"{label}.cdn.lab.test", record_bytes=50) for label in "ab")
    allowed, denied = (dial_https(world, https, hello[:99]) for hello in (good, bad))
    checked = dial_https(world, https, good)
    assert arrives(checked[1], good)
    world.restart_scheduler()
    world.allow("a.cdn.lab.test:443")
    for byte in good[99:]:
        allowed[0].sendall(bytes([byte]))
    denied[0].sendall(bad[99:])
    checked[0].sendall(b"more")
    assert arrives(allowed[1], good) and arrives(checked[1], b"more") and all(map(is_reset, denied))


def test_a_connection_that_either_end_gives_up_before_the_hello_is_ended(world, https):
    world.allow("a.cdn.lab.test:443")
    near, far = dial_https(world, https, client_hello("a.cdn.lab.test")[:20])
    near.close()
    assert is_reset(far)
    near, far = dial_https(world, https, b"")
    far.sendall(b"SSH-2.0-server\r\n")
    assert is_reset(near)


def test_bytes_pass_whole_both_ways_and_each_end_can_finish_first(world, server):
    world.allow("[fd77::/64]:80")
    before = world.descriptors()
    content = random.Random(0).randbytes(24 * 2**20)

    def send(sock):
        sock.sendall(content)
        sock.shutdown(socket.SHUT_WR)

    for step in (1, -1):
        first, second = world.joined(server, "fd77::2")[::step]
        for source, sink in ((first, second), (second, first)):
            threading.Thread(target=send, args=(source,)).start()
            with sink.makefile("rb") as received:
                digest = hashlib.file_digest(received, "sha256")
            assert digest.digest() == hashlib.sha256(content).digest()
    eventually(lambda: world.descriptors() == before)


def test_new_rules_cut_only_what_they_no_longer_allow(world, server):
    world.allow("api.lab.test:80", "10.77.0.3/32:80")
    kept, cut = world.joined(server), world.joined(server, "10.77.0.3")
    world.allow("api.lab.test:80")
    assert all(map(is_reset, cut))
    kept[1].sendall(b"!")
    assert kept[0].recv(1) == b"!"
    world.allow("api.lab.test:81")
    assert all(map(is_reset, kept)) and not world.reaches("10.77.0.2", 80)


def test_a_dead_scheduler_resets_connections_and_new_ones_wait_for_the_next(world, server):
    world.allow("10.77.0.2/32:80")
    old = world.joined(server)
    world.kill_scheduler()
    assert all(map(is_reset, old))
    with world.guest.socket() as waiting:
        waiting.setblocking(False)
        waiting.connect_ex(("10.77.0.2", 80))
        world.start_scheduler()
        world.allow("10.77.0.2/32:80")
        connected = select.poll()
        connected.register(waiting, select.POLLOUT)
        assert connected.poll(20_000)
        assert waiting.getpeername() == ("10.77.0.2", 80)


def test_connections_outlast_an_orderly_restart_if_they_are_still_allowed(world, server):
    world.allow("*.cdn.lab.test:80", "10.77.0.3/32:80")
    world.resolve("a.cdn.lab.test")
    (near, far), cut = world.joined(server, PUBLIC), world.joined(server, "10.77.0.3")
    near.shutdown(socket.SHUT_WR)
    content = random.Random(1).randbytes(16 * 2**20)
    threading.Thread(target=far.sendall, args=(content,)).start()
    with near.makefile("rb") as received:
        start = received.read(2**20)
        world.restart_scheduler()
        world.allow("*.cdn.lab.test:80")
        assert start + received.read(len(content) - len(start)) == content
        far.close()
        assert received.read() == b""
    assert all(map(is_reset, cut))


def test_the_host_knows_which_connections_await_a_reply_also_after_a_restart(world, server):
    world.allow("10.77.0.2/32:80")
    answered, open_request = world.joined(server), world.joined(server)
    assert world.awaiting() == 2
    answered[1].sendall(b"!")
    assert (answered[0].recv(1), world.awaiting()) == (b"!", 1)
    world.restart_scheduler()
    world.allow("10.77.0.2/32:80")
    assert world.awaiting() == 1
    open_request[1].close()
    assert (open_request[0].recv(1), world.awaiting()) == (b"", 0)


def test_a_late_copy_of_a_syn_does_not_disturb_its_connection(world, server):
    world.allow("10.77.0.2/32:80")
    with (
        world.vm.socket(socket.AF_PACKET, socket.SOCK_DGRAM) as seen,
        world.guest.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_RAW) as again,
    ):
        seen.bind((layout.TAP, 3))
        near, far = world.joined(server)
        while not (syn := Syn.parse(seen.recv(2048))) or syn.ends[0] != near.getsockname()[1]:
            pass
        again.sendto(syn.packet, ("10.77.0.2", 0))
    world.joined(server)  # whose SYN is behind the copy
    near.sendall(b"!")
    assert far.recv(1) == b"!"


def test_connections_are_bounded_and_all_given_back(world, server):
    before = world.descriptors()
    world.allow("10.77.0.2/32:80")
    pairs = [world.joined(server) for _ in range(proxy.MAX_CONNECTIONS)]
    assert not world.reaches("10.77.0.2", 80)
    for sock in pairs[0]:
        sock.close()
    eventually(lambda: world.reaches("10.77.0.2", 80))
    world.allow()
    assert world.descriptors() == before


def test_malformed_and_endless_queries_leave_the_resolver_working(world, server):
    world.allow("*.cdn.lab.test:80")
    chance = random.Random(0)
    with world.guest.socket(socket.AF_INET, socket.SOCK_DGRAM) as udp:
        for number in range(3000):
            query = dnslib.DNSRecord.question(f"n{number}.cdn.lab.test").pack()
            query[chance.randrange(len(query))] = chance.randrange(256)
            udp.sendto(query, (layout.HOST_ADDRESS, 53))
        udp.settimeout(0.5)
        with contextlib.suppress(TimeoutError):
            while udp.recv(512):
                pass
    assert world.resolve("a.cdn.lab.test") == {PUBLIC}


def test_a_guest_cannot_grow_the_hosts_table_of_neighbours(world):
    before = world.vm.sh("ip neighbour")
    world.guest.sh(
        "ip address add 10.77.8.8/32 dev eth0; "
        f"busybox arping -c 1 -w 1 -I eth0 -s 10.77.8.8 {layout.HOST_ADDRESS} || true; "
        "ip address del 10.77.8.8/32 dev eth0"
    )
    assert world.vm.sh("ip neighbour") == before and before.count("PERMANENT") == 3


def test_flushing_every_ruleset_opens_nothing(world, server):
    world.allow("10.77.0.2/32:80")
    world.host.sh("nft flush ruleset")
    assert world.reaches("10.77.0.2", 80) and not world.reaches("10.77.0.3", 80)
    world.vm.sh("nft flush ruleset")
    try:
        assert not any(world.reaches(a, 80) for a in ("10.77.0.1", "10.77.0.3", "fd77::3"))
    finally:
        world.vm.sh(f"nft -f {world.directory}/rules")
