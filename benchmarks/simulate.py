"""`simulate` on real coding agents: its ratios, and how its time grows with the trace.

Run it with `make bench NAME=simulate`. Its last line is JSON; docs/performance.md has the method.

`tenfold_growth` compares medians of five whole commands, whose start-up time flatters the ratio.
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

from tests.support.command import CHECKOUT, fleetspec

TRACE = CHECKOUT.parent / "shared/traces/coding-agents.csv"
THRESHOLDS = (("300s", "off"), ("30s", "off"), ("30s", "5s"), ("5s", "5s"))
RUNS = 5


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


def main():
    require_trace()
    header, *rows = TRACE.read_text().splitlines(keepends=True)
    with tempfile.TemporaryDirectory() as work:
        tenfold = Path(work, "tenfold.csv")
        tenfold.write_text(header + "".join(f"{n}{row}" for n in range(10) for row in rows))
        pairs = [(seconds(TRACE), seconds(tenfold)) for _ in range(RUNS)]
    once, ten_times = map(statistics.median, zip(*pairs, strict=True))
    built_in = simulate(TRACE, "--policy", "interactive")
    ratios = {
        f"{idle}/{waiting}": simulate(TRACE, "--idle-after", idle, "--waiting-after", waiting)
        for idle, waiting in THRESHOLDS
    } | {name: built_in["strategies"][name] for name in ("every_call", "foresight")}
    result = {
        "awake_ratio": round(built_in["awake_ratio"], 3),
        "tenfold_growth": round(ten_times / once, 2),
        "seconds": {"once": round(once, 2), "tenfold": round(ten_times, 2)},
        "ratios": {name: round(found["awake_ratio"], 3) for name, found in ratios.items()},
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
