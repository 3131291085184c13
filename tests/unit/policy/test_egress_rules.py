"""What a rule allows, and the parsers that a guest's packets reach."""

import asyncio
import contextlib
import ipaddress
import select
import socket
import struct
import time

import dnslib
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetspec.contract import layout
from fleetspec.contract.host import Limits
from fleetspec.contract.probe import PROBE_BOOT
from fleetspec.policy import egress
from fleetspec.render.templates import Templates
from fleetspec.scheduler.network import poller, tls
from fleetspec.scheduler.network.names import Query, reachable
from fleetspec.scheduler.network.syn import Syn
from tests.support.hellos import client_hello

address = ipaddress.ip_address
LABELS = st.lists(st.from_regex(r"[a-z0-9]{1,8}", fullmatch=True), min_size=1, max_size=4)


@pytest.mark.parametrize(
    "text",
    [
        *("0.0.0.0", "127.9.9.9", "169.254.169.254", "224.0.0.1", "255.255.255.255"),
        *("::", "::1", "fe80::1", "ff02::1", "fd00:ec2::254", "100.100.100.200"),
        *("::ffff:169.254.169.254", "::ffff:10.0.0.1", "::10.0.0.1", "64:ff9b::169.254.169.254"),
        *(layout.HOST_ADDRESS, layout.GUEST_ADDRESS, layout.GUEST_ADDRESS6),
    ],
)
def test_some_addresses_are_never_dialled(text):
    assert egress.forbidden(address(text))
    assert not reachable(address(text))


@pytest.mark.parametrize("text", ["10.0.0.1", "169.255.0.1", "fd77::1", "64:ff9b::10.0.0.1"])
def test_the_others_are_left_to_the_rules(text):
    assert egress.forbidden(address(text)) is None


@given(st.ip_addresses(), st.integers(0, 32), st.ip_addresses(), st.integers(1, 3))
def test_a_network_allows_its_own_addresses_on_its_own_port(base, prefix, asked, port):
    network = ipaddress.ip_network((base, prefix), strict=False)
    allowed = egress.Allowed([f"[{network}]:2" if base.version == 6 else f"{network}:2"])
    spare = base.max_prefixlen - prefix
    inside = asked.version == base.version and int(asked) >> spare == int(base) >> spare
    undeclared = allowed.judge(asked, port, [], {}.get).denial == "it is not in its `egress`"
    assert undeclared != (inside and port == 2)
    assert egress.is_private(base) or not allowed.judge(base, 2, [], {}.get).denial


@given(LABELS)
def test_a_wildcard_matches_whole_labels(labels):
    allowed, front = egress.Allowed(["*.CDN.example.:443", "api.example:80"]), ".".join(labels)
    assert allowed.name(f"{front}.cdn.example", 443)
    assert not allowed.name(f"{front}.cdn.example", 80)
    others = (f"{front}cdn.example", f"a.cdn.example.{front}", f"{front}.api.example")
    assert not any(map(allowed.name, (*others, "cdn.example")))


def test_the_rendered_rules_show_what_is_declared_and_what_is_always_denied():
    files = Templates("1.16.2").vm_files(PROBE_BOOT, ("*.cdn.example:443",), Limits())
    assert b"\n#   *.cdn.example:443\n" in files[layout.NETWORK_FILE]
    assert b"169.254.0.0/16, fe80::/10 (link-local)" in files[layout.NETWORK_FILE]


@given(st.binary(max_size=80))
def test_any_datagram_is_answered_or_dropped(tail):
    with contextlib.suppress(ValueError):
        query = Query(struct.pack("!6H", 7, 0x100, 1, 0, 0, 0) + tail)
        assert dnslib.DNSRecord.parse(query.answer([])).header.id == 7


