"""The first packet of a guest's connection, which the proxy keeps while it dials the server."""

import ipaddress
import socket
import struct
from typing import NamedTuple, Self

from fleetspec.policy.egress import Address

_TCP_HEADER = 20
_CHECKSUM = slice(16, 18)


class Ends(NamedTuple):
    guest_port: int
    address: Address
    port: int


class Syn(NamedTuple):
    ends: Ends
    packet: bytes
    sequence: bytes  # the same when the guest repeats it

    @classmethod
    def parse(cls, packet: bytes) -> Self | None:
        """Return None unless the packet is whole, with TCP right after a plain IP header."""
        if len(packet) >= 20 + _TCP_HEADER and packet[0] == 0x45:
            start, addresses, protocol = 20, packet[12:20], packet[9]
            length = int.from_bytes(packet[2:4])
        elif len(packet) >= 40 + _TCP_HEADER and packet[0] >> 4 == 6:
            start, addresses, protocol = 40, packet[8:40], packet[6]
            length = start + int.from_bytes(packet[4:6])
        else:
            return None
        if protocol != socket.IPPROTO_TCP or length != len(packet):
            return None
        # The guest leaves the checksum to its network card.
        segment = bytearray(packet[start:])
        segment[_CHECKSUM] = bytes(2)
        covered = addresses + struct.pack("!HH", protocol, len(segment)) + segment
        total = int.from_bytes(covered + bytes(len(covered) % 2))
        segment[_CHECKSUM] = (-total % 0xFFFF).to_bytes(2)
        guest_port, port = struct.unpack_from("!HH", segment)
        address = ipaddress.ip_address(addresses[len(addresses) // 2 :])
        return cls(Ends(guest_port, address, port), packet[:start] + segment, bytes(segment[4:8]))
