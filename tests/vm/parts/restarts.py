"""An agent that has no `after_restore`."""


def declare(lab, fleet, stack):
    notes = {"image": "notes", "suspend": "manual", "count": 2, "snapshots": "none"}
    secrets = {"API_TOKEN": {"file": "secrets/token"}}
    fleet["tenants"]["demo"]["agents"]["plain"] = {**notes, "secrets": secrets}
