"""`fleetspec agent accept`, which moves instances to the spec's current pins."""

from typing import TYPE_CHECKING, Annotated

from fleetspec.cli import display, queries
from fleetspec.cli.options import HERE, AsJson, FleetPath, Yes, argument, flag
from fleetspec.contract import control
from fleetspec.errors import FleetspecError, UsageError

if TYPE_CHECKING:
    from fleetspec.client import HostClient


def accept(
    name: Annotated[str, argument("ID", "An instance, or TENANT/AGENT with --all.")],
    every: Annotated[bool, flag("--all", "Every instance of the agent.")] = False,
    yes: Yes = False,
    fleet: FleetPath = HERE,
    as_json: AsJson = False,
) -> None:
    """Let an instance keep its state under the spec's models, tools, prompts and stores."""
    queries.require_text(name)
    if every and name.count("/") != 1:
        raise UsageError(f"{name!r} is not an agent; with --all, write TENANT/AGENT")
    queries.confirm(f"Let {name} go on under the spec's pins, with its data as it is?", yes)
    failures: dict[str, FleetspecError] = {}
    if every:
        answers = queries.ask_all(fleet, lambda client: _accept_all(client, name, failures))
        results = [accepted for found in answers.results.values() for accepted in found]
        failures.update(answers.failures)
        if not results and not failures:
            raise UsageError(f"no instance of {name} has ever run; see `fleetspec agent list`")
    else:
        results = [queries.ask_owner(fleet, name, control.ACCEPT, control.Target(instance=name))]
    display.print_result(as_json, results, *map(_described, results))
    queries.end_with(failures)


def _described(accepted: control.Accepted) -> str:
    what = "; ".join(accepted.changes) or "nothing, as its pins are current"
    return f"{accepted.instance}: accepted {what}"


def _accept_all(
    client: "HostClient", agent: str, failures: dict[str, FleetspecError]
) -> list[control.Accepted]:
    from fleetspec.client import RefusedError

    results = []
    for info in client.call(control.INSTANCES):
        if f"{info.tenant}/{info.agent}" == agent and info.state != "new":
            target = control.Target(instance=info.name)
            try:
                results.append(client.call(control.ACCEPT, target, timeout=queries.PATIENCE))
            except RefusedError as error:
                failures[info.name] = error
    return results
