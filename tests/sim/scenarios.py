"""Specs and steps that the directed tests share."""

from fleetspec.contract import control
from tests.support import specs

CLERK = "sales/clerk"
HOOKS = {"quiesce": ["true"], "after_restore": ["true"], "verify": ["true"]}


def spec(name="clerk", *, tenant=None, suspend=None, snapshots=None, **keys):
    """Return a spec with one agent. `suspend` and `snapshots` are its policies, written out."""
    sections = {}
    for key, section, policy in (
        ("suspend", "suspend_policies", suspend),
        ("snapshots", "snapshot_policies", snapshots),
    ):
        if policy:
            keys[key], sections[section] = "tested", {"tested": policy}
    document = specs.document({name: keys}, tenant=tenant, **sections)
    document["images"]["next"] = document["images"]["web"]
    return document


def paused(sim, step, begin):
    """Begin an operation and let it run until it stalls at a failpoint. Return both."""
    stall = sim.pause_at(step)
    operation = begin()
    stall.wait()
    return stall, operation


def checkpoints(sim, instance=CLERK):
    return [s for s in sim.call(control.SNAPSHOTS, instance=instance) if s.kind == "checkpoint"]
