"""Merges found hosts into a spec. A value that the operator has edited since is kept.

A file beside the spec records what was found last time, which tells such an edit from a change at
the source.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import msgspec

from fleetspec.contract.record import Record
from fleetspec.errors import UsageError
from fleetspec.inventory.listing import Settings
from fleetspec.inventory.spec_files import SpecFile
from fleetspec.spec.files import find_files
from fleetspec.spec.model.document import Document
from fleetspec.spec.model.hosts import DEFAULT_GROUP
from fleetspec.spec.problems import SpecError
from fleetspec.spec.replacing import replace_file
from fleetspec.spec.source import read_source
from fleetspec.spec.tree import Map, Source

RECORD_FILE = ".fleetspec-imports.json"
HOSTS_FILE = "hosts.yaml"

_Key = tuple[str, ...]


class _Record(Record, frozen=True, kw_only=True):
    format: Literal[1] = 1
    sources: dict[str, dict[str, Settings]]  # by source, and then by host


class Merge:
    def __init__(self, path: Path) -> None:
        if not path.exists():
            raise UsageError(f"{path}: does not exist; make the fleet's directory, or correct -f")
        self.directory = path if path.is_dir() else path.parent
        self.lines: list[str] = []  # what was changed or kept
        self._default = path / HOSTS_FILE if path.is_dir() else path
        self._source = _read(path)
        self._files: dict[Path, SpecFile] = {}
        self._record = self._read_record()

    def add(self, origin: str, found: Mapping[str, Settings], *, is_whole: bool) -> None:
        """`is_whole` means that the origin has no other hosts."""
        earlier, hosts = self._record.sources.setdefault(origin, {}), self._section("hosts")
        groups = {DEFAULT_GROUP, *self._section("groups")}
        servers = {_server(entry): name for name, entry in hosts.items() if isinstance(entry, Map)}
        for name, settings in found.items():
            group = None
            if name in hosts:
                group = self._update(name, hosts[name], settings, earlier.get(name, {}))
            elif name in earlier:
                self.lines.append(f"{name}: stays out, as it was removed from the spec")
            elif (twin := servers.setdefault(_server(settings), name)) != name:
                self.lines.append(f"{name}: left out, as {twin} has its address")
            else:
                self._file("hosts").set(("hosts", name), settings)
                group = settings.get("group")
                self.lines.append(f"{name}: added")
            if group and group not in groups:
                groups.add(group)
                self._file("groups").set(("groups", group), {})
                is_listed = "rollout" in self._source.root if self._source else False
                self.lines.append(f"group {group}: added" + "; put it in `rollout`" * is_listed)
        for name in sorted(earlier.keys() & hosts.keys() - found.keys()) if is_whole else ():
            self.lines.append(f"{name}: kept, but no longer listed; drain it before you remove it")
        earlier.update(found)

    def save(self) -> list[Path]:
        for file in self._files.values():
            file.save()
        record = msgspec.json.format(msgspec.json.encode(self._record, order="deterministic"))
        replace_file(self.directory / RECORD_FILE, record + b"\n")
        return list(self._files)

    def _update(self, name: str, entry: Any, found: Settings, earlier: Settings) -> str | None:
        """Return the host's group, if this changes it."""
        written, now, then = (dict(_flat(each or {})) for each in (entry, found, earlier))
        group = None
        for key in dict.fromkeys((*now, *then)):
            has, wanted, shown = written.get(key), now.get(key), f"{name}: {'.'.join(key)}"
            if has == wanted or wanted == then.get(key):
                continue
            if has != then.get(key):
                self.lines.append(f"{shown} stays {has or 'unset'}, not {wanted or 'unset'}")
            elif self._source and self._source.position("hosts", name, *key) in self._source.notes:
                self.lines.append(f"{shown} stays, as its line has a variable; it is now {wanted}")
            elif wanted is None:
                self._file("hosts", name).remove(("hosts", name, *key))
                self.lines.append(f"{shown} removed")
            else:
                self._file("hosts", name).set(("hosts", name, *key), wanted)
                self.lines.append(f"{shown} {f'{has} -> ' if has else 'set to '}{wanted}")
                group = wanted if key == ("group",) else group
        return group

    def _section(self, name: str) -> dict[str, Any]:
        section = self._source.root.get(name) if self._source else None
        return section if isinstance(section, Map) else {}

    def _file(self, section: str, entry: str | None = None) -> SpecFile:
        """Return the file that has the entry. New entries go to the fleet's own files."""
        path, source = self._default, self._source
        if source and entry:
            path = Path(source.position(section, entry).file)
        elif source:
            files = (source.position(key).file for key in (section, "hosts") if key in source.root)
            own = (Path(file) for file in files if source.bases[file] == self.directory.resolve())
            path = next(own, path)
        if path not in self._files:
            self._files[path] = SpecFile(path)
        return self._files[path]

    def _read_record(self) -> _Record:
        file = self.directory / RECORD_FILE
        try:
            return msgspec.json.decode(file.read_bytes(), type=_Record)
        except FileNotFoundError:
            return _Record(sources={})
        except ValueError:
            raise UsageError(f"{file}: is damaged; restore it from git, or delete it") from None


def _read(path: Path) -> Source | None:
    if not find_files(path):
        return None
    source, problems = read_source(path, Document.model_fields)
    for section in ("hosts", "groups"):
        if not isinstance(source.root.get(section), Map | None):
            raise UsageError(f"{source.position(section)}: `{section}` must be a mapping; fix it")
    if problems:
        raise SpecError(problems)
    return source


def _server(settings: Mapping[str, Any]) -> tuple[object, ...]:
    flat = dict(_flat(settings))
    return flat.get(("address",)), flat.get(("ssh", "port"), "22"), flat.get(("ssh", "jump"))


def _flat(settings: Any, path: _Key = ()) -> Iterator[tuple[_Key, str]]:
    if isinstance(settings, dict):
        for key, value in settings.items():
            yield from _flat(value, (*path, key))
    elif isinstance(settings, str):
        yield path, settings
