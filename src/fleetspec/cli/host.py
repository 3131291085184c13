"""`fleetspec host`: maintenance."""

import contextlib
from typing import TYPE_CHECKING, Annotated

import typer

from fleetspec.cli import asking, printing
from fleetspec.cli.options import HERE, FleetPath
from fleetspec.contract import control
from fleetspec.errors import UsageError

if TYPE_CHECKING:
    from fleetspec.rollout.rebooting import Boot, Stakes


def register(app: typer.Typer) -> None:
    commands = typer.Typer(help="Maintain a host.", no_args_is_help=True)
    commands.command()(reboot)
    app.add_typer(commands, name="host")


def reboot(
    name: Annotated[str, typer.Argument(metavar="HOST", help="A host of the fleet.")],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Also if an agent cannot be saved. It loses its memory.")
    ] = False,
    wait: Annotated[
        int, typer.Option(min=0, metavar="SECONDS", help="For the host's return. 0 does not wait.")
    ] = 1200,
    fleet: FleetPath = HERE,
) -> None:
    """Put a host's agents to sleep, reboot it, and wait until it serves again."""
    from fleetspec import spec
    from fleetspec.rollout import rebooting
    from fleetspec.rollout.lock import HostLock
    from fleetspec.spec.problems import suggest
    from fleetspec.ssh.connection import Connection
    from fleetspec.ssh.control import Control

    loaded = spec.load(fleet)
    if (host := loaded.hosts.get(name)) is None:
        raise UsageError(f"there is no host {name[:100]!r}; {suggest(name, loaded.hosts)}")
    with contextlib.ExitStack() as stack:
        connection = stack.enter_context(Connection(host))
        stack.callback(HostLock(connection).release)
        before = rebooting.read_boot(connection)
        stakes = rebooting.stakes(loaded, Control(connection).call(control.INSTANCES))
        print(f"{name}: {outlook(before, stakes)}", flush=True)
        asking.confirm(f"Reboot {name}?", yes)
        for line in rebooting.put_to_sleep(connection, force=force):
            printing.warn(f"not saved: {line}")
        rebooting.begin(connection)
    print(f"{name} is rebooting", flush=True)
    if wait:
        print(f"{name} is back, on the kernel {rebooting.await_return(host, before, wait).kernel}")


def outlook(boot: "Boot", stakes: "Stakes") -> str:
    first = f"awake instances to put to sleep: {stakes.awake}."
    if boot.newest_kernel == boot.kernel:
        return f"{first} The kernel stays {boot.kernel}, so none loses its memory."
    change = (
        f"The kernel goes from {boot.kernel} to {boot.newest_kernel}."
        if boot.newest_kernel
        else f"/boot does not show whether the kernel stays {boot.kernel}."
    )
    return (
        f"{first} {change}\n"
        f"Instances that lose their memory to a new kernel: {stakes.cold_booted + stakes.refused}\n"
        f"  {stakes.cold_booted} start from their disks (`on_incompatible: cold_boot`)\n"
        f"  {stakes.refused} refuse to wake until `fleetspec agent wake --cold`, or the old kernel"
    )
