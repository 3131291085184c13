"""An agent that is replaced soon after its guest hangs."""

from tests.vm.parts import subject


def declare(lab, fleet, stack):
    policy = {"idle_after": "1h", "wake_timeout": "60s", "unresponsive_after": "30s"}
    fleet["suspend_policies"]["watched"] = policy
    fleet["tenants"]["demo"]["agents"]["watched"] = {**subject.AGENT, "suspend": "watched"}
