"""Decodes a file to text, however an editor saved it."""

import io
import json
import re
import stat
import unicodedata
from pathlib import Path

from fleetspec.spec.problems import Position, Problem, SpecError

MAX_FILE_BYTES = 16 * 2**20
UNDECODED = "\ufffd"

_CONFLICT = re.compile(r"^(?:<{7}|>{7})(?: |$)", re.MULTILINE)
# Controls, and what parsers take for a line break or reviewers see in another order.
_UNSEEN = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ufffe\uffff]"
)


def read_text(path: Path, *, allow_conflicts: bool = False) -> str:
    """Bytes that do not decode become UNDECODED, which is harmless in a comment."""
    start = Position(str(path), 1)
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise SpecError([Problem(start, "this is not a regular file; put a file there")])
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        message = f"cannot read it ({error.strerror}); check the path and its permissions"
        raise SpecError([Problem(start, message)]) from None
    if len(data) > MAX_FILE_BYTES:
        message = f"the file is larger than {MAX_FILE_BYTES >> 20}MiB; split it into several"
        raise SpecError([Problem(start, message)])
    return decode(data, str(path), allow_conflicts=allow_conflicts)


def decode(data: bytes, file: str, *, allow_conflicts: bool = False) -> str:
    text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors="replace").read()
    if not allow_conflicts and (found := _CONFLICT.search(text)):
        message = "this is a merge conflict marker; finish the merge and remove the markers"
    elif found := _UNSEEN.search(text):
        message = f"the line holds the invisible {character_name(found[0])}; delete it"
    else:
        return text
    raise SpecError([Problem(Position(file, text.count("\n", 0, found.start()) + 1), message)])


def character_name(character: str) -> str:
    name = unicodedata.name(character, "control character").lower()
    return f"{name} (U+{ord(character):04X})"
