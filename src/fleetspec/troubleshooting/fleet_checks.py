"""Checks that the operator's machine has a fleet's secrets and files, and can reach its servers."""

import os
import time
from collections.abc import Iterable, Iterator
from multiprocessing.pool import ThreadPool  # Its threads do not hold up Ctrl-C.
from pathlib import Path

from fleetspec.client import ask_hosts
from fleetspec.contract.wording import counted
from fleetspec.errors import FleetspecError
from fleetspec.images import apt, packages
from fleetspec.placement import lockfile
from fleetspec.spec import Fleet, Host
from fleetspec.ssh import identities
from fleetspec.ssh.route import route_to
from fleetspec.troubleshooting import secret_references
from fleetspec.troubleshooting.findings import Finding

_MOST_NAMED = 10
_LOGINS_AT_ONCE = 8
_MIRROR_SECONDS = 60


def check(fleet: Fleet) -> Iterator[Finding]:
    """It contacts nothing, but runs the commands that the spec names for its secrets."""
    size = f"{counted(len(fleet.hosts), 'host')} and {counted(len([*fleet.agents()]), 'agent')}"
    yield Finding("spec", "ok", f"{fleet.name} has {size}")
    try:
        lockfile.read_lock(fleet)
    except FleetspecError as error:
        yield Finding("lock", "problem", str(error))
    if isinstance(archive := fleet.firecracker.archive, Path) and not os.access(archive, os.R_OK):
        text = f"{archive} cannot be read; put it there, or correct `firecracker.archive`"
        yield Finding("firecracker", "problem", text)
    values, errors = secret_references.read_all(fleet)
    yield from _summary("secrets", errors, f"{len(values):,} can be read")
    with ThreadPool(_LOGINS_AT_ONCE) as pool:
        obstacles = pool.map(_obstacle_to_login, fleet.living_hosts)
    yield from _summary(
        "ssh keys", filter(None, obstacles), "each host has a known key and a login"
    )


def connect(fleet: Fleet) -> Iterator[Finding]:
    """Log in to each host as `apply` would, and read each Debian mirror's signed lists."""
    answers = ask_hosts(fleet.living_hosts, lambda client: client.run(["true"]))
    reached = f"{counted(len(answers.results), 'host')} reached, as root"
    yield from _summary("hosts", map(str, answers.failures.values()), reached)
    sources = {(each.suite, each.mirror) for each in packages.package_sets(fleet)}
    for suite, mirror in sorted(sources, key=str) if apt.is_installed() else ():
        try:
            list(apt.indexes(suite, mirror, time.monotonic() + _MIRROR_SECONDS))
        except FleetspecError as error:
            yield Finding("mirror", "problem", str(error))
        else:
            yield Finding("mirror", "ok", f"it serves {suite}, signed with a known key")


def _summary(name: str, problems: Iterable[str], otherwise: str) -> Iterator[Finding]:
    found = list(problems)
    if more := len(found[_MOST_NAMED:]):
        found[_MOST_NAMED:] = [f"and {more:,} more; fix those above, and run this again"]
    yield from (Finding(name, "problem", text) for text in found)
    if not found:
        yield Finding(name, "ok", otherwise)


def _obstacle_to_login(host: Host) -> str | None:
    try:
        hops = route_to(host)
    except FleetspecError as error:
        return str(error)
    for hop in hops:
        if all(key.revoked for key in hop.host_keys):
            remedy = f"add it to {hop.known_hosts_file}"
            if not hop.is_jump:
                remedy = f"run `fleetspec host scan`, or {remedy}"
            return f"{host.name}: no host key is known for {hop}; {remedy}"
        notes: list[str] = []
        with identities.agent_keys(hop.agent_socket) as held:
            if not identities.identities(hop, held, notes):
                why = f" ({'; '.join(notes)})" if notes else ""
                remedy = "set `ssh.key`, or add one with `ssh-add`"
                return f"{host.name}: there is no key to log in to {hop} with{why}; {remedy}"
    return None
