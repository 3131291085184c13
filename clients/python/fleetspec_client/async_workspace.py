"""An instance's processes, files and ports, for the asyncio client."""

import contextlib
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from typing import Unpack

import httpx2

from fleetspec_client import protocol, streams
from fleetspec_client.errors import ApiError
from fleetspec_client.protocol import AgentRequest, decode
from fleetspec_client.workspace_protocol import (
    Collector,
    Command,
    Options,
    Running,
    StreamReader,
    WorkspaceRequests,
    process_path,
)
from fleetspec_client.workspace_records import Changes, Entry, Output, Process, Reply, Result


class AsyncWorkspace:
    """A change is repeated only if the instance surely did not get it, or starts nothing twice."""

    def __init__(
        self, requests: WorkspaceRequests, send: Callable[..., Awaitable[httpx2.Response]]
    ) -> None:
        self._requests, self._send = requests, send

    async def run(
        self, command: Command, *, limit: int = 2**26, **options: Unpack[Options]
    ) -> Result:
        """Run a command to its end. It is killed if its output exceeds `limit` bytes."""
        process, collector = await self.start(command, **options), Collector(limit)
        try:
            async for output in self.output(process):
                result = collector.take(output)
        except BaseException:
            with contextlib.suppress(ApiError, httpx2.TransportError):
                await self.signal(process, 9)
            raise
        assert result is not None
        return result

    async def start(self, command: Command, **options: Unpack[Options]) -> Process:
        return decode(await self._send(self._requests.start(command, options)), Process)

    async def processes(self) -> list[Process]:
        return decode(await self._send(self._requests.plain("GET", "/processes")), Reply).processes

    async def process(self, process: Running) -> Process:
        return decode(await self._send(self._requests.of_process("GET", process, "")), Process)

    async def output(self, process: Running) -> AsyncIterator[Output]:
        """Yield the output that is kept, and all that follows. A broken stream resumes."""
        path = f"{process_path(process)}/output"
        async for output in streams.follow_async(
            self._send, StreamReader(self._requests, path, Output)
        ):
            yield output
            if output.exit:
                return

    async def send(self, process: Running, data: bytes | str = b"", *, close: bool = False) -> None:
        options = {"content": data, "params": {"close": close}}
        await self._change(self._requests.of_process("POST", process, "/input", **options))

    async def signal(self, process: Running, number: int = 15) -> None:
        await self._change(
            self._requests.of_process("POST", process, "/signal", json={"signal": number})
        )

    async def resize(self, process: Running, rows: int, columns: int) -> None:
        size = {"rows": rows, "columns": columns}
        await self._change(self._requests.of_process("POST", process, "/resize", json=size))

    async def read(self, path: str) -> bytes:
        return (await self._send(self._requests.of_file("GET", "/files", path))).content

    async def download(self, path: str) -> AsyncIterator[bytes]:
        """Yield a file in pieces, and raise if it does not arrive whole."""
        response = await self._send(self._requests.of_file("GET", "/files", path), stream=True)
        try:
            async for piece in response.aiter_bytes():
                yield piece
        finally:
            await response.aclose()

    async def write(
        self, path: str, content: bytes | str | AsyncIterable[bytes], mode: int | None = None
    ) -> Entry:
        request = self._requests.of_file("PUT", "/files", path, content, mode=mode)
        return decode(await self._change(request), Entry)

    async def stat(self, path: str) -> Entry:
        return decode(await self._send(self._requests.of_file("GET", "/files/entry", path)), Entry)

    async def entries(self, path: str, depth: int = 1) -> AsyncIterator[Entry]:
        cursor: str | None = ""
        while cursor is not None:
            request = self._requests.of_file(
                "GET", "/files/entries", path, depth=depth, cursor=cursor
            )
            page = decode(await self._send(request), Reply)
            cursor = page.next
            for entry in page.entries:
                yield entry

    async def make_directory(self, path: str, mode: int | None = None) -> Entry:
        request = self._requests.of_file("POST", "/files/directories", path, mode=mode)
        return decode(await self._change(request), Entry)

    async def move(self, path: str, to: str) -> Entry:
        request = self._requests.of_file("POST", "/files/moves", path, to=to)
        return decode(await self._change(request), Entry)

    async def remove(self, path: str) -> None:
        await self._change(self._requests.of_file("DELETE", "/files", path))

    @contextlib.asynccontextmanager
    async def watch(
        self, path: str, *, recursive: bool = False, entries: bool = False
    ) -> AsyncIterator[AsyncIterator[Changes]]:
        """Give every change from the start of the block on."""
        request = self._requests.watch(path, recursive=recursive, entries=entries)
        own = f"/watches/{protocol.segment(decode(await self._send(request), Reply).id)}"
        try:
            yield self._changes(own)
        finally:
            with contextlib.suppress(ApiError):
                await self._send(self._requests.plain("DELETE", own))

    async def call(
        self, port: int, path: str = "/", **request: Unpack[AgentRequest]
    ) -> httpx2.Response:
        """Send a request to any port of the guest."""
        return await self._change(self._requests.to_port(port, path, request))

    def port_url(self, port: int) -> str:
        """For a WebSocket or another HTTP client, which must send the token."""
        return self._requests.port_url(port)

    async def _change(self, request: httpx2.Request) -> httpx2.Response:
        return await self._send(request, is_for_agent=True)

    async def _changes(self, watch: str) -> AsyncIterator[Changes]:
        async for changes in streams.follow_async(
            self._send, StreamReader(self._requests, f"{watch}/changes", Changes)
        ):
            yield changes
            if changes.error:
                return
