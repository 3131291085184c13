"""An agent that is replaced soon after its guest hangs."""

NEEDED_BY = {"test_hung_guest.py"}


def declare(lab, fleet, stack):
    policy = {"idle_after": "1h", "wake_timeout": "60s", "unresponsive_after": "30s"}
    fleet["suspend_policies"]["watched"] = policy
    agents = fleet["tenants"]["demo"]["agents"]
    agents["watched"] = {**agents["subject"], "suspend": "watched"}
