"""`auto` thresholds, users' time, and what the meter makes of them, in virtual time."""

import asyncio
import time

import pytest

from fleetspec.contract import control
from fleetspec.scheduler.lifecycle import handshake
from tests.sim.internals import Refused
from tests.sim.scenarios import CLERK, spec
from tests.support import specs

ANN, BOB = f"{CLERK}/ann", f"{CLERK}/bob"
AUTO = {"idle_after": "auto", "delay_budget": "none"}


def slow_wakes(monkeypatch, seconds):
    async def greet(*arguments, real=handshake.greet):
        await asyncio.sleep(seconds)
        return await real(*arguments)

    monkeypatch.setattr(handshake, "greet", greet)


def users(sim, **query):
    found = sim.call(control.SPENDING, since=0, by_user=True, **query)
    return found.keys, found.meters[0].lines


def test_each_instance_learns_its_own_threshold_and_keeps_it_through_a_restart(
    simulate, monkeypatch
):
    sim = simulate(spec(per_user={"max": 5}, suspend=AUTO))
    slow_wakes(monkeypatch, 8)
    for turn in range(120):
        for name in (ANN, BOB) if turn % 30 == 0 else (ANN,):
            sim.request(name)
        sim.advance(6)
    chosen = {name: sim.info(name).thresholds["idle_after"] for name in (ANN, BOB)}
    assert chosen[BOB] < 6 < chosen[ANN] < 20
    assert sim.info(ANN).state == "awake" and len(sim.events("wake", ANN)) < 15
    sim.advance(60)
    sim.crash()
    assert (sim.info(ANN).state, sim.info(ANN).thresholds["idle_after"]) == ("asleep", chosen[ANN])


def test_wakes_stay_within_the_delay_budget_and_an_unused_instance_still_sleeps(
    simulate, monkeypatch
):
    sim = simulate(spec(suspend={"idle_after": "auto", "delay_budget": "100ms"}))
    slow_wakes(monkeypatch, 1)
    for _ in range(60):
        sim.request(CLERK)
        sim.advance(200)
    wakes = [event.seconds for event in sim.events("wake")]
    assert 3 <= len(wakes) < 15 and sum(wakes) <= 60 * 0.1 + 3 * max(wakes)
    sim.advance(1900)
    assert sim.info(CLERK).state == "asleep"


def test_a_user_who_has_had_the_days_time_sleeps_until_midnight(simulate):
    sim = simulate(spec(per_user={"max": 5, "budget": {"awake_per_day": "2m"}}))
    sim.write(ANN, "a fact")
    sim.machine(ANN).guest.holds = 1
    sim.advance(70)
    sim.crash()
    sim.advance(70)
    assert (sim.info(ANN).state, sim.events("sleep")[0].detail[:6]) == ("asleep", "budget")
    with pytest.raises(Refused, match="awake_per_day"):
        sim.request(ANN)
    assert sim.request(BOB).generation == 1
    sim.call(control.CHECKPOINT, instance=ANN)
    assert sim.call(control.DRILL, instance=ANN).coherent
    assert sim.call(control.EXEC, instance=ANN, command=("true",)).status == 0
    sim.advance(86400 - time.time() % 86400)
    assert sim.request(ANN).memory == {"a fact"}


def test_users_and_steps_add_up_to_the_agent_and_erasure_takes_the_key(simulate):
    sim, began = simulate(spec(per_user={"max": 5})), time.time()
    for name in (ANN, BOB, ANN):
        sim.write(name, f"at {time.time()}")
        sim.call(control.SLEEP, instance=name)
        sim.advance(1000)
    sim.call(control.FORK, instance=ANN)
    sim.call(control.ERASURE, instance=BOB)
    sim.crash()
    sim.advance(1000)
    keys, lines = users(sim)
    assert (list(keys.values()), len({line.user for line in lines})) == (["ann"], 2)
    period = {"since": began, "until": time.time()}

    def totals(**query):
        lines = sim.call(control.SPENDING, **period, **query).meters[0].lines
        return [
            sum(getattr(x, key) for x in lines) for key in ("awake", "wakes", "written", "read")
        ]

    assert min(whole := totals()) > 0
    for query in ({"by_user": True}, {"steps": 7}, {"by_user": True, "steps": 100}):
        assert totals(**query) == pytest.approx(whole)


def test_a_search_finds_names_ids_and_states_a_page_at_a_time(simulate):
    sim = simulate(specs.document({"clerk": {"per_user": {"max": 9}}, "aide": {"count": 2}}))
    ids = {key: sim.request(f"{CLERK}/{key}").instance_id for key in ("Ann", "50%", "a_b")}
    sim.request("sales/aide/2")
    sim.call(control.SLEEP, instance=f"{CLERK}/Ann")

    def found(**wanted):
        return [each.key for each in sim.call(control.SEARCH, **wanted)]

    assert found() == ["1", "2", "50%", "Ann", "a_b"]
    assert found(after=("sales", "aide", "2"), limit=2) == ["50%", "Ann"]
    assert [found(text=text) for text in ("%", "_", "/aNN", ids["a_b"], "'")] == [
        *(["50%"], ["a_b"], ["Ann"], ["a_b"], [])
    ]
    assert (found(state="asleep"), found(state="new"), found(tenants=("x",))) == (
        ["Ann"],
        ["1"],
        [],
    )
