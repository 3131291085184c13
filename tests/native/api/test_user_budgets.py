"""A user's tokens are counted with those of its forks, through the real gateway."""

from fleetspec.contract import control
from tests.support import shop


def test_a_user_runs_out_of_tokens_and_no_fork_or_restart_gives_more(start, service):
    fleet = start(shop.with_model(service, ("alpha",), budget={"model_tokens_per_day": 150}))
    ann, bob = (fleet.ok("POST", "/instances", {"agent": "notes", "key": k})["id"] for k in "ab")
    fork = fleet.ok("POST", f"/instances/{ann}/fork")["id"]
    assert [shop.ask_model(fleet, each) for each in (ann, fork, ann, fork)] == [200, 200, 429, 429]
    spent = fleet.host.call(control.SPENDING, since=0, by_user=True)
    assert {(spent.keys[x.user], x.charge.tokens) for x in spent.meters[0].lines if x.tokens} == {
        ("a", 0.92)
    }
    fleet.host.restart()
    assert [shop.ask_model(fleet, each) for each in (ann, fork, bob)] == [429, 429, 200]
