"""Critical calls to a counting server, under random scheduler kills, sleeps and rollbacks.

Run it with `make bench NAME=actions`. Its last line is JSON; docs/performance.md has the method.
"""

import argparse
import contextlib
import json
import random
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path

from benchmarks.wake import spread
from fleetspec.contract import control
from fleetspec.ssh.errors import RefusedError, SchedulerDownError
from tests.support import lab_services
from tests.support.lab import Lab
from tests.support.lab_services import actions, decide, tell
from tests.support.waiting import eventually
from tests.vm import harness

AGENT = "demo/actor"
FAULT_SHARE, REJECTED_SHARE = 0.3, 0.1
STEPS = ("saved", "approved", "recorded", "sent", "finished")
PATHS = {"low": "/orders", "medium": "/quotes", "high": "/deploy", "critical": "/payouts"}
KILL = f"pkill -KILL -P $(systemctl show -P MainPID {harness.SCHEDULER})"
DIRECTLY = """
import sys, time, urllib.request
for _ in range(20):
    began = time.time()
    urllib.request.urlopen(f"http://127.0.0.1:{sys.argv[1]}/api/orders").read()
    print(time.time() - began)
"""


def declare(lab):
    with lab.edit() as fleet:
        fleet["tenants"]["demo"]["agents"]["actor"] = lab_services.declare(lab, fleet)
        del fleet["risk_policies"]["rollback"]["tiers"]["high"]["review"]
        agents = fleet["tenants"]["demo"]["agents"]
        agents["actor"]["snapshots"] = "none"  # Only the actions' own checkpoints are timed.
        agents["reviewed"] = {**agents["actor"], "risk": "ask"}


def timed(agent, service, tier, number):
    """As the agent saw it, less the time that an approver took."""
    name, announced = f"{tier}-{number}", len(service.bodies("/hook"))
    request = {"method": "GET" if tier == "low" else "POST", "path": f"{PATHS[tier]}?{number}"}
    if tier != "critical":
        return tell(agent, "/call", **request)["seconds"]
    tell(agent, "/begin", name=name, **request)
    eventually(lambda: len(service.bodies("/hook")) > announced, 120)
    decide(agent.host, actions(agent)[-1])
    eventually(lambda: len(service.effects(PATHS[tier])) > number, 120)
    eventually(lambda: tell(agent, "/")[name])
    asked, approved, *_ = agent.events("action")[-4:]
    return tell(agent, "/")[name]["seconds"] - (approved.at - asked.at)


def latencies(host, service, runs):
    direct = statistics.median(map(float, host.python(DIRECTLY, lab_services.PORT).split()))
    cases = {tier: (host.agent(AGENT), tier) for tier in PATHS}
    cases["reviewed"] = (host.agent("demo/reviewed"), "high")
    result = {"direct_seconds": round(direct, 3)}
    for name, (agent, tier) in cases.items():
        _, *seconds = (timed(agent, service, tier, number) for number in range(runs + 1))
        result[f"added_seconds_{name}"] = spread([each - direct for each in seconds])
        result[f"{name}_over_direct"] = round(statistics.median(seconds) / direct, 1)
    host.agent("demo/reviewed").erase()
    return result


class Trial:
    """Its agent makes a call again if it has forgotten it. Its approver believes the gateway."""

    def __init__(self, agent, seed):
        self.agent, self.random = agent, random.Random(seed)
        self.approved, self.counts = {}, Counter()

    def call(self, number):
        faulty = self.random.random() < FAULT_SHARE
        self.fault_at = (
            self.random.choice(["asked", "pending", "decided", "ended"]) if faulty else ""
        )
        wanted, deadline = self.random.random() >= REJECTED_SHARE, time.monotonic() + 900
        while time.monotonic() < deadline:
            try:
                if answer := self._advance(number, wanted):
                    self.counts[f"status_{answer['status']}"] += 1
                    return
            except (SchedulerDownError, RefusedError):
                self.agent.host.client.close()
            time.sleep(0.3)
        raise TimeoutError(f"call {number} got no answer")

    def _advance(self, number, wanted):
        name, host = str(number), self.agent.host
        for shown in host.call(control.ACTIONS, instance=AGENT):
            if (action := shown.action).state == "pending":
                self._maybe_fault("pending")
                (whole,) = host.call(control.ACTIONS, id=action.id)
                approves = wanted and not action.repeats
                self.counts["flagged_repeats"] += bool(action.repeats)
                if approves:
                    self.approved[action.id] = whole.intent.body
                decide(host, action, "approve" if approves else "reject")
                self._maybe_fault("decided")
        answers = tell(self.agent, "/")
        if name not in answers:
            tell(
                self.agent, "/begin", name=name, method="POST", path="/refunds", body={"n": number}
            )
            self._maybe_fault("asked")
        return answers.get(name) if answers.get(name) and not self._maybe_fault("ended") else None

    def _maybe_fault(self, moment):
        if moment != self.fault_at:
            return False
        self.fault_at, fault = "", self.random.choice(["kills", "sleeps", "rollbacks"])
        if fault == "sleeps":
            self.agent.sleep()
        elif fault == "rollbacks":
            saved = [each for each in self.agent.checkpoints() if each.reason == "action"]
            self.agent.call(control.RESTORE, snapshot=self.random.choice(saved[-3:]).id)
        elif moment in ("asked", "pending"):
            steps = STEPS if moment == "asked" else STEPS[1:]
            self.agent.host.sh(f"echo die action.{self.random.choice(steps)} > /run/fault")
        else:
            self.agent.host.sh(KILL)
        self.counts[fault] += 1
        return True


def under_faults(agent, service, options):
    trial = Trial(agent, options.seed)
    with agent.host.faulty_scheduler():
        for number in range(options.calls):
            trial.call(number)
            print(number, dict(trial.counts), flush=True)
        agent.host.sh("rm -f /run/fault")
    effects = service.effects()
    unapproved = (trial.approved.get(e.headers["Idempotency-Key"]) != e.body for e in effects)
    return {
        "calls": options.calls,
        "effects": len(effects),
        "duplicate_effects": len(effects) - len({effect.body for effect in effects}),
        "unapproved_effects": sum(unapproved),
        "unknown_outcomes": len(actions(agent, "unknown")),
        **trial.counts,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=200)
    parser.add_argument("--runs", type=int, default=5, help="timed calls in each tier")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        work = stack.enter_context(tempfile.TemporaryDirectory())
        lab = stack.enter_context(Lab.running(Path(work, "lab")))
        declare(lab)
        lab.run("apply", "--yes")
        service, host = stack.enter_context(lab_services.serving(lab)), harness.Host(lab)
        stack.callback(host.disconnect)
        stack.callback(host.agent(AGENT).erase)
        times = latencies(host, service, options.runs)
        print(times, flush=True)
        result = under_faults(host.agent(AGENT), service, options) | times
    print(json.dumps(result))


if __name__ == "__main__":
    main()
