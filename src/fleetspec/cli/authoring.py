"""Commands that write and review a spec. None contacts a host, and only `lock` the network."""

import dataclasses
import enum
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fleetspec.cli.display import print_json, warn
from fleetspec.cli.options import HERE, AsJson, FleetPath, argument, flag, option
from fleetspec.contract.wording import counted
from fleetspec.errors import UsageError

if TYPE_CHECKING:
    from fleetspec.placement.lock import Lock
    from fleetspec.review.comparison import Review, Revision
    from fleetspec.review.environments import Comparison
    from fleetspec.spec import Fleet


class DiffFormat(enum.StrEnum):
    text = "text"
    markdown = "markdown"
    json = "json"


class SchemaFormat(enum.StrEnum):
    json = "json"
    markdown = "markdown"


def register(app: typer.Typer) -> None:
    for command in (init, validate, schema, render, diff, lock):
        app.command()(command)


def init(
    directory: Annotated[
        Path | None, argument("[DIR]", "With --from, this directory by default.")
    ] = None,
    source: Annotated[
        Path | None,
        option("DIR", "A project with a Dockerfile, requirements.txt or package.json.", "--from"),
    ] = None,
) -> None:
    """Write a small fleet to start from, or one around your project. It overwrites nothing."""
    from fleetspec.spec.starter import write_starter

    if directory is None and source is None:
        raise UsageError("name the directory for the new fleet, as in `fleetspec init my-fleet`")
    directory = directory or HERE
    for file in write_starter(directory, source):
        print(f"wrote {file}")
    print(f"Put your server in {directory / 'fleet.yaml'}, then run `fleetspec plan` there.")


def validate(path: FleetPath = HERE, as_json: AsJson = False) -> None:
    """Check the spec, that it fits its hosts, and its `tests`. It reports every error.

    Every command that reads the spec refuses the following by file and line. Only the older side of
    a `diff` may have them, so that the change that fixes one can be reviewed.

    Stores: one whose `schema`, `prefix` or commands lack `{instance}`, unless it has `shared:
    true`, with which all agents and tenants that have the same server and place share its data;
    `shared: true` together with `{instance}`; a `command` store that is not shared and has no
    `erase`.

    Access: an `egress` rule for the host and port of one of the agent's `services`, which the host
    also denies under a wider rule; an agent's secret with the same source as a tenant's key, a
    client's or an approver's token, a service's or a store's credential, a webhook, the bucket's
    keys, the ingress's key, a registry's password or a storage passphrase; an empty `agents` of a
    client, `hosts.group` of a tenant or `tenants` of a review rule, which you leave out to mean
    all.

    Plain text away from loopback, unless the section has `insecure: true`: an `ingress` without
    `tls`; `metrics`; an `http://` service with credentials, classifier or `backup.endpoint`. A
    webhook and a `git` store's secret `url` are checked in this way when they are read.

    What hosts could not carry out: `clients`, or an approver's `token`, without `ingress`; a group
    of approvers with no members; a tier with a `review` but no `checkpoint`, or with `otherwise:
    ask` and nobody to ask; an agent with a `risk` policy on port 7411, or with two services whose
    names differ only in `-` and `_`; a service in use whose `url` has a query or a fragment, or
    that sets a header twice or one such as `Host`.
    """
    from fleetspec import images, spec
    from fleetspec.placement.placer import place
    from fleetspec.review.explanations import require_passing_tests

    try:
        revision = _revision(spec.load(path))
        placement = place(revision.fleet, revision.lock)
        require_passing_tests(revision.fleet)
    except spec.SpecError as error:
        if as_json:
            problems = [{**p.position._asdict(), "message": p.message} for p in error.problems]
            print_json({"valid": False, "problems": problems})
        raise
    fleet = revision.fleet
    warn(*images.omissions(fleet, most=None))
    counts = {
        "host": len(fleet.hosts),
        "tenant": len(fleet.tenants),
        "agent": sum(1 for _ in fleet.agents()),
        "instance": len(placement.instances),
    } | ({"passing test": len(fleet.tests)} if fleet.tests else {})
    if as_json:
        totals = {f"{noun.split()[-1]}s": number for noun, number in counts.items()}
        print_json({"valid": True, "problems": [], "fleet": fleet.name, **totals, "refused": []})
        return
    print(f"{fleet.name} is valid: {', '.join(counted(n, noun) for noun, n in counts.items())}")


def schema(
    output: Annotated[
        SchemaFormat, typer.Option("--format", help="JSON Schema, or tables for people.")
    ] = SchemaFormat.json,
    as_json: AsJson = False,
) -> None:
    """Describe every key of a spec."""
    from fleetspec.spec import reference

    if as_json or output is SchemaFormat.json:
        print_json(reference.json_schema())
    else:
        print(reference.markdown(), end="")


