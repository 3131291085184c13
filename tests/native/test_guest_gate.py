"""The SDK's gate for tools inside the guest, against the real gateway."""

import asyncio
import dataclasses
import datetime
import decimal
import enum
import json
import threading
import uuid
from pathlib import Path

import pytest

from fleetspec.guest import gate as sdk_gate
from tests.support.waiting import eventually


@pytest.fixture(autouse=True)
def gateway_url(gate, monkeypatch):
    monkeypatch.setenv("FLEETSPEC_GATEWAY_URL", f"{gate.url}/-")


def cancel_when(ready, call):
    async def run():
        task = asyncio.ensure_future(call)
        await asyncio.to_thread(ready)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(task, 0)

    loop = asyncio.new_event_loop()
    loop.run_until_complete(run())
    loop.close()


def test_a_timeout_withdraws_a_pending_action(gate):
    @sdk_gate.tool
    async def delete_file():
        pytest.fail("the cancelled tool ran")

    cancel_when(gate.awaiting, delete_file())
    assert gate.awaiting("withdrawn").what == "delete_file"


def test_a_timeout_inside_the_tool_ends_its_action(gate):
    started = threading.Event()

    @sdk_gate.tool
    async def write_file():
        started.set()
        await asyncio.Event().wait()

    cancel_when(started.wait, write_file())
    assert gate.awaiting("done").what == "write_file"


def test_an_action_is_ended_if_its_answer_crosses_the_cancellation(gate):
    @sdk_gate.tool
    async def write_file():
        pytest.fail("the cancelled tool ran")

    async def run():
        task = asyncio.ensure_future(write_file())
        await asyncio.sleep(0)
        # These block the event loop, so the task cannot see the answer before it is cancelled.
        gate.awaiting("dispatching")
        eventually(lambda: (gate.root / "open_calls").read_text() == "0")
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(run())
    assert gate.awaiting("done").what == "write_file"


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Line:
    price: decimal.Decimal


def test_common_values_reach_the_ledger_as_json(gate):
    class Notes:
        @sdk_gate.tool
        def write_file(self, values):
            return values

    pairs = [
        (datetime.date(2030, 1, 2), "2030-01-02"),
        (datetime.timedelta(minutes=1), 60),
        (uuid.UUID(int=0), "00000000-0000-0000-0000-000000000000"),
        ({Colour.RED: {"b", "a"}}, {"red": ["a", "b"]}),
        (Line(decimal.Decimal("1.10")), {"price": "1.10"}),
        ((Path("/a"), b"text", b"\xff", float("inf")), ["/a", "text", {"base64": "/w=="}, "inf"]),
    ]
    values, encoded = map(list, zip(*pairs, strict=True))
    with gate.undoing():
        assert Notes().write_file(values) is values
    (action,) = sdk_gate.undone()
    assert json.loads(action["arguments"]) == {"values": encoded}
    assert json.loads(action["result"]) == encoded


@pytest.mark.parametrize("value", [object(), {1: "a", "1": "b"}])
def test_a_value_that_cannot_be_shown_stops_the_tool_and_is_named(gate, value):
    with pytest.raises(sdk_gate.NotRun, match="the argument 'lock' of write_file"):
        sdk_gate.run("write_file", {"lock": value}, lambda: pytest.fail("the tool ran"))
    assert not gate.actions()
