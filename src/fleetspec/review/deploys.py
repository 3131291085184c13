"""Finds what changed in a fleet's own deploys and checks, without running them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from fleetspec.review.changes import differing
from fleetspec.spec import Fleet
from fleetspec.spec.fleet import Deploys
from fleetspec.spec.problems import abridged


def changed_hosts(old: Fleet | None, new: Fleet) -> set[str]:
    return {name for name, was, now in _pairs(old, new) if was != now}


def changes(old: Fleet | None, new: Fleet) -> Iterator[str]:
    hosts = defaultdict(list)
    for name, was, now in _pairs(old, new):
        for change in _of_host(was, now):
            hosts[change].append(name)
    yield from (f"{change}, on {abridged(names, 8)}" for change, names in hosts.items())
    yield from _files("the check ", old.checks if old else {}, new.checks)


def _pairs(old: Fleet | None, new: Fleet) -> Iterator[tuple[str, Deploys, Deploys]]:
    for host in new.living_hosts:
        was = old.hosts[host.name].deploys if old and host.name in old.hosts else Deploys()
        yield host.name, was, host.deploys


def _of_host(old: Deploys, new: Deploys) -> Iterator[str]:
    for stage in ("before", "after"):
        was, now = ([deploy.name for deploy in getattr(each, stage)] for each in (old, new))
        if was != now:
            yield f"`{stage}` is now {', '.join(now) or 'empty'}"
    kept = {deploy.name for deploy in old.every} & {deploy.name for deploy in new.every}
    then, present = (
        {path: digest for d in each.every if d.name in kept for path, digest in d.files.items()}
        for each in (old, new)
    )
    yield from _files("", then, present)
    if kept and (keys := [*differing(old.data, new.data), *differing(old.secrets, new.secrets)]):
        yield f"`host.data` has another {', '.join(keys)}"


def _files(subject: str, old: Mapping[str, str], new: Mapping[str, str]) -> Iterator[str]:
    for path in differing(old, new):
        how = "is new" if path not in old else "changed" if path in new else "is removed"
        yield f"{subject}{path} {how}"
