"""`fleetspec action`: what agents did, or ask to do."""

import base64
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from fleetspec.cli import display, queries
from fleetspec.cli.options import HERE, AsJson, FleetPath, Limit, Yes, argument, flag, option
from fleetspec.contract import actions, control
from fleetspec.contract.actions import Intent, Shown
from fleetspec.errors import FleetspecError, UsageError

if TYPE_CHECKING:
    from fleetspec.client.actions import ActionClient

ActionId = Annotated[str, argument("ACTION", "The action's id.")]
Key = Annotated[
    Path | None, option("FILE", "Your SSH key. By default, a listed one that you have.")
]
Ca = Annotated[Path | None, option("FILE", "Trust this CA for the ingress's certificate.")]
NoSsh = Annotated[bool, flag("--no-ssh", "Go straight to the ingress.")]
Reason = Annotated[str, option("TEXT", "For the audit trail and the agent.")]
_DECISIONS: dict[actions.Decision, str] = {
    "approve": "Let an action run once, exactly as shown, or keep what a review objected to.",
    "reject": "Refuse an action, or roll back what a review objected to.",
}


def register(app: typer.Typer) -> None:
    group = typer.Typer(help="Risky actions, and their approvals.", no_args_is_help=True)
    group.command("list")(list_actions)
    group.command()(show)
    for decision, summary in _DECISIONS.items():
        group.command(decision, help=summary)(_decision_command(decision))
    group.command()(resolve)
    app.add_typer(group, name="action")


def list_actions(
    name: Annotated[str | None, argument("[ID]", "A tenant, an agent or an instance.")] = None,
    closed: Annotated[bool, flag("--all", "Include actions that have ended.")] = False,
    limit: Limit = 200,
    key: Key = None,
    ca: Ca = None,
    no_ssh: NoSsh = False,
    fleet: FleetPath = HERE,
    as_json: AsJson = False,
) -> None:
    """List the open actions. An approver without SSH sees those that wait for them."""
    queries.require_text(name)
    query = actions.Query(instance=name, closed=closed, limit=limit + 1)
    answers = _client(fleet, key, ca, no_ssh).search(query)
    found = [shown for each in answers.results.values() for shown in each]
    found = [s for s in found if not name or f"{s.action.instance}/".startswith(f"{name}/")]
    if len(found) > limit:
        display.warn(f"these are the newest {limit}; raise --limit for more")
    found = sorted(found, key=lambda shown: shown.action.created)[-limit:]
    if as_json:
        display.print_json([_plain(shown) for shown in found])
    elif answers.results:
        header = ("ACTION", "ASKED", "INSTANCE", "TIER", "STATE", "WHAT", "REPEATS")
        display.print_table(header, (_row(shown.action) for shown in found))
    queries.end_with(answers.failures)


def _row(action: actions.Action) -> tuple[str, ...]:
    where = (action.id, display.moment(action.created), action.instance)
    return (*where, action.tier, action.state, action.what, action.repeats or "")


def show(
    action: ActionId,
    key: Key = None,
    ca: Ca = None,
    no_ssh: NoSsh = False,
    fleet: FleetPath = HERE,
    as_json: AsJson = False,
) -> None:
    """Show an action, with its exact arguments.

    It also prints the idempotency key that the service got.
    """
    queries.require_text(action)
    shown = _client(fleet, key, ca, no_ssh).find(action)
    display.print_result(as_json, _plain(shown), _described(shown))


