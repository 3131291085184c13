"""Runs `plan` and `apply`, and prints their progress. Import it only after gevent's patch."""

import contextlib
import functools
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from fleetspec import images, spec
from fleetspec.cli import display, plan_report, queries
from fleetspec.errors import CHANGES_PENDING, FleetspecError
from fleetspec.planning import permission, planfile
from fleetspec.planning.intent import Intent
from fleetspec.rollout import passes, session
from fleetspec.rollout.recovery import Rescue
from fleetspec.rollout.target import Progress, Target

INTERRUPTED = 130


def plan(path: Path, groups: Sequence[str], *, out: Path | None, check: bool, as_json: bool) -> int:
    if out:
        planfile.require_writable(out)
    intent = Intent.of(spec.load(path), groups)
    display.warn(*images.omissions(intent.fleet))
    with session.surveyed(intent, to_apply=False) as survey:
        document = survey.document()
    if as_json:
        display.print_json(document)
    else:
        print(plan_report.plan_text(document))
    plans = document.hosts.values()
    if out and not any(each.refusals for each in plans):
        planfile.write(document, out)
        print(f"Saved; carry it out with `fleetspec apply {out}`.", file=sys.stderr)
    problems = [f"{each.host}: {text}" for each in plans for text in each.errors + each.refusals]
    if problems:
        raise FleetspecError("\n".join(problems))
    return CHANGES_PENDING if check and any(each.has_changes for each in plans) else 0


def apply(
    intent: Intent,
    earlier: planfile.Plan | None = None,
    *,
    yes: bool,
    rollback: bool = False,
    allow_destroy: Sequence[str] = (),
    rescue: Rescue | None = None,
) -> int:
    """With `rescue`, also restore from the bucket what lost hosts or replaced storage had."""
    started = time.monotonic()
    lost, living = (rescue.hosts, rescue.living) if rescue else ((), ())
    with session.surveyed(intent, to_apply=True, rescued=lost, refilled=living) as survey:
        targets = survey.targets
        if rescue:
            rescue.require_loss(survey.ownership)
        display.warn(*images.omissions(intent.fleet))
        _say(plan_report.plan_text(survey.document()))
        for warning in permission.check_named(targets, allow_destroy):
            _say(f"warning: {warning}")
        permission.check_permitted(targets, earlier, rollback, allow_destroy)
        survey.storage_ids.require_recorded(targets.values())
        if not yes and (rescue or any(target.plan.has_changes for target in targets.values())):
            queries.confirm("Apply this plan?")
        session.build_artifacts(survey, _say)
        intent.save_placement(survey.ownership.moves)
        survey.storage_ids.before_rollout(targets.values())

        def prepare() -> None:
            ending = "Apply again to finish."
            permission.check_permitted(targets, None, rollback, allow_destroy, ending)
            session.build_artifacts(survey, _say)

        with _deferred_interrupt() as interrupted:
            _show_progress(targets, interrupted.is_set)
            rollout = passes.run(survey, rescue, prepare, _say, interrupted.is_set)
    for line in survey.storage_ids.after_rollout():
        _say(line)
    summary = plan_report.summary(rollout, time.monotonic() - started)
    if rollout.stopped_because == "interrupted":
        print(f"{summary}\nInterrupted; apply again to finish.", file=sys.stderr)
        return INTERRUPTED
    if "not attempted" in rollout.outcomes.values():
        summary += f"\nThe rollout stopped: {rollout.stopped_because}."
    if rollout.reasons:
        raise FleetspecError(summary)
    _say(summary)
    return 0


def _show_progress(targets: Mapping[str, Target], should_stop: Callable[[], bool]) -> None:
    width = max(map(len, targets), default=0)

    def report(host: str, stage: str, text: str) -> None:
        _say(f"{host:<{width}}  {stage:<9}  {text}")

    for name, target in targets.items():
        target.progress = Progress(functools.partial(report, name), should_stop)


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


def _say(text: str) -> None:
    # A closed pipe must not stop an apply halfway through a host.
    with contextlib.suppress(BrokenPipeError):
        print(text, flush=True)
