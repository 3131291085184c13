"""The host's end of the control channel, against a guest that misuses it."""

import asyncio
import contextlib
import json
import os

import pytest

from fleetspec.contract import guest
from fleetspec.contract.control import Nothing
from fleetspec.scheduler.vm.link import SupervisorLink

LOG = "x" * (guest.MAX_ANSWER_BYTES - 2**10)


@pytest.mark.parametrize(
    "flood",
    [b"x" * 2 * guest.MAX_ANSWER_BYTES, b"[" * 99_999 + b"\n", b"\xff\n", b'{"id": 1}\n'],
    ids=["endless", "nested", "binary", "mistyped"],
)
def test_a_bad_line_ends_its_connection_and_the_call_is_answered_on_the_next(tmp_path, flood):
    async def scenario():
        link = SupervisorLink(tmp_path / "socket", os.getuid(), 1)
        call = asyncio.create_task(link.call(guest.ACTIVITY, Nothing(), 30))
        reader, writer = await asyncio.open_unix_connection(tmp_path / "socket")
        writer.write(flood)
        with contextlib.suppress(ConnectionError):
            await asyncio.wait_for(reader.read(), 30)
        reader, writer = await asyncio.open_unix_connection(tmp_path / "socket")
        asked = json.loads(await reader.readline())
        result = {"cpu_seconds": 0, "holds": 0, "now": 0, "log": LOG}
        writer.write(json.dumps({**asked, "result": result}).encode() + b"\n")
        with contextlib.closing(link), contextlib.closing(writer):
            return await call

    assert asyncio.run(scenario()).log == LOG
