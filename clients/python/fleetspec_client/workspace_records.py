"""What a workspace replies. `/v1/openapi.json` describes each field."""

from msgspec import Struct


class Exit(Struct, frozen=True):
    status: int
    signal: int | None
    timed_out: bool
    error: str | None  # why it did not run, or was rolled back


class Process(Struct, frozen=True):
    id: str
    pid: int | None
    state: str
    command: list[str]
    env: dict[str, str]
    cwd: str
    tag: str | None
    terminal: bool
    created: float
    exit: Exit | None


class Chunk(Struct, frozen=True):
    stream: str
    data: bytes


class Output(Struct, frozen=True):
    chunks: list[Chunk]
    dropped: int
    exit: Exit | None


class Result(Struct, frozen=True):
    exit: Exit
    stdout: bytes
    stderr: bytes


class Link(Struct, frozen=True):
    text: str
    path: str
    type: str | None


class Entry(Struct, frozen=True):
    path: str
    type: str
    size: int
    mode: int
    owner: str
    group: str
    modified: float
    attributes: dict[str, str]
    link: Link | None


class Change(Struct, frozen=True):
    type: str
    name: str
    entry: Entry | None


class Changes(Struct, frozen=True):
    changes: list[Change]
    dropped: bool
    error: str | None


class Reply(Struct, frozen=True):
    """Any of the replies that only wrap a list or an id."""

    id: str = ""
    processes: list[Process] = []
    entries: list[Entry] = []
    next: str | None = None
