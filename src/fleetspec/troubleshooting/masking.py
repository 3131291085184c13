"""Masks secrets in texts. It also runs on a host, so it uses the standard library alone.

As a program, it masks a JSON object of texts, from its input to its output, with the secrets in the
directories that its arguments name. So the host's secrets never leave it.
"""

import base64
import contextlib
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from urllib.parse import quote, unquote

MASK = "[secret]"
# A shorter value would match ordinary words and numbers everywhere.
_SHORTEST = 4
_SHORTEST_PART = 8
_URL_PASSWORD = re.compile(r"://[^/:@\s]*:([^/\s]+)@")


def masked(texts: Mapping[str, str], secrets: Iterable[bytes]) -> dict[str, str]:
    found = {spelling for secret in set(secrets) for spelling in _spellings(secret)}
    result = dict(texts)
    for spelling in sorted(found, key=len, reverse=True):
        result = {name: text.replace(spelling, MASK) for name, text in result.items()}
    return result


def _spellings(secret: bytes) -> Iterator[str]:
    """Yield a secret, its lines and a URL's password, as they might be encoded in a log."""
    whole = secret.strip().decode(errors="replace")
    passwords = _URL_PASSWORD.findall(whole)
    lines = (line.strip() for line in whole.splitlines())
    parts = {whole, *passwords, *map(unquote, passwords)}
    parts |= {line for line in lines if len(line) >= _SHORTEST_PART}
    for part in parts:
        if len(part) >= _SHORTEST:
            yield from (part, quote(part, safe=""), repr(part)[1:-1])
            yield from (json.dumps(part, ensure_ascii=ascii)[1:-1] for ascii in (True, False))
            yield base64.b64encode(part.encode()).decode()


def _stored(directories: Iterable[str]) -> Iterator[bytes]:
    for directory, _, names in (entry for top in directories for entry in os.walk(top)):
        for name in names:
            # An apply may retire a release meanwhile.
            with contextlib.suppress(FileNotFoundError), open(f"{directory}/{name}", "rb") as file:
                yield file.read()


if __name__ == "__main__":
    json.dump(masked(json.load(sys.stdin.buffer), _stored(sys.argv[1:])), sys.stdout)
