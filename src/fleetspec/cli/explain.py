"""The command `explain`."""

from dataclasses import asdict
from typing import Annotated

import typer

from fleetspec.cli import completion, display, queries
from fleetspec.cli.options import HERE, AsJson, FleetPath, argument, option
from fleetspec.errors import UsageError


def register(app: typer.Typer) -> None:
    app.command()(explain)


def explain(
    name: Annotated[str, argument("AGENT", "An agent, as TENANT/AGENT.", completion.agents)],
    service: Annotated[str | None, option("NAME", "The service that it calls.")] = None,
    method: Annotated[
        str | None,
        option("METHOD", "By default POST with a body, and otherwise GET.", "--method", "-X"),
    ] = None,
    path: Annotated[
        str, option("PATH", "Below the service's `url`, with any query.", "--path")
    ] = "",
    tool: Annotated[str | None, option("NAME", "An MCP service's tool, or its own.")] = None,
    body: Annotated[
        str | None, option("TEXT", "The body, or the tool's arguments as JSON.", "--body", "-d")
    ] = None,
    header: Annotated[
        list[str] | None, option("'NAME: VALUE'", "A header. May be repeated.", "--header", "-H")
    ] = None,
    command: Annotated[str | None, option("TEXT", "A command line in its workspace.")] = None,
    writes: Annotated[str | None, option("PATH", "A path that its workspace writes.")] = None,
    egress: Annotated[str | None, option("HOST:PORT", "A destination, in place of a call.")] = None,
    fleet: FleetPath = HERE,
    as_json: AsJson = False,
) -> None:
    """Say which tier and rule a call gets, or whether a destination is allowed, and why.

    It works offline, so it resolves no name and asks no classifier.
    """
    from pydantic import ValidationError

    from fleetspec.review import explanations
    from fleetspec.spec.model.expectations import Call
    from fleetspec.spec.model.words import parse_destination

    queries.require_text(path, tool, body, command, writes, *header or ())
    if bool(egress) == bool(
        service or tool or method or path or body or header or command or writes
    ):
        raise UsageError(
            "describe a call with --service, --tool, --command or --writes, or give --egress alone"
        )
    loaded = queries.load(fleet)
    agent = explanations.find_agent(loaded, name)
    headers = {
        key: value.strip() for key, _, value in (each.partition(":") for each in header or ())
    }
    keys = {"service": service, "method": method and method.upper(), "path": path, "tool": tool}
    keys |= {"command": command, "writes": writes}
    try:
        destination = egress and parse_destination(egress)
        call = None if egress else Call.model_validate(keys | {"body": body, "headers": headers})
    except ValidationError as failure:
        error = failure.errors()[0]
        subject = f"--{error['loc'][0]}".removesuffix("s") if error["loc"] else "the call"
        raise UsageError(f"{subject}: {error.get('ctx', {}).get('error', error['msg'])}") from None
    except ValueError as error:
        raise UsageError(f"--egress: {error}") from None
    if call:
        tiered = explanations.explain_call(loaded, agent, call)
        needs = f"it needs {', '.join(tiered.precautions) or 'no precaution'}"
        lines = (f"  {line}" for line in (*tiered.reasons, needs))
        display.print_result(as_json, asdict(tiered), tiered.tier, *lines)
    else:
        judged = explanations.explain_egress(loaded, agent, destination or "")
        verdict, lines = (
            "allowed" if judged.allowed else "denied",
            (f"  {r}" for r in judged.reasons),
        )
        display.print_result(as_json, asdict(judged), verdict, *lines)
