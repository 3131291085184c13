"""Identifies a caller by its token, and mints the tokens that reach one instance."""

import hmac
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from fleetspec.contract import cursors
from fleetspec.contract.access import Access, Minted, token_digest
from fleetspec.relay.rejections import Rejection

MINTED_PREFIX = "fs1."


class _Claims(NamedTuple):
    realm: str
    actor: str
    instance: str
    expires: int
    scope: Minted


@dataclass(slots=True)
class Caller:
    access: Access
    token: str = field(repr=False)


class Tokens:
    """Only digests are compared, so the time that it takes says nothing about any token."""

    def __init__(self, by_digest: Mapping[bytes, Access]) -> None:
        self._by_digest = by_digest
        self._minters = defaultdict[tuple[str, str], list[bytes]](list)
        for digest, access in by_digest.items():
            if access.permissions & {"mint", "workspace"}:
                self._minters[access.realm, access.actor].append(digest)

    def identify(self, token: str) -> Caller:
        if access := self.access_of(token):
            return Caller(access, token)
        raise Rejection("unauthorized", detail="no token, or an unknown or expired one")

    def access_of(self, token: str) -> Access | None:
        return self._by_digest.get(digest_of(token)) or self._of_minted(token)

    def _of_minted(self, token: str) -> Access | None:
        claims, _, signature = token.removeprefix(MINTED_PREFIX).partition(".")
        if not (token.startswith(MINTED_PREFIX) and token.isascii()):
            return None
        try:
            realm, actor, instance, expires, scope = cursors.decode(claims, _Claims)
        except ValueError:
            return None
        needed = "mint" if scope == "call" else "workspace"
        for digest in self._minters.get((realm, actor), ()):
            if needed not in self._by_digest[digest].permissions:
                continue
            if hmac.compare_digest(_sign(digest, claims), signature) and time.time() < expires:
                limits = {"permissions": frozenset({scope}), "instance": instance}
                return replace(self._by_digest[digest], expires=expires, **limits)
        return None


def mint(caller: Caller, instance: str, expires: int, scope: Minted) -> str:
    """The caller's own token signs it, so it works on every host and is revoked with that one."""
    claims = cursors.encode((caller.access.realm, caller.access.actor, instance, expires, scope))
    return f"{MINTED_PREFIX}{claims}.{_sign(digest_of(caller.token), claims)}"


def bearer(authorization: str) -> str:
    scheme, _, token = authorization.partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def digest_of(token: str) -> bytes:
    return token_digest(token.encode(errors="surrogateescape"))


def _sign(digest: bytes, claims: str) -> str:
    return hmac.digest(digest, f"{MINTED_PREFIX}{claims}".encode(), "sha256").hex()
