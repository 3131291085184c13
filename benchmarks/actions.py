"""Critical calls to a counting server, under random scheduler kills, sleeps and rollbacks.

Run it with `make bench NAME=actions`. Its last line is JSON; docs/performance.md has the method.

The approver also rejects each call that is flagged as a possible repeat. Added latency is a call's
time as the agent saw it, less the approver's time and that of a direct call, over five calls for
each tier after one to warm up.
"""

import argparse
import contextlib
import json
import random
import re
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path

from benchmarks._host import spread
from fleetspec.contract import control
from fleetspec.ssh.errors import HostError
from tests.support import lab_host, lab_services
from tests.support.lab import Lab
from tests.support.lab_services import actions, decide, tell
from tests.support.waiting import eventually

AGENT = "demo/actor"
FAULT_SHARE, REJECTED_SHARE = 0.3, 0.1
# Each kind of call, with its share.
KINDS = {"plain": 0.3, "own_key": 0.25, "multipart": 0.25, "hang_up": 0.1, "mcp_cancellation": 0.1}
CANCELLED = "notifications/cancelled"
MCP_PATH = "/api/refunds/mcp"  # on the counting server
NOTICE_SECONDS = 30  # for the gateway to learn of a cancellation
STEPS = ("saved", "approved", "recorded", "sent", "finished")
PATHS = {"low": "/orders", "medium": "/quotes", "high": "/deploy", "critical": "/payouts"}
KILL = f"pkill -KILL -P $(systemctl show -P MainPID {lab_host.SCHEDULER})"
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
        fleet["services"]["crm"] = {
            "kind": "mcp",
            "url": f"http://127.0.0.1:{lab_services.PORT}{MCP_PATH}",
        }
        agents["actor"]["services"].append("crm")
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


def request(number, kind):
    """What the agent is told to send. Each body names its refund, however it is encoded."""
    refund = {"n": f"refund-{number}"}
    if kind == "mcp_cancellation":
        return over_mcp("tools/call", {"name": "pay_back", "arguments": refund}, id=number)
    options = {
        "own_key": {"key": f"order-{number}", "retry": True},
        "multipart": {"multipart": True},
    }
    return {"method": "POST", "path": "/refunds", "body": refund, **options.get(kind, {})}


def over_mcp(method, params, **id):
    body = {"jsonrpc": "2.0", "method": method, "params": params, **id}
    return {"method": "POST", "path": "", "service": "CRM", "body": body}


def refund_in(body):
    found = re.search(rb"refund-(\d+)", body)
    return int(found[1]) if found else None


