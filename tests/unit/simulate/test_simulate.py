"""What `simulate` makes of a trace."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetspec.contract.host import SuspendPolicy
from fleetspec.policy.pricing import GIB
from fleetspec.simulate import activity, trace, tuning
from fleetspec.simulate.cycles import Cycle
from fleetspec.simulate.outcome import Size
from fleetspec.simulate.replay import ALWAYS_ON, EVERY_CALL, Simulator, Subject
from fleetspec.simulate.trace import Span
from tests.support.command import CHECKOUT, fleetspec
from tests.support.specs import shared

# Work 10, wait 20, work 10, idle 960, work 10, idle 10, wait 4: 1,024 s in all.
TRACE = """agent,start_s,end_s,state
shop/clerk/7,0,10,working
shop/clerk/7,10,30,waiting
shop/clerk/7,30,40,working
shop/clerk/7,1000,1010,working
shop/clerk/7,1020,1024,waiting
"""
FLEET = """version: 1
name: shop
hosts: {one: {address: one.example, capacity: {vcpus: 8, memory: 32GiB, disk: 1TiB}}}
prices: {vcpu_hour: 1800, memory_gib_hour: 900, storage_gib_month: 26280}
suspend_policies: {slow: {idle_after: 100s}}
images: {web: {debian: {packages: [busybox]}, command: [httpd]}}
tenants:
  shop:
    key: {env: NOT_SET}
    agents:
      clerk: {image: web, suspend: slow, vcpus: 2, memory: 4GiB, disk: 1GiB}
      other: {image: web}
