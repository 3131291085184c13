"""Agents that write each fact to memory and to disk. They share one warm template."""

from tests.support import lab_ingress
from tests.vm.parts import SECRETS

AGENT = {"image": "subject", "suspend": "manual", "env": {"MODE": "a"}, "secrets": SECRETS}


def declare(lab, fleet, stack):
    fleet["images"]["subject"] = lab.copy_agent("subject", start="warm")
    fleet["suspend_policies"].update(
        nap={"idle_after": "2s"},
        strict={"idle_after": "1h", "verify_disk": "always"},
    )
    fleet["snapshot_policies"] = {
        "often": {"every": "4s", "keep": {"within": "1s"}, "drill": {"every": "1h"}}
    }
    demo = fleet["tenants"]["demo"]
    demo["agents"].update(
        subject=AGENT,
        sleeper=AGENT,
        crowd={**AGENT, "count": 3},
        napper={**AGENT, "suspend": "nap"},
        strict={**AGENT, "suspend": "strict"},
        scheduled={**AGENT, "snapshots": "often"},
        visited={**AGENT, "per_user": {"max": 2}},
    )
    demo["clients"]["kiosk"] = {"tokens": lab_ingress.token("kiosk"), "agents": ["napper"]}
