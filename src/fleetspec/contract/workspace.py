"""Processes, files and ports in an instance: the API's records, and the guest's protocol.

The host connects to the guest's PORT, and sends requests one after another. A frame is a HEADER
with two lengths, a JSON message and raw data. A request has an `op`, and is answered by a `result`
or by an `error`, after which the guest hangs up. Only `put` has more frames: a first result, the
pieces of the file, and `{"end": true}`. A sleeping guest keeps its server, so requests only gain
optional fields. Nothing that a guest answers is trusted.
"""

import os
import struct
from typing import Annotated, Any, Literal
from urllib.parse import quote

import msgspec
from msgspec import Meta

from fleetspec.contract.api import Cursor, Environment, Input, Operation, Time
from fleetspec.contract.record import Record

PORT = 4
REVISION = 2  # of the first supervisor that has a workspace
HEADER = struct.Struct("<IQ")
MAX_MESSAGE_BYTES = 2**23
PIECE_BYTES = 2**18
MAX_TIMEOUT = 7 * 86400
MAX_DEPTH = 64
MAX_PAGE = 1000
# It carries the frames of one request and of its answer, for the command line.
PIPE_PATH = "/v1/workspace"
OLD_GUEST = "runs on a guest from before workspaces; run `fleetspec agent upgrade`"

_NO_NUL = r"^[^\u0000]*$"
Text = Annotated[str, Meta(pattern=_NO_NUL)]
GuestPath = Annotated[
    str,
    Meta(
        min_length=1,
        max_length=4096,
        pattern=_NO_NUL,
        description="A relative path starts in the agent's `workdir`, or in the home of `user`.",
    ),
]
UserName = Annotated[
    str, Meta(max_length=64, description="A user of the image. By default, the agent's own.")
]
Mode = Annotated[int, Meta(ge=0, le=0o7777, description="Permissions, such as 420 for 0o644.")]
Dimension = Annotated[int, Meta(ge=1, le=10_000)]
Position = Annotated[str, Meta(pattern=r"\A[0-9]{0,19}:[0-9]{1,19}\Z")]
Stream = Literal["stdout", "stderr", "terminal"]
FileType = Literal["file", "directory", "link", "other"]
Kind = Literal["process", "watch", "connection"]
ErrorCode = Literal[
    "invalid", "not_found", "denied", "exists", "conflict", "full", "limited", "closed"
]


def new_id() -> str:
    """Make the id of a process, a watch or a connection, which its caller chooses."""
    return os.urandom(8).hex()


class Size(Input, frozen=True, kw_only=True):
    """A terminal's size."""

    rows: Dimension
    columns: Dimension


class NewProcess(Input, frozen=True, kw_only=True):
    """A command. It has the agent's environment, with its secrets."""

    command: Annotated[tuple[Text, ...], Meta(min_length=1, description="No shell reads it.")]
    env: Environment = msgspec.field(default_factory=dict)
    cwd: GuestPath | None = None
    user: UserName = ""
    stdin: Annotated[bool, Meta(description="Otherwise its input is empty.")] = False
    terminal: Size | None = None
    timeout: Annotated[
        Annotated[float, Meta(gt=0, le=MAX_TIMEOUT)] | None,
        Meta(description="Seconds awake until it is killed."),
    ] = None
    background: Annotated[
        bool,
        Meta(
            description="The last MiB of output is kept. Beyond that, a process in the background "
            "loses its oldest while nobody reads. Any other waits for a reader, for ten minutes "
            "or its `timeout`."
        ),
    ] = False
    keep_awake: Annotated[
        bool | None,
        Meta(description="Whether the instance stays awake for it. By default, unless `terminal`."),
    ] = None
    tag: Annotated[str, Meta(max_length=256)] | None = None


class Signal(Input, frozen=True, kw_only=True):
    """A signal's number. It goes to the process group."""

    signal: Annotated[int, Meta(ge=1, le=64)]


class Feed(Input, frozen=True, kw_only=True):
    close: Annotated[bool, Meta(description="End the input after this body.")] = False


class Place(Input, frozen=True, kw_only=True):
    """A file or a directory."""

    path: GuestPath
    user: UserName = ""


class NewFile(Place, frozen=True, kw_only=True):
    """Missing parents are made. Without `mode`, a file that is replaced keeps its own."""

    mode: Mode | None = None


class Move(Place, frozen=True, kw_only=True):
    to: GuestPath


class Listing(Place, frozen=True, kw_only=True):
    depth: Annotated[int, Meta(ge=1, le=MAX_DEPTH)] = 1
    limit: Annotated[int, Meta(ge=1, le=MAX_PAGE)] = MAX_PAGE
    cursor: Cursor = ""


class NewWatch(Place, frozen=True, kw_only=True):
    """A watch ends after an hour awake without a reader."""

    recursive: bool = False
    entries: Annotated[bool, Meta(description="Describe each file that changed.")] = False


class Exit(Record, frozen=True, kw_only=True):
    """`status` is 128 more than a `signal`. With `error`, it did not run, or was undone."""

    status: int
    signal: int | None = None
    timed_out: bool = False
    error: str | None = None


