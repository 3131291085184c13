"""The commands `plan`, `apply` and `verify`."""

import atexit
import contextlib
import gc
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from fleetspec.cli import completion, display
from fleetspec.cli.options import HERE, AsJson, FleetPath, Verbose, Yes, argument, flag, option
from fleetspec.cli.progress import Reporter
from fleetspec.errors import FleetspecError

Groups = Annotated[
    list[str] | None,
    option(
        "GROUP",
        "Only this group's hosts. May be repeated.",
        "--group",
        autocompletion=completion.groups,
    ),
]
Hosts = Annotated[
    list[str] | None,
    option(
        "PATTERN",
        "Only these hosts, groups or globs, with commas between them. `!NAME` leaves one out.",
        "--limit",
        "-l",
        autocompletion=completion.hosts_and_groups,
    ),
]
Locked = Annotated[bool, flag("--locked", "Refuse to run if fleet.lock would change.")]


def register(app: typer.Typer) -> None:
    for command in (plan, apply, verify):
        app.command()(command)


def prepare() -> None:
    # Most objects last to the end of the command, so collecting finds little.
    gc.set_threshold(1_000_000)
    atexit.register(gc.freeze)
    from fleetspec.engine.gevent_patch import patch

    patch()


def plan(
    fleet: FleetPath = HERE,
    out: Annotated[Path | None, option("FILE", "Save the plan, for `apply FILE`.")] = None,
    check: Annotated[bool, flag("--check", "Exit 3 if changes are pending.")] = False,
    as_json: AsJson = False,
    group: Groups = None,
    limit: Hosts = None,
    diff: Annotated[
        bool, flag("--diff", "Show changed lines, also of `env`, but not of private files.")
    ] = False,
    no_update_check: Annotated[
        bool,
        typer.Option(
            "--no-update-check",
            envvar="FLEETSPEC_NO_UPDATE_CHECK",
            help="Do not ask the Debian mirror for later versions.",
        ),
    ] = False,
    _: Verbose = False,
) -> None:
    """Ask the hosts what they have, and show what apply would change.

    Its JSON lists losses under `destroys`, `expires` and `prunes`, and also has `restarts`,
    `fell_back`, `narrowed_egress` and `deploys`. A saved plan is that JSON, and holds no secret.
    `--diff` adds `diffs`, which is not saved. `plan` runs the code of the fleet's own deploys, and
    skips their commands.

    It notes, on standard error and under the unsaved key `updates`, where the guest's kernel or the
    Debian packages in fleet.lock are behind the mirror. Such a note is no change. The mirror gets
    10 s, and its answer is kept for 6 hours, or its failure for one.

    It warns of a host with SMT, without reflinks, or with Ubuntu, which is untested; of microcode
    that the host's kernel calls old; and of Linux 6.1 without a cure for its slow VM creation.
    """
    prepare()
    from fleetspec import spec
    from fleetspec.cli import rollouts
    from fleetspec.planning import planfile
    from fleetspec.planning.intent import Intent

    if out:
        planfile.require_writable(out)
    intent = Intent.of(spec.load(fleet), group or (), limit or ())
    status = rollouts.plan(
        intent, out=out, check=check, diff=diff, as_json=as_json, check_updates=not no_update_check
    )
    raise typer.Exit(status)


def apply(
    plan_file: Annotated[Path | None, argument("[FILE]", "A plan saved by `plan --out`.")] = None,
    fleet: FleetPath = HERE,
    yes: Yes = False,
    group: Groups = None,
    limit: Hosts = None,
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
    artifacts: Annotated[
        Path | None, option("DIR", "Build nothing, and push what `fleetspec build` wrote there.")
    ] = None,
    as_json: Annotated[bool, flag("--json", "Print one JSON event on each line.")] = False,
    _: Verbose = False,
) -> None:
    """Bring the hosts to the spec, wave by wave.

    Without a terminal, it needs --yes. It exits 1 if any host failed, even within `max_failures`,
    and 130 if it is interrupted. A second Ctrl-C quits at once.

    The guest and `debian` and `build` images are built only on x86-64 Linux. If a host needs one
    that this machine can neither build nor find in its cache, `apply` stops before it builds or
    changes anything. With `--artifacts`, each artifact must be in that folder under the name that
    the plan gives it, and match its SHA-256 there. FLEETSPEC_ARTIFACTS names such a folder too,
    also for `plan` and `host recover`.

    Each JSON event has `event` and `time`. They are `plan` (with `plan`), `message` (`text`),
    `step` (`host`, `stage`, `text`), `waiting` (`seconds`, `uploads`), `summary` (`outcomes`,
    `reasons`, `stopped_because`, `seconds`), and at a failure `error` (`message`, `status`).
    """
    prepare()
    from fleetspec import spec
    from fleetspec.cli import rollouts
    from fleetspec.planning import permission, planfile
    from fleetspec.planning.intent import Intent

    reporter, names = Reporter(as_json=as_json), allow_destroy or ()
    try:
        saved = planfile.read(plan_file) if plan_file else None
        selection = (
            (saved.groups, saved.limit) if saved and not (group or limit) else (group, limit)
        )
        intent = Intent.of(spec.load(fleet), selection[0] or (), selection[1] or (), locked=locked)
        intent = replace(intent, prebuilt=artifacts)
        if saved:
            permission.check_same_spec(saved, intent, plan_file)
        status = rollouts.apply(
            intent, saved, reporter, yes=yes, rollback=rollback, allow_destroy=names
        )
    except FleetspecError as error:
        reporter.event("error", None, message=str(error), status=error.exit_status)
        raise
    raise typer.Exit(status)


def verify(
    fleet: FleetPath = HERE,
    as_json: AsJson = False,
    group: Groups = None,
    limit: Hosts = None,
    _: Verbose = False,
) -> None:
    """Run fleetspec's testinfra checks, and the fleet's own `checks`, against the live hosts.

    Its JSON is a list of `{host, check, status, details}`. It also fails if it cannot read Debian's
    security suite, or if the lock marks an image `undated`. A machine without apt skips that suite.
    """
    prepare()
    from fleetspec.ssh.errors import printable
    from fleetspec.verify import suite

    with contextlib.redirect_stdout(sys.stderr):  # The fleet's deploys may print.
        results = suite.verify(fleet, group or (), limit or ())
    statuses = [result.status for result in results]
    if as_json:
        display.print_json(results)
    else:
        width = max((len(result.host) for result in results), default=0)
        for result in results:
            check = result.check if "." in result.check else result.check.replace("_", " ")
            print(f"{result.host:<{width}}  {result.status:<7}  {printable(check)}")
            for detail in result.details:
                print(f"{'':<{width + 11}}  {printable(detail)}")
        print(", ".join(f"{statuses.count(s)} {s}" for s in ("passed", "failed", "skipped")))
    raise typer.Exit(int("failed" in statuses))
