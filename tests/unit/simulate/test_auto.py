"""`auto` thresholds, as `simulate` plays them."""

import dataclasses
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fleetspec.contract.host import SuspendPolicy
from fleetspec.contract.pauses import LONGEST_THRESHOLD, DelayBudget
from fleetspec.contract.prices import Prices
from fleetspec.simulate import activity
from fleetspec.simulate.cycles import Cycle
from fleetspec.simulate.outcome import Size
from fleetspec.simulate.replay import Simulator, Subject
from fleetspec.simulate.trace import Span
from tests.support import specs

GIB = 2**30
PRICES = Prices(vcpu_hour=3600, memory_gib_hour=0, storage_gib_month=0, snapshot_write_gib=1)
PAUSES = st.lists(st.floats(0.1, LONGEST_THRESHOLD - 1), min_size=1, max_size=60)
seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)


def play(pauses, budget=None, **changes):
    spans, at = [], 0.0
    for pause in (*pauses, 0):
        spans.append(Span(at, at + 1, "working"))
        at += 1 + pause
    policy = SuspendPolicy(idle_after=LONGEST_THRESHOLD, auto=("idle",), delay_budget=budget)
    subject = Subject(activity.of(spans), policy, Size(1, GIB), 0, 0, Cycle(2, 1))
    return Simulator(PRICES).under(policy, dataclasses.replace(subject, **changes))


@seeded
@given(PAUSES)
def test_a_threshold_does_not_depend_on_the_pause_that_it_is_for(pauses):
    assert play([*pauses, 2000]).awake == pytest.approx(play([*pauses, 90_000]).awake)


@seeded
@given(PAUSES, st.floats(0, 0.5))
def test_the_delay_stays_within_its_budget_and_the_wakes_that_it_may_owe(pauses, seconds):
    assert play(pauses, DelayBudget(for_each_call=seconds)).delay <= seconds * len(pauses) + 4


def test_dear_writes_keep_it_awake_through_pauses_that_it_would_sleep_in():
    assert play([20] * 100).wakes > 95
    assert play([20] * 100, written=60 * GIB).wakes < 3


def test_it_follows_a_change_of_habits():
    before = play([2.5] * 300)
    assert before.wakes < 15
    assert play([2.5] * 300 + [600] * 300).awake - before.awake < 300 * (1 + 2 + 2)


def test_the_command_takes_auto_from_a_flag_or_a_policy(tmp_path):
    trace = tmp_path / "t.csv"
    trace.write_text("agent,start_s,end_s,state\na,0,1,working\na,900,901,working\n")

    def run(*options):
        return json.loads(specs.run("simulate", trace, "--json", *options).stdout)

    flags = run("--idle-after", "auto", "--waiting-after", "auto")
    assert flags == run("--policy", "auto")
    assert flags["policies"] == [{"idle_after": "auto", "waiting_after": "auto"}]
    assert (
        run("--policy", "auto", "--delay-budget", "none")["awake_seconds"] < flags["awake_seconds"]
    )


@pytest.mark.parametrize(
    ("sections", "words"),
    [
        ({"suspend_policies": {"p": {"idle_after": "9s", "delay_budget": "1%"}}}, "no `auto`"),
        ({"suspend_policies": {"p": {"idle_after": "auto", "delay_budget": "1"}}}, "has no unit"),
        ({"prices": {"currency": "$"}}, "such as USD"),
        ({"tracing": {"endpoint": "http://traces.example"}}, "unencrypted"),
        ({"ingress": {"public_url": "http://{host}.example"}}, "unencrypted"),
    ],
)
def test_a_wrong_key_is_refused_with_its_remedy(sections, words):
    [(_, message)] = specs.problems(specs.document(**sections))
    assert words in message
