"""`plan` and `apply`, from the spec to the exit status."""

import contextlib
import os
import select
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from fleetspec import images, spec
from fleetspec.cli import plan_report
from fleetspec.contract.wording import counted
from fleetspec.errors import CHANGES_PENDING, FleetspecError, UsageError
from fleetspec.planning import losses, planfile, preflight
from fleetspec.planning.hostplan import HostPlan
from fleetspec.planning.intent import Intent
from fleetspec.planning.survey import Survey, surveyed
from fleetspec.rollout import passes
from fleetspec.rollout.recovery import Rescue
from fleetspec.rollout.target import Target
from fleetspec.spec.problems import suggest

INTERRUPTED = 130
SPARE_BYTES = 256 * 2**20


def plan(path: Path, groups: Sequence[str], *, out: Path | None, check: bool, as_json: bool) -> int:
    intent = Intent.of(spec.load(path), groups)
    for line in images.omissions(intent.fleet):
        print(line, file=sys.stderr)
    with surveyed(intent, to_apply=False) as survey:
        document = _document(survey)
    print(
        planfile.encode(document).decode().rstrip() if as_json else plan_report.plan_text(document)
    )
    plans = document.hosts.values()
    if out and not any(each.refusals for each in plans):
        planfile.write(document, out)
        print(f"Saved; carry it out with `fleetspec apply {out}`.", file=sys.stderr)
    problems = [f"{each.host}: {text}" for each in plans for text in each.errors + each.refusals]
    if problems:
        raise FleetspecError("\n".join(problems))
    return CHANGES_PENDING if check and any(each.has_changes for each in plans) else 0


def apply(
    path: Path,
    groups: Sequence[str],
    *,
    plan_file: Path | None,
    yes: bool,
    locked: bool,
    rollback: bool,
    allow_destroy: Sequence[str],
) -> int:
    earlier = planfile.read(plan_file) if plan_file else None
    groups = groups or (earlier.groups if earlier else ())
    intent = Intent.of(spec.load(path), groups, locked=locked)
    if earlier:
        _check_same_spec(earlier, intent, plan_file)
    return _apply(intent, earlier, yes=yes, rollback=rollback, allow_destroy=allow_destroy)


def recover(fleet: spec.Fleet, rescue: Rescue, *, yes: bool, locked: bool) -> int:
    """An apply that also takes from the bucket what lost hosts or replaced storage had."""
    return _apply(Intent.of(fleet, (), locked=locked), None, yes=yes, rescue=rescue)


def _apply(
    intent: Intent,
    earlier: planfile.Plan | None,
    *,
    yes: bool,
    rollback: bool = False,
    allow_destroy: Sequence[str] = (),
    rescue: Rescue | None = None,
) -> int:
    started = time.monotonic()
    lost, living = (rescue.hosts, rescue.living) if rescue else ((), ())
    with surveyed(intent, to_apply=True, rescued=lost, refilled=living) as survey:
        targets = survey.targets
        if rescue:
            rescue.require_loss(survey.custody)
        for line in images.omissions(intent.fleet):
            print(line, file=sys.stderr)
        _say(plan_report.plan_text(_document(survey)))
        _check_named(targets, allow_destroy)
        _check_permitted(targets, earlier, rollback, allow_destroy)
        survey.storage_ids.require_recorded(targets.values())
        if not yes and (rescue or any(target.plan.has_changes for target in targets.values())):
            _ask()
        _build(survey)
        intent.save_placement(survey.custody.moves)
        survey.storage_ids.before_rollout(targets.values())

        def prepare() -> None:
            _check_permitted(targets, None, rollback, allow_destroy, "Apply again to finish.")
            _build(survey)

        with _patient_interrupt() as interrupted:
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


def _document(survey: Survey) -> planfile.Plan:
    intent, targets = survey.intent, survey.targets
    return planfile.Plan(
        kind="fleetspec-plan",
        format=planfile.FORMAT,
        fleet=intent.fleet.name,
        spec=intent.digest,
        groups=intent.groups,
        waves=tuple(wave.hosts for wave in survey.waves() if wave.number),
        hosts={name: target.plan for name, target in targets.items()},
    )


def _check_same_spec(earlier: planfile.Plan, intent: Intent, plan_file: Path | None) -> None:
    if earlier.fleet != intent.fleet.name:
        raise UsageError(f"{plan_file} is a plan for the fleet {earlier.fleet!r}; check -f")
    if earlier.spec != intent.digest:
        raise FleetspecError(
            f"the spec, its inputs or fleetspec changed since {plan_file} was saved; {planfile.AGAIN}"
        )
    if unplanned := [name for name in intent.host_names if name not in earlier.hosts]:
        raise UsageError(f"{plan_file} does not cover {unplanned[0]}; leave out --group")


