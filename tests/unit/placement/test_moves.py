"""Which instances change hosts, what a reviewer is told, and who is taken to hold each."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fleetspec.placement import lockfile, ownership
from fleetspec.placement.lock import Lock, format_lock, parse_lock
from fleetspec.placement.ownership import HostReport, Move
from fleetspec.placement.placer import place
from fleetspec.render.desired import desired_hosts
from fleetspec.review.comparison import Revision, review
from tests.support.specs import ARTIFACTS, document, host, image_names, load, run, write

CLERK = "sales/clerk"
DOOR = {"ingress": {}, "tenant": {"clients": {"web": {"tokens": {"env": "WEB"}}}}}


def fleet_of(agent=None, tenant=None, ingress=None, **states):
    hosts = {name: host(name, state=state) for name, state in states.items()}
    sections = {} if ingress is None else {"ingress": ingress}
    return load(document({"clerk": agent or {}}, hosts, tenant, **sections))


def locked(fleet, before=None, **options):
    lock = Lock(fleet.name, {}, place(fleet, before, **options))
    assert parse_lock(format_lock(lock), "fleet.lock") == lock
    return lock


def desired(fleet, placement, coming=None):
    return desired_hosts(fleet, placement, ARTIFACTS, image_names(fleet), coming)


def witnesses(fleet, lock):
    return {
        n: HostReport(h.agents, h.config.routes) for n, h in desired(fleet, lock.placement).items()
    }


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(1, 30), st.lists(st.sampled_from(["active", "draining", "lost"]), max_size=3))
def test_only_what_must_move_does_and_a_rebalance_evens_out(count, states):
    agent, names = {"count": count}, dict(zip("qrs", states, strict=False))
    first = locked(fleet_of(agent, **dict.fromkeys(["p", *names], "active")))
    fleet = fleet_of(agent, p="active", new="active", **names)
    second = locked(fleet, first)
    for unit, was in first.placement.units.items():
        stays = fleet.hosts[was].state == "active"
        assert (second.placement.units[unit] == was) == stays
        assert second.placement.origins.get(unit) == (None if stays else (was,))
    even = locked(fleet, second, rebalance=True)
    counts = Counter(even.placement.units.values())
    loads = [counts[name] for name, each in fleet.hosts.items() if each.state == "active"]
    assert (sum(loads), max(loads) - min(loads) <= 1) == (count, True)
    assert locked(fleet, even, rebalance=True) == locked(fleet, even) == even


@pytest.mark.parametrize(
    ("agent", "said"),
    [
        ({"protect": True}, "moved sales/clerk: to q"),
        ({"per_user": {"max": 9}}, "moved sales/clerk: 64 shards to q"),
    ],
)
def test_diff_shows_a_move_and_destroys_nothing(agent, said):
    old, new = fleet_of(agent, p="active"), fleet_of(agent, p="draining", q="active")
    before = locked(old)
    result = review(
        Revision(old, before, ARTIFACTS, image_names(old)),
        Revision(new, locked(new, before), ARTIFACTS, image_names(new)),
    )
    assert ([str(c) for c in result.changes if c.agent], result.findings) == ([said], [])


def test_lock_rebalance_says_what_it_proposes(tmp_path):
    run("lock", "-f", write(tmp_path, document({"clerk": {"count": 4}}, ["p"])))
    write(tmp_path, document({"clerk": {"count": 4}}, ["p", "q"]))
    assert run("lock", "-f", tmp_path).stdout.endswith("is up to date\n")
    assert "from p to q: 2" in run("lock", "-f", tmp_path, "--rebalance").stdout


def test_what_is_forgotten_starts_blank_and_is_not_moved():
    before = locked(fleet_of(p="active"))
    fleet = fleet_of(p="lost", q="active")
    for earlier in (before, locked(fleet, before)):
        wanted = locked(fleet, lockfile.forget(earlier, ["p"])).placement
        assert ownership.find(fleet, wanted, {"q": HostReport({})}).moves == ()


def test_a_silent_source_keeps_its_instance_whether_the_lock_or_a_peer_names_it():
    fleet = fleet_of(p="active", q="active", **DOOR)
    before = locked(fleet)
    drained = locked(fleet_of(p="draining", q="active"), before).placement
    edited = before.placement.with_owners({CLERK: "q"})
    for wanted, heard in ((drained, HostReport({})), (edited, witnesses(fleet, before)["q"])):
        found = ownership.find(fleet, wanted, {"q": heard})
        assert (found.moves, found.held.units) == ((Move(CLERK, "p", "q"),), {CLERK: "p"})


def test_an_interrupted_move_is_taken_up_where_it_stopped():
    fleet = fleet_of(p="draining", q="active")
    before = locked(fleet_of(p="active"))
    wanted, had = locked(fleet, before).placement, witnesses(fleet, before)["p"].agents
    ceded, taken = HostReport(had, {}, {CLERK: "q"}), HostReport({}, {}, {CLERK: "q"})
    for heard, moves in (
        ({"p": HostReport(had), "q": HostReport({})}, [Move(CLERK, "p", "q")]),
        ({"p": ceded, "q": HostReport({})}, [Move(CLERK, "p", "q", ceded=True)]),
        ({"p": ceded}, [Move(CLERK, "p", "q", ceded=True)]),
        ({"p": ceded, "q": taken}, []),
    ):
        assert list(ownership.find(fleet, wanted, heard).moves) == moves
    assert ownership.find(fleet, wanted, {"p": HostReport(had), "q": taken}).contested == {
        CLERK: ("p", "q")
    }


@pytest.mark.parametrize(
    ("agent", "what"),
    [({"count": 1}, f"{CLERK}/1"), ({"per_user": {"max": 9}}, f"shard 00 of {CLERK}")],
)
def test_a_moving_shard_is_not_named_like_an_instance(agent, what):
    fleet, before = fleet_of(agent, p="draining", q="active"), locked(fleet_of(agent, p="active"))
    found = ownership.find(fleet, locked(fleet, before).placement, witnesses(fleet, before))
    assert found.moves[0].what == what


def test_a_host_that_only_forwards_gets_no_tenant_key_and_a_lost_one_no_traffic():
    fleet = fleet_of(p="active", q="active", **DOOR)
    placement = locked(fleet).placement
    door = desired(fleet, placement)["q"]
    assert door.config.peers.addresses == {"p": "p.example"}
    assert desired(fleet, placement)["p"].config.peers.addresses == {"q": "q.example"}
    assert {(ref.source, ref.derived) for ref in door.secrets.values()} == {
        (("WEB",), ""),
        (("SALES_KEY",), "peer"),
    }
    after_the_loss = desired(fleet_of(p="lost", q="active", **DOOR), placement)["q"]
    assert after_the_loss.config.peers.addresses == {}


def test_a_budget_adds_up_over_hosts_and_a_target_has_its_share_before_it_takes():
    agent, tenant = {"per_user": {"max": 10}}, {"budget": {"awake": 7}}
    fleet = fleet_of(agent, tenant, p="active", q="active")
    spread = locked(fleet).placement
    on_one = spread.with_owners(dict.fromkeys(spread.units, "p"))

    def shares(hosts):
        return [
            (h.config.tenants["sales"].budget.awake, h.agents[CLERK].per_user.max)
            for h in hosts.values()
        ]

    assert shares(desired(fleet, spread)) == [(4, 5), (3, 5)]
    assert shares(desired(fleet, on_one, spread)) == [(7, 10), (3, 5)]
