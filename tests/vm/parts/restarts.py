"""Agents that have no `after_restore`."""


def declare(lab, fleet, stack):
    notes = {"image": "notes", "suspend": "manual", "count": 2, "snapshots": "none"}
    fleet["images"]["warm-notes"] = {**fleet["images"]["notes"], "start": "warm"}
    fleet["tenants"]["demo"]["agents"].update(
        plain={**notes, "secrets": {"API_TOKEN": {"file": "secrets/token"}}},
        # With egress, the health gate bakes no warm template, so only a request is refused.
        unready={**notes, "image": "warm-notes", "egress": ["unused.invalid:443"]},
    )
