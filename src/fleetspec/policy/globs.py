"""Decides what a rule's glob certainly covers. A looser match can only raise a tier."""

import re
from fnmatch import fnmatchcase

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_READS = frozenset({"read", "get", "list", "search", "find", "fetch", "query"})
# Verbs that are seldom nouns, and the words that join a second verb to the first.
_WRITES = re.compile(
    r"and|or|then|add|append|apply|approve|cancel|clear|create|delete|destroy|drop|edit|erase"
    r"|execute|insert|modify|move|overwrite|pay|publish|purge|put|remove|rename|replace|reset"
    r"|revoke|save|send|set|submit|truncate|update|upload|upsert|wipe|write"
)


def covers_path(glob: str, path: str) -> bool:
    """`*` stays in one segment, and `**` is any number of them."""
    segments = path.split("/")
    if glob in ("*", "**"):
        return True
    reached = {0}  # how many segments the glob's parts so far may have taken
    for part in re.sub(r"(?<=[^/])\*\*\Z", "*/**", glob).split("/"):
        if part == "**":
            reached = set(range(min(reached, default=len(segments) + 1), len(segments) + 1))
        else:
            unfinished = reached - {len(segments)}
            reached = {n + 1 for n in unfinished if fnmatchcase(segments[n], part)}
    return len(segments) in reached


def reaches_into(glob: str, directory: str) -> bool:
    """Whether the glob covers some path below a directory."""
    parts = glob.split("/")
    return any(covers_path("/".join(parts[:n]), directory) for n in range(2, len(parts) + 1))


def covers_command(glob: str, command: str) -> bool:
    """`git push *` also covers `git push` alone."""
    return fnmatchcase(command, glob) or (glob.endswith(" *") and fnmatchcase(command, glob[:-2]))


def covers_tool(glob: str, name: str) -> bool:
    """A glob for reads, such as `search_*`, does not vouch for `search_replace`."""
    written, words = ({word.lower() for word in _WORD.findall(text)} for text in (glob, name))
    writes = written & _READS and any(map(_WRITES.fullmatch, words - written))
    return fnmatchcase(name, glob) and not writes
