"""Limits how fast each client can call, and how fast each address can try new tokens.

A delay would not do, since a guesser need not wait for it. So a token over the limit is not
checked at all. Tokens that the address has shown before are no guesses, and are always checked.
That keeps valid callers working when they share a proxy's address with a guesser.
"""

import functools
import ipaddress
import mmap
import time
from collections.abc import Callable, Hashable
from typing import TypeVar

from fleetspec.contract.access import Access
from fleetspec.relay.rejections import Rejection

FREE_GUESSES = 20
SECONDS_PER_GUESS = 1.0
MINTED_RATE = 50
SLOTS = 2**18

_IPV6_PREFIX_BYTES = 8  # One machine can use every address of a /64.

_Result = TypeVar("_Result")


class _SharedTable:
    """Numbers that forked processes share. A key displaces any other that hashes to its slot.

    There is no lock, so two workers that count at the same instant may count one.
    """

    def __init__(self) -> None:
        self._hashes = memoryview(mmap.mmap(-1, 8 * SLOTS)).cast("q")
        self._values = memoryview(mmap.mmap(-1, 8 * SLOTS)).cast("d")

    def __getitem__(self, key: Hashable) -> float:
        slot = (hashed := hash(key)) % SLOTS
        return self._values[slot] if self._hashes[slot] == hashed else 0.0

    def __setitem__(self, key: Hashable, value: float) -> None:
        slot = (hashed := hash(key)) % SLOTS
        self._hashes[slot], self._values[slot] = hashed, value


class Throttle:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        # A time is when the guesses or the calls so far will have been made up for. Strangers
        # write only to the first two tables, so they displace nothing of valid callers.
        self._guesses, self._wrong = _SharedTable(), _SharedTable()
        self._valid, self._calls = _SharedTable(), _SharedTable()

    def attempt(self, remote: str | None, token: str, check: Callable[[str], _Result]) -> _Result:
        """Return `check(token)`, which raises a Rejection if the token is wrong."""
        source = _source(remote)
        pair, now = (source, token), self._clock()
        # An application that repeats a revoked token must not use up its neighbours' guesses.
        is_guess = bool(token) and not (self._valid[pair] or self._wrong[pair])
        if is_guess and self._guesses[source] - now > (FREE_GUESSES - 1) * SECONDS_PER_GUESS:
            raise Rejection("limited", "too many wrong tokens came from this address; try again")
        try:
            result = check(token)
        except Rejection:
            if is_guess:
                self._guesses[source] = max(self._guesses[source], now) + SECONDS_PER_GUESS
                self._wrong[pair] = 1
            raise
        self._valid[pair] = 1
        return result

    def charge(self, access: Access) -> None:
        """Count a request. A second's worth may come at once."""
        if access.instance and "call" in access.permissions:
            # One browser must not use up its back end's rate.
            self._charge(access.instance, MINTED_RATE, "this instance's minted tokens")
        self._charge((access.realm, access.actor), access.rate, "this client")

    def _charge(self, key: Hashable, rate: int, who: str) -> None:
        now = self._clock()
        paid_until = max(self._calls[key], now) + 1 / rate
        if paid_until - now > 1.000001:
            raise Rejection("limited", f"{who} may send {rate} requests a second to a host")
        self._calls[key] = paid_until


@functools.lru_cache(maxsize=4096)
def _source(remote: str | None) -> bytes:
    if not remote:
        return b""
    address = ipaddress.ip_address(remote)
    address = getattr(address, "ipv4_mapped", None) or address
    return address.packed[:_IPV6_PREFIX_BYTES]
