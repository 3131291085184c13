"""What a call to a model is charged."""

import base64
import json
import struct

import pytest

from fleetspec.contract.metering import Tokens
from fleetspec.policy import tokens

IMAGE = base64.b64encode(bytes(range(256)) * 6000).decode()
USAGE = {"input_tokens": 10, "output_tokens": 20}
METRICS = {"amazon-bedrock-invocationMetrics": {"inputTokenCount": 10, "outputTokenCount": 20}}
ARGUMENTS = {"total_tokens": 9_000_000, "usage": {"total_tokens": 9_000_000}}


def charged(reply, request=b"{}", path="/messages", size=2**16):
    content = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
    meter = tokens.Meter(tokens.prompt_bytes(request), estimates=not tokens.only_counts(path))
    for at in range(0, len(content), size):
        meter.feed(content[at : at + size])
    return meter.used(succeeded=True).total


def events(*messages):
    return b': a "comment\n\n' + b"".join(
        b"data: %s\n\n" % json.dumps(m).encode() for m in messages
    )


def frame(message):
    """Of Amazon's event stream. Its headers and checksums can hold any byte."""
    payload = json.dumps(message).encode()
    return struct.pack("!II", len(payload) + 18, 2) + b'{{{{["' + payload + b'{"[['


def chunk(message):
    """Of Bedrock's InvokeModelWithResponseStream."""
    return frame({"bytes": base64.b64encode(json.dumps(message).encode()).decode(), "p": "abc"})


@pytest.mark.parametrize("size", [1, 7, 2**16])
@pytest.mark.parametrize(
    "reply",
    [
        {"content": [{"text": '\\"}', "input": ARGUMENTS}], "usage": USAGE},
        {"output": {"message": {"content": [ARGUMENTS]}}, "usage": {"totalTokens": 30}},
        {"usage": {"prompt_tokens": 30, "prompt_tokens_details": {"cached_tokens": 20}}},
        {"usage": {"billed_units": USAGE}},
        [{"usageMetadata": {"totalTokenCount": count}} for count in (12, 30)],
        events({"message": {"usage": {"input_tokens": 10}}}, {"usage": {"output_tokens": 20}}),
        events({"usage": None, "other": ARGUMENTS}, {"response": {"usage": USAGE}}),
        frame({"delta": {"text": "a"}}) + frame({"usage": {"inputTokens": 9, "outputTokens": 21}}),
        chunk({"message": {"usage": {"input_tokens": 10}}})
        + chunk({"usage": {"output_tokens": 20}})
        + chunk(METRICS),
        chunk({"generation": ARGUMENTS}) + frame({"bytes": "not base64"}) + chunk(METRICS),
    ],
)
def test_only_the_usage_of_the_reply_itself_counts(reply, size):
    assert charged(reply, size=size) == 30


def test_an_image_is_not_estimated_as_text():
    request = json.dumps({"image_url": f"data:image/png;base64,{IMAGE}"}).encode()
    upload = b'--b\r\nContent-Disposition: form-data; name="f"\r\n\r\n%s\r\n--b--\r\n'
    assert 1000 <= charged({}, request) < 1100
    assert 1000 <= charged({}, upload % base64.b64decode(IMAGE)) < 1100
    assert 1000 <= charged({"data": [{"b64_json": IMAGE}]}, size=999) < 1100
    assert charged({}, json.dumps({"prompt": "one " * 50_000}).encode()) > 50_000


@pytest.mark.parametrize("path", ["/messages/count_tokens", "/models/gemini:countTokens"])
def test_counting_tokens_is_free_unless_the_reply_states_usage(path):
    assert charged({"input_tokens": 150_000}, b"one " * 150_000, path) == 0
    assert charged({"usage": USAGE}, path=path) == 30


def test_bedrocks_headers_state_the_usage_of_a_reply_that_has_none():
    meter = tokens.Meter(4000)
    counts = {"Input": "10", "Output": "20", "Cache-Read-Input": "many"}
    meter.read_headers((f"X-Amzn-Bedrock-{part}-Token-Count", n) for part, n in counts.items())
    meter.feed(b'{"generation": "Hello"}')
    assert meter.used(succeeded=True).total == 30


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (
            {"usage": {"input_tokens": 5, "output_tokens": 7, "cache_creation_input_tokens": 2}},
            Tokens(input=5, output=7, cache_write=2),
        ),
        (
            {"usage": {"prompt_tokens": 9, "prompt_tokens_details": {"cached_tokens": 4}}},
            Tokens(input=5, cache_read=4),
        ),
        (
            {"usageMetadata": {"promptTokenCount": 5, "totalTokenCount": 12}},
            Tokens(input=5, output=7),
        ),
        ({"usage": {"total_tokens": 8}}, Tokens(input=8)),
    ],
)
def test_tokens_are_told_apart_by_their_price(reply, expected):
    meter = tokens.Meter(0)
    meter.feed(json.dumps(reply).encode())
    assert meter.used(succeeded=True) == expected


@pytest.mark.parametrize(
    ("path", "body", "name"),
    [
        ("/v1/messages", b'{"model": "org/large-2"}', "org/large-2"),
        ("/v1beta/models/flash-2.5:generateContent", b"{}", "flash-2.5"),
        ("/model/us.vendor.large-v1%3A0/converse", b"{}", "us.vendor.large-v1:0"),
        ("/v1/messages", b'{"model": "<b>ann"}', "(unknown)"),
        ("/v1/audio", b"--form", "(unknown)"),
    ],
)
def test_a_calls_model_is_found_in_its_path_or_its_body(path, body, name):
    assert tokens.model_of(path, body) == name
