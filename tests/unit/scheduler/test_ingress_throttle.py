"""Wrong tokens are slowed for each caller's address."""

import pytest

from fleetspec.contract import actions
from fleetspec.scheduler.ingress import throttle
from fleetspec.scheduler.ingress.errors import Rejection
from tests.support.ingress import NEXT, WEB, with_site


class Door:
    def __init__(self):
        self.now = 1000.0
        self.throttle = throttle.Throttle(lambda: self.now)

    def knock(self, token, remote="192.0.2.1"):
        try:
            with self.throttle.attempt(remote, token):
                if not token.startswith("valid"):
                    raise Rejection("unauthorized")
        except Rejection as rejection:
            return rejection.status
        return 200

    def exhaust(self, remote="192.0.2.1"):
        statuses = [self.knock(f"guess {n}", remote) for n in range(throttle.FREE_GUESSES + 1)]
        assert statuses == [401] * throttle.FREE_GUESSES + [429]


def test_over_the_limit_a_right_guess_looks_like_a_wrong_one_until_time_has_passed():
    door = Door()
    door.exhaust()
    assert door.knock("valid") == 429
    door.now += throttle.SECONDS_PER_GUESS
    assert [door.knock(token) for token in ("valid", "one more", "another")] == [200, 401, 429]


def test_callers_that_share_the_address_go_on_with_the_tokens_that_they_have_shown():
    door = Door()
    assert door.knock("valid") == door.knock("valid elsewhere", "192.0.2.2") == 200
    door.exhaust()
    assert [door.knock(token) for token in ("valid", "valid elsewhere")] == [200, 429]


def test_a_missing_or_repeated_token_is_no_guess():
    door = Door()
    assert {door.knock(token) for token in ("", "revoked") * 100} == {401}
    assert door.knock("valid") == 200


@pytest.mark.parametrize(
    ("first", "second", "status"),
    [
        ("192.0.2.1", "192.0.2.2", 200),
        ("192.0.2.1", "::ffff:192.0.2.1", 429),
        ("::ffff:192.0.2.1", "::ffff:192.0.2.2", 200),
        ("2001:db8::1", "2001:db8::2", 429),
        ("2001:db8::1", "2001:db8:0:1::1", 200),
    ],
)
def test_an_address_or_an_ipv6_network_has_one_allowance(first, second, status):
    door = Door()
    door.exhaust(first)
    assert door.knock("valid", second) == status


def test_its_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(throttle, "MAX_ADDRESSES", 5)
    monkeypatch.setattr(throttle, "MAX_VALID_PAIRS", 7)
    door = Door()
    for number in range(50):
        door.knock("guess", f"192.0.2.{number}")
        door.knock("valid", f"192.0.2.{number}")
    assert (len(door.throttle._failures), len(door.throttle._valid)) == (5, 7)


@pytest.mark.parametrize("path", ["/v1/agents/demo/notes/-/", actions.APPROVALS_PATH])
@with_site
async def test_the_ingress_and_the_approval_route_share_the_limit(site, path):
    site.ingress._throttle._clock = lambda: 1000.0
    assert (await site.ask(token=WEB))[0] == 200
    for number in range(throttle.FREE_GUESSES):
        assert (await site.ask(path, "POST", f"guess-{number}", data=b"{}"))[0] == 401
    async with site.request(path, "POST", "one-more", data=b"{}") as reply:
        assert (reply.status, reply.headers["Connection"]) == (429, "close")
        assert reply.headers["Retry-After"]
    assert [(await site.ask(token=token))[0] for token in (WEB, NEXT)] == [200, 429]
