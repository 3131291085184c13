"""A guest that stops answering is replaced, and a healthy one never is."""

import asyncio
import itertools

import pytest

from fleetspec.contract import control
from tests.sim import vmm
from tests.support import specs

CLERK = "sales/clerk"


def spec(command="httpd", **policy):
    return specs.document(
        {"clerk": {"suspend": "tested"}},
        suspend_policies={"tested": {"idle_after": "never", **policy}},
        images={"web": {"debian": {"packages": ["busybox"]}, "command": [command]}},
    )


@pytest.fixture
def start(simulate):
    """Return a simulation whose agent is awake and knows a fact, and that agent's VM."""

    def start(**policy):
        sim = simulate(spec(**policy))
        sim.write(CLERK, "a fact")
        return sim, sim.machine(CLERK)

    return start


def assert_replaced(sim, hung):
    assert not hung.alive
    assert sim.info(CLERK).state == "awake"  # No request has asked for that.
    (loss,) = sim.events("lose-memory")
    assert "did not answer" in loss.detail
    reply = sim.request(CLERK)
    assert (reply.memory, reply.disk) == (set(), ["a fact"])
    assert "did not answer" in reply.notice


def assert_spared(sim):
    assert sim.events("lose-memory") == []
    assert sim.request(CLERK).memory == {"a fact"}


def test_a_guest_is_not_replaced_while_the_host_starves_it(start):
    sim, starved = start()
    sim.host.hardware.starved_share = 0.95
    starved.hang()
    sim.advance(1800)
    assert starved.alive and sim.events("lose-memory") == []
    sim.host.hardware.starved_share = 0.5
    sim.advance(300)
    assert_replaced(sim, starved)


def test_the_console_reaches_the_log_and_nothing_else(start):
    sim, hung = start()
    hung.hang("a user's private words")
    sim.advance(300)
    assert_replaced(sim, hung)
    assert "private words" in sim.call(control.LOGS, instance=CLERK).text
    assert "did not answer" in str(sim.alerts)
    assert "did not answer" in str(sim.call(control.STATUS).warnings)
    told = (sim.alerts, sim.journal, sim.events(), sim.call(control.STATUS), sim.info(CLERK))
    assert "private words" not in str(told)


@pytest.mark.parametrize("call", [control.SLEEP, control.CHECKPOINT], ids=lambda call: call.name)
@pytest.mark.parametrize("api_hangs", [False, True])
def test_a_guest_is_replaced_while_an_operation_waits_for_it(start, monkeypatch, call, api_hangs):
    sim, hung = start()
    sim.call(control.CHECKPOINT, instance=CLERK)
    request = vmm.Api._request

    async def hang_too(api, *args, **options):
        await api._machine.until(lambda: not (api_hangs and api._machine is hung))
        await request(api, *args, **options)

    monkeypatch.setattr(vmm.Api, "_request", hang_too)
    hung.hang()
    operation = sim.begin_call(call, instance=CLERK)
    sim.advance(300)
    assert operation.error
    assert_replaced(sim, hung)


@pytest.mark.parametrize("step", ["wake.resumed", "wake.greeted"])
def test_a_guest_that_hangs_in_its_wake_is_replaced(start, step):
    sim, _ = start()
    sim.call(control.SLEEP, instance=CLERK)
    sim.at(step, lambda host: host.hardware.machines[0].hang())
    request = sim.begin_request(CLERK)
    sim.advance(1)
    hung = sim.machine(CLERK)
    sim.advance(299)
    assert request.error
    assert_replaced(sim, hung)


def test_a_guest_that_hung_before_the_scheduler_restarted_is_replaced(start):
    sim, hung = start()
    hung.hang()
    sim.crash()
    sim.advance(300)
    assert_replaced(sim, hung)