@pytest.mark.parametrize(
    "name", [b"\x05a.b.c\x00", b"\x03a\x00b\x00", b"\x01\xff\x00", b"\xc0\x0c", b"\x01a\xc0\x0c"]
)
def test_a_query_for_what_is_no_host_name_is_dropped(name):
    with pytest.raises(ValueError, match="not a"):
        Query(struct.pack("!6H", 7, 0x100, 1, 0, 0, 0) + name + b"\0\1\0\1")


def test_the_longest_answer_needs_no_tcp():
    name = ".".join(["a" * 63] * 3 + ["b" * 61])
    query = Query(dnslib.DNSRecord.question(name, "AAAA").pack())
    answer = query.answer([address("10.0.0.1"), *(address(f"fd77::{n}") for n in range(99))])
    assert len(answer) <= 512 and len(dnslib.DNSRecord.parse(answer).rr) == 8


@given(st.ip_addresses(), st.binary(min_size=20, max_size=61), st.integers(0, 99))
def test_a_syn_gets_a_right_checksum_and_a_cut_one_is_dropped(target, segment, cut):
    both = bytes(len(target.packed)) + target.packed
    if target.version == 4:
        head = struct.pack("!BxH5xB2x", 0x45, 20 + len(segment), 6) + both
    else:
        head = struct.pack("!B3xHBx", 0x60, len(segment), 6) + both
    syn = Syn.parse(head + segment)
    assert syn.ends == (int.from_bytes(segment[:2]), target, int.from_bytes(segment[2:4]))
    covered = both + struct.pack("!HH", 6, len(segment)) + syn.packet[len(head) :] + b"\0"
    assert sum(struct.unpack_from(f"!{len(covered) // 2}H", covered)) % 0xFFFF == 0
    assert Syn.parse((head + segment)[: -1 - cut]) is None


def test_a_socket_that_is_always_ready_gets_only_its_share_of_the_time():
    turns = []

    def burn(_):
        until = time.thread_time() + 0.005
        while time.thread_time() < until:
            pass
        turns.append(time.monotonic())

    async def serve():
        with contextlib.closing(poller.Poller()) as sockets, socket.socket() as idle:
            sockets.watch(idle, select.EPOLLOUT, burn)
            while len(turns) < 40:
                await asyncio.sleep(0.01)

    asyncio.run(serve())
    free = 12  # the burst, and the turns at either end
    assert turns[39] - turns[0] >= (40 - free) * 0.005 / poller.SHARE


@pytest.mark.parametrize(
    ("rule", "closed"),
    [
        ("0.0.0.0/0:443", ", ".join([*egress.PRIVATE[:4], "the host 198.51.100.7"])),
        ("[::/0]:443", "fc00::/7, fec0::/10, 64:ff9b:1::/48"),
        ("[64:ff9b::a00:0/103]:443", "10.0.0.0/8"),
        ("10.0.0.0/7:22", "10.0.0.0/8"),
        ("198.51.100.0/24:22", "the host 198.51.100.7"),
        ("*.cdn.example:443", "names that resolve to a private address or to a fleet's host"),
        *((rule, None) for rule in ("10.0.0.0/8:22", "[fd77::/64]:22", "198.51.100.7/32:22")),
        *((rule, None) for rule in ("203.0.113.0/24:22", "db.example:5432")),
    ],
)
def test_a_wide_rule_is_told_what_it_does_not_open(rule, closed):
    assert egress.narrowing(rule, ["198.51.100.7", "10.0.0.7", "beta.example"]) == closed


WIDE = ["0.0.0.0/0:443", "[::/0]:443", "*.example:443"]
RESOLVED = {"beta.example": [address("198.51.100.8")], "mcp.example": [address("203.0.113.9")]}


def denial(rules, text, names=(), services=(), port=443):
    allowed = egress.Allowed(rules, services, ["198.51.100.7", "Beta.example"])
    return allowed.judge(address(text), port, list(names), RESOLVED.get).denial


