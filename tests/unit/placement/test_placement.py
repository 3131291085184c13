"""Instances go where there is room, and stay there."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fleetspec.contract.users import SHARDS
from fleetspec.placement.lock import Lock, format_lock, parse_lock
from fleetspec.placement.placer import place
from fleetspec.placement.waves import waves
from fleetspec.spec import SpecError
from tests.support.specs import document, host, load


def locked(content, lock=None):
    lock = Lock("shop", {"guest": "guest-1"}, place(load(content), lock))
    return parse_lock(format_lock(lock), "fleet.lock")


def test_instances_spread_in_proportion_to_memory():
    hosts = {"big": host("big", capacity={"memory": "24GiB"}), "small": host("small")}
    placed = locked(document({"clerk": {"count": 40}}, hosts)).placement.instances
    assert Counter(placed.values()) == {"big": 30, "small": 10}


def test_only_selected_active_and_large_enough_hosts_are_used():
    eu = {"labels": {"region": "eu"}}
    hosts = {
        "fit": host("fit", **eu),
        "us": host("us"),
        "tiny": host("tiny", capacity={"vcpus": 1}, **eu),
        "leaving": host("leaving", state="draining", **eu),
    }
    content = document({"clerk": {"count": 6, "vcpus": 2}}, hosts, {"hosts": eu})
    assert set(locked(content).placement.instances.values()) == {"fit"}


def test_a_host_holds_more_sleepers_than_fit_in_its_memory():
    assert (
        len(locked(document({"clerk": {"count": 100, "memory": "1GiB"}})).placement.instances)
        == 100
    )


@pytest.mark.parametrize(
    ("agent", "sections", "words"),
    [
        ({"count": 1000}, {}, r"no room for 578 of its 1000 instances.*2\.25GiB.*overcommit"),
        ({"count": 43}, {"storage": {"overcommit": 1}}, "no room for 1 of its 43"),
        ({"count": 9, "memory": "1GiB", "suspend": "always_on"}, {}, "1 of its 9.*never sleeps"),
        ({"per_user": {"max": 5000}}, {}, "of its 64 shards"),
    ],
)
def test_what_cannot_fit_says_why(agent, sections, words):
    with pytest.raises(SpecError, match=rf"fleet\.yaml:\d+: sales/clerk does not fit: .*{words}"):
        locked(document({"clerk": agent}, **sections))


AGENTS = st.dictionaries(
    st.text("abc", min_size=1, max_size=2),
    st.one_of(
        st.fixed_dictionaries({}, optional={"count": st.integers(1, 9), "memory": st.just("1GiB")}),
        st.just({"per_user": {"max": 20}}),
    ),
    max_size=5,
)
HOSTS = st.sets(st.sampled_from("pqrstu"), min_size=1)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(AGENTS, HOSTS, AGENTS, HOSTS)
def test_adding_hosts_or_agents_moves_nobody(agents, hosts, more_agents, more_hosts):
    first = locked(document(agents, sorted(hosts)))
    grown = document(more_agents | agents, sorted(hosts | more_hosts))
    second = locked(grown, first)
    assert first.placement.instances.items() <= second.placement.instances.items()
    assert first.placement.shards.items() <= second.placement.shards.items()
    assert locked(grown, second) == second


@settings(derandomize=True, max_examples=30, deadline=None)
@given(AGENTS, HOSTS)
def test_the_order_of_a_spec_does_not_matter(agents, hosts):
    backwards = document(dict(reversed(agents.items())), sorted(hosts, reverse=True))
    assert locked(document(agents, sorted(hosts))) == locked(backwards)


def test_a_per_user_agent_is_placed_by_shard():
    placement = locked(document({"clerk": {"per_user": {"max": 99}}}, ["p", "q"])).placement
    assert (placement.instances, len(placement.shards)) == ({}, SHARDS)
    assert Counter(placement.shards.values()) == {"p": 32, "q": 32}


def test_a_renamed_agent_keeps_its_place():
    lock = locked(document(hosts=["q"]))
    renamed = locked(document({"teller": {"renamed_from": "clerk"}}, ["p", "q"]), lock)
    assert renamed.placement.instances == {"sales/teller": "q"}


@pytest.mark.parametrize(
    ("hosts", "tenant", "words"),
    [
        ({}, {}, "is no longer in the fleet"),
        ({"q": host("q")}, {"hosts": {"labels": {"new": "yes"}}}, "no longer selects"),
        ({"q": host("q", capacity={"memory": "128MiB"})}, {}, "is too small"),
        ({"q": host("q", capacity={"disk": "2GiB"}, storage={"overcommit": 1})}, {}, "is now full"),
    ],
)
def test_an_instance_that_cannot_stay_is_never_moved_quietly(hosts, tenant, words):
    content = document(None, {"p": host("p", labels={"new": "yes"}), **hosts}, tenant)
    with pytest.raises(SpecError, match=f"fleet.lock:5: sales/clerk .* on q, .*{words}.*--forget"):
        locked(content, locked(document(hosts=["q"])))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", ":1: the lock lacks"),
        ("fleet shop\nformat 4\nnovel entry\n", ":2: .*upgrade"),
        ("fleet shop\nformat 1\nplace ../x p\n", ":3: this is not a lock entry"),
        ("fleet shop\nformat 1\nplace a/b p\nplace a/b q\n", ":4: .*contradicts line 3"),
    ],
)
def test_a_damaged_lock_is_refused(text, words):
    with pytest.raises(SpecError, match=words):
        parse_lock(text, "fleet.lock")


def test_waves_follow_the_rollout():
    hosts = {f"w{n}": host(f"w{n}", group="wide") for n in range(5)} | {"z": host("z")}
    rollout = [{"group": "default", "soak": "2m"}, {"group": "wide", "batch": "50%"}]
    fleet = load(document(None, hosts, groups={"wide": {}}, rollout=rollout))
    assert [(wave.hosts, wave.soak) for wave in waves(fleet)] == [
        (("z",), 120),
        (("w0", "w1"), 0),
        (("w2", "w3"), 0),
        (("w4",), 0),
    ]
    assert [(wave.number, wave.hosts) for wave in waves(fleet, {"w1", "w4"})] == [(1, ("w1", "w4"))]


@pytest.mark.parametrize("version", ["1", "2", "3"])
def test_every_lock_format_is_read_and_the_newest_is_written(version):
    lock = parse_lock(f"fleet shop\nformat {version}\nplace a/b p\n", "fleet.lock")
    assert format_lock(lock).endswith("fleet shop\nformat 3\nplace a/b p\n")
