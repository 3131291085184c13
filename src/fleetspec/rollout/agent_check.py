"""The part of the health check that stops a rollout when a host's changed agents are failing."""

import time
from collections.abc import Iterable, Iterator

from fleetspec.contract import control
from fleetspec.contract.host import AgentConfig
from fleetspec.contract.releases import Side, SideReport
from fleetspec.contract.wording import counted
from fleetspec.policy import releases
from fleetspec.review.changes import earlier_name
from fleetspec.rollout.target import Target
from fleetspec.ssh.control import Control
from fleetspec.ssh.errors import HostError, printable

# The check ends early if no awake instance has finished its restart for this long.
STALLED_SECONDS = 900
_POLL_SECONDS = 2


def require_healthy(target: Target, scheduler: Control) -> None:
    """Wait for the awake instances of changed agents to restart, and raise if too many fail."""
    changed = set(_changed_sides(target.observed.agents, target.desired.agents.values()))
    waiting, deadline = None, 0.0
    while changed and target.host.kvm:
        reports = {(each.agent, each.side): each for each in scheduler.call(control.SIDES)}
        sides = [reports[side] for side in sorted(changed)]
        for side in sides:
            _judge(target, side, reports[side.agent, "stable"])
        if (left := sum(side.restarting for side in sides)) == 0:
            return
        if waiting is None:
            target.say("agents", f"waiting for {counted(left, 'awake instance')} to restart")
        if left != waiting:
            waiting, deadline = left, time.monotonic() + STALLED_SECONDS
        if time.monotonic() > deadline or target.progress.should_stop():
            target.say("agents", f"warning: {left} have not restarted; watch `fleetspec status`")
            return
        time.sleep(_POLL_SECONDS)


def _changed_sides(
    before: Iterable[AgentConfig], after: Iterable[AgentConfig]
) -> Iterator[tuple[str, Side]]:
    earlier = {f"{agent.tenant}/{agent.name}": agent for agent in before}
    for agent in after:
        name, was = f"{agent.tenant}/{agent.name}", earlier.get(earlier_name(agent, earlier) or "")
        if was and was.boot != agent.boot:
            yield name, "stable"
        if was and agent.canary and was.canary != agent.canary:
            yield name, "canary"


def _judge(target: Target, side: SideReport, stable: SideReport) -> None:
    if why := releases.why_failing(side, stable):
        subject = "the canary of " * (side.side == "canary") + side.agent
        raise HostError(
            target.name,
            f"{subject} is failing since the change: {printable(why)}. "
            "Look with `fleetspec status` and `fleetspec agent show`",
        )
