"""Netlink messages for links, routes and logged packets. Running `ip` would slow each wake."""

import ipaddress
import os
import socket
import struct
from collections.abc import Iterator

from fleetspec.policy.egress import Address

NETFILTER = 12
LOOPBACK = 1  # its index in every namespace

_HEADER = struct.Struct("IHHII")
_ERROR = 2
_REQUEST, _ACKNOWLEDGE, _CREATE = 0x1, 0x4, 0x400
_SET_LINK, _NEW_ADDRESS, _NEW_ROUTE, _GET_ROUTE, _NEW_NEIGHBOUR = 19, 20, 24, 26, 28
_LINK_ADDRESS, _LINK_NAME, _LINK_GROUP = 1, 3, 27
_LOCAL_ADDRESS, _DESTINATION, _HARDWARE, _OUTPUT = 2, 1, 2, 4
_UP, _NO_DUPLICATE_CHECK, _PERMANENT = 0x1, 0x2, 0x80
_MAIN_TABLE, _STATIC, _HOST_SCOPE = 254, 4, 254
_UNICAST, _LOCAL = 1, 2
_LOG_PACKET, _LOG_CONFIG = 0x400, 0x401
_LOG_COMMAND, _LOG_MODE, _LOG_PAYLOAD = 1, 2, 9
_LOG_BIND, _LOG_COPY_PACKET = 1, 2


def routing() -> socket.socket:
    """Open a routing socket in the calling thread's namespace."""
    return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)


def family(address: Address) -> socket.AddressFamily:
    return socket.AF_INET if address.version == 4 else socket.AF_INET6


def bring_up(sock: socket.socket, index: int, mac: str | None = None) -> None:
    attributes = {_LINK_ADDRESS: _mac(mac)} if mac else {}
    _ask(sock, _SET_LINK, struct.pack("4xiII", index, _UP, _UP), attributes)


def set_group(sock: socket.socket, link: str, group: int) -> None:
    attributes = {_LINK_NAME: link.encode() + b"\0", _LINK_GROUP: struct.pack("I", group)}
    _ask(sock, _SET_LINK, bytes(16), attributes)


def add_address(sock: socket.socket, index: int, text: str, prefix: int) -> None:
    address = ipaddress.ip_address(text)
    head = struct.pack("BBBxI", family(address), prefix, _NO_DUPLICATE_CHECK, index)
    _ask(sock, _NEW_ADDRESS, head, {_LOCAL_ADDRESS: address.packed}, _CREATE)


def add_neighbour(sock: socket.socket, index: int, text: str, mac: str) -> None:
    address = ipaddress.ip_address(text)
    head = struct.pack("B3xiH2x", family(address), index, _PERMANENT)
    _ask(sock, _NEW_NEIGHBOUR, head, {_DESTINATION: address.packed, _HARDWARE: _mac(mac)}, _CREATE)


def add_route(sock: socket.socket, index: int, text: str) -> None:
    """A route to the loopback interface makes its addresses the namespace's own."""
    network = ipaddress.ip_network(text)
    scope, kind = (_HOST_SCOPE, _LOCAL) if index == LOOPBACK else (0, _UNICAST)
    fields = (family(network[0]), network.prefixlen, _MAIN_TABLE, _STATIC, scope, kind)
    attributes = {_DESTINATION: network[0].packed, _OUTPUT: struct.pack("i", index)}
    _ask(sock, _NEW_ROUTE, struct.pack("BB2xBBBB4x", *fields), attributes, _CREATE)


def leads_away(address: Address) -> bool:
    """Whether the host's current route to the address ends on another machine."""
    head = struct.pack("BB10x", family(address), address.max_prefixlen)
    with routing() as sock:
        try:
            route = _ask(sock, _GET_ROUTE, head, {_DESTINATION: address.packed})
        except OSError:
            return False
    # IPv6 calls a route unicast that merely ends on the loopback interface.
    (output,) = struct.unpack("i", dict(_attributes(route[12:])).get(_OUTPUT, bytes(4)))
    return route[7] == _UNICAST and output != LOOPBACK


def follow_log(sock: socket.socket, group: int) -> None:
    """Subscribe the socket to the packets that nftables logs to a group."""
    attributes = {
        _LOG_COMMAND: bytes([_LOG_BIND]),
        _LOG_MODE: struct.pack("!IBx", 2048, _LOG_COPY_PACKET),
    }
    _ask(sock, _LOG_CONFIG, struct.pack("!2xH", group), attributes)


def logged_packet(message: bytes) -> bytes:
    length, kind, *_ = _HEADER.unpack_from(message)
    attributes = _attributes(message[_HEADER.size + 4 : length]) if kind == _LOG_PACKET else ()
    return dict(attributes).get(_LOG_PAYLOAD, b"")


def _ask(
    sock: socket.socket, kind: int, head: bytes, attributes: dict[int, bytes], flags: int = 0
) -> bytes:
    body = head + b"".join(
        struct.pack("HH", len(value) + 4, key) + value + bytes(-len(value) % 4)
        for key, value in attributes.items()
    )
    flags |= _REQUEST | _ACKNOWLEDGE
    sock.send(_HEADER.pack(_HEADER.size + len(body), kind, flags, 0, 0) + body)
    answer = b""
    # The kernel has answered by the time that `send` returns.
    while _HEADER.unpack_from(message := sock.recv(8192))[1] != _ERROR:
        answer = message[_HEADER.size :]
    if number := -struct.unpack_from("i", message, _HEADER.size)[0]:
        raise OSError(number, os.strerror(number), "netlink")
    return answer


def _attributes(data: bytes) -> Iterator[tuple[int, bytes]]:
    while len(data) >= 4:
        length, key = struct.unpack_from("HH", data)
        yield key, data[4:length]
        data = data[max(4, length + -length % 4) :]


def _mac(text: str) -> bytes:
    return bytes.fromhex(text.replace(":", ""))
