"""Plays a stretch of real activity against VMs, and compares their time awake with `simulate`'s.

Run it with `make bench NAME=replay`. Its last line is JSON; docs/performance.md has the method.

It plays the first three agents whose start has a minute of idleness. A turn is one request, in
which work is a pause and a wait is a call to a model service. Cgroups are sampled every 0.2 s. The
simulator gets the cycle that the host recorded beforehand, over four waits of each VM.
"""

import argparse
import contextlib
import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks._host import ON_HOST
from benchmarks.simulate import TRACE, require_trace, simulate
from fleetspec.cli.exports import as_csv
from fleetspec.contract import control, layout
from fleetspec.contract.metering import Period
from fleetspec.simulate import activity, trace
from tests.support import lab_host, lab_services
from tests.support.lab import Lab

AGENT = "demo/player"
CALIBRATION = [("waiting", 12), ("working", 3)] * 4


def stretches(agents, seconds):
    """The start of the first agents that fill half of it, with a minute or more of idleness."""
    chosen = {}
    for name, spans in trace.read(TRACE).spans.items():
        stretch = [span for span in spans if span.end <= seconds]
        seen = activity.of(stretch)
        if len(chosen) < agents and seen.present >= seconds / 2 and seen.idle.total() >= 60:
            chosen[name] = stretch
    return chosen


def turns(spans):
    """Spans that touch are one request. Gives each with the idle time before it."""
    found, clock = [], None
    for span in spans:
        if span.start != clock:
            found.append((span.start - (clock or 0), []))
        found[-1][1].append((span.state, span.end - span.start))
        clock = span.end
    return found


def turn(agent, client, steps):
    body, patience = json.dumps({"steps": steps}).encode(), 300 + 2 * sum(s for _, s in steps)
    reply = client.request(agent.name, "POST", "/play", body=body, timeout=patience)
    assert (reply.status, reply.read()) == (200, b"null")


def play(agent, spans):
    """Gives when it began and ended, by this machine's clock."""
    with agent.host.connect() as client:
        began = time.time()
        for idle, steps in turns(spans):
            time.sleep(idle)
            turn(agent, client, steps)
        return began, time.time()


def calibrate(agent, offset):
    with agent.host.connect() as client:
        turn(agent, client, [("working", offset), *CALIBRATION])


def host_clock(host):
    """How far it is ahead of ours."""
    return host.call(control.USE, since=time.time()).until - time.time()


def cycle_cost(host, players):
    """As `cost` would give it to an operator, from other activity than the replay's."""
    since = time.time() + host_clock(host)
    with ThreadPoolExecutor(len(players)) as pool:
        list(pool.map(calibrate, players, range(0, 5 * len(players), 5)))
    (use,) = host.client.call(control.USE, Period(since=since)).agents
    return use.delay / use.wakes + use.sleeping / use.sleeps


def measure(lab, host, chosen):
    players = [host.agent(f"{AGENT}/{number + 1}") for number in range(len(chosen))]
    for agent in players:
        agent.ask()
    cycle, ids = cycle_cost(host, players), [agent.info.id for agent in players]
    for agent in players:
        agent.ask()  # so that none falls asleep before its stretch
    host.sh("cat > /run/processes.py", input=(ON_HOST / "processes.py").read_text())
    sampler = f"python3 /run/processes.py {layout.VMS_CGROUP} /run/processes.log"
    host.sh(f"systemd-run --unit=processes {sampler}")
    ahead = host_clock(host)
    with ThreadPoolExecutor(len(players)) as pool:
        windows = list(pool.map(play, players, chosen.values()))
    host.sh("systemctl stop processes")
    samples = [json.loads(line) for line in host.sh("cat /run/processes.log").splitlines()]
    awake = sum(
        seconds
        for at, seconds, running in samples
        for one, (began, ended) in zip(ids, windows, strict=True)
        if one in running and began <= at - ahead <= ended
    )
    since, until = min(w[0] for w in windows) + ahead, max(w[1] for w in windows) + ahead
    (use,) = host.client.call(control.USE, Period(since=since, until=until)).agents
    seen = sum(
        seconds * len(set(ids) & set(running))
        for at, seconds, running in samples
        if since <= at <= until
    )

    played = lab.directory / "played.csv"
    played.write_text(as_csv(trace.lines(trace.Trace(chosen, {}))))
    predicted, by_default = (
        simulate(played, "-f", lab.directory, "--agent", AGENT, "--cycle-cost", f"{cost:.3f}s")
        for cost in (cycle, 2)
    )
    return {
        "simulator_error": round(abs(predicted["awake_seconds"] - awake) / awake, 3),
        "error_at_default_cycle": round(abs(by_default["awake_seconds"] - awake) / awake, 3),
        "meter_error": round(abs(use.awake - seen) / seen, 3),
        "predicted_awake_seconds": round(predicted["awake_seconds"], 1),
        "measured_awake_seconds": round(awake, 1),
        "always_on_seconds": round(predicted["always_on_seconds"], 1),
        "predicted_wakes": predicted["wakes"],
        "measured_wakes": use.wakes,
        "cycle_cost": round(cycle, 2),
        "cycle_cost_in_replay": round(use.delay / use.wakes + use.sleeping / use.sleeps, 2),
        "agents": list(chosen),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=600, help="of each one's activity")
    options = parser.parse_args()
    require_trace()
    chosen = stretches(options.agents, options.seconds)
    if not chosen:
        parser.error("no agent has such a stretch; raise --seconds")
    with contextlib.ExitStack() as stack:
        work = stack.enter_context(tempfile.TemporaryDirectory())
        lab = stack.enter_context(Lab.running(Path(work, "lab")))
        with lab.edit() as fleet:
            player = lab_services.declare(lab, fleet) | {"suspend": "interactive"}
            player["snapshots"] = "none"  # The simulator does not model checkpoints.
            fleet["tenants"]["demo"]["agents"]["player"] = player | {"count": len(chosen)}
        lab.run("apply", "--yes")
        stack.enter_context(lab_services.serving(lab))
        host = lab_host.Host(lab)
        stack.callback(host.disconnect)
        for number in range(len(chosen)):
            stack.callback(host.agent(f"{AGENT}/{number + 1}").erase)
        result = measure(lab, host, chosen)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
