"""Agents that act through the gateway."""

import copy

from tests.support import lab_services


def declare(lab, fleet, stack):
    actor = lab_services.declare(lab, fleet)
    fleet["risk_policies"]["careful"] = careful = copy.deepcopy(fleet["risk_policies"]["ask"])
    careful["tiers"]["high"] |= {
        "review": {"deny_paths": ["/app/**"]},
        "approval": {"by": "finance"},
    }
    fleet["tenants"]["demo"]["agents"].update(
        careful={**actor, "risk": "careful"},
        actor=actor,
        metered=actor,
        waiter={**actor, "suspend": "patient"},
        sandboxed={**actor, "risk": "sandbox"},
        asker={**actor, "risk": "ask"},
    )
