"""The order in which hosts move their instances to a new guest, and what stops that."""

import contextlib
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from fleetspec.client import ask_hosts, restarts, upgrade_waves
from fleetspec.client import fleet as clients
from fleetspec.contract import control
from fleetspec.ssh.errors import RefusedError, UnreachableError
from tests.support import specs

GROUPS = {"first": "canary", "second": "rest", "third": "rest"}
LOOPING = control.Crashes(looping=True)


class Hosts:
    """Three hosts in three waves. Each has one awake instance on an earlier guest."""

    def __init__(self):
        about = {"tenant": "sales", "agent": "clerk", "state": "awake", "outdated": True}
        self.instances = {
            name: control.InstanceInfo(name=f"sales/clerk/{name}", key=name, host=name, **about)
            for name in GROUPS
        }
        self.events, self.broken, self.down, self.during_soak = [], set(), set(), {}

    def change(self, host, **fields):
        self.instances[host] = replace(self.instances[host], **fields)

    def sleep(self, seconds):
        self.events.append(seconds)
        self.change("first", **self.during_soak)

    def connect(self, host):
        def call(which, request=None, timeout=None):
            if which is control.INSTANCES:
                return [self.instances[host.name]]
            if host.name in self.broken:
                raise RefusedError(host.name, "failed", "the guest did not boot")
            self.events.append(host.name)
            return self.change(host.name, outdated=False)

        if host.name in self.down:
            raise UnreachableError(host.name, "it does not answer")
        return contextlib.nullcontext(SimpleNamespace(host=host, call=call))

    def upgrade(self, **rest):
        hosts = {name: specs.host(name, group=group) for name, group in GROUPS.items()}
        rollout = [{"group": "canary", "soak": "10m"}, {"group": "rest", "batch": 1, **rest}]
        groups = {"canary": {}, "rest": {}}
        fleet = specs.load(specs.document(hosts=hosts, groups=groups, rollout=rollout))
        found = ask_hosts(fleet.living_hosts, lambda client: restarts.outdated(client, None))
        run = upgrade_waves.UpgradeWaves(fleet, found, print, timeout=1)
        run.run()
        return run


@pytest.fixture
def hosts(monkeypatch):
    made = Hosts()
    monkeypatch.setattr(clients, "HostClient", made.connect)
    monkeypatch.setattr(upgrade_waves, "time", made)
    return made


def test_hosts_go_in_the_order_of_the_rollout_and_a_wave_soaks_before_the_next(hosts):
    run = hosts.upgrade()
    assert hosts.events == ["first", 600, "second", "third"]
    assert (len(run.restarted), run.failed, run.stopped_because) == (3, {}, "")


@pytest.mark.parametrize("fault", ["broken", "down"])
def test_a_canary_that_fails_spares_the_other_hosts(hosts, fault):
    getattr(hosts, fault).add("first")
    assert hosts.upgrade().stopped_because == "1 failed in group canary, and its max_failures is 0"
    assert hosts.events == []


@pytest.mark.parametrize(
    "ailment", [{"crashes": LOOPING}, {"coherent": False, "problem": "a hook failed"}]
)
def test_an_instance_that_fails_during_the_soak_spares_the_other_hosts(hosts, ailment):
    hosts.during_soak = ailment
    assert "and then failed" in hosts.upgrade().failed["sales/clerk/first"]
    assert hosts.events == ["first", 600]


@pytest.mark.parametrize("before", [{"crashes": LOOPING}, {"quarantined": True}])
def test_an_instance_that_was_unwell_before_stops_no_wave(hosts, before):
    hosts.change("first", **before)
    assert hosts.upgrade().stopped_because == ""
    assert hosts.events[-2:] == ["second", "third"]


def test_an_instance_that_is_only_waking_stops_no_wave(hosts):
    hosts.during_soak = {"state": "waking", "coherent": False}
    assert hosts.upgrade().failed == {}


def test_a_group_goes_on_within_its_max_failures(hosts):
    hosts.broken.add("second")
    assert hosts.upgrade().stopped_because and hosts.events == ["first", 600]
    assert list(hosts.upgrade(max_failures=1).failed) == ["sales/clerk/second"]
    assert hosts.events == ["first", 600, "third"]
