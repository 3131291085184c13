"""`fleetspec agent upgrade`: moving instances to their host's current guest and Firecracker."""

from typing import TYPE_CHECKING, Annotated

from fleetspec.cli import display, queries
from fleetspec.cli.options import HERE, AsJson, FleetPath, Yes, argument
from fleetspec.contract.wording import counted
from fleetspec.errors import FleetspecError, UsageError

if TYPE_CHECKING:
    from fleetspec.client import HostClient


def upgrade(
    under: Annotated[
        str | None, argument("[TENANT[/AGENT[/KEY]]]", "Only these instances.")
    ] = None,
    yes: Yes = False,
    fleet: FleetPath = HERE,
    as_json: AsJson = False,
) -> None:
    """Restart the instances on an earlier guest or Firecracker, each after a checkpoint.

    A host restarts one at a time, and puts sleepers back to sleep. It skips quarantined instances,
    and an agent's other instances after one fails. The command names those and exits 1.
    """
    from fleetspec import spec
    from fleetspec.client import ask_hosts, restarts
    from fleetspec.spec.problems import shown, suggest

    loaded = spec.load(fleet)
    known = {*loaded.tenants, *(agent.id for agent in loaded.agents())}
    if under and "/".join(under.split("/")[:2]) not in known:
        raise UsageError(f"there is no tenant or agent {shown(under)}; {suggest(under, known)}")
    found = queries.ask_living(loaded, lambda client: restarts.outdated(client, under))
    if count := sum(map(len, found.results.values())):
        queries.confirm(f"Restart {counted(count, 'instance')}? They keep only their disks.", yes)
    restarted: list[str] = []
    failed: dict[str, str] = {}

    def restart(client: "HostClient") -> None:
        instances = found.results[client.host.name]
        for name, failure in restarts.restart(client, instances, queries.PATIENCE + 60):
            if failure:
                failed[name] = failure
                continue
            restarted.append(name)
            if not as_json:
                print(display.inert(f"restarted {name}"), flush=True)

    done = ask_hosts([loaded.hosts[host] for host, own in found.results.items() if own], restart)
    if as_json:
        display.print_json({"restarted": sorted(restarted), "failed": failed})
    elif not count and found.results:
        print("No instance runs on an earlier guest or Firecracker.")
    problems = [display.inert(f"{name}: {why}") for name, why in sorted(failed.items())]
    problems += map(str, (found.failures | done.failures).values())
    if problems:
        raise FleetspecError("\n".join([*problems, "Fix that, and run this command again."]))
