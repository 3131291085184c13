"""OpenAI's and Anthropic's own SDKs, through the gateway, under the policy `standard`."""

import json
import os
import subprocess
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler

import pytest

from tests.support import frameworks
from tests.support.services import CREDENTIAL, Service
from tests.support.waiting import eventually

CONTENT = b"a file\r\n--\0\xff"
OPENAI = f"""
import sys, openai
client = openai.OpenAI(base_url=sys.argv[1] + "/v1", api_key="any")
ask = dict(model="m", messages=[dict(role="user", content="Hi")])
def plain():
    return client.chat.completions.create(**ask).choices[0].message.content
def streamed():
    chunks = client.chat.completions.create(
        **ask, stream=True, stream_options=dict(include_usage=True)
    )
    return "".join(choice.delta.content for chunk in chunks for choice in chunk.choices)
def count():
    return client.responses.input_tokens.count(model="m", input="Hi").input_tokens
def upload():
    return client.files.create(file=("a.bin", {CONTENT!r}), purpose="batch").id
sdk = openai
"""
ANTHROPIC = f"""
import sys, anthropic
client = anthropic.Anthropic(base_url=sys.argv[1], api_key="any")
ask = dict(model="m", messages=[dict(role="user", content="Hi")])
def plain():
    return client.messages.create(**ask, max_tokens=99).content[0].text
def streamed():
    with client.messages.stream(**ask, max_tokens=99) as stream:
        return stream.get_final_text()
def count():
    return client.messages.count_tokens(**ask).input_tokens
def upload():
    return client.beta.files.upload(file=("a.bin", {CONTENT!r})).id
sdk = anthropic
"""
OBEYING = """
for line in sys.stdin:
    try:
        print(globals()[line.strip()](), flush=True)
    except sdk.APIStatusError as error:
        print(type(error).__name__, flush=True)
"""

USAGE = {"prompt_tokens": 10, "completion_tokens": 20, "total_tokens": 30}
MESSAGE = {"id": "1", "type": "message", "role": "assistant", "model": "m", "content": []}
REPLIES = {
    "/v1/chat/completions": {"choices": [{"message": {"content": "Hello"}}], "usage": USAGE},
    "/v1/responses/input_tokens": {"object": "response.input_tokens", "input_tokens": 150_000},
    "/v1/messages": {
        **MESSAGE,
        "content": [{"type": "text", "text": "Hello"}],
        "usage": {"input_tokens": 4, "cache_read_input_tokens": 6, "output_tokens": 20},
    },
    "/v1/messages/count_tokens": {"input_tokens": 150_000},
    "/v1/files": {"id": "file-1"},
}
STREAMS = {
    "/v1/chat/completions": [
        *({"choices": [{"delta": {"content": text}}], "usage": None} for text in ("Hel", "lo")),
        {"choices": [], "usage": USAGE},
    ],
    "/v1/messages": [
        {
            "type": "message_start",
            "message": MESSAGE | {"usage": {"input_tokens": 10, "output_tokens": 1}},
        },
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        *(
            {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": t}}
            for t in ("Hel", "lo")
        ),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {}, "usage": {"output_tokens": 20}},
        {"type": "message_stop"},
    ],
}


class Vendor(BaseHTTPRequestHandler):
    def do_POST(self):
        body, path = self.rfile.read(int(self.headers["Content-Length"])), self.path.split("?")[0]
        self.server.got.append((self.headers, body))
        if self.server.failures:
            self.server.failures -= 1
            self._send(503, "application/json", "{}")
        elif path == "/v1/files" or not json.loads(body).get("stream"):
            self._send(200, "application/json", json.dumps(REPLIES[path]))
        else:
            events = (
                f"event: {each.get('type', 'message')}\ndata: {json.dumps(each)}\n\n"
                for each in STREAMS[path]
            )
            self._send(200, "text/event-stream", "".join(events))

    def _send(self, status, kind, text):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(
    ("packages", "program", "header"),
    [("langgraph", OPENAI, "Authorization"), ("anthropic", ANTHROPIC, "X-Api-Key")],
    ids=["openai", "anthropic"],
)
def test_a_vendors_sdk_works_and_is_charged_what_it_used(gate, packages, program, header):
    """One process takes every step, since an SDK takes seconds to import."""
    command = [frameworks.python(), "-c", program + OBEYING, f"{gate.url}/model"]
    environment = {
        "PYTHONPATH": os.fspath(frameworks.packages(packages)),
        "PYTHONPYCACHEPREFIX": os.fspath(frameworks.packages("bytecode")),
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        Service(Vendor) as vendor,
        subprocess.Popen(command, env=environment, **pipes) as sdk,
        ExitStack() as stack,
    ):
        stack.callback(sdk.kill)
        credential = {header: {"env": "BEARER"}}
        gate.spec["services"]["model"] = {"kind": "model", "url": vendor.url, "headers": credential}
        gate.use_standard_policy()

        def do(step):
            print(step, file=sdk.stdin, flush=True)
            return sdk.stdout.readline().strip()

        def charged(tokens):
            eventually(lambda: gate.host.ledger.tokens_today("sales") == tokens)

        assert do("plain") == "Hello"
        charged(30)
        assert do("count") == "150000"
        assert do("streamed") == "Hello"
        charged(60)
        vendor.failures = 2
        assert do("plain") == "Hello"
        charged(90)
        assert [headers.get_all(header) for headers, _ in vendor.got] == [[CREDENTIAL]] * 6
        assert gate.actions() == []

        # The SDK does not retry a refusal, and its retry of an error needs a new approval.
        uploading = gate.pool.submit(do, "upload")
        gate.decide("reject")
        assert uploading.result(30) == "PermissionDeniedError"
        vendor.failures = 1
        uploading = gate.pool.submit(do, "upload")
        gate.decide("approve")
        gate.decide("approve")
        assert uploading.result(30) == "file-1"
        assert [CONTENT in body for _, body in vendor.got[6:]] == [True, True]

        # The budget lasts until midnight, and the SDK must not sleep until then.
        gate.scheduler.do(gate.host.ledger.spend("sales", 5000))
        assert gate.pool.submit(do, "plain").result(200) == "RateLimitError"
        assert len(vendor.got) == 8
