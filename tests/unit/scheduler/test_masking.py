"""Credentials in a service's reply."""

import base64
import html
import json
from urllib.parse import quote, quote_plus

import pytest

from fleetspec.scheduler.gateway.masking import Mask

SECRET = 'abc/def+g&h "é123='
ESCAPED = json.dumps(SECRET)[1:-1].replace("/", "\\/")


def masked(credentials, content):
    """The result, which must be the same however the reply is cut."""
    results = set()
    for size in range(1, len(content) + 1):
        mask = Mask(credentials)
        pieces = (content[at : at + size] for at in range(0, len(content), size))
        results.add(b"".join(map(mask.feed, pieces)) + mask.rest())
    (result,) = results
    return result


@pytest.mark.parametrize(
    "echo",
    [
        SECRET,
        ESCAPED,
        json.dumps(ESCAPED)[1:-1],
        ESCAPED.replace("+", "\\u002B").replace("&", "\\u0026"),
        quote(SECRET),
        quote_plus(SECRET).replace("%2F", "%2f"),
        quote(quote(SECRET, safe="")),
        html.escape(SECRET).replace("/", "&#x2F;").replace("+", "&#43;"),
    ],
)
def test_an_escaped_credential_is_masked(echo):
    stars = "*" * len(echo.encode())
    assert masked([SECRET], f'{{"a":"{echo}"}}'.encode()) == f'{{"a":"{stars}"}}'.encode()
    assert Mask([SECRET]).text(f"/next?key={echo}") == f"/next?key={stars}"


@pytest.mark.parametrize("encode", [base64.b64encode, base64.urlsafe_b64encode])
@pytest.mark.parametrize("before", [b"", b"a", b"ab"])
def test_a_credential_in_base64_is_masked(encode, before):
    assert b"*" * 14 in masked(["Bearer top?secret>>>"], encode(before + b"top?secret>>>, more"))


def test_the_password_of_basic_authentication_is_masked():
    header = f"Basic {base64.b64encode(b'accounts:topsecret').decode()}"
    assert masked([header], b"accounts has topsecret") == b"accounts has *********"


def test_a_credential_that_begins_with_another_is_masked_whole():
    assert masked(["topsecret", "topsecret-and-more"], b"topsecret-and-more") == b"*" * 18


def test_json_stays_valid():
    reply = {"a": 12345678, "b": [1, -9912345678.5], "c": "12345678", "d": '{"e": 12345678}'}
    expected = {"a": None, "b": [1, None], "c": "********", "d": '{"e": null}'}
    assert json.loads(masked(["12345678"], json.dumps(reply, indent=1).encode())) == expected


def test_a_whole_event_is_not_held_back():
    event = b'data: {"text": "abc", "n": 1234}\n\n'
    assert Mask([SECRET, "12345678"]).feed(event) == event
