"""The part of the ingress's benchmark that runs on a vm lab host."""

import subprocess
import sys
import time
from statistics import median

from benchmarks._host import on_host
from tests.support import lab_ingress

BULK_BYTES = 16 * 2**20
TURNS = 3
AGENT = "demo/subject"


def provision(lab):
    lab = lab.only(lab.hosts[0], reset=True)
    with lab.edit() as fleet:
        fleet["images"] = {"subject": lab.copy_agent("subject")}
        fleet["suspend_policies"] = {"manual": {"idle_after": "1h", "wake_timeout": "120s"}}
        agent = {"image": "subject", "suspend": "manual"}
        fleet["tenants"]["demo"]["agents"] = {"subject": agent}
        (lab.directory / "secrets/other").write_text(lab_ingress.TOKENS["other"][::-1])
        limited = {"streamer": {**agent, "limits": {"network_throughput": "512KiB"}}}
        fleet["tenants"]["other"] = {"key": {"file": "secrets/other"}, "agents": limited}
        lab_ingress.declare(lab, fleet)
    lab.run("apply", "--yes", timeout=1800)
    return lab


def measure(lab):
    tokens = (lab_ingress.TOKENS[name] for name in ("web", "other"))
    samples = on_host(lab, "ingress", BULK_BYTES, TURNS, *tokens)
    print(samples, file=sys.stderr, flush=True)
    samples |= {"tunnel_down": [], "tunnel_up": []}
    with lab_ingress.connected(lab) as app:
        for _ in range(TURNS):
            samples["tunnel_down"].append(_timed(app, f"/zeros?{BULK_BYTES}"))
            samples["tunnel_up"].append(_timed(app, body=bytes(BULK_BYTES), method="PUT"))
    began, call = time.monotonic(), [lab.program, "agent", "call", AGENT, f"/zeros?{BULK_BYTES}"]
    assert len(subprocess.check_output([*call, "-f", lab.directory])) == BULK_BYTES
    samples["agent_call"] = [time.monotonic() - began]
    cut = samples.pop("cut")
    seconds = {name: round(median(own), 2) for name, own in samples.items()}
    ways = (seconds[f"{way}_down"] / seconds[f"{way}_up"] for way in ("tunnel", "loopback"))
    return {
        "download_over_upload": round(max(ways), 2),
        "wake_under_traffic": round(seconds["wake_through"] / seconds["wake_past"], 2),
        "streams_cut_by_restart": cut,
        "seconds": seconds,
    }


def _timed(app, *request, **options):
    began = time.monotonic()
    with app.send(AGENT, *request, **options) as reply:
        assert reply.status == 200 and reply.read()
    return time.monotonic() - began
