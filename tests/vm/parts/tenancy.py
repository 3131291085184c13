"""A tenant with a small budget, whose agents are per user. It needs the part `oci`."""

import os


def declare(lab, fleet, stack):
    key = lab.directory / "secrets/shop"
    if not key.exists():
        key.write_text(os.urandom(32).hex())
    boxed = {"image": "boxed", "suspend": "manual", "memory": "128MiB"}
    fleet["tenants"]["shop"] = {
        "key": {"file": "secrets/shop"},
        "budget": {"awake": 2, "instances": 4},
        "agents": {"clerk": {**boxed, "per_user": {"max": 3}}},
    }
