"""Which keys a host may show, read as OpenSSH reads them."""

import base64
import binascii
import hashlib
import hmac
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class KnownKey:
    kind: str
    blob: bytes
    source: str
    revoked: bool = False


def fingerprint(blob: bytes) -> str:
    return "SHA256:" + base64.b64encode(hashlib.sha256(blob).digest()).decode().rstrip("=")


def entry_name(address: str, port: int) -> str:
    return address if port == 22 else f"[{address}]:{port}"


def parse_key(text: str, source: str, *, revoked: bool = False) -> list[KnownKey]:
    """The key in `TYPE BASE64 [COMMENT]`, or nothing."""
    try:
        kind, encoded, *_ = text.split()
        return [KnownKey(kind, base64.b64decode(encoded, validate=True), source, revoked)]
    except ValueError:
        return []


def look_up(name: str, files: Iterable[Path]) -> list[KnownKey]:
    """Lines that cannot be read are passed over, and so are certificate authorities."""
    found = []
    for path in files:
        try:
            text = path.read_text(encoding="utf-8-sig", errors="replace")
        except OSError:
            continue
        for number, line in enumerate(text.splitlines(), 1):
            fields = line.split()
            revoked = fields[:1] == ["@revoked"]
            if revoked:
                del fields[0]
            if fields and fields[0][0] not in "#@" and _matches(fields[0], name.lower()):
                found += parse_key(" ".join(fields[1:]), f"{path}:{number}", revoked=revoked)
    return found


def _matches(patterns: str, name: str) -> bool:
    if patterns.startswith("|1|"):
        try:
            salt, digest = (base64.b64decode(part) for part in patterns[3:].split("|"))
        except (ValueError, binascii.Error):
            return False
        return hmac.digest(salt, name.encode(), "sha1") == digest
    hits = [each for each in patterns.lower().split(",") if _fits(each.removeprefix("!"), name)]
    return bool(hits) and not any(hit.startswith("!") for hit in hits)


def _fits(pattern: str, name: str) -> bool:
    if "*" not in pattern and "?" not in pattern:
        return pattern == name
    expression = re.escape(pattern).replace(r"\*", ".*").replace(r"\?", ".")
    return re.fullmatch(expression, name) is not None
