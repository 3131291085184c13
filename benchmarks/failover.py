"""Three failovers between two vm hosts under load: a power cut, an isolation, and a power cut.

Run it with `make bench NAME=failover`. Its last line is JSON; docs/performance.md has the method.

All instances begin on one host, and so go back and forth. Before each fault, the agent sends a
refund that its last backup still awaits. The sleepers are copies of one real sleeper's backup, made
in the bucket just before a power cut. The survivor has no template of theirs at either power cut.
"""

import argparse
import contextlib
import http.client
import json
import re
import tempfile
import threading
import time
from collections import Counter, defaultdict
from pathlib import Path

from benchmarks._backups import Original
from fleetspec import spec
from fleetspec.contract import control
from fleetspec.lab import vm
from fleetspec.scheduler.backup.loss import GENERATION_LEAP
from fleetspec.spec import secrets
from tests.support import lab_fleet, lab_services
from tests.support.lab import Lab
from tests.support.lab_fleet import Load, facts, write
from tests.support.lab_host import STORAGE
from tests.support.lab_services import answer, awaiting, decide, tell
from tests.support.services import Service
from tests.support.waiting import eventually

ACTOR, BUSY, ORIGINAL = "demo/actor", "demo/users/busy", "demo/users/original"
LOADED = [ACTOR, BUSY]
PATIENCE = 900
_FAILURES = (OSError, ValueError, http.client.HTTPException)
_ISOLATION = """nft -f - << END
table inet isolation {{
  chain out {{ type filter hook output priority -9; tcp dport {port} drop; ip daddr {peer} drop; }}
  chain in {{ type filter hook input priority -10; ip saddr {peer} drop; }}
}}
END"""


def ask(member, name, path):
    """Return the agent's answer, or None."""
    with contextlib.suppress(*_FAILURES), member.app.send(name, path) as reply:
        return json.load(reply) if reply.status == 200 else None
    return None


