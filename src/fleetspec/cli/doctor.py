"""`fleetspec doctor`."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fleetspec.cli import display, queries
from fleetspec.cli.options import AsJson, flag, fleet_option
from fleetspec.contract.wording import counted
from fleetspec.errors import FleetspecError, UsageError

if TYPE_CHECKING:
    from fleetspec.troubleshooting.findings import Finding

_INDENT = 27


def register(app: typer.Typer) -> None:
    app.command()(doctor)


def doctor(
    fleet: Annotated[
        Path | None, fleet_option("Also check for this fleet. By default, the one here, if any.")
    ] = None,
    connect: Annotated[
        bool, flag("--connect", "Also log in to each host, and read each Debian mirror.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Check that this machine has what `apply` and the builds need, and name each remedy.

    It checks the platform, ssh, git, the build tools, Debian's archive keys, user namespaces, and
    the space and mount options of the cache and of TMPDIR. With a fleet, it also checks the spec,
    the lock, every secret, each host's SSH keys, and a container engine and skopeo if an image
    needs them. It runs the commands that give secrets, and prints no value. It changes nothing,
    and contacts no server without --connect. `plan` checks the hosts themselves.

    A problem would stop an apply, and makes the command exit 1. A warning would stop only some
    fleets or commands.
    """
    findings = []
    for finding in _findings(fleet, connect=connect):
        findings.append(finding)
        if not as_json:
            level = "PROBLEM" if finding.level == "problem" else finding.level
            text = finding.text.replace("\n", "\n" + " " * _INDENT)
            print(display.inert(f"{level:9}{finding.check}".ljust(_INDENT) + text), flush=True)
    counts = Counter(finding.level for finding in findings)
    if as_json:
        display.print_json({"findings": findings})
    elif not counts["problem"]:
        print(f"\nNo problem, and {counted(counts['warning'], 'warning')}.")
    if counts["problem"]:
        problems = counted(counts["problem"], "problem")
        raise FleetspecError(f"{problems} would stop an apply; each names its remedy")


def _findings(path: Path | None, *, connect: bool) -> Iterator["Finding"]:
    from fleetspec.troubleshooting import fleet_checks, machine_checks
    from fleetspec.troubleshooting.findings import Finding

    try:
        fleet = queries.load_if_any(path)
    except UsageError as error:
        yield from machine_checks.check(None)
        yield Finding("spec", "problem", str(error))
        return
    if connect and fleet is None:
        raise UsageError("--connect needs a fleet; name one with -f PATH")
    yield from machine_checks.check(fleet)
    if fleet:
        yield from fleet_checks.check(fleet)
        yield from fleet_checks.connect(fleet) if connect else ()
