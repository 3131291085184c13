"""Helpers with which commands query the hosts and prompt the operator."""

import select
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

from fleetspec.cli import completion, display
from fleetspec.cli.options import HERE, argument
from fleetspec.contract.control import Call, Reply, Request
from fleetspec.errors import FleetspecError, UsageError

if TYPE_CHECKING:
    from fleetspec.client import Answers, HostClient
    from fleetspec.spec import Fleet

# The first start on a host bakes a template, and saving a large disk takes long.
PATIENCE = 3600

InstanceName = Annotated[
    str, argument("ID", "An instance: TENANT/AGENT or TENANT/AGENT/KEY.", completion.instances)
]

_Answer = TypeVar("_Answer")


def load(fleet: Path) -> "Fleet":
    from fleetspec import spec

    return spec.load(fleet)


def load_if_any(path: Path | None) -> "Fleet | None":
    """Load the fleet. Without -f, YAML files here that are not a fleet are ignored."""
    from fleetspec import spec

    try:
        return spec.load(path or HERE)
    except UsageError:
        if path or any(HERE.glob("fleet.*ml")) or (HERE / "fleet.lock").exists():
            raise
        return None


def with_owner(fleet: Path, name: str, ask: Callable[["HostClient"], _Answer]) -> _Answer:
    from fleetspec.client import owners

    return owners.ask_owner(load(fleet), name, ask)


def ask_owner(fleet: Path, name: str, call: Call[Request, Reply], request: Request) -> Reply:
    return with_owner(fleet, name, lambda client: client.call(call, request, timeout=PATIENCE + 60))


def ask_all(fleet: Path, ask: Callable[["HostClient"], _Answer]) -> "Answers[_Answer]":
    return ask_living(load(fleet), ask)


def ask_living(loaded: "Fleet", ask: Callable[["HostClient"], _Answer]) -> "Answers[_Answer]":
    from fleetspec.client import ask_hosts

    warn_of_lost(loaded)
    return ask_hosts(loaded.living_hosts, ask)


def warn_of_lost(loaded: "Fleet") -> None:
    if lost := [host.name for host in loaded.hosts.values() if host.state == "lost"]:
        display.warn(f"not asked, as declared lost: {', '.join(lost)}")


def end_with(failures: Mapping[str, FleetspecError | str]) -> None:
    """Fail if any host failed, so that a partial answer does not look complete."""
    if failures:
        raise FleetspecError("\n".join(map(str, failures.values())))


def require_known(loaded: "Fleet", under: str | None) -> None:
    """Raise unless `under` is empty, or names a tenant, an agent or one of its instances."""
    from fleetspec.spec.problems import shown, suggest

    known = {*loaded.tenants, *(agent.id for agent in loaded.agents())}
    if under and "/".join(under.split("/")[:2]) not in known:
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