def _check_named(targets: Mapping[str, Target], allow_destroy: Sequence[str]) -> None:
    doomed = [name for target in targets.values() for name in target.plan.losses]
    for allowed in allow_destroy:
        if not doomed:
            # As in the rerun of an apply that had already got that far.
            _say(f"warning: --allow-destroy {allowed}: this plan destroys nothing")
        elif not any(losses.covers(allowed, name) for name in doomed):
            known = {*doomed, *map(losses.agent_of, doomed)}
            raise UsageError(
                f"--allow-destroy {allowed} names nothing that this plan destroys; "
                + suggest(allowed, known)
            )


def _check_permitted(
    targets: Mapping[str, Target],
    earlier: planfile.Plan | None,
    rollback: bool,
    allow_destroy: Sequence[str],
    ending: str = "Nothing was changed.",
) -> None:
    """One refusal stops the whole apply, before any host changes."""
    refusals = []
    for name, target in targets.items():
        now = target.plan
        reasons = list(now.refusals)
        if earlier and not now.errors and (stale := planfile.staleness(earlier.hosts[name], now)):
            if earlier.hosts[name].errors:
                target.exclude(stale)
                continue
            reasons.append(stale)
        if now.rolls_back_from and not rollback:
            reasons.append(
                f"it has commit {now.rolls_back_from}, which is newer than {target.commit}; "
                "pull first, or give --rollback to go back"
            )
        if not now.refusals:
            reasons += _not_allowed(now, allow_destroy)
        refusals += [f"{name}: {reason}" for reason in reasons]
    if refusals:
        raise FleetspecError("\n".join([*refusals, ending]))


def _not_allowed(plan: HostPlan, allow_destroy: Sequence[str]) -> Iterator[str]:
    def lacks_flag(instance: str) -> bool:
        return not any(losses.covers(allowed, instance) for allowed in allow_destroy)

    for instance in filter(lacks_flag, plan.destroys):
        yield (
            f"this would destroy {instance} and all its state; give `--allow-destroy {instance}`, "
            "or keep it with `renamed_from`"
        )
    for agent, count in Counter(map(losses.agent_of, filter(lacks_flag, plan.expires))).items():
        yield (
            f"`expire_after` would erase {counted(count, 'instance')} of {agent}; "
            f"give `--allow-destroy {agent}`, or make it longer (`m` is minutes, and `d` days)"
        )
    for agent in dict.fromkeys(map(losses.agent_of, filter(lacks_flag, plan.prunes))):
        yield (
            f"its snapshot policy would prune checkpoints of {agent}; give "
            f"`--allow-destroy {agent}`, keep more, or pin them with `fleetspec snapshot pin`"
        )


def _ask() -> None:
    if not (sys.stdin and sys.stdin.isatty()):
        raise UsageError("there is no terminal to confirm on, so nothing was changed; give --yes")
    print("Apply this plan? Type yes: ", end="", file=sys.stderr, flush=True)
    # Unlike input(), this lets the locks' heartbeats go on.
    select.select([sys.stdin], [], [])
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise FleetspecError("Nothing was changed.")


def _build(survey: Survey) -> None:
    """All artifacts exist, and are known to fit, before the first host changes."""
    intent, changing = survey.intent, [t for t in survey.targets.values() if t.plan.has_changes]
    names = dict.fromkeys(name for target in changing for name in target.plan.pushes)
    tars = {name: images.build(intent.fleet, name, _say, intent.lock.inputs) for name in names}
    for target in changing:
        target.tars = {name: tars[name] for name in target.plan.pushes}
        needed = SPARE_BYTES + sum(tar.stat().st_size for tar in target.tars.values())
        machine = target.observed.machine
        if target.tars and machine.free_bytes < needed:
            target.exclude(preflight.lack_of_space(machine, target.host.storage.path, needed))


def _show_progress(targets: Mapping[str, Target], should_stop: Callable[[], bool]) -> None:
    width = max(map(len, targets), default=0)

    def progress(host: str, stage: str, text: str) -> None:
        _say(f"{host:<{width}}  {stage:<9}  {text}")

    for target in targets.values():
        target.progress, target.should_stop = progress, should_stop


@contextlib.contextmanager
def _patient_interrupt() -> Iterator[threading.Event]:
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
    # A reader that has left is no reason to abandon a host half-way.
    with contextlib.suppress(BrokenPipeError):
        print(text, flush=True)
