"""`simulate` on real coding agents: its ratios, and how its time grows with the trace.

Run it with `make bench NAME=simulate`. Its last line is JSON; docs/performance.md has the method.

`tenfold_growth` compares medians of five whole commands, whose start-up time flatters the ratio.
"""

import json
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

from tests.support import specs
from tests.support.command import CHECKOUT, fleetspec

TRACE = CHECKOUT.parent / "shared/traces/coding-agents.csv"
THRESHOLDS = (("300s", "off"), ("30s", "off"), ("30s", "5s"), ("5s", "5s"))
RUNS = 5
WAYS = ("written", "read")
# AWS Lambda MicroVMs' list prices of 2026.
PRICES = {
    "currency": "USD",
    "vcpu_hour": 0.0997,
    "memory_gib_hour": 0.0132,
    "storage_gib_month": 0.08,
    "snapshot_write_gib": 0.0038,
    "snapshot_read_gib": 0.00155,
}


def require_trace():
    if not TRACE.exists():
        print(json.dumps({"skipped": "../shared/traces is not beside this checkout"}))
        sys.exit()


def simulate(trace, *options):
    return json.loads(fleetspec("simulate", trace, "--json", *options, timeout=600).stdout)


def seconds(trace):
    started = time.monotonic()
    simulate(trace)
    return time.monotonic() - started


def in_money(directory):
    """The bytes of a cycle are those that the benchmark `wake` last measured."""
    figures = (CHECKOUT / "docs/performance.md").read_text()
    moved = (re.search(rf"`cycle_{way}_mib` ([0-9]+\.[0-9]+)", figures)[1] for way in WAYS)
    agent = {"vcpus": 1, "memory": "2GiB", "disk": "1GiB"}
    specs.write(directory, specs.document({"coder": agent}, prices=PRICES))
    options = ["-f", directory, "--agent", "sales/coder", "--cycle-cost", "2s"]
    options += (f"--cycle-{way}={size}MiB" for way, size in zip(WAYS, moved, strict=True))
    free, bounded = (
        simulate(TRACE, *options, "--policy", "auto", "--delay-budget", budget)
        for budget in ("none", "1%")
    )
    best, default = bounded["recommended"], simulate(TRACE, *options)
    return {
        "total_cost_ratio": round(free["always_on_cost"] / free["cost"], 3),
        "auto_over_best_fixed": round(bounded["cost"] / best["cost"], 3),
        "cost_ratio_within_budget": round(bounded["always_on_cost"] / bounded["cost"], 3),
        "share_of_budget_used": round(bounded["delay_seconds"] / best["delay_budget_seconds"], 3),
        "default_cost_ratio": round(default["always_on_cost"] / default["cost"], 3),
    }


def main():
    require_trace()
    header, *rows = TRACE.read_text().splitlines(keepends=True)
    with tempfile.TemporaryDirectory() as work:
        tenfold = Path(work, "tenfold.csv")
        tenfold.write_text(header + "".join(f"{n}{row}" for n in range(10) for row in rows))
        (fleet := Path(work, "fleet")).mkdir()
        money = in_money(fleet)
        pairs = [(seconds(TRACE), seconds(tenfold)) for _ in range(RUNS)]
    once, ten_times = map(statistics.median, zip(*pairs, strict=True))
    built_in = simulate(TRACE, "--policy", "interactive")
    ratios = {
        f"{idle}/{waiting}": simulate(TRACE, "--idle-after", idle, "--waiting-after", waiting)
        for idle, waiting in THRESHOLDS
    } | {name: built_in["strategies"][name] for name in ("every_call", "foresight")}
    result = {
        **money,
        "awake_ratio": round(built_in["awake_ratio"], 3),
        "tenfold_growth": round(ten_times / once, 2),
        "seconds": {"once": round(once, 2), "tenfold": round(ten_times, 2)},
        "ratios": {name: round(found["awake_ratio"], 3) for name, found in ratios.items()},
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
