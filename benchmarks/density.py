"""100,000 sleepers, mixed load through restarts, and the ingress's cost, on a vm lab host.

Run it with `make bench NAME=density`. Its last line is JSON; docs/performance.md has the method.
A short trial: `python -m benchmarks.density --sleepers 200 --wakes 1 --seconds 60 --users 4`.

The load generator shares the host's CPU. The host switches twice between 100 and 100,000 copies,
and each side wakes the same ten users. The copies share blocks and a key, so they say nothing about
storage. Only the ingress's own 429 or 503 counts as a refusal, and a cut stream is lost. `direct`
is plain HTTP inside the VM's namespace, and `ingress` is TLS on a kept connection. Do not rely on
the download figures: emulated AES is slow, and `direct` varies tenfold.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
from pathlib import Path

from benchmarks._host import ON_HOST, spread
from tests.support import lab_host, lab_ingress
from tests.support.lab import Lab

MIB = 2**20


def declare(lab, options):
    secrets = lab.directory / "secrets"
    (secrets / "token").write_text(lab_host.TOKEN)
    if not (secrets / "other").exists():
        (secrets / "other").write_text(os.urandom(32).hex())
    agent = {"image": "subject", "secrets": {"API_TOKEN": {"file": "secrets/token"}}}
    agent["snapshots"] = "none"  # First checkpoints of all the copies would run beside the timings.
    agent["disk"] = "512MiB"
    in_each_tenant = {"max": options.sleepers // 2 + 64}
    agents = {
        "sleeper": {**agent, "suspend": "manual", "per_user": in_each_tenant},
        "busy": {**agent, "suspend": "nap", "per_user": {"max": options.users}},
    }
    with lab.edit() as fleet:
        fleet["storage"] = {"overcommit": 1000}
        fleet["images"]["subject"] = lab.copy_agent("subject", start="warm")
        fleet["suspend_policies"] = {"manual": {"idle_after": "1h"}, "nap": {"idle_after": "2s"}}
        fleet["tenants"]["demo"]["agents"].update(agents)
        fleet["tenants"]["other"] = {"key": {"file": "secrets/other"}, "agents": agents}
        lab_ingress.declare(lab, fleet)


def summary(samples):
    few, many = (spread(samples["wakes"][side]) for side in ("few", "many"))
    load, stalls = samples["load"], samples["stalls"]
    return {
        "rss_mib": round(max(memory["VmRSS"] for memory in samples["memory"]) / MIB, 1),
        "wake_growth": round(many["median"] / few["median"], 2),
        "lost_requests": sum(load["lost"].values()) + load["writes_missing"],
        "longest_stall_over_small": round(max(stalls["many"]) / max(stalls["few"]), 2),
        "stall_seconds": {side: [round(each, 3) for each in own] for side, own in stalls.items()},
        "peak_rss_mib": round(max(memory["VmHWM"] for memory in samples["memory"]) / MIB, 1),
        "sleepers": samples["sleepers"],
        "wake_seconds": {"few": few, "many": many, "runs": len(samples["wakes"]["few"])},
        "load": load,
        **{
            way: {
                "latency_ms": round(statistics.median(cost["latency"]) * 1000, 1),
                "p95_latency_ms": round(statistics.quantiles(cost["latency"], n=20)[-1] * 1000, 1),
                "requests_per_second": round(statistics.median(cost["requests"]), 1),
                "download_mib_per_second": round(statistics.median(cost["bytes"]) / MIB, 1),
            }
            for way, cost in samples["cost"].items()
        },
        "aes_mib_per_second": round(samples["cipher"] / MIB, 1),
        "phase_seconds": samples["phases"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sleepers", type=int, default=100_000)
    parser.add_argument("--wakes", type=int, default=5, help="in each of two turns on each side")
    parser.add_argument("--seconds", type=int, default=600, help="of mixed load")
    parser.add_argument("--users", type=int, default=20, help="instances under mixed load")
    options = parser.parse_args()
    if options.sleepers < 100 or min(options.wakes, options.seconds, options.users) < 1:
        parser.error("--sleepers must be 100 or more, and the others 1 or more")
    with tempfile.TemporaryDirectory() as work, Lab.running(Path(work, "lab")) as lab:
        lab = lab.only(lab.hosts[0], reset=True)
        print("measuring on a vm lab host; a full run takes over an hour", flush=True)
        declare(lab, options)
        lab.run("apply", "--yes")
        scripts = subprocess.check_output(["tar", "-C", ON_HOST, "-c", "--exclude=__*", "."])
        lab.ssh(lab.hosts[0], "mkdir -p /root/bench; tar -xC /root/bench", input=scripts.decode())
        counts = f"{options.sleepers} {options.wakes} {options.seconds} {options.users}"
        measured = lab.ssh(lab.hosts[0], f"python3 /root/bench/density.py {counts}", timeout=14400)
    print(json.dumps(summary(json.loads(measured.stdout))))


if __name__ == "__main__":
    main()