def render(
    out: Annotated[Path | None, option("DIR", "Gets a directory per host.")] = None,
    resolved: Annotated[
        bool, flag("--spec", "Print the spec with its includes and variables resolved instead.")
    ] = False,
    path: FleetPath = HERE,
    as_json: AsJson = False,
) -> None:
    """Write the files that each host would get, without its secrets.

    The next render replaces only the files that `DIR/HOST/.rendered` lists, and stops before it
    writes if another file is in its way.
    """
    from fleetspec import spec
    from fleetspec.placement.placer import place
    from fleetspec.render.desired import desired_hosts
    from fleetspec.render.output import write_tree
    from fleetspec.spec import printing

    if resolved == bool(out):
        raise UsageError("give --out DIR for the hosts' files, or --spec for the resolved spec")
    if out is None:
        root = spec.load(path).source.root
        return print_json(root) if as_json else print(printing.as_yaml(root), end="")
    now = _revision(spec.load(path))
    hosts = desired_hosts(now.fleet, place(now.fleet, now.lock), now.artifacts, now.images)
    write_tree(out, {name: host.files for name, host in hosts.items()})
    if as_json:
        print_json({"out": str(out), "hosts": {n: sorted(h.files) for n, h in hosts.items()}})
    else:
        files = sum(len(host.files) for host in hosts.values())
        print(f"wrote {counted(files, 'file')} for {counted(len(hosts), 'host')} to {out}")
    return None


def diff(
    against: Annotated[
        str, option("REF_OR_DIR", "A git revision, a copy of the fleet, or another environment.")
    ],
    path: FleetPath = HERE,
    output: Annotated[
        DiffFormat, typer.Option("--format", help="Markdown suits a pull request comment.")
    ] = DiffFormat.text,
    as_json: AsJson = False,
) -> None:
    """Show what a change does to hosts and agents. Exits 1 if a review rule fails.

    For a git revision, the spec, the lock and copied files are read as they were then. A copied
    path that git does not hold is taken as it is now.

    A fleet with another name and no server in common is another environment. `diff` then lists
    each key and image that differs, and applies no rule.
    """
    from fleetspec import spec
    from fleetspec.cli import review_report
    from fleetspec.review.environments import Comparison

    result = _review(against, _revision(spec.load(path)))
    as_json = as_json or output is DiffFormat.json
    if isinstance(result, Comparison):
        text = review_report.of_environments(result, markdown=output is DiffFormat.markdown)
        return print_json(result) if as_json else print(text)
    if as_json:
        print_json({**dataclasses.asdict(result), "failed": result.failed})
    elif output is DiffFormat.markdown:
        print(review_report.as_markdown(result))
    else:
        print(review_report.as_text(result))
    if result.failed:
        raise typer.Exit(1)
    return None


