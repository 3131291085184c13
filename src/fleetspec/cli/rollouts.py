"""Runs `plan` and `apply`, and prints their progress. Import it only after gevent's patch."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import msgspec

from fleetspec import images
from fleetspec.cli import display, plan_report, queries
from fleetspec.cli.progress import Reporter
from fleetspec.engine import runner
from fleetspec.errors import CHANGES_PENDING, FleetspecError
from fleetspec.images import updates
from fleetspec.planning import file_diffs, permission, planfile
from fleetspec.planning.intent import Intent
from fleetspec.rollout import fleet_deploys, passes, session
from fleetspec.rollout.recovery import Rescue
from fleetspec.rollout.target import Progress, Target
from fleetspec.rollout.waves import Rollout
from fleetspec.ssh.errors import HostError

INTERRUPTED = 130


def plan(
    intent: Intent, *, out: Path | None, check: bool, diff: bool, as_json: bool, check_updates: bool
) -> int:
    display.warn(*images.omissions(intent.fleet))
    # The fleet's own deploys may print.
    with contextlib.redirect_stdout(sys.stderr), session.surveyed(intent, to_apply=False) as survey:
        document, targets = survey.document(), survey.targets
        found = runner.in_parallel(_changed_lines, targets.values()) if diff else []
        diffs = dict(zip(targets, found, strict=False))
    if not as_json:
        print(plan_report.plan_text(document, diffs), flush=True)  # The mirror may take a moment.
    # The versions that the lock lacks have just been looked up, so they are current.
    locked = intent.found_lock.inputs if intent.found_lock else {}
    behind = updates.notices(intent.fleet, locked) if check_updates else []
    if as_json:
        unsaved = ({"diffs": diffs} if diff else {}) | ({"updates": behind} if behind else {})
        display.print_json(msgspec.to_builtins(document) | unsaved)
    display.warn(*(f"note: {notice}" for notice in behind))
    try:
        intent.supply.require(_pushes(document))
    except FleetspecError as error:
        display.warn(f"warning: `apply` would stop: {error}")
    plans = document.hosts.values()
    if out and not any(each.refusals for each in plans):
        planfile.write(document, out)
        print(f"Saved; carry it out with `fleetspec apply {out}`.", file=sys.stderr)
    problems = [f"{each.host}: {text}" for each in plans for text in each.errors + each.refusals]
    if problems:
        raise FleetspecError("\n".join(problems))
    return CHANGES_PENDING if check and any(each.has_changes for each in plans) else 0


def _pushes(document: planfile.Plan) -> list[str]:
    changing = (each for each in document.hosts.values() if each.has_changes)
    return list(dict.fromkeys(name for each in changing for name in each.pushes))


def _changed_lines(target: Target) -> list[str]:
    if not target.plan.has_changes:
        return []
    run = target.connector.connection.run
    return [*file_diffs.of_release(target, run), *fleet_deploys.changed_lines(target)]


def apply(
    intent: Intent,
    earlier: planfile.Plan | None,
    reporter: Reporter,
    *,
    yes: bool,
    rollback: bool = False,
    allow_destroy: Sequence[str] = (),
    rescue: Rescue | None = None,
) -> int:
    """With `rescue`, also restore from the bucket what lost hosts or replaced storage had."""
    started, say = time.monotonic(), reporter.say
    lost, living = (rescue.hosts, rescue.living) if rescue else ((), ())
    with (
        contextlib.redirect_stdout(sys.stderr),  # The fleet's own deploys may print.
        session.surveyed(intent, to_apply=True, rescued=lost, refilled=living) as survey,
    ):
        targets, document = survey.targets, survey.document()
        if rescue:
            rescue.require_loss(survey.ownership)
        display.warn(*images.omissions(intent.fleet))
        reporter.event("plan", plan_report.plan_text(document), plan=document)
        for warning in permission.check_named(targets, allow_destroy):
            say(f"warning: {warning}")
        permission.check_permitted(targets, earlier, rollback, allow_destroy)
        survey.storage_ids.require_recorded(targets.values())
        intent.supply.require(_pushes(document))
        if not yes and (rescue or any(target.plan.has_changes for target in targets.values())):
            queries.confirm("Apply this plan?")

        def prepare() -> None:
            ending = "Apply again to finish."
            permission.check_permitted(targets, None, rollback, allow_destroy, ending)
            session.build_artifacts(survey, say)

        def plan_again(target: Target) -> None:
            shown = target.plan
            session.look_again(survey, target)
            if unseen := set(target.plan.restarts) - set(shown.restarts):
                problem = f"its deploys have run, and {min(unseen)} would now restart"
                raise HostError(target.name, f"{problem}; apply again to see that plan")
            ending = "Only its `before` deploys have run."
            permission.check_permitted({target.name: target}, None, rollback, allow_destroy, ending)
            survey.storage_ids.before_rollout([target])

        with reporter.working(lambda: _uploads(targets)):
            session.build_artifacts(survey, say)
            intent.save_placement(survey.ownership.moves)
            survey.storage_ids.before_rollout(targets.values())
            with _deferred_interrupt() as interrupted:
                reporter.width = max(map(len, targets), default=0)
                for name, target in targets.items():
                    target.progress = Progress(partial(reporter.step, name), interrupted.is_set)
                    target.progress.plan_again = partial(plan_again, target)
                rollout = passes.run(survey, rescue, prepare, say, interrupted.is_set)
    for line in survey.storage_ids.after_rollout():
        say(line)
    return _conclude(rollout, reporter, time.monotonic() - started)


def _conclude(rollout: Rollout, reporter: Reporter, seconds: float) -> int:
    summary = plan_report.summary(rollout, seconds)
    is_interrupted = rollout.stopped_because == "interrupted"
    if "not attempted" in rollout.outcomes.values() and not is_interrupted:
        summary += f"\nThe rollout stopped: {rollout.stopped_because}."
    keys = {key: getattr(rollout, key) for key in ("outcomes", "reasons", "stopped_because")}
    line = None if is_interrupted or rollout.reasons else summary
    reporter.event("summary", line, **keys, seconds=round(seconds, 1))
    if is_interrupted:
        print(f"{summary}\nInterrupted; apply again to finish.", file=sys.stderr)
        return INTERRUPTED
    if rollout.reasons:
        raise FleetspecError(summary)
    return 0


def _uploads(targets: Mapping[str, Target]) -> dict[str, float]:
    files = {name: target.connector.upload for name, target in targets.items()}
    return {
        name: file.tell() / os.fstat(file.fileno()).st_size
        for name, file in files.items()
        if file and not file.closed
    }


@contextlib.contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """The first Ctrl-C or SIGTERM sets the event, and the second ends the process."""
    interrupted = threading.Event()

    def notice(*_: object) -> None:
        if interrupted.is_set():
            os.write(2, b"\nQuitting. A host that is not confirmed goes back by itself.\n")
            os._exit(INTERRUPTED)
        interrupted.set()
        os.write(2, b"\nStopping once the hosts that have switched are done. Ctrl-C again quits.\n")

    before = {number: signal.signal(number, notice) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield interrupted
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