class Process(Record, frozen=True, kw_only=True):
    """It is `waiting` for a checkpoint or an approval. The last 128 that ended are remembered."""

    id: str
    pid: int | None
    state: Literal["waiting", "running", "ended"]
    command: tuple[str, ...]
    env: dict[str, str]
    cwd: str
    tag: str | None
    terminal: bool
    created: Time
    exit: Exit | None


class Processes(Record, frozen=True, kw_only=True):
    processes: list[Process]


class Chunk(Record, frozen=True, kw_only=True):
    stream: Stream
    data: bytes


class Output(Record, frozen=True, kw_only=True):
    """`dropped` counts the bytes before these that are no longer kept. `exit` ends the stream."""

    chunks: list[Chunk]
    dropped: int = 0
    exit: Exit | None = None


class Link(Record, frozen=True, kw_only=True):
    """A link's text, the path that it leads to, and the type of what is there, if anything."""

    text: str
    path: str
    type: FileType | None = None


class Entry(Record, frozen=True, kw_only=True):
    """`attributes` are the extended ones under `user.`. Bytes that are not UTF-8 become U+FFFD."""

    path: str
    type: FileType
    size: int
    mode: Mode
    owner: str
    group: str
    modified: Time
    attributes: dict[str, str]
    link: Link | None = None


class Entries(Record, frozen=True, kw_only=True):
    """By path, each directory before what it holds. Links are not followed."""

    entries: list[Entry]
    next: str | None = None


class Watch(Record, frozen=True, kw_only=True):
    id: str


class Change(Record, frozen=True, kw_only=True):
    """`name` is relative to the watched directory. A move is a `rename` and then a `create`."""

    type: Literal["create", "write", "attributes", "rename", "remove"]
    name: str
    entry: Entry | None = None


class Changes(Record, frozen=True, kw_only=True):
    """With `dropped`, earlier changes were lost. `error` ends the stream."""

    changes: list[Change]
    dropped: bool = False
    error: str | None = None


START = Operation("start_process", "workspace", NewProcess, Process)
PROCESSES = Operation("list_processes", "workspace", Input, Processes)
PROCESS = Operation("read_process", "workspace", Input, Process)
OUTPUT = Operation("stream_output", "workspace", Input, Output)
INPUT = Operation("send_input", "workspace", Feed, Input)
SIGNAL = Operation("send_signal", "workspace", Signal, Input)
RESIZE = Operation("resize", "workspace", Size, Input)
DOWNLOAD = Operation("download", "workspace", Place, Input)
UPLOAD = Operation("upload", "workspace", NewFile, Entry)
REMOVE = Operation("remove", "workspace", Place, Input)
STAT = Operation("stat", "workspace", Place, Entry)
LIST = Operation("list_files", "workspace", Listing, Entries)
MAKE_DIRECTORY = Operation("make_directory", "workspace", NewFile, Entry)
MOVE = Operation("move", "workspace", Move, Entry)
WATCH = Operation("watch", "workspace", NewWatch, Watch)
CHANGES = Operation("stream_changes", "workspace", Input, Changes)
UNWATCH = Operation("unwatch", "workspace", Input, Input)


# The remaining records pass only between a host and its guests, or within a host.


class Done(Record, frozen=True, kw_only=True):
    pass


class Batch(Record, frozen=True, kw_only=True):
    """The answer to `read`. `runs` divides its data into streams."""

    cursor: Position
    dropped: int
    runs: Annotated[list[tuple[Stream, Annotated[int, Meta(ge=1)]]], Meta(max_length=4096)]
    exit: Exit | None
    pid: int | None

    def chunks(self, data: bytes) -> list[Chunk]:
        found, at = [], 0
        for stream, length in self.runs:
            found.append(Chunk(stream=stream, data=data[at : (at := at + length)]))
        return found


class Failure(Record, frozen=True, kw_only=True):
    code: ErrorCode
    message: str


class Answer(Record, frozen=True, kw_only=True):
    result: dict[str, Any] | None = None
    error: Failure | None = None


class Purpose(Record, frozen=True, kw_only=True):
    """Why a lease leads to an instance's workspace, and not to its agent."""

    # It neither wakes the instance nor keeps it awake. It waits for a wake, and a sleep cuts it.
    is_passive: bool = False
    only_looks: bool = False  # A rollback would undo nothing of it, so it is no use.
    is_operator: bool = False  # It also enters an instance that is not coherent.
    as_sandbox: bool = False  # A pause or a timeout from E2B's API closes it.
    public_port: int = 0  # Its caller has no token.
    audited: tuple[str, str] | None = None  # an action and its detail


def pipe_target(instance: str, *, passive: bool) -> str:
    return f"{PIPE_PATH}?instance={quote(instance, safe='')}{'&passive=' * passive}"


def purpose_of(request: dict[str, Any], base: Purpose) -> Purpose:
    """Add what a request does. The audit trail gets no argument or path, which may be secret."""
    match request:
        case {"op": "start", "command": [str(program), *_]}:
            return msgspec.structs.replace(base, audited=("exec", program))
        case {"op": "get" | "put" | "move" | "remove" | "make_directory" | "make_link" as name}:
            return msgspec.structs.replace(base, audited=("file", name.replace("_", " ")))
        case {"op": "read" | "describe" | "processes" | "stat" | "list"}:
            return msgspec.structs.replace(base, only_looks=True)
    return base
