"""Plans and runs a fleet's own deploys, as a part of each host's turn in a rollout."""

import io
import re
from collections.abc import Iterator
from typing import Literal

import msgspec

from fleetspec.engine import own_deploys
from fleetspec.engine.own_deploys import BlockedError, Change
from fleetspec.planning import file_diffs
from fleetspec.planning.intent import Secrets
from fleetspec.rollout.target import Interrupted, Target

DRIFT = "its deploys have work to do, although they have not changed"

_PRIVATE_MODE = re.compile(r"chmod (?!'?[0-7]{2,3}[4-7]\b)")
_READ_IF_PUBLIC = (
    '[ -e "$1" ] || exit 0; find "$1" -maxdepth 0 -perm -004 | grep -q . && cat -- "$1"'
)


def add_to_plan(target: Target, secrets: Secrets) -> None:
    """Find the pending operations by a dry run. Raises HostError if a deploy is broken."""
    plan, deploys, applied = target.plan, target.host.deploys, target.observed.applied
    is_changed = deploys.digest != (applied.deploys if applied else "")
    if target.progress.deployed or plan.refusals or not (deploys.every or is_changed):
        return
    values = {name: secrets[reference] for name, reference in deploys.secrets.items()}
    texts = {n: v.decode(errors="replace") for n, v in values.items() if isinstance(v, bytes)}
    own_deploys.add_secrets(target.connector, texts)
    unread = (value for value in values.values() if not isinstance(value, bytes))
    warnings = [f"its deploys are not planned: {error}" for error in unread]
    before, after = ([], []) if warnings else _dry_runs(target, warnings)
    target.deploy_changes = [*before, *after]
    if plan.errors and not before:
        return
    if plan.errors:
        # The deploys may mend what is wrong, so the host is planned once they have run.
        warnings += (f"checked again after its deploys: {error}" for error in plan.errors)
        plan = msgspec.structs.replace(plan, errors=(), awaits_deploys=True)
    titles = tuple(each.title for each in target.deploy_changes)
    target.plan = plan.amended(
        pending=bool(titles) or is_changed,
        warnings=warnings,
        deploys=titles,
        deploys_changed=is_changed,
        drift=(*plan.drift, *[DRIFT] * (bool(titles) and not is_changed)),
    )


def run(target: Target, stage: Literal["before", "after"]) -> bool:
    """Return whether any operation had work to do."""
    changes = []

    def announce(change: Change) -> None:
        changes.append(change)
        target.progress.step("deploy", change.title)

    if stage not in target.progress.deployed:  # An apply that moves instances has several passes.
        for deploy in getattr(target.host.deploys, stage):
            own_deploys.run(
                target.connector, deploy, announce, dry=False, stopped_by=(Interrupted,)
            )
        target.progress.deployed.add(stage)
    return bool(changes)


def changed_lines(target: Target) -> Iterator[str]:
    """Yield a diff for each file that a pending operation uploads, unless it may be secret."""
    for change in target.deploy_changes:
        is_private = any(_PRIVATE_MODE.match(str(command)) for command in change.commands)
        for path, content in own_deploys.uploads(change):
            found = target.connector.run(["sh", "-c", _READ_IF_PUBLIC, "sh", path])
            text = io.TextIOWrapper(io.BytesIO(content), "utf-8", "replace").read()
            if is_private or found.status or target.connector.masked(text) != text:
                yield f"{path} is private or holds a secret, so its lines are not shown"
            else:
                yield target.connector.masked(file_diffs.between(path, found.stdout, content))


def _dry_runs(target: Target, warnings: list[str]) -> tuple[list[Change], list[Change]]:
    before: list[Change] = []
    after: list[Change] = []
    deploys, plan = target.host.deploys, target.plan
    for listed, changes in (
        (deploys.before, before),
        (() if plan.errors else deploys.after, after),
    ):
        for deploy in listed:
            try:
                own_deploys.run(target.connector, deploy, changes.append, dry=True)
            except BlockedError as error:
                if not (before or after or (changes is after and plan.has_changes)):
                    raise
                warnings.append(
                    f"planned only in part, as earlier steps are pending: {error.problem}"
                )
    return before, after
