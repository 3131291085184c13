"""Cuts across two hosts, with real stores."""

# ruff: noqa: F811 (imported fixtures)

import pytest

from fleetspec.client import cuts
from fleetspec.contract import control
from fleetspec.scheduler.lifecycle import wake
from tests.native.grouped import Clerk
from tests.support.group_fixtures import (  # noqa: F401
    ONE,
    TWO,
    postgres,
    redis,
    refused,
    sites,
)
from tests.support.waiting import eventually


@pytest.fixture
def pair(sites):
    site = sites("alpha", "beta")
    clerks = [Clerk(site, name) for name in (ONE, TWO)]
    assert clerks[0].host != clerks[1].host
    for clerk in clerks:
        clerk.write("a")
    return clerks


def owners(clerks):
    return {clerk.scheduler: [clerk.name] for clerk in clerks}


def test_a_cut_on_two_hosts_goes_back_together_or_holds_what_went_ahead(pair):
    one, two = pair
    cut = cuts.create(owners(pair), "cut")[0].cut
    assert cut.members == (ONE, TWO)
    for clerk in pair:
        clerk.write("b")
    with refused("restore them all with .* or add --alone"):
        one.call(control.RESTORE, snapshot="cut")
    undo = cuts.restore(owners(pair), cut)[0].undo
    assert one.facts() == two.facts() == ["a"]
    cuts.restore(owners(pair), one.call(control.SHOW, snapshot=undo).info.cut)
    assert one.facts() == two.facts() == ["a", "b"]

    # The operator vanishes, having told only one host to switch.
    step = {"cut": control.Cut(id="half", members=cut.members), "restore": cut.id, "lease": 3}
    for passed, clerks in ((0, pair), (1, pair), (2, [one])):
        for clerk in clerks:
            request = control.CutStep(here=(clerk.name,), passed=passed, **step)
            while clerk.scheduler.call(control.CUT, request).reached <= passed:
                pass
    assert two.facts() == ["a", "b"]
    with refused("the others may not have"):
        one.scheduler.on(ONE, lambda host, i: wake._start(host, i, cold=False, stale=None))
    cuts.restore(owners(pair), cut)
    assert one.facts() == two.facts() == ["a"]


def test_a_cut_is_kept_by_all_or_by_none(pair):
    one, two = pair
    two.call(control.CHECKPOINT, snapshot="taken")
    with refused("already has a checkpoint taken"):
        cuts.create(owners(pair), "taken")

    cut = control.Cut(id="lapsed", members=(ONE, TWO))
    request = control.CutStep(cut=cut, here=(ONE,), lease=1)
    eventually(lambda: one.scheduler.call(control.CUT, request).reached == 1)
    assert one.facts() == ["a"]  # it waits for the lock, which the lease gives back
    with refused("its command was silent for 1 s"):
        one.scheduler.call(control.CUT, request)
    assert one.call(control.SNAPSHOTS) == []