def lock(
    names: Annotated[
        list[str] | None,
        argument("[NAME]...", "With --update: only these images or groups, or `guest`."),
    ] = None,
    path: FleetPath = HERE,
    update: Annotated[
        bool, flag("--update", "Renew Debian packages, tags, archives and git refs.")
    ] = False,
    locked: Annotated[
        bool, flag("--locked", "Write nothing; exit 2 if the lock is out of date.")
    ] = False,
    forget: Annotated[
        list[str] | None,
        option(
            "NAME",
            "Place this instance or agent, or all on this host, afresh. "
            "What lands on another host, or on replaced storage, starts blank.",
        ),
    ] = None,
    rebalance: Annotated[
        bool, flag("--rebalance", "Propose moves that even out the hosts' load.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Record placement and the digests of inputs in fleet.lock.

    The lines `fleet NAME` and `format 3` identify that file. Formats 1 and 2 are still read. `input
    NAME VALUE` pins an artifact, a container image (`oci/IMAGE`), a base image (`base/IMAGE-ID`), a
    promoted image (`promoted/IMAGE`), a Debian package (`debian-ID/PACKAGE`) or a commit
    (`git/ID`). A build installs exactly those Debian packages, and fails if the mirror no longer
    has one. Looking them up needs apt; without it, commit the lock that `build` writes elsewhere.

    `place INSTANCE HOST` and `shard TENANT/AGENT/NN HOST` name the one owner. `from INSTANCE HOSTS`
    names earlier owners, so that the instance does not start blank while one of them is
    unreachable. `blank INSTANCE HOSTS` records state that was given up. `storage HOST ID`
    identifies the host's volume, or says `forgotten` after `--forget` or `host remove`.

    The most constrained and the largest agents are placed first. `--rebalance` stops when no move
    would even out the load.

    With `failover`, and without --locked, it asks the hosts what they have taken over, and places
    that where it now is.
    """
    from fleetspec import images, spec
    from fleetspec.placement import lockfile
    from fleetspec.placement.lock import lock_lines
    from fleetspec.review.comparison import Revision

    if names and not update:
        raise UsageError(f"{names[0]}: give --update to pin it anew, or name a fleet with -f")
    if update and locked:
        raise UsageError("--update writes the lock, which --locked forbids; give one of them")
    now = _revision(spec.load(path), join_conflicts=not locked)
    warn(*images.omissions(now.fleet))
    joined = lockfile.has_conflicts(now.fleet)
    file, kept = lockfile.lock_path(now.fleet), now.lock
    if kept and now.fleet.failover and not locked:
        kept = _with_takeovers(now.fleet, kept, quietly=as_json)
    if forget:
        if kept is None:
            raise UsageError(f"{file}: does not exist, so nothing is placed; leave out --forget")
        kept = lockfile.forget(kept, forget)
    if not locked and (now.pins or names):
        pins = images.pins.resolve(now.fleet, now.pins, (names or []) if update else None)
        now = Revision(now.fleet, now.lock, *images.artifact_names(now.fleet, pins), pins)
    wanted = lockfile.next_lock(
        now.fleet, kept, now.artifacts, now.images, now.pins, rebalance=rebalance
    )
    if locked:
        lockfile.require_current(now.fleet, now.lock, wanted)
    before, after = set(lock_lines(now.lock) if now.lock else ()), set(lock_lines(wanted))
    if joined or before != after:
        lockfile.write_lock(now.fleet, wanted)
    added, removed = sorted(after - before), sorted(before - after)
    if as_json:
        print_json({"file": str(file), "added": added, "removed": removed})
    elif before == after and not joined:
        print(f"{file} is up to date")
    else:
        print(f"wrote {file}: {len(added)} added, {len(removed)} removed")
        was = kept.placement.units if kept else {}
        routes = ((was.get(unit, host), host) for unit, host in wanted.placement.units.items())
        for (source, target), count in sorted(Counter(routes).items()):
            if source != target:
                print(f"  instances or shards to move from {source} to {target}: {count}")


def _with_takeovers(fleet: "Fleet", lock: "Lock", *, quietly: bool) -> "Lock":
    from fleetspec.client import takeovers

    adopted, silent = takeovers.adopted(fleet, lock)
    warn(*(f"{host} did not answer, so nothing that it took over is adopted" for host in silent))
    before = lock.placement.units
    routes = Counter((before[unit], host) for unit, host in adopted.placement.units.items())
    for (source, target), count in sorted(routes.items()):
        if source != target and not quietly:
            print(f"instances or shards that failed over from {source} to {target}: {count}")
    return adopted


def _revision(fleet: "Fleet", *, join_conflicts: bool = False) -> "Revision":
    from fleetspec import images
    from fleetspec.placement.lockfile import read_lock
    from fleetspec.review.comparison import Revision

    found = read_lock(fleet, join_conflicts=join_conflicts)
    pins = images.pins.held(fleet, found.inputs if found else {})
    return Revision(fleet, found, *images.artifact_names(fleet, pins), pins)


def _review(against: str, now: "Revision") -> "Review | Comparison":
    from fleetspec import spec
    from fleetspec.placement.lock import FILE_NAME
    from fleetspec.review import environments
    from fleetspec.review.comparison import review
    from fleetspec.spec.files import find_files
    from fleetspec.spec.history import fleet_at

    if not against:
        raise UsageError("--against: is empty; name a git revision or a directory")
    if find_files(Path(against)):
        other = _revision(spec.load(against, as_baseline=True))
        if environments.are_environments(other.fleet, now.fleet):
            return environments.compare(other, now)
        return review(*_with_files(other, now))
    with fleet_at(now.fleet, against, FILE_NAME) as earlier:
        if earlier is None:
            return review(None, now)
        before, now = _with_files(_revision(earlier), now)
    return review(_with_untracked_files(before, now), now)


def _with_files(old: "Revision", new: "Revision") -> tuple["Revision", "Revision"]:
    """Add the contents of the images that differ to both revisions."""
    from fleetspec import images

    both = old.fleet.images.keys() & new.fleet.images.keys()
    changed = [name for name in sorted(both) if old.images[name] != new.images[name]]
    old, new = (
        dataclasses.replace(each, files={n: images.contents(each.fleet.images[n]) for n in changed})
        for each in (old, new)
    )
    return old, new


def _with_untracked_files(old: "Revision", new: "Revision") -> "Revision":
    """Assume the current untracked files for an image whose old lock pins the same digest."""
    locked = old.lock.inputs if old.lock else {}
    same = [
        name
        for name, files in old.files.items()
        if locked.get(f"image/{name}") == new.images[name]
        and files.items() < new.files[name].items()
    ]
    return dataclasses.replace(
        old,
        images={**old.images, **{name: new.images[name] for name in same}},
        files={**old.files, **{name: new.files[name] for name in same}},
    )