def _decision_command(decision: actions.Decision) -> Callable[..., None]:
    def decide(
        action: ActionId,
        reason: Reason = "",
        yes: Yes = False,
        key: Key = None,
        ca: Ca = None,
        no_ssh: NoSsh = False,
        fleet: FleetPath = HERE,
    ) -> None:
        client = _client(fleet, key, ca, no_ssh)
        queries.require_text(action, reason)
        _ = client.signer  # Report a missing key before prompting.
        shown = client.find(action)
        if shown.action.state not in actions.UNDECIDED:
            raise FleetspecError(
                f"{action} is {shown.action.state} already, so it takes no decision"
            )
        print(_described(shown), end="\n\n", flush=True)
        queries.confirm(f"{decision.capitalize()} {action}?", yes)
        statement = actions.Statement(id=action, decision=decision, seen=shown.seen, reason=reason)
        if not (decided := client.submit(shown.host, statement)):
            problem = f"{action} is for `{shown.action.approvers}` to decide"
            raise FleetspecError(f"{problem}, and your key is not listed there")
        print(f"{action}: {decided[0].action.state.replace('_', ' ')}")

    return decide


def resolve(
    action: ActionId,
    happened: Annotated[
        bool | None, flag("--happened/--not-happened", "The outcome at the service.")
    ] = None,
    reason: Reason = "",
    fleet: FleetPath = HERE,
) -> None:
    """Record the outcome of an action whose outcome is unknown. Nothing is sent."""
    from fleetspec.client import HostClient

    queries.require_text(action, reason)
    if happened is None:
        raise UsageError(f"look for {action} at the service, then add --happened or --not-happened")
    shown = _client(fleet, None, None, True).find(action)
    with HostClient(queries.load(fleet).hosts[shown.host]) as client:
        resolution = actions.Resolution(id=action, happened=happened, reason=reason)
        display.say(f"{action}: {client.call(control.RESOLVE, resolution).action.detail}")


def _client(fleet: Path, key: Path | None, ca: Path | None, no_ssh: bool) -> "ActionClient":
    from fleetspec.client.actions import ActionClient

    return ActionClient(queries.reach(fleet), key, ca, ssh=not no_ssh)


def _plain(shown: Shown) -> dict[str, object]:
    fields = {"host": shown.host, **msgspec.structs.asdict(shown.action)}
    if shown.intent:
        fields |= {"intent": shown.intent, "arguments": _body(shown.intent)}
    return fields


def _described(shown: Shown) -> str:
    action, intent = shown.action, shown.intent
    undecided = action.state in actions.UNDECIDED
    facts = {
        "action": f"{action.id} on {shown.host}",
        "instance": action.instance,
        "idempotency key": action.key,
        "what": action.what,
        "tier": action.tier,
        "state": ": ".join(filter(None, [action.state, action.detail])),
        "asked": display.moment(action.created),
        "checkpoint": action.checkpoint,
        "approvers": action.approvers,
        "decided by": action.decided_by,
        "expires": undecided and action.expires and display.moment(action.expires),
        "WARNING": action.repeats and f"a possible repeat of action {action.repeats}",
        "unreadable": intent and intent.unreadable,
    }
    lines = [f"{name}: {_visible(str(value))}" for name, value in facts.items() if value]
    # Indented, so that no argument can pass for one of the lines above.
    return "\n".join([*lines, "", *(f"  | {_visible(line)}" for line in _request(intent))])


def _request(intent: Intent | None) -> list[str]:
    if intent is None:
        return ["(its arguments are no longer kept, or not shown to a viewer)"]
    if intent.in_guest:
        return [intent.tool or "", "", *_body(intent).split("\n")]
    target = f"{intent.path or '/'}{'?' * bool(intent.query)}{intent.query}"
    headers = (f"{name}: {value}" for name, value in intent.headers)
    return [f"{intent.method} {target}", *headers, "", *_body(intent).split("\n")]


def _body(intent: Intent) -> str:
    try:
        return intent.body.decode()
    except UnicodeDecodeError:
        encoded = base64.b64encode(intent.body).decode()
        return f"({len(intent.body)} bytes that are not text, in base64)\n{encoded}"


def _visible(text: str) -> str:
    """Escape the characters that are invisible or would reorder the text."""
    return "".join(
        f"\\u{{{ord(c):x}}}" if c != " " and unicodedata.category(c)[0] in "CZ" else c for c in text
    )
