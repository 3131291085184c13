"""Agents that run the lab's own program, which does not use the SDK. They start fresh."""

AGENT = {"image": "notes", "suspend": "manual"}


def declare(lab, fleet, stack):
    fleet["tenants"]["demo"]["agents"].update(
        notes={"image": "notes", "suspend": "interactive"},
        hardy={**AGENT, "on_incompatible": "cold_boot"},
    )
    fleet["tenants"]["other"]["agents"].update(
        keeper=AGENT, doomed=AGENT, before={**AGENT, "per_user": {"max": 1}}
    )
