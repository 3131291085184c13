"""Reads a workspace's call as the steps that rules match: simple commands, and written paths.

This reads what is plainly written. It does not run a shell, so it cannot see through variables,
aliases or scripts.
"""

import posixpath
import re
import shlex
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

MAX_STEPS = 1000

_MOST_CHARACTERS = 2**16
_MOST_NESTING = 4
_SHELLS = ("sh", "bash", "dash", "ash", "zsh", "ksh")
_OPERATORS = "();<>|&\n`"
_KEYWORDS = ("if", "then", "elif", "else", "fi", "do", "done", "while", "until", "!", "{", "}")
_HARMLESS_TARGETS = re.compile(r"/dev/(null|stdout|stderr)|[0-9]+|-")
# Quotes and escapes are kept in a word, so that a quoted `;` is not taken for an operator.
_TOKEN = re.compile(
    r"""(?P<space>[ \t]+|\\\n|\#[^\n]*)|(?P<operator>&>>?|[0-9]*[<>]+[&|]?|\$\(|[();|&\n`])"""
    r"""|(?P<word>(?:'[^']*'|"(?:[^"\\]|\\.)*"|\\.|\$(?!\()|[^\s();<>|&`'"\\$])+)|(?P<other>.)""",
    re.DOTALL,
)


class Step(NamedTuple):
    words: tuple[str, ...] = ()  # of a simple command
    path: str | None = None  # or else a path that is written
    is_tree: bool = False  # All below the path changes too.
    is_in_argument: bool = False  # A program may or may not run such text.


class _Arguments(msgspec.Struct):
    command: list[str] = []
    cwd: str = "/"
    paths: list[str] = []


def steps(operation: str, arguments: bytes) -> list[Step]:
    """Raise ValueError if the call cannot be read."""
    given = msgspec.json.decode(arguments, type=_Arguments)
    if operation != "run":
        found = [Step(path=path, is_tree=operation != "write") for path in given.paths]
    elif sum(map(len, given.command)) > _MOST_CHARACTERS:
        raise ValueError("its command is too long")
    elif (script := _script_of(given.command)) is None:
        found = list(_of_command(given.command, given.cwd, 0))
    else:
        found = list(_of_script(script, given.cwd, 0))
    if len(found) > MAX_STEPS:
        raise ValueError(f"it has over {MAX_STEPS} steps")
    return found if any(not each.is_in_argument for each in found) else [*found, Step(("",))]


def spellings(step: Step) -> Iterator[str]:
    """Yield what the command is behind a prefix such as `sudo`, or without its directory."""
    for index, word in enumerate(step.words[:MAX_STEPS]):
        yield " ".join([posixpath.basename(word), *step.words[index + 1 :]])
        yield " ".join(step.words[index:])


def _script_of(command: list[str]) -> str | None:
    """Return the script of `bash -l -c SCRIPT` and the like."""
    if len(command) < 3 or re.sub(r"\A(/usr)?/bin/", "", command[0]) not in _SHELLS:
        return None
    options = " ".join(command[1:-1])
    return command[-1] if re.fullmatch(r"(-[elux]+ )*-[elux]*c", options) else None


def _of_script(script: str, cwd: str, depth: int) -> Iterator[Step]:
    words, redirection = list[str](), ""
    for token in _TOKEN.finditer(f"{script}\n"):
        text = token[0]
        if token.lastgroup == "other":  # An odd quote, as in a here-document, hides nothing.
            yield Step((text,))
        elif token.lastgroup == "word":
            word = "".join(shlex.split(text.replace("\\\n", "")))
            if ">" in redirection and not _HARMLESS_TARGETS.fullmatch(word):
                yield Step(path=posixpath.normpath(re.sub("/+", "/", posixpath.join(cwd, word))))
            if redirection:
                yield from _in_arguments([word], cwd, depth)
            elif words or word not in _KEYWORDS:
                words.append(word)
            redirection = ""
        elif token.lastgroup == "operator" and ("<" in text or ">" in text):
            redirection = text
        elif token.lastgroup == "operator":
            yield from _of_command(words, cwd, depth) if words else ()
            if words[:1] == ["cd"] and len(words) == 2:
                cwd = posixpath.join(cwd, words[1])
            words, redirection = [], ""


def _of_command(words: list[str], cwd: str, depth: int) -> Iterator[Step]:
    yield Step(tuple(words))
    yield from _in_arguments(words, cwd, depth)


def _in_arguments(words: list[str], cwd: str, depth: int) -> Iterator[Step]:
    """Read each argument that could be a script. A substitution in it surely runs."""
    for word in words:
        if re.search(f"[ {re.escape(_OPERATORS)}]", word):
            if depth >= _MOST_NESTING:
                raise ValueError("its quotes nest too deep")
            for step in _of_script(word, cwd, depth + 1):
                yield step._replace(is_in_argument=True)
            for inner in re.finditer(r"\$\(([^)]*)|`([^`]*)`?", word):
                yield from _of_script(inner[1] or inner[2] or "", cwd, depth + 1)
