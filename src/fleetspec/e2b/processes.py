"""E2B's service `process.Process`. Each method answers the call of its name."""

import asyncio
import contextlib
import signal
from collections.abc import AsyncIterator
from dataclasses import dataclass

from aiohttp import web
from msgspec import field

from fleetspec.api.workspace.guest import Workspace
from fleetspec.contract import workspace
from fleetspec.contract.workspace import Batch, Done, Exit, Process
from fleetspec.e2b.bodies import Body
from fleetspec.e2b.rpc import Events, Rpc
from fleetspec.relay.rejections import Rejection

_KEEP_ALIVE: object = {"event": {"keepalive": {}}}
_STREAMS = {"stdout": "stdout", "stderr": "stderr", "terminal": "pty"}
_SIGNALS = {"SIGNAL_SIGTERM": 15, "SIGNAL_SIGKILL": 9}


class _Size(Body, frozen=True, kw_only=True):
    cols: workspace.Dimension
    rows: workspace.Dimension


class _Terminal(Body, frozen=True, kw_only=True):
    size: _Size

    @property
    def fields(self) -> dict[str, int]:
        return {"rows": self.size.rows, "columns": self.size.cols}


class _Config(Body, frozen=True, kw_only=True):
    cmd: str
    args: tuple[str, ...] = ()
    envs: dict[str, str] = field(default_factory=dict)
    cwd: str | None = None


class _Start(Body, frozen=True, kw_only=True):
    process: _Config
    pty: _Terminal | None = None
    tag: str | None = None
    stdin: bool = True


class _Selector(Body, frozen=True, kw_only=True):
    pid: int = 0
    tag: str | None = None

    def __str__(self) -> str:
        return f"tag:{self.tag}" if self.tag else f"pid:{self.pid}"


class _Choice(Body, frozen=True, kw_only=True):
    process: _Selector


class _Update(_Choice, frozen=True, kw_only=True):
    pty: _Terminal


class _Signal(_Choice, frozen=True, kw_only=True):
    signal: str


class _Bytes(Body, frozen=True, kw_only=True):
    stdin: bytes = b""
    pty: bytes = b""


class _Input(_Choice, frozen=True, kw_only=True):
    input: _Bytes


class _Data(Body, frozen=True, kw_only=True):
    input: _Bytes


class _InputEvent(Body, frozen=True, kw_only=True):
    start: _Choice | None = None
    data: _Data | None = None
    keepalive: Body | None = None


@dataclass(frozen=True)
class Processes:
    rpc: Rpc
    place: Workspace

    async def start(self) -> web.StreamResponse:
        return await self.rpc.stream(self._run(await self.rpc.message(_Start)), _KEEP_ALIVE)

    async def connect(self) -> web.StreamResponse:
        return await self.rpc.stream(self._attach(await self.rpc.message(_Choice)), _KEEP_ALIVE)

    async def list(self) -> web.Response:
        await self.rpc.message(Body)
        found = (await self.place.call("processes", workspace.Processes)).processes
        running = [_describe(each) for each in found if each.state == "running" and each.command]
        return self.rpc.reply({"processes": running})

    async def update(self) -> web.Response:
        given = await self.rpc.message(_Update)
        await self.place.call("resize", Done, id=str(given.process), **given.pty.fields)
        return self.rpc.reply({})

    async def send_signal(self) -> web.Response:
        given = await self.rpc.message(_Signal)
        if given.signal not in _SIGNALS:
            raise Rejection("invalid", f"the signal must be one of {', '.join(_SIGNALS)}")
        await self.place.call("signal", Done, id=str(given.process), signal=_SIGNALS[given.signal])
        return self.rpc.reply({})

    async def send_input(self) -> web.Response:
        given = await self.rpc.message(_Input)
        await self.place.feed(str(given.process), _pieces(given.input), close=False)
        return self.rpc.reply({})

    async def close_stdin(self) -> web.Response:
        given = await self.rpc.message(_Choice)
        await self.place.feed(str(given.process), _pieces(_Bytes()), close=True)
        return self.rpc.reply({})

    async def stream_input(self) -> web.StreamResponse:
        async def feed() -> Events:
            process = ""
            async for event in self.rpc.messages(_InputEvent):
                if event.start:
                    selector = str(event.start.process)
                    process = (await self.place.call("describe", Process, id=selector)).id
                if event.data:
                    await self.place.feed(process, _pieces(event.data.input), close=False)
            yield {}

        return await self.rpc.stream(feed())

    async def _run(self, given: _Start) -> Events:
        config, timeout, own = given.process, self.rpc.timeout, workspace.new_id()
        fields = {
            "command": [config.cmd, *config.args],
            "env": config.envs,
            "cwd": config.cwd,
            "stdin": given.stdin,
            "terminal": given.pty and given.pty.fields,
            "timeout": timeout and min(timeout, workspace.MAX_TIMEOUT),
            "tag": given.tag,
        }
        pid = None
        try:
            start = self.place.call(
                "start", Process, id=own, background=False, keep_awake=None, **fields
            )
            if pid := (await start).pid:
                yield {"event": {"start": {"pid": pid}}}
            async with contextlib.aclosing(self.place.follow("process", own, "")) as output:
                async for batch, data in output:
                    if not pid and (pid := batch.pid):
                        yield {"event": {"start": {"pid": pid}}}
                    for event in _events(batch, data):
                        yield event
        except (asyncio.CancelledError, GeneratorExit):
            if not pid:  # Nobody could find it, so it must not run once it is approved.
                self.place.tidy("forget", id=own)
            raise
        finally:
            self.place.tidy("detach", id=own, force=True)

    async def _attach(self, given: _Choice) -> Events:
        process = await self.place.call("describe", Process, id=str(given.process))
        try:
            batch = (await self.place.read("process", process.id, "end"))[0]
            yield {"event": {"start": {"pid": process.pid}}}
            async with contextlib.aclosing(
                self.place.follow("process", process.id, batch.cursor)
            ) as output:
                async for batch, data in output:
                    for event in _events(batch, data):
                        yield event
        finally:
            self.place.tidy("detach", id=process.id, force=True)


async def _pieces(given: _Bytes) -> AsyncIterator[bytes]:
    data = given.stdin + given.pty
    for at in range(0, len(data), workspace.PIECE_BYTES):
        yield data[at : at + workspace.PIECE_BYTES]


def _describe(process: Process) -> dict[str, object]:
    program, *arguments = process.command
    config = {"cmd": program, "args": arguments, "envs": process.env, "cwd": process.cwd}
    return {"pid": process.pid, "config": config, **({"tag": process.tag} if process.tag else {})}


def _events(batch: Batch, data: bytes) -> list[object]:
    if batch.dropped:
        raise Rejection("limited", f"{batch.dropped} bytes of output were not read in time")
    found: list[object] = [{"data": {_STREAMS[c.stream]: c.data}} for c in batch.chunks(data)]
    if batch.exit and batch.exit.error:
        raise Rejection("denied", batch.exit.error)
    if batch.exit and batch.exit.timed_out:
        raise TimeoutError
    if batch.exit:
        found.append({"end": _ending(batch.exit)})
    return [{"event": each} for each in found]


def _ending(ending: Exit) -> dict[str, object]:
    words = f"exit status {ending.status}"
    if ending.signal in signal.valid_signals():
        words = f"signal: {(signal.strsignal(ending.signal or 0) or '').lower()}"
    code = -1 if ending.signal else ending.status % 256
    error = {"error": words} if code else {}
    return {"exitCode": code, "exited": not ending.signal, "status": words, **error}
