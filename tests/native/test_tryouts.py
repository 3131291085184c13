"""The health gate's scratch instances, on a scheduler whose guest is a stand-in."""

import logging
from types import SimpleNamespace

import msgspec
import pytest

from fleetspec.contract import control, layout
from fleetspec.contract.host import Hooks
from fleetspec.rollout import tryouts as gate
from fleetspec.scheduler.inspection import tryouts
from fleetspec.scheduler.lifecycle import activity, handshake, loader, templates
from fleetspec.scheduler.system.errors import OperationError, SilentGuestError
from fleetspec.ssh.errors import HostError
from tests.native.hosts import CLERK, allowed_destinations

EGRESS = {"egress": ["api.example:443"]}
SERVICES = {"services": ["billing"], "risk": "open"}
GROUP = {"consistency_group": "own"}
SECRET = "planted-secret-value"


def running_vm(**fields):
    async def end():
        """There is no process to kill."""

    process = SimpleNamespace(pid=1, ended=SimpleNamespace(done=lambda: False))
    return SimpleNamespace(
        process=process, has_booted=True, draining=False, outdated=False, end=end, **fields
    )


class Guest:
    """Stands in for the template and the VM, and notes what the instance was given."""

    def __init__(self, root):
        self.root = root
        self.failure = self.bake_error = None
        self.packets, self.calls_gateway = 0, False

    async def obtain(self, host, instance, agent, size, *, warm):
        if self.bake_error:
            raise self.bake_error
        self.warm = warm
        (host.storage.templates / "one").mkdir(exist_ok=True)
        for name in (layout.DISK, "vmstate"):
            (host.storage.templates / "one" / name).write_bytes(b"")
        return SimpleNamespace(id="one")

    async def load(self, host, instance, reason, template, boot):
        await instance.commit(reason=reason)
        self.destinations = allowed_destinations(host, instance)
        self.variables = handshake.secrets(host, instance)
        (self.root / "1/net").mkdir(parents=True, exist_ok=True)
        counters = f"Ip: Forwarding InReceives\nIp: 2 {self.packets}\nIcmp: InMsgs\nIcmp: 0\n"
        (self.root / "1/net/snmp").write_text(counters)
        instance.vm = running_vm(is_ready=False, called_gateway=self.calls_gateway)
        await instance.set_problem("wake", self.failure)

    async def observe(self, host, instance, run, interval):
        instance.log.append(f"Traceback: planted-words {SECRET}\n")


@pytest.fixture
def guest(tmp_path, monkeypatch):
    guest = Guest(tmp_path / "proc")
    monkeypatch.setattr(tryouts, "PROCESSES", guest.root)
    monkeypatch.setattr(templates, "obtain", guest.obtain)
    monkeypatch.setattr(loader, "load_template", guest.load)
    monkeypatch.setattr(activity, "observe", guest.observe)
    return guest


@pytest.fixture
def site_with(sites):
    def site(agent):
        own = {"consistency": "crash", "memory": {"type": "postgres", "url": {"env": "PG"}}}
        own |= dict.fromkeys(("models", "prompts", "tools", "vector_index"), "none")
        shared = own | {"memory": own["memory"] | {"schema": "common", "shared": True}}
        chroma = own | {"memory": {"type": "chroma", "url": {"env": "CHROMA"}}}
        urls = {"PG": "postgresql://operator:word@127.0.0.1:1/db", "CHROMA": "http://127.0.0.1:1"}
        return sites(
            {"secrets": {"TOKEN": {"env": "TOKEN"}}, **agent},
            secrets={"TOKEN": SECRET, **urls},
            services={"billing": {"kind": "http", "url": "https://billing.example"}},
            risk_policies={"open": {"default": "low", "tiers": {"low": {"checkpoint": "none"}}}},
            consistency_groups={"own": own, "shared": shared, "chroma": chroma},
        )

    return site


def pass_gate(site):
    """Gives what the gate said."""
    said, agent = [], site.schedulers["alpha"].host.release.agents["sales", "clerk"].config
    with site.connect("alpha") as scheduler:
        gate.run("alpha", scheduler, [agent], lambda _, text: said.append(text))
    return "\n".join(said)


