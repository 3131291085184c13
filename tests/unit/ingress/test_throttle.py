"""Wrong tokens are slowed for each caller's address."""

import os

import msgspec
import pytest

from fleetspec.contract import access, actions
from fleetspec.ingress import throttle
from fleetspec.relay.rejections import Rejection
from tests.support.ingress import NEXT, WEB, with_site


class Door:
    def __init__(self):
        self.now = 1000.0
        self.throttle = throttle.Throttle(lambda: self.now)

    def knock(self, token, remote="192.0.2.1"):
        def check(token):
            if not token.startswith("valid"):
                raise Rejection("unauthorized")

        try:
            self.throttle.attempt(remote, token, check)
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


def test_forked_workers_share_the_limit():
    door = Door()
    if (child := os.fork()) == 0:
        for number in range(throttle.FREE_GUESSES):
            door.knock(f"guess {number}")
        os._exit(0)
    os.waitpid(child, 0)
    assert door.knock("valid") == 429


def test_a_client_has_its_own_rate_and_a_browser_only_a_part_of_it():
    door = Door()
    web, other = (access.of_client("t", name, ("call",), (), 100) for name in ("web", "other"))

    def allowed(who):
        for count in range(1000):
            try:
                door.throttle.charge(who)
            except Rejection:
                return count
        return None

    browser = msgspec.structs.replace(web, instance="0" * 16)
    assert [allowed(who) for who in (browser, web, other)] == [throttle.MINTED_RATE, 50, 100]
    door.now += 0.25
    assert allowed(web) == 25


@pytest.mark.parametrize("path", ["/v1/agents/demo/notes/-/", actions.APPROVALS_PATH])
@with_site
async def test_the_ingress_and_the_approval_route_share_the_limit(site, path):
    site.now = lambda: 1000.0
    assert (await site.ask(token=WEB))[0] == 200
    for number in range(throttle.FREE_GUESSES):
        assert (await site.ask(path, "POST", f"guess-{number}", data=b"{}"))[0] == 401
    async with site.request(path, "POST", "one-more", data=b"{}") as reply:
        assert (reply.status, reply.headers["Connection"]) == (429, "close")
        assert reply.headers["Retry-After"]
    assert [(await site.ask(token=token))[0] for token in (WEB, NEXT)] == [200, 429]
