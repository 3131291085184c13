"""Helpers with which commands query the hosts and prompt the operator."""

import os
import select
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

from fleetspec.cli import completion, display
from fleetspec.cli.options import HERE, argument
from fleetspec.contract.control import Call, Reply, Request
from fleetspec.contract.names import agent_of
from fleetspec.errors import FleetspecError, UsageError

if TYPE_CHECKING:
    from fleetspec.client import Answers, AnyFleet, HostClient, Scheduler
    from fleetspec.spec import Fleet

# The first start on a host bakes a template, and saving a large disk takes long.
PATIENCE = 3600

InstanceName = Annotated[
    str, argument("ID", "An instance: TENANT/AGENT or TENANT/AGENT/KEY.", completion.instances)
]

_Answer = TypeVar("_Answer")


def load(fleet: Path) -> "Fleet":
    from fleetspec import spec

    if os.environ.get("FLEETSPEC_URL") and fleet == HERE:
        problem = "this command needs the spec, and does not work through FLEETSPEC_URL"
        raise UsageError(f"{problem}; unset that, or name the fleet with -f")
    return spec.load(fleet)


def reach(fleet: Path) -> "AnyFleet":
    """Return the fleet of a day-to-day command: the one at FLEETSPEC_URL, or else the spec's."""
    if not os.environ.get("FLEETSPEC_URL"):
        return load(fleet)
    from fleetspec.client.remote import RemoteFleet

    if fleet != HERE:
        raise UsageError(f"both FLEETSPEC_URL and {fleet} name a fleet; unset or drop one of them")
    return RemoteFleet.from_environment()


def load_if_any(path: Path | None) -> "Fleet | None":
    """Load the fleet. Without -f, YAML files here that are not a fleet are ignored."""
    from fleetspec import spec

    try:
        return spec.load(path or HERE)
    except UsageError:
        if path or any(HERE.glob("fleet.*ml")) or (HERE / "fleet.lock").exists():
            raise
        return None


def with_owner(fleet: Path, name: str, ask: Callable[["Scheduler"], _Answer]) -> _Answer:
    from fleetspec.client import owners

    return owners.ask_owner(reach(fleet), name, ask)


def ask_owner(fleet: Path, name: str, call: Call[Request, Reply], request: Request) -> Reply:
    return with_owner(fleet, name, lambda client: client.call(call, request, timeout=PATIENCE + 60))


def ask_all(fleet: Path, ask: Callable[["Scheduler"], _Answer]) -> "Answers[_Answer]":
    from fleetspec.client import ask_schedulers

    warn_of_lost(reached := reach(fleet))
    return ask_schedulers(reached.living_hosts, ask)


def ask_living(loaded: "Fleet", ask: Callable[["HostClient"], _Answer]) -> "Answers[_Answer]":
    from fleetspec.client import ask_hosts

    warn_of_lost(loaded)
    return ask_hosts(loaded.living_hosts, ask)


def warn_of_lost(loaded: "AnyFleet") -> None:
    if lost := sorted(loaded.hosts.keys() - {host.name for host in loaded.living_hosts}):
        display.warn(f"not asked, as declared lost: {', '.join(lost)}")


def end_with(failures: Mapping[str, FleetspecError | str]) -> None:
    """Fail if any host failed, so that a partial answer does not look complete."""
    if failures:
        raise FleetspecError("\n".join(map(str, failures.values())))


def require_known(loaded: "Fleet", under: str | None) -> None:
    """Raise unless `under` is empty, or names a tenant, an agent or one of its instances."""
    from fleetspec.spec.problems import shown, suggest

    known = {*loaded.tenants, *(agent.id for agent in loaded.agents())}
    if under and agent_of(under) not in known:
        raise UsageError(f"there is no tenant or agent {shown(under)}; {suggest(under, known)}")


def require_text(*values: str | None) -> None:
    for value in filter(None, values):
        try:
            value.encode()
        except UnicodeEncodeError:
            raise UsageError(f"{value!r} is not UTF-8; check your terminal's encoding") from None


def confirm(question: str, yes: bool = False) -> None:
    """End the command unless the operator agrees, on the terminal or with --yes."""
    if yes:
        return
    if not (sys.stdin and sys.stdin.isatty()):
        raise UsageError(f"{question} There is no terminal to ask on; add --yes")
    print(f"{question} [y/N]: ", end="", file=sys.stderr, flush=True)
    # Unlike input(), select() yields to the greenlets that renew the locks of `apply`.
    select.select([sys.stdin], [], [])
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise FleetspecError("Nothing was changed.")