def test_a_scratch_instance_reaches_nothing_and_leaves_nothing(site_with, guest):
    site = site_with(EGRESS | GROUP)
    assert "warning" not in pass_gate(site)
    assert (guest.destinations, "FLEETSPEC_MEMORY_URL" in guest.variables) == ((), True)
    storage = site.root / "alpha-storage"
    assert [*storage.glob("instances/*"), *storage.glob("stores/*")] == []
    assert site.call("alpha", control.INSTANCE, instance=CLERK).state == "new"


@pytest.mark.parametrize("agent", [{}, EGRESS, SERVICES, GROUP])
def test_a_failure_that_owes_nothing_to_isolation_fails_the_host(site_with, guest, agent, caplog):
    caplog.set_level(logging.DEBUG, "fleetspec")
    site, guest.failure = site_with(agent), "booted but not coherent: planted-cause"
    with pytest.raises(
        HostError, match=f"instance of {CLERK} did not start.*planted-cause"
    ) as said:
        pass_gate(site)
    assert str(said.value).endswith("Traceback: planted-words [secret]")
    (event,) = site.call("alpha", control.AUDIT)
    assert (event.action, event.outcome) == ("try-out", "failed")
    assert "planted" not in repr(event) + caplog.text


@pytest.mark.parametrize(
    ("agent", "attempt", "lacked"),
    [
        (EGRESS, {"packets": 2}, "egress or stores"),
        (GROUP, {"packets": 1}, "egress or stores"),
        ({"consistency_group": "chroma"}, {"packets": 1}, "egress or stores"),
        ({"egress": ["[2001:db8::1]:443"]}, {}, "egress or stores"),
        (SERVICES, {"calls_gateway": True}, "services"),
        ({"consistency_group": "shared"}, {}, "shared stores"),
    ],
)
def test_an_agent_that_needs_what_the_instance_lacks_can_be_applied(
    site_with, guest, agent, attempt, lacked
):
    vars(guest).update(attempt, failure="booted but not coherent")
    assert f"is unproven: it did not start without its {lacked}" in pass_gate(site_with(agent))


def test_dialling_excuses_no_agent_that_has_no_egress(site_with, guest):
    guest.failure, guest.packets = "booted but not coherent", 3
    with pytest.raises(HostError, match="did not start"):
        pass_gate(site_with({}))


def test_an_image_that_boots_no_guest_fails_but_a_full_host_does_not(site_with, guest):
    site = site_with(EGRESS)
    guest.bake_error = OperationError("unavailable", "there is no room")
    assert "is unproven: there is no room" in pass_gate(site)
    for error in (OperationError("failed", "no boot"), SilentGuestError("unavailable", "it ended")):
        guest.bake_error = error
        with pytest.raises(HostError, match=str(error)):
            pass_gate(site)


def test_each_changed_way_of_starting_is_tried_once(site_with):
    old = site_with({}).schedulers["alpha"].host.release.agents["sales", "clerk"].config

    def agent(name, **changes):
        return msgspec.structs.replace(old, name=name, **changes)

    new_boot = msgspec.structs.replace(old.boot, image="image-2")
    wanted = [
        agent("renamed", protect=True),
        agent("online", boot=new_boot, egress=("api.example:443",)),
        agent("offline", boot=new_boot),
        agent("twin", boot=new_boot),
        agent("checked", health="/health"),
        agent("verified", hooks=Hooks(verify=("true",))),
        agent("bare", secrets=()),
    ]
    names = [each.name for each in gate.changed(wanted, [old])]
    assert names == ["offline", "checked", "verified", "bare"]


def test_each_template_is_baked_again_for_a_new_guest(site_with):
    fresh = site_with({}).schedulers["alpha"].host.release.agents["sales", "clerk"].config
    twin = msgspec.structs.replace(fresh, boot=msgspec.structs.replace(fresh.boot, env={"A": "b"}))
    warm = msgspec.structs.replace(fresh, boot=msgspec.structs.replace(fresh.boot, start="warm"))
    hooked = msgspec.structs.replace(warm, hooks=Hooks(after_restore=("true",)))
    agents = [fresh, twin, warm, hooked]
    assert gate.changed(agents, agents) == []
    assert gate.changed(agents, agents, new_templates=True) == [fresh, warm, hooked]
    assert gate.changed([warm], [hooked]) == [warm]
    online = msgspec.structs.replace(warm, egress=("api.example:443",))
    assert gate.changed([online], [warm]) == [online]