"""
PLAIN = Simulator(None)
CYCLE = Cycle(2, 1)


@pytest.fixture
def simulate(tmp_path):
    (tmp_path / "t.csv").write_text(TRACE)

    def run(*options, check=True):
        done = fleetspec("simulate", "t.csv", "--json", *options, cwd=tmp_path, check=check)
        return json.loads(done.stdout) if check else done

    return run


def subject(spans):
    return Subject(activity.of(spans), ALWAYS_ON, Size(1, GIB), 0, 0, CYCLE)


def test_with_no_fleet_it_takes_the_built_in_policy(simulate, tmp_path):
    (tmp_path / "unrelated.yaml").write_text("jobs: []\n")
    found = simulate()
    awake = {name: each["awake_seconds"] for name, each in found["strategies"].items()}
    assert awake == {"policy": 83, "always_on": 1024, "every_call": 38, "foresight": 38}
    assert (found["wakes"], found["delay_seconds"], found["cost"]) == (2, 2, None)
    assert found["awake_ratio"] == pytest.approx(1024 / 83)


def test_idle_after_alone_leaves_waits_awake(simulate):
    found = simulate("--idle-after", "10s", "--cycle-cost", "5s", "--wake-delay", "500ms")
    assert found["policies"] == [{"idle_after": 10, "waiting_after": None}]
    assert (found["awake_seconds"], found["wakes"], found["delay_seconds"]) == (79, 1, 0.5)


def test_a_fleet_gives_the_agents_policy_size_and_prices(simulate, tmp_path):
    (tmp_path / "fleet.yaml").write_text(FLEET)
    found = simulate("--cycle-cost", "2s")
    # A second awake costs 2, and a GiB stored for one costs 0.01.
    storage = (1024 * 1 + (1024 - 166) * 4) * 0.01
    costs = [found[f"{part}_cost"] for part in ("running", "snapshot", "storage", "always_on")]
    assert costs == pytest.approx([164 * 2, 2 * 2, storage, 1024 * 2.01])
    assert found["cost"] == pytest.approx(166 * 2 + storage)
    assert simulate("--agent", "shop/other")["awake_seconds"] == 83
    small = simulate("--policy", "batch", "--snapshot-size", "0")
    assert (small["awake_seconds"], small["storage_cost"]) == (366, pytest.approx(10.24))


def test_the_cycle_grows_with_the_snapshot_and_tuning_follows_it(simulate, tmp_path):
    (tmp_path / "fleet.yaml").write_text(FLEET.replace("4GiB", "8GiB"))
    large = simulate("--delay-budget", "100%")
    small = simulate("--delay-budget", "100%", "--snapshot-size", "64MiB")
    assert (large["cycle_cost"], large["wake_delay"], small["cycle_cost"]) == (32.6, 9.2, 2)
    # Only the pause of 960 s is worth such a cycle.
    assert (large["recommended"]["wakes"], small["recommended"]["wakes"]) == (1, 4)


def test_a_traces_own_cycle_outranks_the_estimate_but_not_the_option(simulate, tmp_path):
    measured = TRACE.replace("state", "state,cycle_cost_s,wake_delay_s").replace("ing", "ing,9,3")
    (tmp_path / "t.csv").write_text(measured + "other,0,1,working\n")
    found = simulate()
    cycles = {each["agent"]: (each["cycle_cost"], each["wake_delay"]) for each in found["agents"]}
    assert (cycles, found["delay_seconds"]) == ({"other": (2, 1), "shop/clerk/7": (9, 3)}, 6)
    assert simulate("--cycle-cost", "1s")["delay_seconds"] == 1


@pytest.mark.parametrize("rent", ["vcpu_hour", "memory_gib_hour", "storage_gib_month"])
def test_a_missing_rent_is_unknown_and_zero_is_free(simulate, tmp_path, rent):
    (tmp_path / "fleet.yaml").write_text(re.sub(rf"{rent}: \d+", "host_month: 9", FLEET))
    found = simulate("--tune")
    assert (found["cost"], found["recommended"]["cost"]) == (None, None)
    assert found["missing_prices"] == [rent]
    text = fleetspec("simulate", "t.csv", "--tune", cwd=tmp_path).stdout
    assert f"`prices` lacks `{rent}`" in text
    assert "COST" not in text and "cheapest" not in text
    (tmp_path / "fleet.yaml").write_text(re.sub(rf"{rent}: \d+", f"{rent}: 0", FLEET))
    assert simulate()["cost"] > 0


@pytest.mark.parametrize(("budget", "wakes"), [("0", 0), ("250ms", 1), ("4%", 2), ("10s", 4)])
def test_tune_spends_no_more_than_its_budget(simulate, budget, wakes):
    best = simulate("--tune", "--delay-budget", budget)["recommended"]
    assert best["wakes"] == wakes
    assert best["delay_seconds"] <= best["delay_budget_seconds"]
    spelled = [f"{best[key]}s" if best[key] else "off" for key in ("idle_after", "waiting_after")]
    again = simulate("--idle-after", spelled[0], "--waiting-after", spelled[1])
    assert again["awake_seconds"] == best["awake_seconds"]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--idle-after", "30"], "--idle-after: `30` has no unit"),
        (["--policy", "interactiv"], "did you mean `interactive`?"),
        (["--agent", "a/b"], "name its fleet with -f"),
        (["--wake-delay", "3s"], "a part of --cycle-cost"),
        (["--delay-budget", "lots"], "--delay-budget: `lots` is not a duration"),
        (["--html", "./t.csv"], "is also the trace"),
        (["--html", "no/such/page.html"], "cannot write it"),
        (["-f", "absent"], "absent: does not exist"),
    ],
)
def test_a_bad_option_is_named_and_the_trace_is_kept(simulate, tmp_path, options, said):
    done = simulate(*options, check=False)
    assert (done.returncode, done.stdout, said in done.stderr) == (2, "", True)
    assert (tmp_path / "t.csv").read_text() == TRACE


def test_a_piped_trace_keeps_its_names_in_an_ascii_locale(tmp_path):
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    piped = TRACE.replace("shop", "zoé")
    done = fleetspec("simulate", "-", "--json", input=piped, cwd=tmp_path, env=ascii_only)
    assert json.loads(done.stdout)["agents"][0]["agent"] == "zoé/clerk/7"


def test_a_broken_fleet_here_is_not_passed_over(simulate, tmp_path):
    (tmp_path / "fleet.yaml").write_text(FLEET.replace("100s", "100"))
    assert "fleet.yaml:5" in simulate(check=False).stderr


def test_the_manual_shows_what_the_example_prints():
    options = ["-f", "inventories/many-tenants", "--tune", "--delay-budget", "300ms"]
    printed = fleetspec("simulate", "examples/activity.csv", *options, cwd=CHECKOUT).stdout
    assert printed in (CHECKOUT / "docs/cost.md").read_text()


def test_sleeping_after_every_call_can_cost_more_than_never_sleeping():
    chatty = subject([Span(n, n + 0.5, "working") for n in range(100)])
    eager, never = (PLAIN.under(policy, chatty) for policy in (EVERY_CALL, ALWAYS_ON))
    assert (eager.awake, never.awake, PLAIN.with_foresight(chatty).awake) == (248, 99.5, 99.5)
    assert eager.delay == 99 * 1.5  # each call also waits for the rest of a sleep


def test_work_outranks_a_wait_that_it_overlaps():
    spans = [Span(0, 20, "waiting"), Span(5, 8, "working"), Span(7, 9, "working")]
    flat = [Span(0, 5, "waiting"), Span(5, 9, "working"), Span(9, 20, "waiting")]
    assert activity.without_overlap(spans) == flat
    assert (activity.of(spans).working, activity.of(spans).waits.lengths) == (4, [5, 11])


def test_the_published_table_of_real_coding_agents():
    spans = trace.read(shared("traces") / "coding-agents.csv").spans
    everyone = Subject(
        activity.pooled(map(activity.of, spans.values())), ALWAYS_ON, Size(1, 1), 0, 0, CYCLE
    )
    table = {(300, None): 2.547, (30, None): 2.876, (30, 5): 3.056, (5, 5): 3.111}
    for (idle, waiting), ratio in table.items():
        policy = SuspendPolicy(idle_after=idle, waiting_after=waiting)
        assert PLAIN.under(policy, everyone).awake_ratio == pytest.approx(ratio, rel=0.005)
    assert PLAIN.with_foresight(everyone).awake_ratio == pytest.approx(3.339, rel=0.005)


STATES = st.sampled_from(["working", "waiting"])
STEPS = st.lists(st.tuples(st.integers(0, 90), st.integers(1, 40), STATES), min_size=1, max_size=30)
THRESHOLD = st.none() | st.integers(1, 60)


@given(STEPS, THRESHOLD, THRESHOLD)
def test_a_replay_agrees_with_walking_the_trace(steps, idle, waiting):
    spans, clock, awake, wakes = [], 0, 0, 0
    for gap, length, state in steps:
        gap *= bool(spans)
        for seconds, after in ((gap, idle), (length, waiting if state == "waiting" else None)):
            slept = after is not None and seconds > after
            awake, wakes = awake + (after + 2 if slept else seconds), wakes + slept
        spans.append(Span(clock + gap, clock := clock + gap + length, state))
    one = subject(spans)
    outcome = PLAIN.under(SuspendPolicy(idle_after=idle, waiting_after=waiting), one)
    assert (outcome.present, outcome.awake, outcome.wakes) == (clock, awake, wakes)
    assert PLAIN.with_foresight(one).awake <= awake


@given(st.lists(st.tuples(st.integers(0, 200), st.integers(0, 40), STATES), min_size=1))
def test_removing_overlap_keeps_the_activity(rows):
    spans = [Span(start, start + length, state) for start, length, state in rows]
    before, after = activity.of(spans), activity.of(activity.without_overlap(spans))
    assert before.working == after.working
    assert (before.idle.lengths, before.waits.lengths) == (after.idle.lengths, after.waits.lengths)


def test_along_the_frontier_more_delay_buys_less_time_awake():
    spans = trace.read(CHECKOUT / "examples/activity.csv").spans.values()
    choices = tuning.frontier(PLAIN, map(subject, spans))
    delays, awake = zip(*((c.outcome.delay, -c.outcome.awake) for c in choices), strict=True)
    assert (delays[0], len(choices) > 10) == (0, True)
    assert (list(delays), list(awake)) == (sorted(set(delays)), sorted(set(awake)))