def test_a_new_image_that_hangs_is_rolled_back(start):
    sim, _ = start()
    sim.call(control.SLEEP, instance=CLERK)
    sim.apply(spec(command="other"))
    sim.at("wake.greeted", lambda host: host.hardware.machines[-1].hang(), skip=1)
    sim.begin_request(CLERK)
    sim.advance(300)
    assert sim.info(CLERK).fell_back
    assert sim.request(CLERK).disk == ["a fact"]


def test_a_guest_that_always_hangs_is_restarted_ever_more_slowly(start):
    sim, hung = start(unresponsive_after="30s")
    hung.hang()
    for earlier in range(5):
        sim.at("wake.greeted", lambda host: host.hardware.machines[0].hang(), skip=earlier)
    sim.advance(1500)
    starts = [event.at for event in sim.events("cold-start")]
    gaps = [later - earlier for earlier, later in itertools.pairwise(starts)]
    assert len(gaps) >= 3
    assert all(later > earlier + 50 for earlier, later in itertools.pairwise(gaps))


def test_never_leaves_a_hung_guest_running_and_reports_it(start):
    sim, hung = start(unresponsive_after="never")
    hung.hang()
    sim.advance(600)
    assert "did not answer" in str(sim.call(control.STATUS).problems)
    hung.recover()
    assert_spared(sim)


def test_short_silences_do_not_add_up(start):
    sim, machine = start()
    for _ in range(4):
        machine.hang(seconds=170)
        sim.advance(175)
    assert_spared(sim)


@pytest.mark.parametrize("call", [control.SLEEP, control.CHECKPOINT], ids=lambda call: call.name)
def test_a_slow_snapshot_is_no_hang(start, call):
    sim, _ = start()
    slow = sim.pause_at("capture.paused")
    operation = sim.begin_call(call, instance=CLERK)
    sim.advance(900)
    slow.resume()
    operation.result()
    assert_spared(sim)


def test_a_slow_snapshot_that_an_earlier_scheduler_began_is_no_hang(start, monkeypatch):
    sim, _ = start()

    async def resume_after_the_snapshot(api):
        await asyncio.sleep(900)
        await api.resume()

    monkeypatch.setattr(vmm.Api, "snapshot", lambda *_, **__: asyncio.sleep(900))
    monkeypatch.setattr(vmm.Api, "resume_if_paused", resume_after_the_snapshot)
    sim.begin_call(control.CHECKPOINT, instance=CLERK)
    sim.advance(5)
    sim.crash()
    sim.advance(850)
    assert sim.events("lose-memory") == []


def test_a_quarantined_guest_that_could_not_be_saved_is_kept(start):
    sim, machine = start()
    sim.fail_at("capture.taken")
    sim.begin_call(control.QUARANTINE, instance=CLERK).wait()
    sim.advance(900)
    assert machine.alive


def test_a_slow_hook_is_no_hang(start, monkeypatch):
    sim, _ = start(unresponsive_after="30s")
    call = vmm.Link.call

    async def slowly(link, asked, *args):
        await asyncio.sleep(170 if asked.name in ("freeze", "release") else 0)
        return await call(link, asked, *args)

    monkeypatch.setattr(vmm.Link, "call", slowly)
    sim.call(control.CHECKPOINT, instance=CLERK)
    assert_spared(sim)


def test_stalls_of_the_whole_host_are_no_hang(start):
    sim, machine = start()
    machine.hang()
    sim.advance(80)
    for _ in range(10):
        stall(sim, 600)
        sim.advance(1)
    machine.recover()
    sim.advance(60)
    assert_spared(sim)


def stall(sim, seconds):
    """Move the clock on while nothing runs, so that every timer due meanwhile fires late."""
    kernel = sim.kernel
    kernel.now += seconds
    kernel._timers[:] = sorted((max(when, kernel.now), *rest) for when, *rest in kernel._timers)


def test_a_guest_that_answers_the_idle_monitor_gets_no_probe(start):
    sim, machine = start()
    sim.advance(300)
    machine.guest.calls.clear()
    sim.advance(600)
    assert len(machine.guest.calls) <= 600 / 30
