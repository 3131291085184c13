"""An instance's processes, files and ports, for the client that blocks."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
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


class Workspace:
    """A change is repeated only if the instance surely did not get it, or starts nothing twice."""

    def __init__(self, requests: WorkspaceRequests, send: Callable[..., httpx2.Response]) -> None:
        self._requests, self._send = requests, send

    def run(self, command: Command, *, limit: int = 2**26, **options: Unpack[Options]) -> Result:
        """Run a command to its end. It is killed if its output exceeds `limit` bytes."""
        process, collector = self.start(command, **options), Collector(limit)
        try:
            for output in self.output(process):
                result = collector.take(output)
        except BaseException:
            with contextlib.suppress(ApiError, httpx2.TransportError):
                self.signal(process, 9)
            raise
        assert result is not None
        return result

    def start(self, command: Command, **options: Unpack[Options]) -> Process:
        return decode(self._send(self._requests.start(command, options)), Process)

    def processes(self) -> list[Process]:
        return decode(self._send(self._requests.plain("GET", "/processes")), Reply).processes

    def process(self, process: Running) -> Process:
        return decode(self._send(self._requests.of_process("GET", process, "")), Process)

    def output(self, process: Running) -> Iterator[Output]:
        """Yield the output that is kept, and all that follows. A broken stream resumes."""
        path = f"{process_path(process)}/output"
        for output in streams.follow(self._send, StreamReader(self._requests, path, Output)):
            yield output
            if output.exit:
                return

    def send(self, process: Running, data: bytes | str = b"", *, close: bool = False) -> None:
        options = {"content": data, "params": {"close": close}}
        self._change(self._requests.of_process("POST", process, "/input", **options))

    def signal(self, process: Running, number: int = 15) -> None:
        self._change(self._requests.of_process("POST", process, "/signal", json={"signal": number}))

    def resize(self, process: Running, rows: int, columns: int) -> None:
        size = {"rows": rows, "columns": columns}
        self._change(self._requests.of_process("POST", process, "/resize", json=size))

    def read(self, path: str) -> bytes:
        return self._send(self._requests.of_file("GET", "/files", path)).content

    def download(self, path: str) -> Iterator[bytes]:
        """Yield a file in pieces, and raise if it does not arrive whole."""
        response = self._send(self._requests.of_file("GET", "/files", path), stream=True)
        try:
            yield from response.iter_bytes()
        finally:
            response.close()

    def write(
        self, path: str, content: bytes | str | Iterable[bytes], mode: int | None = None
    ) -> Entry:
        request = self._requests.of_file("PUT", "/files", path, content, mode=mode)
        return decode(self._change(request), Entry)

    def stat(self, path: str) -> Entry:
        return decode(self._send(self._requests.of_file("GET", "/files/entry", path)), Entry)

    def entries(self, path: str, depth: int = 1) -> Iterator[Entry]:
        cursor: str | None = ""
        while cursor is not None:
            request = self._requests.of_file(
                "GET", "/files/entries", path, depth=depth, cursor=cursor
            )
            page = decode(self._send(request), Reply)
            cursor = page.next
            yield from page.entries

    def make_directory(self, path: str, mode: int | None = None) -> Entry:
        request = self._requests.of_file("POST", "/files/directories", path, mode=mode)
        return decode(self._change(request), Entry)

    def move(self, path: str, to: str) -> Entry:
        request = self._requests.of_file("POST", "/files/moves", path, to=to)
        return decode(self._change(request), Entry)

    def remove(self, path: str) -> None:
        self._change(self._requests.of_file("DELETE", "/files", path))

    @contextlib.contextmanager
    def watch(
        self, path: str, *, recursive: bool = False, entries: bool = False
    ) -> Iterator[Iterator[Changes]]:
        """Give every change from the start of the block on."""
        request = self._requests.watch(path, recursive=recursive, entries=entries)
        own = f"/watches/{protocol.segment(decode(self._send(request), Reply).id)}"
        try:
            yield self._changes(own)
        finally:
            with contextlib.suppress(ApiError):
                self._send(self._requests.plain("DELETE", own))

    def call(self, port: int, path: str = "/", **request: Unpack[AgentRequest]) -> httpx2.Response:
        """Send a request to any port of the guest."""
        return self._change(self._requests.to_port(port, path, request))

    def port_url(self, port: int) -> str:
        """For a WebSocket or another HTTP client, which must send the token."""
        return self._requests.port_url(port)

    def _change(self, request: httpx2.Request) -> httpx2.Response:
        return self._send(request, is_for_agent=True)

    def _changes(self, watch: str) -> Iterator[Changes]:
        for changes in streams.follow(
            self._send, StreamReader(self._requests, f"{watch}/changes", Changes)
        ):
            yield changes
            if changes.error:
                return
