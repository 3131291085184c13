"""Runs the scripts in on_host/ on a lab host, and sums up their samples."""

import json
import statistics
from pathlib import Path

ON_HOST = Path(__file__).parent / "on_host"


def on_host(lab, script, *arguments):
    for each in ON_HOST.glob("*.py"):
        lab.ssh(lab.hosts[0], f"cat > /root/{each.name}", input=each.read_text())
    line = " ".join(map(str, [f"python3 /root/{script}.py", *arguments]))
    return json.loads(lab.ssh(lab.hosts[0], line, timeout=3600).stdout)


def spread(seconds):
    return {"median": round(statistics.median(seconds), 3), "worst": round(max(seconds), 3)}
