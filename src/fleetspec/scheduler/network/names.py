"""A guest's DNS. The host resolves only allowed names, and remembers the answers that it gave."""

import asyncio
import functools
import ipaddress
import re
import socket
import struct
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import dnslib  # type: ignore[import-untyped]

from fleetspec.policy import egress
from fleetspec.policy.egress import Address
from fleetspec.scheduler.network import netlink
from fleetspec.scheduler.system.recency import remember

MAX_REMEMBERED = 1024  # names, and addresses of names

_REMEMBER_SECONDS = 3600
_CACHE_SECONDS = 10
# A guest's clock stands still while it sleeps, and what it was told is forgotten meanwhile.
_TTL = 1
_LOOKUPS_AT_ONCE = 4
# So many fit in 512 bytes after the longest name, so no resolver has to turn to TCP.
_MAX_RECORDS = 8
_LABEL = re.compile(rb"[A-Za-z0-9_-]{1,63}")
_RECORDS = {dnslib.QTYPE.A: (4, dnslib.A), dnslib.QTYPE.AAAA: (6, dnslib.AAAA)}


class Query:
    """A DNS query. Anything but one plain question raises ValueError."""

    def __init__(self, datagram: bytes) -> None:
        buffer = dnslib.DNSBuffer(datagram)
        try:
            self._header = dnslib.DNSHeader.parse(buffer)
            self._question = dnslib.DNSQuestion.parse(buffer)
            labels = self._question.qname.label
        except (dnslib.DNSError, dnslib.DNSLabelError, struct.error, RecursionError) as error:
            raise ValueError("not a DNS query") from error
        if self._header.qr or self._header.opcode or self._header.q != 1:
            raise ValueError("not one question")
        name = b".".join(labels)
        if len(name) > 253 or not all(_LABEL.fullmatch(label) for label in labels):
            raise ValueError("not a host name")
        self.name: str = name.decode().lower()

    def answer(self, addresses: list[Address] | None) -> bytes:
        """Encode the reply. An empty list means no such name, and None a failed lookup."""
        code = "SERVFAIL" if addresses is None else "NOERROR" if addresses else "NXDOMAIN"
        header = dnslib.DNSHeader(id=self._header.id, bitmap=0, qr=1, ra=1, rd=self._header.rd)
        header.rcode = getattr(dnslib.RCODE, code)
        reply, kind = dnslib.DNSRecord(header, q=self._question), self._question.qtype
        if kind in _RECORDS:
            version, record = _RECORDS[kind]
            for address in [a for a in addresses or () if a.version == version][:_MAX_RECORDS]:
                data = record(tuple(address.packed))
                reply.add_answer(dnslib.RR(self._question.qname, kind, ttl=_TTL, rdata=data))
        return bytes(reply.pack())


class Names:
    def __init__(self, spawn: Callable[..., asyncio.Task[list[Address] | None]]) -> None:
        self._spawn = spawn
        self._turn = asyncio.Semaphore(_LOOKUPS_AT_ONCE)
        self._cache = OrderedDict[str, tuple[float, asyncio.Task[list[Address] | None]]]()
        self._told = OrderedDict[tuple[Address, str], float]()

    async def look_up(self, name: str) -> list[Address] | None:
        """Return the name's addresses that are not always denied, or None if the resolver fails."""
        asked, lookup = self._cache.get(name, (0.0, None))
        if lookup is None or (lookup.done() and time.monotonic() - asked > _CACHE_SECONDS):
            lookup = self._spawn(self._resolve(name))
            remember(self._cache, name, (time.monotonic(), lookup), MAX_REMEMBERED)
        return await asyncio.shield(lookup)

    def of(self, address: Address) -> list[str]:
        since = time.monotonic() - _REMEMBER_SECONDS
        return [name for (known, name), at in self._told.items() if at > since and known == address]

    async def _resolve(self, name: str) -> list[Address] | None:
        async with self._turn:
            found = await asyncio.get_running_loop().run_in_executor(threads(), ask_host, name)
        for address in found or ():
            remember(self._told, (address, name), time.monotonic(), MAX_REMEMBERED)
        if found is None:
            self._cache.pop(name, None)
        return found


def reachable(address: Address) -> bool:
    return not egress.forbidden(address) and netlink.leads_away(address)


def ask_host(name: str) -> list[Address] | None:
    try:
        found = socket.getaddrinfo(name.encode(), None, type=socket.SOCK_STREAM)
        addresses = dict.fromkeys(ipaddress.ip_address(entry[4][0]) for entry in found)
        return [address for address in addresses if reachable(address)]
    except OSError as error:
        return [] if error.errno in (socket.EAI_NONAME, socket.EAI_NODATA) else None


@functools.cache
def threads() -> ThreadPoolExecutor:
    """Lookups have their own threads, so that a slow name server delays no wake."""
    return ThreadPoolExecutor(64, "lookup")