class Trial:
    """Its agent makes a call again if it has forgotten it. Its approver believes the gateway."""

    def __init__(self, agent, seed):
        self.agent, self.random = agent, random.Random(seed)
        self.approved, self.cancelled, self.counts = {}, set(), Counter()

    def call(self, number, kind):
        cancels = kind in ("hang_up", "mcp_cancellation")
        moments = ["cancelled"] if cancels else ["asked", "pending", "decided", "ended"]
        self.fault_at = self.random.choice(moments) if self.random.random() < FAULT_SHARE else ""
        self.counts[f"calls_{kind}"] += 1
        if cancels:
            self._cancel(number, kind)
            return
        wanted = self.random.random() >= REJECTED_SHARE
        answer = self._until(lambda: self._advance(number, kind, wanted))
        self.counts[f"status_{answer['status']}"] += 1
        if (first := answer.get("first")) and first["status"] == 200:
            alike = first["body"] == answer["body"]
            self.counts["retries_answered_alike" if alike else "retries_answered_otherwise"] += 1

    def count(self, service):
        """An approval covers one effect, with its key and body, unless the call was cancelled."""
        effects = [each for each in service.effects() if CANCELLED.encode() not in each.body]
        sent = Counter((each.headers["Idempotency-Key"], each.body) for each in effects)
        allowed = Counter(call for id, call in self.approved.items() if id not in self.cancelled)
        return {
            "effects": len(effects),
            "duplicate_effects": len(effects) - len({refund_in(each.body) for each in effects}),
            "unapproved_effects": (sent - allowed).total(),
        }

    def _until(self, step):
        """Repeats the step until it gives something, also while the scheduler restarts."""
        deadline = time.monotonic() + 900
        while time.monotonic() < deadline:
            try:
                if result := step():
                    return result
            except HostError:  # The scheduler is down, refused, or was killed during its reply.
                self.agent.host.client.close()
            time.sleep(0.3)
        raise TimeoutError("a call got no answer")

    def _pending(self):
        host = self.agent.host
        for shown in host.call(control.ACTIONS, instance=self.agent.name):
            if shown.action.state == "pending":
                yield from host.call(control.ACTIONS, id=shown.action.id)

    def _answer(self, number, kind):
        """Has the agent make the call, unless it remembers making it."""
        answers = tell(self.agent, "/")
        if str(number) in answers:
            return answers[str(number)]
        tell(self.agent, "/begin", name=str(number), **request(number, kind))
        self._maybe_fault("asked")
        return None

    def _advance(self, number, kind, wanted):
        for shown in self._pending():
            self._maybe_fault("pending")
            action = shown.action
            approves = wanted and not action.repeats
            self.counts["flagged_repeats"] += bool(action.repeats)
            if approves:
                self.approved[action.id] = (action.key or action.id, shown.intent.body)
            decide(self.agent.host, action, "approve" if approves else "reject")
            self._maybe_fault("decided")
        answer = self._answer(number, kind)
        return answer if answer and not self._maybe_fault("ended") else None

    def _cancel(self, number, kind):
        """The agent cancels a pending call, and the approver then approves it if it still can."""

        def pending():
            return [s.action for s in self._pending() if refund_in(s.intent.body) == number]

        def cancel():
            if kind == "hang_up":
                tell(self.agent, "/hang_up", name=str(number))
            else:
                tell(self.agent, "/call", **over_mcp(CANCELLED, {"requestId": number}))
            return True

        def approve():
            for action in pending():
                decide(self.agent.host, action)
                self.counts["approved_after_cancellation"] += 1
            return True

        def state():
            return self.agent.host.call(control.ACTIONS, id=action.id)[0].action.state

        found = self._until(lambda: self._answer(number, kind) or pending())
        if isinstance(found, dict):  # It was refused before it could be cancelled.
            self.counts[f"status_{found['status']}"] += 1
            return
        (action,) = found
        self.cancelled.add(action.id)
        self._until(cancel)
        deadline = time.monotonic() + NOTICE_SECONDS
        self._until(lambda: not pending() or time.monotonic() > deadline)
        self.counts["withdrawn"] += self._until(state) == "withdrawn"
        self._until(lambda: self._maybe_fault("cancelled") or True)
        self._until(approve)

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
            self.agent.host.sh(f"echo action.{self.random.choice(steps)} > /run/fault")
        else:
            self.agent.host.sh(KILL)
        self.counts[fault] += 1
        return True


def under_faults(agent, service, options):
    trial = Trial(agent, options.seed)
    with agent.host.faulty_scheduler():
        for number in range(options.calls):
            trial.call(number, trial.random.choices(list(KINDS), list(KINDS.values()))[0])
            print(number, dict(trial.counts), flush=True)
        agent.host.sh("rm -f /run/fault")
    return {
        "calls": options.calls,
        **trial.count(service),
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
        service, host = stack.enter_context(lab_services.serving(lab)), lab_host.Host(lab)
        stack.callback(host.disconnect)
        stack.callback(host.agent(AGENT).erase)
        times = latencies(host, service, options.runs)
        print(times, flush=True)
        result = under_faults(host.agent(AGENT), service, options) | times
    print(json.dumps(result))


if __name__ == "__main__":
    main()
