"""`fleetspec host reboot`."""

import contextlib
import functools
import sys
from typing import TYPE_CHECKING, Annotated

from fleetspec.cli import completion, display, queries
from fleetspec.cli.host_names import members, named_host
from fleetspec.cli.options import HERE, FleetPath, Yes, argument, flag, option
from fleetspec.cli.progress import Reporter
from fleetspec.contract.wording import counted
from fleetspec.errors import FleetspecError, UsageError

if TYPE_CHECKING:
    from fleetspec.rollout.host_reboot import HostReboot
    from fleetspec.rollout.reboot_waves import RebootWaves


def reboot(
    name: Annotated[
        str | None, argument("[HOST]", "A host of the fleet.", completion.hosts)
    ] = None,
    group: Annotated[
        list[str] | None,
        option(
            "GROUP",
            "This group's hosts, in waves. May be repeated.",
            "--group",
            autocompletion=completion.groups,
        ),
    ] = None,
    patch: Annotated[
        bool, flag("--patch", "Install kernel updates first, and skip hosts that have nothing new.")
    ] = False,
    dry_run: Annotated[bool, flag("--dry-run", "Only say what would happen.")] = False,
    yes: Yes = False,
    force: Annotated[
        bool, flag("--force", "Also if an agent cannot be saved. It loses its memory.")
    ] = False,
    wait: Annotated[int, option("SECONDS", "For a host's return. 0 does not wait.", min=0)] = 1200,
    fleet: FleetPath = HERE,
) -> None:
    """Put a host's agents to sleep, reboot it, and wait until it serves again.

    It takes the host's lock, says what the reboot does to memory, and asks. Instances keep their
    memory under a later patch of the same kernel series. The count of losses assumes that
    the newest kernel in `/boot` will boot. The command then puts every agent to sleep: open
    requests get 10 s, and new ones get 503. If one cannot be saved, nothing is rebooted unless you
    give `--force`. If no reboot follows within two minutes, the host serves again. Agents that were
    awake wake by themselves afterwards.

    `--patch` refreshes the host's package lists, also in a dry run. Just before the reboot, it
    installs the updates of the host's kernel packages from the host's own mirror. It upgrades no
    other package, and none that is on hold. A host is skipped if it runs its newest kernel and has
    no `/run/reboot-required`.

    `--group` follows the group's `batch`, `soak` and `max_failures` under `rollout`. By default, a
    whole group is one wave. A host fails if it does not come back, if a scratch VM cannot start,
    sleep and wake on it, if memory that should have been kept cannot run, or if a fifth of the
    instances that were awake fail to wake. With `--patch`, it also fails if it boots another kernel
    than its newest. After a failure or an interruption, run the command again. For a week, it goes
    on with the hosts that are left, once those that were rebooted have passed their check and soak.
    """
    if (name is None) == (not group):
        raise UsageError("give either a HOST or --group GROUP")
    if group and not wait:
        raise UsageError("--wait 0 cannot go with --group, as each wave waits for the one before")
    from fleetspec.rollout.host_reboot import HostReboot
    from fleetspec.rollout.reboot_waves import RebootWaves

    loaded, reporter = queries.load(fleet), Reporter(as_json=False)
    chosen = members(loaded, group or []) if name is None else [named_host(loaded, name)]
    reporter.width = max(len(host.name) for host in chosen)
    with contextlib.ExitStack() as stack:
        hosts = {
            host.name: stack.enter_context(
                HostReboot(loaded, host, functools.partial(reporter.step, host.name))
            )
            for host in chosen
        }
        if name is None:
            run = RebootWaves(loaded, hosts, reporter.say, patch=patch, force=force, wait=wait)
            return _reboot_in_waves(run, dry_run=dry_run, yes=yes)
        host = hosts[name]
        host.survey(patch=patch)
        if patch and not host.has_news:
            return print(_nothing_new(host))
        print(_outlook(host), flush=True)
        if dry_run:
            return None
        queries.confirm(f"Reboot {name}?", yes)
        host.unmark()
        host.go_down(force=force)
        print(f"{name} is rebooting", flush=True)
        if wait:
            print(f"{name} is back, on the kernel {host.await_return(wait).kernel}")
        return None


def _reboot_in_waves(run: "RebootWaves", *, dry_run: bool, yes: bool) -> None:
    run.survey()
    for group in sorted(run.resumed):
        print(f"An earlier reboot of group {group} did not finish, so this one goes on from there.")
    for name, host in run.hosts.items():
        if name in run.due:
            print(_outlook(host))
        elif name not in run.failures:
            print(_nothing_new(host))
    if dry_run:
        for wave in run.waves:
            soak = f", and then a soak of {wave.soak:g} s" if wave.soak else ""
            print(f"Wave {wave.number} ({wave.group}): {', '.join(wave.hosts)}{soak}")
        return queries.end_with(run.failures)
    at_stake = sum(run.hosts[name].at_stake for name in run.due)
    hosts, instances = counted(len(run.due), "host"), counted(at_stake, "instance")
    sys.stdout.flush()
    loss = f", and lose the memory of {instances}" if at_stake else ""
    queries.confirm(f"Reboot {hosts}{loss}?", yes or not run.due)
    try:
        run.run()
    except KeyboardInterrupt:
        raise FleetspecError("Interrupted. Run the command again to go on.") from None
    print(f"Rebooted {len(run.rebooted)} of {counted(len(run.hosts), 'host')}.")
    lines = [str(error) for _, error in sorted(run.failures.items())]
    if run.stopped_because:
        left = ", ".join(n for n in run.due if n not in {*run.rebooted, *run.failures})
        lines.append(f"Stopped: {run.stopped_because}." + f" Not attempted: {left}." * bool(left))
    if lines:
        raise FleetspecError("\n".join([*lines, "Fix that, and run the command again to go on."]))
    return None


def _nothing_new(host: "HostReboot") -> str:
    return f"{host.name}: not rebooted, as it runs {host.boot.kernel} and has nothing new to boot."


def _outlook(host: "HostReboot") -> str:
    from fleetspec.rollout import reboots

    now, then, stakes = host.boot.kernel, host.next_kernel, host.stakes
    change = f"The kernel stays {now}" if then == now else f"The kernel goes from {now} to {then}"
    if then is None:
        change = f"/boot does not show whether the kernel stays {now}"
    ending = ", so none loses its memory." if host.keeps_memory else "."
    lines = [f"{host.name}: awake instances to put to sleep: {stakes.awake}. {change}{ending}"]
    if host.updates.packages:
        lines.append(f"Packages to install: {', '.join(host.updates.packages)}")
    if host.at_stake:
        lines += [
            f"Instances that lose their memory to a new kernel: {host.at_stake}",
            f"  {stakes.cold_booted} start from their disks (`on_incompatible: cold_boot`)",
            f"  {stakes.refused} refuse to wake until `fleetspec agent wake --cold --stranded`, "
            "or the old kernel",
        ]
    if reboots.stays_locked(host.host):
        lines.append(
            f"Its storage will be locked until you run `fleetspec apply --limit {host.name}`."
        )
    return display.inert("\n".join(lines))