@pytest.mark.parametrize(
    "text",
    [
        *("10.0.0.1", "172.31.0.1", "192.168.0.1", "100.64.0.1", "fd77::1", "64:ff9b::a00:1"),
        *("198.51.100.7", "198.51.100.8", "64:ff9b::198.51.100.7"),
    ],
)
def test_private_addresses_and_the_fleets_hosts_need_a_rule_that_means_them(text):
    assert "a wide rule opens no" in denial(WIDE, text, ["a.example"])
    assert not denial(["a.example:443"], text, ["a.example"])
    assert not denial([f"[{text}]:443" if ":" in text else f"{text}:443"], text)
    assert not denial(WIDE, "198.51.100.9") and not denial(["10.0.0.0/8:443"], "10.0.0.1")


@pytest.mark.parametrize(
    "url", ["https://MCP.example./v1", "https://203.0.113.9", "http://mcp.example:443"]
)
def test_no_wider_rule_opens_a_service(url):
    rules = [*WIDE, "203.0.113.9:443", "203.0.113.9:22"]
    for text in ("203.0.113.9", "64:ff9b::203.0.113.9"):
        assert "through the gateway" in denial(rules, text, ["mcp.example", "a.example"], [url])
    assert not denial(rules, "203.0.113.9", [], [url], port=22)


def test_a_wildcard_opens_no_service_or_host_at_an_address_that_only_the_guest_was_given():
    services = ["https://mcp.example"]
    assert "through the gateway" in denial(WIDE, "203.0.113.77", ["mcp.example"], services)
    assert "fleet's hosts" in denial(WIDE, "203.0.113.77", ["beta.example"], services)
    assert not denial(WIDE, "203.0.113.77", ["a.example"], services)


def test_a_service_that_cannot_be_resolved_closes_the_wide_rules_on_its_port():
    services = ["https://lost.example"]
    assert "cannot resolve lost.example" in denial(WIDE, "203.0.113.1", ["a.example"], services)
    assert not denial(["a.example:443"], "203.0.113.1", ["a.example"], services)


@pytest.mark.parametrize("record_bytes", [1, 3, 100, 2**14])
def test_a_hello_gives_its_name_only_once_it_is_whole(record_bytes):
    hello = client_hello("API.example", record_bytes)
    assert tls.server_name(hello) == tls.server_name(hello + b"early data") == "api.example"
    assert {tls.server_name(hello[:cut]) for cut in range(0, len(hello), 13)} == {None}


def hello_with(*names):
    def vector(content, length_bytes=2):
        return len(content).to_bytes(length_bytes) + content

    lists = (b"".join(b"\0" + vector(name) for name in listed) for listed in names)
    extensions = vector(b"".join(bytes(2) + vector(vector(listed)) for listed in lists))
    return b"\x16\3\1" + vector(b"\1" + vector(bytes(38) + extensions, 3))


@pytest.mark.parametrize(
    ("stream", "why"),
    [
        (client_hello(None), "names no server"),
        (b"G", "did not begin"),
        (b"\x16\3\1\0\4\2\0\0\0", "did not begin"),
        (b"\x16\3\1\0\1\1\x17", "did not begin"),
        (b"\x16\3\1\0\4\1\0\0\0", "malformed"),
        (b"\x16\3\1\0\0" * 7000, "longer than"),
        (hello_with([b"a.example"], [b"b.example"]), "exactly one"),
        (hello_with([b"a.example", b"b.example"]), "exactly one"),
        (hello_with([b"b.example\0.a.example"]), "exactly one"),
    ],
    ids=range(9),
)
def test_a_stream_without_one_plain_name_is_refused(stream, why):
    assert tls.server_name(hello_with([b"a.example."])) == "a.example"
    with pytest.raises(ValueError, match=why):
        tls.server_name(stream)


@given(st.integers(0, 60), st.binary(min_size=1, max_size=3))
def test_a_damaged_hello_is_read_or_refused(at, damage):
    hello = bytearray(hello_with([b"a.example"]))
    hello[at : at + len(damage)] = damage
    with contextlib.suppress(ValueError):
        assert (tls.server_name(bytes(hello)) or "").isascii()
