"""Limits how fast each caller's address can try new tokens.

A delay would not do, since a guesser need not wait for it. So a token over the limit is not
checked at all. Tokens that the address has shown before are no guesses, and are always checked.
That keeps valid callers working when they share a proxy's address with a guesser.
"""

import contextlib
import hashlib
import ipaddress
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from fleetspec.scheduler.ingress.errors import Rejection
from fleetspec.scheduler.system.recency import remember

FREE_GUESSES = 20
SECONDS_PER_GUESS = 1.0
MAX_ADDRESSES = 4096
MAX_VALID_PAIRS = 16384

_WRONG_TOKENS_KEPT = 8
_IPV6_PREFIX_BYTES = 8  # One machine can use every address of a /64.


@dataclass
class _Failures:
    paid_until: float = 0.0  # When the guesses so far will have been made up for.
    # An application that repeats a revoked token must not use up its neighbours' guesses.
    wrong: deque[bytes] = field(default_factory=lambda: deque(maxlen=_WRONG_TOKENS_KEPT))


class Throttle:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._failures: OrderedDict[bytes, _Failures] = OrderedDict()
        self._valid: OrderedDict[tuple[bytes, bytes], None] = OrderedDict()

    @contextlib.contextmanager
    def attempt(self, remote: str | None, credential: str) -> Iterator[None]:
        """The block checks the credential without awaiting, and raises if it is wrong."""
        source, now = _source(remote), self._clock()
        digest = hashlib.sha256(credential.encode(errors="surrogateescape")).digest()
        failures = self._failures.get(source) or _Failures()
        is_guess = bool(credential) and not (
            (source, digest) in self._valid or digest in failures.wrong
        )
        if is_guess and failures.paid_until - now > (FREE_GUESSES - 1) * SECONDS_PER_GUESS:
            raise Rejection("limited", "too many wrong tokens came from this address; try again")
        try:
            yield
        except Exception:
            if is_guess:
                failures.paid_until = max(failures.paid_until, now) + SECONDS_PER_GUESS
                failures.wrong.append(digest)
                remember(self._failures, source, failures, MAX_ADDRESSES)
            raise
        remember(self._valid, (source, digest), None, MAX_VALID_PAIRS)


def _source(remote: str | None) -> bytes:
    if not remote:
        return b""
    address = ipaddress.ip_address(remote)
    address = getattr(address, "ipv4_mapped", None) or address
    return address.packed[:_IPV6_PREFIX_BYTES]
