"""Keeps a credential from a guest, even when a service echoes it escaped or encoded."""

import base64
import contextlib
import copy
import functools
import html
import json
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

# A shorter value would also match ordinary text.
SHORTEST = 8

_NUMBER = re.compile(rb"-?\d+(\.\d+)?([eE][-+]?\d+)?")
_NUMBER_BYTES = b"0123456789+-.eE"
_NUMBER_RUN = re.compile(rb"[-+.\deE]+")
_LONGEST_NUMBER = 4096


class Mask:
    def __init__(self, credentials: Iterable[str], *, cached: bool = True) -> None:
        """Short-lived credentials are not `cached`, as their large patterns would pile up."""
        self._secrets = frozenset(
            part for value in credentials for part in _parts(value) if len(part) >= SHORTEST
        )
        build = _patterns if cached else _patterns.__wrapped__
        self._patterns = build(self._secrets) if self._secrets else None
        if not cached:
            re.purge()
        self._text, self._numbers = _Text(self._patterns), _Numbers(self._secrets)

    def fresh(self) -> "Mask":
        """Return a mask of the same credentials, for another reply."""
        other = copy.copy(self)
        other._text, other._numbers = _Text(self._patterns), _Numbers(self._secrets)
        return other

    def text(self, value: str) -> str:
        content = _Text(self._patterns).feed(value.encode(errors="replace"), last=True)
        return self._numbers.starred(content).decode()

    def feed(self, piece: bytes) -> bytes:
        """Hold back an ending that the next piece could make a credential of."""
        return self._numbers.feed(self._text.feed(piece, last=False), last=False)

    def rest(self) -> bytes:
        return self._numbers.feed(self._text.feed(b"", last=True), last=True)


class _Text:
    """Replaces each spelling of a secret with stars, unless it is a bare number."""

    def __init__(self, patterns: "_Patterns | None") -> None:
        self._patterns = patterns
        self._held = b""

    def feed(self, piece: bytes, *, last: bool) -> bytes:
        if self._patterns is None:
            return piece
        content, passed, at = self._held + piece, [], 0
        end = len(content) if last else self._patterns.undecided_from(content, 0)
        for match in self._patterns.whole.finditer(content):
            if match.start() >= end:
                break
            passed += [content[at : match.start()], b"*" * len(match[0])]
            if (at := match.end()) > end:
                end = self._patterns.undecided_from(content, at)
        self._held = content[end:]
        return b"".join([*passed, content[at:end]])


class _Numbers:
    """Replaces a JSON number that holds a secret with `null`, as stars would not parse."""

    def __init__(self, secrets: frozenset[str]) -> None:
        numbers = (secret.encode() for secret in secrets if _is_number(secret))
        self._secrets = sorted(numbers, key=len, reverse=True)
        self._held = self._before = b""

    def feed(self, piece: bytes, *, last: bool) -> bytes:
        if not self._secrets:
            return piece
        content = self._held + piece
        end = len(content if last else content.rstrip(_NUMBER_BYTES))
        if len(content) - end > _LONGEST_NUMBER:
            content, end = self.starred(content), len(content) - _LONGEST_NUMBER
        content, self._held = content[:end], content[end:]
        if any(secret in content for secret in self._secrets):
            content = _NUMBER_RUN.sub(self._replacement, content)
        self._before = content.rstrip()[-1:] or self._before
        return content

    def starred(self, content: bytes) -> bytes:
        for secret in self._secrets:
            content = content.replace(secret, b"*" * len(secret))
        return content

    def _replacement(self, run: re.Match[bytes]) -> bytes:
        starred = self.starred(run[0])
        if starred == run[0] or not _NUMBER.fullmatch(run[0]):
            return starred
        at = run.start()
        while at and run.string[at - 1 : at].isspace():
            at -= 1
        before = run.string[at - 1 : at] if at else self._before
        return b"null" if before in (b"", b":", b",", b"[") else starred


class _Patterns(NamedTuple):
    whole: re.Pattern[bytes]
    begun: re.Pattern[bytes]  # a secret that the end of the content cuts short
    longest: int

    def undecided_from(self, content: bytes, start: int) -> int:
        match = self.begun.search(content, max(start, len(content) - self.longest))
        return match.start() if match else len(content)


@functools.lru_cache(maxsize=1024)
def _patterns(secrets: frozenset[str]) -> _Patterns:
    values = {secret for secret in secrets if not _is_number(secret)}
    values.update(encoded for secret in secrets for encoded in _in_base64(secret))
    whole, begun, longest = [], [], 0
    for value in sorted(values, key=len, reverse=True):
        letters = [_spellings(letter) for letter in value]
        whole.append(b"".join(map(_any_of, letters)))
        begun.append(_any_start(letters[0]) + b"".join(map(_any_start_or_end, letters[1:])))
        longest = max(longest, sum(max(map(len, spellings)) for spellings in letters))
    return _Patterns(
        re.compile(b"|".join(whole)), re.compile(rb"(?:%s)\Z" % b"|".join(begun)), longest
    )


def _any_of(options: Iterable[bytes]) -> bytes:
    return b"(?:%s)" % b"|".join(map(re.escape, sorted(options, key=len, reverse=True)))


def _any_start(spellings: set[bytes]) -> bytes:
    starts = {spelling[:end] for spelling in spellings for end in range(1, len(spelling))}
    return rb"(?:%s|%s\Z)" % (_any_of(spellings), _any_of(starts)) if starts else _any_of(spellings)


def _any_start_or_end(spellings: set[bytes]) -> bytes:
    return rb"(?:%s|\Z)" % _any_start(spellings)


def _spellings(letter: str) -> set[bytes]:
    """Match it plain, or escaped as in JSON, URLs or HTML. JSON and URLs are often nested once."""
    if letter.isascii() and letter.isalnum():
        return {letter.encode()}
    found = {letter, json.dumps(letter)[1:-1], html.escape(letter), f"&#{ord(letter)};"}
    found |= {"/": {"\\/"}, " ": {"+"}}.get(letter, set())
    for case in "xX":
        percent = "".join(f"%{byte:02{case}}" for byte in letter.encode())
        found |= {percent, percent.replace("%", "%25")}
        found |= {f"\\u{ord(letter):04{case}}", f"&#x{ord(letter):{case}};"}
    nested = {json.dumps(spelling)[1:-1] for spelling in found}
    found |= nested | {spelling.replace("/", "\\/") for spelling in nested}
    return {spelling.encode() for spelling in found}


def _in_base64(secret: str) -> Iterator[str]:
    """The characters that depend on the secret alone, wherever it starts in the encoded data."""
    for offset in range(3):
        content = bytes(offset) + secret.encode()
        for encode in (base64.b64encode, base64.urlsafe_b64encode):
            yield encode(content).decode()[(offset * 8 + 5) // 6 : len(content) * 8 // 6]


def _parts(credential: str) -> Iterator[str]:
    scheme, _, token = credential.rpartition(" ")
    yield from (credential, token)
    if scheme.lower() == "basic":
        with contextlib.suppress(ValueError):
            user, _, password = base64.b64decode(token).decode().partition(":")
            # Some services take their key as the user's name, with a dummy for a password.
            yield password if len(password) >= SHORTEST else user


def _is_number(secret: str) -> bool:
    return _NUMBER.fullmatch(secret.encode()) is not None
