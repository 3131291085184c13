"""Builds a workspace's requests and reads its streams, for both clients."""

from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypedDict, TypeVar

import httpx2
import msgspec

from fleetspec_client import protocol
from fleetspec_client.errors import ApiError
from fleetspec_client.protocol import AgentRequest, Requests, Target
from fleetspec_client.workspace_records import Output, Process, Result

Item = TypeVar("Item")
Command = str | Sequence[str]  # a line for `sh -c`, or a program and its arguments
Running = Process | str  # a process, or its id


class Options(TypedDict, total=False):
    env: Mapping[str, str]
    cwd: str
    stdin: bool
    terminal: tuple[int, int]  # rows and columns
    timeout: float
    background: bool
    keep_awake: bool
    tag: str


class WorkspaceRequests:
    def __init__(self, requests: Requests, target: Target, user: str) -> None:
        self._requests, self._base, self._user = requests, protocol.instance(target), user

    def start(self, command: Command, options: Options) -> httpx2.Request:
        words = ["/bin/sh", "-c", command] if isinstance(command, str) else list(command)
        body: dict[str, object] = {**options, "command": words, "user": self._user}
        if size := options.get("terminal"):
            body["terminal"] = {"rows": size[0], "columns": size[1]}
        return self._requests.change("POST", f"{self._base}/processes", body)

    def plain(self, method: str, path: str, **options: Any) -> httpx2.Request:
        return self._requests.request(method, self._base + path, protocol.TIMEOUT, **options)

    def of_process(
        self, method: str, process: Running, path: str, **options: Any
    ) -> httpx2.Request:
        return self.plain(method, process_path(process) + path, **options)

    def of_file(
        self, method: str, route: str, path: str, content: Any = None, **more: object
    ) -> httpx2.Request:
        given = {name: value for name, value in more.items() if value is not None}
        fields = {"path": path, "user": self._user, **given}
        if method == "POST":
            return self.plain(method, route, json=fields)
        return self.plain(method, route, params=fields, content=content)

    def watch(self, path: str, *, recursive: bool, entries: bool) -> httpx2.Request:
        body = {"path": path, "user": self._user, "recursive": recursive, "entries": entries}
        return self._requests.change("POST", f"{self._base}/watches", body)

    def to_port(self, port: int, path: str, given: AgentRequest) -> httpx2.Request:
        return self._requests.below(self.port_url(port), path, given)

    def port_url(self, port: int) -> str:
        return self._requests.url(f"{self._base}/ports/{port:d}/")

    def events(self, path: str) -> httpx2.Request:
        return self._requests.request("GET", self._base + path, protocol.EVENT_TIMEOUT)


class StreamReader(Generic[Item]):
    """Turns the lines of a stream into records, and keeps the position to resume at."""

    def __init__(self, requests: WorkspaceRequests, path: str, kind: type[Item]) -> None:
        self._requests, self._path, self._kind = requests, path, kind
        self._position, self._fields = "", dict[str, str]()

    def request(self) -> httpx2.Request:
        request, self._fields = self._requests.events(self._path), {}
        request.headers["Last-Event-ID"] = self._position
        return request

    def take(self, line: str) -> Item | None:
        if line:
            name, _, self._fields[name] = line.partition(": ")
            return None
        fields, self._fields = self._fields, {}
        if fields.get("event") == "error":
            said = msgspec.json.decode(fields["data"])
            if said["error"] != "unavailable":  # After that one, the stream is asked for again.
                raise ApiError(said["status"], said["error"], said["message"])
        elif "data" in fields:
            self._position = fields["id"]
            return msgspec.json.decode(fields["data"], type=self._kind)
        return None


class Collector:
    def __init__(self, limit: int) -> None:
        self._limit, self._out, self._err = limit, bytearray(), bytearray()

    def take(self, output: Output) -> Result | None:
        for chunk in output.chunks:
            (self._err if chunk.stream == "stderr" else self._out).extend(chunk.data)
        if output.dropped or len(self._out) + len(self._err) > self._limit:
            message = f"the output is over {self._limit:,} bytes, or some is lost; use `output`"
            raise ApiError(413, "too_large", message)
        if output.exit and output.exit.error:
            raise ApiError(403, "denied", output.exit.error)
        return Result(output.exit, bytes(self._out), bytes(self._err)) if output.exit else None


def process_path(process: Running) -> str:
    return f"/processes/{protocol.segment(process if isinstance(process, str) else process.id)}"
