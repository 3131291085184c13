"""Loads only how to reach a fleet's hosts, which works before the rest of the spec is written."""

from collections.abc import Mapping
from pathlib import Path

from fleetspec.spec.context import Context
from fleetspec.spec.fleet import Host
from fleetspec.spec.hosts import resolve_hosts
from fleetspec.spec.model.document import Document
from fleetspec.spec.problems import SpecError
from fleetspec.spec.shape import Report, check_shape
from fleetspec.spec.source import read_source
from fleetspec.spec.tree import Map, Source

_SECTIONS = ("ssh", "storage", "groups", "hosts")
_ANY_CAPACITY = {"vcpus": "1", "memory": "1PiB", "disk": "1PiB"}


def load_hosts(path: Path) -> Mapping[str, Host]:
    """Return the hosts, with a stand-in for their capacity and without their deploys."""
    written, problems = read_source(path, Document.model_fields)
    root = Map()
    root.update({key: written.root[key] for key in _SECTIONS if key in written.root})
    root.positions.update(written.root.positions)
    root.update(version="1", name="fleet")
    for section, replaced in (("groups", {}), ("hosts", {"capacity": _ANY_CAPACITY})):
        if isinstance(entries := root.get(section), Map):
            root[section] = entries = entries.copy()
            for name, entry in entries.items():
                if isinstance(entry, Map):
                    entries[name] = entry = entry.copy()
                    entry.pop("deploys", None)
                    entry.update(replaced)  # type: ignore[arg-type]
    report = Report(Source(root, written.start, written.bases, written.notes), problems)
    directory = (path if path.is_dir() else path.parent).resolve()
    hosts = resolve_hosts(Context(check_shape(report), report, directory, Path))
    if report.problems:
        raise SpecError(report.problems)
    return hosts
