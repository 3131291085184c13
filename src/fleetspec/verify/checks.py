"""What `verify` checks on a live host, with testinfra. Each check yields what it finds wrong."""

import functools
import re
import threading
from collections.abc import Callable, Iterator

from testinfra.host import Host

from fleetspec.contract import control, layout
from fleetspec.contract.wording import counted
from fleetspec.errors import FleetspecError
from fleetspec.images import apt, guest, packages
from fleetspec.rollout.target import Target
from fleetspec.spec import Fleet
from fleetspec.ssh.control import Control

Findings = Iterator[str]
Check = Callable[[Host, Target], Findings]

REMEDY = "run `fleetspec apply`"


class Skipped(Exception):
    """The check does not apply to this host."""


def packages_are_installed(host: Host, target: Target) -> Findings:
    for name in layout.PACKAGES:
        if not host.package(name).is_installed:
            yield f"{name} is not installed; {REMEDY}"


def units_are_enabled_and_running(host: Host, target: Target) -> Findings:
    for unit in layout.UNITS if target.desired.config.ingress else layout.ENABLED_UNITS:
        properties = host.service(unit).systemd_properties
        if properties.get("ActiveState") != "active":
            yield f"{unit} is not running; {REMEDY}"
        if unit in layout.ENABLED_UNITS and properties.get("UnitFileState") != "enabled":
            yield f"{unit} would not start at boot; {REMEDY}"


def state_is_private_to_root(host: Host, target: Target) -> Findings:
    private = {
        f"{target.host.storage.path}/": 0o700,
        f"{layout.CURRENT}/secrets": 0o700,
        layout.CONTROL_SOCKET: 0o600,
    }
    for path, mode in private.items():
        file = host.file(path)
        if not file.exists:
            yield f"{path} is missing; {REMEDY}"
        elif (file.uid, file.mode) != (0, mode):
            yield f"{path} is {file.mode:o} and {file.user}'s; make it {mode:o} and root's"


def artifacts_match_their_checksums(host: Host, target: Target) -> Findings:
    for name in target.plan.artifacts:
        path = f"{layout.artifacts_dir(target.host.storage.path)}/{name}"
        if host.run("cd %s && sha256sum --check --status %s", path, layout.CHECKSUMS).failed:
            remedy = REMEDY if name in target.plan.pushes else f"delete it and {REMEDY}"
            yield f"{path} is missing or damaged; {remedy}"


def firecracker_and_jailer_run(host: Host, target: Target) -> Findings:
    config = target.desired.config
    directory = f"{layout.artifacts_dir(config.storage)}/{config.artifacts.firecracker}"
    for program in (layout.FIRECRACKER, layout.JAILER):
        said = host.run("%s --version", f"{directory}/{program}").stdout
        if config.firecracker_version not in re.findall(r"\d+\.\d+\.\d+", said):
            yield f"{program} does not run as {config.firecracker_version}; check the archive"


def configuration_matches_the_spec(host: Host, target: Target) -> Findings:
    yield from target.plan.refusals
    yield from (f"{what}; {REMEDY}" for what in target.plan.drift)
    if target.plan.has_changes and not target.plan.drift:
        yield "changes are pending; see `fleetspec plan`"


def scheduler_is_healthy(host: Host, target: Target) -> Findings:
    if target.observed.health is None:
        yield f"the scheduler does not answer; {REMEDY}"
        return
    if target.observed.health.digest != target.release.digest:
        yield f"the scheduler serves another release than the spec's; {REMEDY}"
    yield from Control(target.connector.connection).call(control.STATUS).problems


def running_vms_are_jailed(host: Host, target: Target) -> Findings:
    if not target.host.kvm:
        raise Skipped("kvm is false")
    own_network = host.check_output("readlink /proc/1/ns/net")
    for instance in target.observed.instances or ():
        process = f"/proc/{instance.pid}"
        seen = host.run("cd %s && cat status cgroup && readlink ns/net", process)
        if instance.pid is None or seen.failed:
            continue  # It has no process, or has just gone to sleep.
        faults = {
            "runs as root": re.search(r"(?m)^Uid:\s+0\s", seen.stdout),
            "has no seccomp filter": not re.search(r"(?m)^Seccomp:\s+2", seen.stdout),
            f"is outside {layout.VMS_UNIT}": f"/{layout.VMS_CGROUP}/" not in seen.stdout,
            "shares the host's network": own_network in seen.stdout,
        }
        for fault in filter(faults.get, faults):
            yield f"{instance.name} {fault}; put it to sleep, and look at {process}"


def for_fleet(fleet: Fleet, pins: packages.Pins) -> tuple[Check, ...]:
    """Return every check. The mirror is asked once, however many hosts there are."""
    asking = threading.Lock()

    @functools.cache
    def pending() -> list[str]:
        try:
            return list(packages.pending_updates(fleet, pins))
        except FleetspecError as error:
            return f"could not be checked: {error}".splitlines()

    def guests_have_their_security_updates(host: Host, target: Target) -> Findings:
        if not target.host.kvm:
            raise Skipped("kvm is false")
        if apt.is_installed():
            with asking:
                findings = pending()
            yield from findings
        current = target.desired.config.artifacts.guest
        guests = (instance.guest for instance in target.observed.instances or ())
        if count := sum(not guest.have_same_packages(name, current) for name in guests if name):
            yield (
                f"an earlier guest kernel or system is in the memory of "
                f"{counted(count, 'instance')}; apply, and run `fleetspec agent upgrade`"
            )
        elif not apt.is_installed():
            raise Skipped("this machine has no apt; `fleetspec build` checks on one that has")

    return (
        packages_are_installed,
        units_are_enabled_and_running,
        state_is_private_to_root,
        artifacts_match_their_checksums,
        firecracker_and_jailer_run,
        configuration_matches_the_spec,
        scheduler_is_healthy,
        running_vms_are_jailed,
        guests_have_their_security_updates,
    )
