"""A one-host fleet, and plans for it against made-up observations."""

from dataclasses import replace
from unittest import mock

from fleetspec import spec
from fleetspec.contract import layout
from fleetspec.contract.control import Health
from fleetspec.images import pins
from fleetspec.placement import ownership
from fleetspec.planning import hostplan, observed
from fleetspec.planning.intent import Intent
from fleetspec.planning.release import WantedRelease

FLEET = """
version: 1
name: tiny
firecracker: {version: "1.16.2"}
hosts:
  one: {address: one.invalid, capacity: {vcpus: 4, memory: 8GiB, disk: 100GiB}}
images:
  notes: {debian: {packages: [python3]}, command: [python3]}
tenants:
  demo:
    key: {env: DEMO_KEY}
    agents:
      notes: {image: notes, count: 2}
"""
TENANT_KEY = "secrets/tenants/demo/keys/0"
FIT = observed.Machine(
    system="debian 13",
    architecture="x86_64",
    systemd=True,
    controllers=frozenset({"cpu", "memory", "pids"}),
    kvm=True,
    virtualisation=True,
    tun=True,
    smt=False,
    filesystem="xfs",
    mount_options=frozenset({"rw"}),
    reflinks=True,
    free_bytes=2**40,
    unmounted=False,
    in_the_way="",
    foreign="",
)


def intent_in(directory):
    (directory / "fleet.yaml").write_text(FLEET)
    with mock.patch.object(pins, "resolve", pins.held):  # No mirror is asked.
        return Intent.of(spec.load(directory / "fleet.yaml"), ())


def release_of(desired, secret=b"a tenant's key", key=b"this host's", on_host=None):
    return WantedRelease.make(
        desired.config, desired.files, {TENANT_KEY: secret}, key, on_host or {}
    )


def plan_for(intent, **differences):
    """The plan for a host that has it all, but for `differences`."""
    desired = intent.desired["one"]
    release = release_of(desired)
    has = replace(
        observed.parse(["end yes"]),
        machine=FIT,
        packages=frozenset(layout.PACKAGES),
        directories={
            "/etc/fleetspec": "755 0:0",
            "/etc/fleetspec/releases": "755 0:0",
            "/var/lib/fleetspec": "700 0:0",
            "/var/lib/fleetspec/artifacts": "755 0:0",
        },
        artifacts=dict.fromkeys(hostplan.artifacts(desired, "3.13"), True),
        links=hostplan.unit_links(),
        active_units=frozenset(layout.UNITS),
        release="releases/any",
        confirmed=True,
        manifest=release.manifest,
        listing=release.listing,
        config=desired.config,
        agents=tuple(desired.agents.values()),
        health=Health(version="0", digest=release.digest, runtime=desired.config.runtime),
        instances=[],
    )
    host, has = intent.fleet.hosts["one"], replace(has, **differences)
    alone = {
        "fleet": intent.fleet,
        "ownership": ownership.find(intent.fleet, intent.lock.placement, {}),
    }
    return hostplan.make(
        host, desired, release, has, unresolved={}, commit=None, rolls_back=False, **alone
    )
