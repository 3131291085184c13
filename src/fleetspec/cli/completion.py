"""Completes names from the spec in a shell. It contacts no host, and reads no secret."""

import contextlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from fleetspec.errors import FleetspecError

if TYPE_CHECKING:
    from fleetspec.spec import Fleet


def _completer(names: Callable[["Fleet"], Iterable[str]]) -> Callable[..., list[str]]:
    def complete(context: typer.Context, incomplete: str) -> list[str]:
        from fleetspec import spec

        given = context.params.get("fleet") or context.params.get("path")
        with contextlib.suppress(FleetspecError, OSError):
            fleet = spec.load(Path(given or os.environ.get("FLEETSPEC_FLEET", ".")))
            return sorted({name for name in names(fleet) if name.startswith(incomplete)})
        return []

    return complete


hosts = _completer(lambda fleet: fleet.hosts)
groups = _completer(lambda fleet: (host.group for host in fleet.hosts.values()))
hosts_and_groups = _completer(lambda f: (*f.hosts, *(host.group for host in f.hosts.values())))
images = _completer(lambda fleet: fleet.images)
agents = _completer(lambda fleet: (agent.id for agent in fleet.agents()))
instances = _completer(
    lambda fleet: (
        f"{agent.id}/{key}".removesuffix("" if agent.per_user else "/")
        for agent in fleet.agents()
        for key in agent.keys or [""]
    )
)
