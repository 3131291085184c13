"""The commands `plan`, `apply` and `verify`."""

import atexit
import gc
from pathlib import Path
from typing import Annotated

import typer

from fleetspec.cli import display
from fleetspec.cli.options import HERE, AsJson, FleetPath, Yes, argument, flag, option

Groups = Annotated[
    list[str] | None, option("GROUP", "Only this group's hosts. May be repeated.", "--group")
]
Locked = Annotated[bool, flag("--locked", "Refuse to run if fleet.lock would change.")]


def register(app: typer.Typer) -> None:
    for command in (plan, apply, verify):
        app.command()(command)


def prepare() -> None:
    # Most objects come from the imports and last to the end, so collecting finds little.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    from fleetspec.engine.gevent_patch import patch

    patch()


def plan(
    fleet: FleetPath = HERE,
    out: Annotated[Path | None, option("FILE", "Save the plan, for `apply FILE`.")] = None,
    check: Annotated[bool, flag("--check", "Exit 3 if changes are pending.")] = False,
    as_json: AsJson = False,
    group: Groups = None,
) -> None:
    """Ask the hosts what they have, and show what apply would change.

    Its JSON lists losses under `destroys`, `expires` and `prunes`, and also has `restarts`,
    `fell_back` and `narrowed_egress`. A saved plan is that JSON, and holds no secret.
    """
    prepare()
    from fleetspec.cli import rollouts

    raise typer.Exit(rollouts.plan(fleet, group or (), out=out, check=check, as_json=as_json))


def apply(
    plan_file: Annotated[Path | None, argument("[FILE]", "A plan saved by `plan --out`.")] = None,
    fleet: FleetPath = HERE,
    yes: Yes = False,
    group: Groups = None,
    locked: Locked = False,
    rollback: Annotated[
        bool, flag("--rollback", "Allow a commit older than the hosts have.")
    ] = False,
    allow_destroy: Annotated[
        list[str] | None,
        option(
            "NAME",
            "Allow erasing, expiring or pruning this instance, or those of TENANT/AGENT. "
            "May be repeated.",
        ),
    ] = None,
) -> None:
    """Bring the hosts to the spec, wave by wave.

    Without a terminal, it needs --yes. It exits 1 if any host failed, even within `max_failures`,
    and 130 if it is interrupted. A second Ctrl-C quits at once.
    """
    prepare()
    from fleetspec import spec
    from fleetspec.cli import rollouts
    from fleetspec.planning import permission, planfile
    from fleetspec.planning.intent import Intent

    saved = planfile.read(plan_file) if plan_file else None
    intent = Intent.of(spec.load(fleet), group or (saved.groups if saved else ()), locked=locked)
    if saved:
        permission.check_same_spec(saved, intent, plan_file)
    names = allow_destroy or ()
    raise typer.Exit(rollouts.apply(intent, saved, yes=yes, rollback=rollback, allow_destroy=names))


def verify(fleet: FleetPath = HERE, as_json: AsJson = False, group: Groups = None) -> None:
    """Run testinfra checks against the live hosts.

    Its JSON is a list of `{host, check, status, details}`. It also fails if it cannot read Debian's
    security suite, or if the lock marks an image `undated`.
    """
    prepare()
    from fleetspec.ssh.errors import printable
    from fleetspec.verify import suite

    results = suite.verify(fleet, group or ())
    statuses = [result.status for result in results]
    if as_json:
        display.print_json(results)
    else:
        width = max((len(result.host) for result in results), default=0)
        for result in results:
            print(f"{result.host:<{width}}  {result.status:<7}  {result.check.replace('_', ' ')}")
            for detail in result.details:
                print(f"{'':<{width + 11}}  {printable(detail)}")
        print(", ".join(f"{statuses.count(s)} {s}" for s in ("passed", "failed", "skipped")))
    raise typer.Exit(int("failed" in statuses))