class Probes:
    """Asks through every door for the generation, which leaps with each new owner."""

    def __init__(self, members):
        self._answered, self._done = defaultdict(list), threading.Event()
        self._threads = [
            threading.Thread(target=self._ask, args=(member, name), daemon=True)
            for member in members
            for name in LOADED
        ]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()

    def double_owners(self):
        """Count the instances that an earlier owner answered for after a later one had."""
        return sum(owners != sorted(owners) for owners in self._answered.values())

    def _ask(self, member, name):
        while not self._done.wait(3):
            if generation := ask(member, name, "/generation"):
                self._answered[name].append(generation // GENERATION_LEAP)


class Run:
    def __init__(self, members, service):
        self.members, self.lab, self.service = members, members[0].lab, service
        self.sleepers, self.seconds, self.manual_steps = [], {}, 0

    def by_itself(self, what, condition):
        """A step that does not happen in time would need a person."""
        print(time.strftime("%X"), "waiting:", what, flush=True)
        try:
            eventually(condition, PATIENCE)
        except AssertionError:
            self.manual_steps += 1
            raise

    def refund_after_backup(self, host, name):
        actor = host.agent(ACTOR)
        tell(actor, "/begin", name=name, method="POST", path="/refunds", body={"for": name})
        pending = awaiting(actor)
        host.agent(ORIGINAL).sleep()
        assert host.call(control.BACK_UP).failure is None
        decide(host, pending)
        assert answer(actor, name)["status"] == 200

    def add_sleepers(self, host, total):
        fleet = spec.load(self.lab.directory)
        tenant_key = secrets.resolve(fleet.tenants["demo"].keys[0])
        original = Original(
            host.bucket.client, fleet.name, tenant_key, host.agent(ORIGINAL).info.id
        )
        keys = [f"sleeper-{number}" for number in range(len(self.sleepers), total)]
        original.copy_to(keys)
        self.sleepers += (f"demo/users/{key}" for key in keys)

    def cut_power(self, lost, survivor, sleepers):
        self.refund_after_backup(lost, f"with {sleepers}")
        self.add_sleepers(lost, sleepers)
        template = lost.agent(ORIGINAL).manifest()["template"]["id"]
        survivor.sh(f"rm -rf {STORAGE}/templates/{template}")
        before, began = survivor.call(control.HEALTH).failovers, time.monotonic()
        self.lab.cut_power(lost.name)
        lost.unplug()
        self.by_itself("a claim", lambda: survivor.call(control.HEALTH).failovers > before)
        claimed = time.monotonic()
        self.by_itself("an answer", lambda: ask(survivor, self.sleepers[-1], "/facts"))
        self.seconds[sleepers] = {"claim": claimed - began, "answer": time.monotonic() - began}
        self.require_listed(survivor)
        self.seconds[sleepers]["all_listed"] = time.monotonic() - began
        self.lab.power_on(lost.name)
        lost.plug_in()
        self.require_return(lost)

    def isolate(self, cut_off, survivor):
        self.refund_after_backup(cut_off, "before the isolation")
        peer = vm.peer_address(survivor.name)
        cut_off.sh(_ISOLATION.format(port=lab_fleet.BUCKET_PORT, peer=peer))
        self.by_itself("a stop", lambda: cut_off.call(control.HEALTH).standing == "expired")
        assert ask(cut_off, ACTOR, "/generation") is None
        self.by_itself("an answer", lambda: ACTOR in survivor.call(control.HEALTH).takeovers)
        self.require_listed(survivor)
        cut_off.sh("nft delete table inet isolation")
        self.require_return(cut_off)

    def require_listed(self, survivor):
        """Each of the copies, and the three that have really run."""
        count = len(self.sleepers) + 3

        def has_all():
            time.sleep(5)
            return sum(survivor.call(control.STATUS).instances.values()) >= count

        self.by_itself("every instance", has_all)
        for name in LOADED:
            self.by_itself(name, lambda name=name: ask(survivor, name, "/facts"))

    def require_return(self, host):
        self.by_itself("a return", lambda: host.call(control.HEALTH).standing == "member")
        self.by_itself("forwarding", lambda: ask(host, ACTOR, "/facts"))
        assert host.names() == set()


def measure(lab, few, many):
    with lab.edit() as fleet:
        agent = lab_fleet.declare(lab, fleet) | {"write_log": {"durable": "bucket"}}
        users = agent | {"per_user": {"max": 2 * many + 64}}
        fleet["tenants"]["demo"]["agents"] = {"actor": agent, "users": users}
        fleet |= {"failover": {"after": "2m"}, "storage": {"overcommit": 1000}}
    lab.run("lock")
    lock, (first, second) = lab.directory / "fleet.lock", lab.hosts
    lock.write_text(re.sub(rf"(?m) {second}$", f" {first}", lock.read_text()))
    with Service() as service, lab_fleet.applied(lab, {lab_services.PORT: service.url}) as members:
        run, (first, second) = Run(members, service), members
        for name in (*LOADED, ORIGINAL):
            write(first, name, "first")
        with Load(members, LOADED, pause=3) as load, Probes(members) as probes:
            run.cut_power(first, second, few)
            run.isolate(second, first)
            run.cut_power(first, second, many)
        listed = second.names()
        lost = {name for name, _ in load.missing(second)} | set(run.sleepers) - listed
        lost |= {name for name in run.sleepers[:: many // 5] if facts(second, name) != ["first"]}
        effects = Counter(request.body for request in service.effects())
        require_adoption(lab, second)
    seconds = {
        count: {k: round(v, 1) for k, v in own.items()} for count, own in run.seconds.items()
    }
    waits = [own["answer"] - own["claim"] for own in run.seconds.values()]
    return {
        "double_owners": probes.double_owners(),
        "lost_instances": len(lost),
        "duplicate_effects": effects.total() - len(effects),
        "manual_steps": run.manual_steps,
        "recovery_growth": round(seconds[many]["answer"] / seconds[few]["answer"], 2),
        "growth_after_the_claim": round(waits[1] / waits[0], 2),
        "effects": len(effects),
        "acknowledged_writes": sum(map(len, load.acknowledged.values())),
        "seconds": seconds,
    }


def require_adoption(lab, owner):
    """`plan` shows what has moved, `lock` adopts it, and an apply then moves nothing."""
    assert f"{ACTOR} failed over to this host" in lab.run("plan").stdout
    assert f"failed over from {lab.hosts[0]} to {owner.name}: 65" in lab.run("lock").stdout
    assert "is now on" not in lab.run("apply", "--yes").stdout
    assert "No changes" in lab.run("plan", "--check").stdout
    assert ACTOR in owner.names() and not owner.call(control.HEALTH).takeovers


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sleepers", type=int, default=1000, help="at the second power cut")
    many = parser.parse_args().sleepers
    if many <= 10:
        parser.error("--sleepers must be more than the 10 of the first power cut")
    with tempfile.TemporaryDirectory() as work, Lab.running(Path(work, "lab"), hosts=2) as lab:
        print(json.dumps(measure(lab.only(*lab.hosts[:2], reset=True), 10, many)))


if __name__ == "__main__":
    main()
