"""Compares two collections of entries in bounded memory, and writes a report of bounded size."""

import hashlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, NamedTuple

from fleetspec.scheduler.stores.records import Change, Difference, Tally
from fleetspec.scheduler.system.errors import harmless

_ENTRIES_PER_PASS = 200_000
_FIELD_WIDTH = 120
_DETAIL_WIDTH = 400

Verb = Literal["added", "removed", "changed"]


class Entry(NamedTuple):
    subject: str  # the tally that counts this entry, such as `keys`
    kind: str
    key: bytes  # identifies the entry in its subject; entries that share a key must be equal
    value: bytes
    show: Callable[[], tuple[str, dict[str, str]]]  # returns the display name and fields


Entries = Callable[[], Iterable[Entry]]


def compare(before: Entries, after: Entries, count: int, limit: int) -> Difference:
    """Reads each side several times. `count` estimates the size of `before`, to plan the passes."""
    counts: dict[str, Counter[Verb]] = defaultdict(Counter)
    samples: dict[tuple[str, Verb], list[bytes]] = defaultdict(list)
    passes = count // _ENTRIES_PER_PASS + 1
    for partition in range(passes):
        for subject, verb, id in _changes(before, after, partition, passes):
            counts[subject][verb] += 1
            if counts[subject][verb] <= limit:
                samples[subject, verb].append(id)
    # Samples are chosen round-robin, so that one busy table does not hide the others.
    turns = [(n, *key, id) for key, ids in samples.items() for n, id in enumerate(ids)]
    chosen = sorted(sorted(turns)[:limit], key=lambda turn: (turn[1:3], turn[0]))
    wanted = {id for *_, id in chosen}
    old, new = _shown(before, wanted), _shown(after, wanted)
    changes = tuple(_describe(verb, old.get(id), new.get(id)) for *_, verb, id in chosen)
    tallies = (
        Tally(subject=harmless(s), **{str(v): n for v, n in counts[s].items()})
        for s in sorted(counts)
    )
    return Difference(
        tallies=tuple(itertools.islice(tallies, max(limit, 1))),
        changes=changes,
        omitted=sum(verbs.total() for verbs in counts.values()) - len(changes),
    )


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:16]


def _identified(entries: Entries) -> Iterator[tuple[bytes, Entry]]:
    for entry in entries():
        yield _digest(entry.subject.encode() + b"\0" + entry.key), entry


def _changes(
    before: Entries, after: Entries, partition: int, partitions: int
) -> Iterator[tuple[str, Verb, bytes]]:
    unmatched: dict[bytes, tuple[str, bytes, int]] = {}
    for id, entry in _identified(before):
        if int.from_bytes(id) % partitions == partition:
            repeats = unmatched[id][2] if id in unmatched else 0
            unmatched[id] = (entry.subject, _digest(entry.value), repeats + 1)
    for id, entry in _identified(after):
        if int.from_bytes(id) % partitions != partition:
            continue
        if id not in unmatched:
            yield entry.subject, "added", id
            continue
        subject, value, repeats = unmatched.pop(id)
        if repeats > 1:
            unmatched[id] = (subject, value, repeats - 1)
        if value != _digest(entry.value):
            yield subject, "changed", id
    for id, (subject, _, repeats) in unmatched.items():
        for _ in range(repeats):
            yield subject, "removed", id


class _Shown(NamedTuple):
    kind: str
    name: str
    fields: dict[str, str]


def _shown(entries: Entries, wanted: set[bytes]) -> dict[bytes, _Shown]:
    found = {}
    for id, entry in _identified(entries) if wanted else ():
        if id in wanted:
            name, fields = entry.show()
            # Values are truncated to bound memory, but stay long enough to locate most changes.
            found[id] = _Shown(entry.kind, name, {k: v[:65536] for k, v in fields.items()})
    return found


def _describe(verb: Verb, old: _Shown | None, new: _Shown | None) -> Change:
    shown = new or old
    assert shown
    if verb == "changed" and old and new:
        parts = [
            _labelled(name, _contrast(old.fields.get(name, ""), new.fields.get(name, "")))
            for name in old.fields | new.fields
            if old.fields.get(name) != new.fields.get(name)
        ]
    else:
        parts = [_labelled(name, _truncate(value)) for name, value in shown.fields.items()]
    detail = _truncate(", ".join(parts), _DETAIL_WIDTH)
    return Change(change=verb, kind=shown.kind, name=_truncate(shown.name), detail=detail)


def _labelled(name: str, text: str) -> str:
    return f"{name}={text}" if name else text


def _contrast(old: str, new: str) -> str:
    same = sum(1 for _ in itertools.takewhile(lambda p: p[0] == p[1], zip(old, new, strict=False)))
    if same > _FIELD_WIDTH // 2:
        old, new = (f"...{text[same - 20 :]}" for text in (old, new))
    return f"{_truncate(old)} -> {_truncate(new)}"


def _truncate(text: str, width: int = _FIELD_WIDTH) -> str:
    return harmless(text, width) + "..." * (len(text) > width)
