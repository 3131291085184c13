"""Creates workspaces and moves files through them, on a vm lab host."""

import argparse
import json
import shutil
import sys
from statistics import median

from benchmarks._host import on_host
from tests.support import lab_ingress, shared_lab, workspaces

COPY_BYTES = 64 * 2**20


def provision(lab):
    lab = lab.only(lab.hosts[0], reset=True)
    shutil.copy(workspaces.DEV_SERVER, lab.directory)
    debian = {"packages": ["python3"], "copy": {"./devserver.py": "/app/"}}
    serving = {"command": ["python3", "/app/devserver.py", "8080"], "env": {"ADDRESS": "0.0.0.0"}}
    with lab.edit() as fleet:
        fleet["storage"] = {"overcommit": 1000}
        fleet["images"] = {"bare": {"debian": debian}, "server": {"debian": debian, **serving}}
        fleet["suspend_policies"] = {"manual": {"idle_after": "1h", "wake_timeout": "120s"}}
        base = {"image": "bare", "port": "none", "on_demand": {"max": 5}, "suspend": "manual"}
        server = {"image": "server", "suspend": "manual"}
        fleet["tenants"]["demo"]["agents"] = {"base": base, "server": server}
        lab_ingress.declare(lab, fleet)
    lab.run("apply", "--yes", timeout=1800)
    return lab


def measure(lab, turns, transfers):
    samples = on_host(lab, "workspace", lab_ingress.TOKENS["backend"], turns, COPY_BYTES, transfers)
    print(samples, file=sys.stderr, flush=True)
    outcomes = samples.pop("transfers")
    seconds = {name: round(median(own), 2) for name, own in samples.items()}
    ratios = (seconds[f"workspace_{way}"] / seconds[f"ingress_{way}"] for way in ("up", "down"))
    return {
        "create_over_wake": round(seconds["create"] / seconds["wake"], 2),
        "copy_over_ingress": round(max(ratios), 2),
        "corrupt_transfers": outcomes.count("corrupt"),
        "whole_transfers": outcomes.count("whole"),
        "failed_transfers": outcomes.count("failed"),
        "seconds": seconds,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=9, help="how often to create and to wake")
    parser.add_argument("--transfers", type=int, default=50, help="how many to disturb")
    given = parser.parse_args()
    with shared_lab.running(1) as lab:
        print(json.dumps(measure(provision(lab), given.turns, given.transfers)))


if __name__ == "__main__":
    main()
