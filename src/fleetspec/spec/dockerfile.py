"""Finds the images that a Dockerfile starts from, so that the lock can pin them.

The build engine reads everything else. Libraries that parse Dockerfiles in Python take a line
such as `from x import y` in a here-document for an instruction.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from fleetspec.spec.problems import Position, Problem, SpecError, shown
from fleetspec.spec.text import UNDECODED

_ESCAPE = re.compile(r"\A(?:#\s*\w+\s*=.*\n)*?#\s*escape\s*=\s*([\\`])", re.IGNORECASE)
_HERE_DOCUMENT = re.compile(r"""(?<!\S)\d*<<(-?)(["']?)([^\s<>"']+)\2(?!\S)|"[^"\n]*"|'[^'\n]*'""")
_FROM = re.compile(r"\s*FROM(?:\s+--\S+)*\s+(\S+)(?:\s+AS\s+(\S+))?", re.IGNORECASE)
_FLAGS = re.compile(r"\s*(?:COPY|RUN)((?:\s+--\S+)*)", re.IGNORECASE)
_FROM_FLAG = re.compile(r"(?:\s--from=|[=,]from=)([^\s,]+)")
_ASSIGNMENT = re.compile(r"""(\w+)(?:=("[^"]*"|'[^']*'|\S*))?""")
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?([-+])([^{}]*))?\})")
_REFERENCE = r"[A-Za-z0-9][A-Za-z0-9._:/-]{0,511}(?:@sha256:[0-9a-f]{64})?"
_PLATFORM = {"PLATFORM": "linux/amd64", "OS": "linux", "ARCH": "amd64"}
_PREDEFINED = {side + name: v for side in ("TARGET", "BUILD") for name, v in _PLATFORM.items()}


@dataclass(frozen=True)
class Base:
    reference: str  # with its variables filled in
    start: int  # where it is written in the text
    end: int


@dataclass(frozen=True)
class Dockerfile:
    name: str
    text: str
    bases: tuple[Base, ...]
    stages: tuple[str, ...]  # the named ones
    args: frozenset[str]  # those that it declares
    exposed: tuple[int, ...]  # the TCP ports that its last stage names

    def with_bases(self, replacements: Mapping[str, str]) -> str:
        """Return the text with other references for its base images."""
        text = self.text
        for base in reversed(self.bases):
            text = text[: base.start] + replacements[base.reference] + text[base.end :]
        return text


def parse(text: str, file: Path, args: Mapping[str, str]) -> Dockerfile:
    values, declared = dict(_PREDEFINED), set[str]()
    stages: list[str] = []
    bases: list[Base] = []
    exposed: list[int] = []
    has_begun = False

    def refusal(offset: int, message: str) -> SpecError:
        return SpecError([Problem(Position(str(file), text.count("\n", 0, offset) + 1), message)])

    def note(written: re.Match[str], offset: int) -> None:
        reference = _expanded(written[1].strip("\"'"), values)
        if reference.lower() in (*stages, "scratch") or reference.isdigit():
            return
        if not re.fullmatch(_REFERENCE, reference):
            message = f"{shown(reference)} is no image reference; write REGISTRY/NAME:TAG"
            if "$" in written[1]:
                message += ", or give its variable in `build.args` or in an ARG before any FROM"
            raise refusal(offset, message)
        bases.append(Base(reference, offset + written.start(1), offset + written.end(1)))

    for offset, line in _instructions(text):
        if UNDECODED in line:
            raise refusal(offset, "this instruction is not UTF-8; save the file in that encoding")
        keyword, *rest = line.split(None, 1)
        if keyword.upper() == "ARG":
            for name, default in _ASSIGNMENT.findall("".join(rest)):
                declared.add(name)
                if not has_begun and (name in args or default):
                    values[name] = args.get(name, _expanded(default.strip("\"'"), values))
        elif keyword.upper() == "EXPOSE":
            exposed += map(int, re.findall(r"\s(\d{1,5})(?:/tcp)?(?!\S)", line, re.IGNORECASE))
        elif stage := _FROM.match(line):
            note(stage, offset)
            has_begun, exposed = True, []
            stages += [stage[2].lower()] if stage[2] else []
        elif flags := _FLAGS.match(line):
            for flag in _FROM_FLAG.finditer(line, flags.start(1), flags.end(1)):
                note(flag, offset)
    if not has_begun:
        message = "the Dockerfile has no FROM; start it with one, such as FROM python:3.13-slim"
        raise refusal(0, message)
    # A COPY may name a stage that comes later.
    used = tuple(b for b in bases if b.reference.lower() not in stages or _starts_stage(text, b))
    return Dockerfile(file.name, text, used, tuple(stages), frozenset(declared), tuple(exposed))


def _starts_stage(text: str, base: Base) -> bool:
    return text[base.start - 1] != "="


def _instructions(text: str) -> Iterator[tuple[int, str]]:
    """Yield each instruction with its offset. Spaces replace its comments and line breaks."""
    escape = found[1] if (found := _ESCAPE.match(text)) else "\\"
    lines, offset = iter(text.split("\n")), 0
    start, instruction = 0, ""
    for line in lines:
        start, offset = start if instruction else offset, offset + len(line) + 1
        if not line.strip() or line.lstrip().startswith("#"):
            instruction += " " * (len(line) + 1) if instruction else ""
        elif line.rstrip().endswith(escape):
            instruction += line.rstrip()[:-1].ljust(len(line) + 1)
        else:
            instruction += line
            if instruction.strip():
                yield start, instruction
            for strips_tabs, _, end in _HERE_DOCUMENT.findall(instruction):
                for inner in lines if end else ():
                    offset += len(inner) + 1
                    if (inner.lstrip("\t") if strips_tabs else inner) == end:
                        break
            instruction = ""
    if instruction.strip():
        yield start, instruction


def _expanded(word: str, values: Mapping[str, str]) -> str:
    def value(variable: re.Match[str]) -> str:
        given = values.get(variable[1] or variable[2], "")
        if variable[3] == "+":
            return given and _expanded(variable[4], values)
        return given or _expanded(variable[4] or "", values)

    return _VARIABLE.sub(value, word)
