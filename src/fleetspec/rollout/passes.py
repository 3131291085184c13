"""An apply in which instances change hosts: prepare both sides, move, then name the new owners."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from fleetspec.contract import control, transit
from fleetspec.placement.ownership import Move
from fleetspec.planning.survey import Survey
from fleetspec.rollout import records, session, transfer
from fleetspec.rollout.recovery import Rescue
from fleetspec.rollout.target import Target
from fleetspec.rollout.waves import Rollout
from fleetspec.ssh.errors import HostError


def run(
    survey: Survey[Target],
    rescue: Rescue | None,
    prepare: Callable[[], None],
    say: Callable[[str], None],
    interrupted: Callable[[], bool],
) -> Rollout:
    """Return the outcome of all passes. `prepare` checks and builds a later pass's plan."""
    _vouch(survey)
    rollout = Rollout(survey.targets, survey.waves(), say, interrupted)
    rollout.run()
    if rescue and not rollout.stopped_because:
        ready = [each for name, each in survey.targets.items() if name not in rollout.reasons]
        for name, reason in rescue.refill(ready, say).items():
            rollout.fail(name, reason)
    tried: dict[Move, str | None] = {}
    while not rollout.stopped_because:
        healthy = {n: each for n, each in survey.targets.items() if n not in rollout.reasons}
        moves = [m for m in survey.ownership.moves if m.target in healthy and m not in tried]
        made = transfer.carry_out((m for m in moves if m.source in healthy), healthy, interrupted)
        if rescue and rescue.hosts and not tried and not interrupted():
            lost = (move for move in moves if move.source in rescue.hosts)
            made |= rescue.carry_out(lost, list(healthy.values()), say)
        tried |= made
        if interrupted():
            rollout.stopped_because = "interrupted"
        elif None in made.values():
            rollout = _next_pass(survey, rollout, prepare)
        else:
            if not survey.ownership.moves:
                _settle(healthy.values(), rollout)
            for name, reason in records.carry(healthy.values()).items():
                rollout.fail(name, reason)
            break
    for move, failure in tried.items():
        if failure and failure not in rollout.reasons.get(move.target, ""):
            rollout.fail(move.target, failure)
    return rollout


def _next_pass(survey: Survey[Target], earlier: Rollout, prepare: Callable[[], None]) -> Rollout:
    """Run another pass. It only changes owners, so it does not soak."""
    earlier.announce("Telling the hosts of the new owners")
    session.look(survey)
    for name, reason in earlier.reasons.items():
        if not survey.targets[name].plan.errors:
            survey.targets[name].exclude(reason)
    prepare()
    waves = [replace(wave, soak=0) for wave in survey.waves()]
    rollout = Rollout(survey.targets, waves, earlier.announce, earlier.interrupted)
    rollout.run()
    for name, outcome in rollout.outcomes.items():
        if outcome == "unchanged":
            rollout.outcomes[name] = earlier.outcomes[name]
    return rollout


def _vouch(survey: Survey[Target]) -> None:
    for name, target in survey.targets.items():
        health = target.observed.health if target.plan.has_changes else None
        taken = dict(survey.ownership.stale.get(name, {}))
        if health and health.standing != "member" and (taken or health.standing != "expired"):
            request = transit.Vouch(as_lost=health.standing == "lost", taken=taken)
            try:
                with target.scheduler() as scheduler:
                    scheduler.call(control.VOUCH, request, timeout=transfer.STEP_SECONDS)
                target.progress.vouched = True
                target.say("vouch", "it may run agents again")
            except HostError as error:
                target.exclude(error.problem)


def _settle(targets: Iterable[Target], rollout: Rollout) -> None:
    for target in targets:
        health = target.observed.health
        if target.progress.vouched or (health and health.unsettled):
            try:
                with target.scheduler() as scheduler:
                    failovers = health.failovers if health else 0
                    scheduler.call(control.SETTLE, transit.Settlement(failovers=failovers))
            except HostError as error:
                rollout.fail(target.name, error.problem)
