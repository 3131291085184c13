"""Lets a new process finish a turn, for frameworks that cannot save their state within one.

Each running turn appends its model replies and tool results to a file. After a crash, the adapter
runs the turn again from its start. Recorded steps are answered from the file, so the turn takes
the same path up to the crash without repeating a model call or a tool.
"""

from __future__ import annotations

import asyncio
import collections
import contextlib
import contextvars
import fcntl
import hashlib
import json
import os
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from fleetspec.guest import gate
from fleetspec.guest.adapters import saved
from fleetspec.guest.adapters.turns import Turns

# The running turn's journal. It is None inside a tool, because a replay skips the whole tool.
current: contextvars.ContextVar[Journal | None] = contextvars.ContextVar("journal", default=None)


class Journal:
    """One turn's steps, as JSON lines. The process that runs the turn holds a lock on the file."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path, self._file = path, file
        self._lock = threading.Lock()
        self._counts: collections.Counter[str] = collections.Counter()
        complete = file.read().rpartition(b"\n")[0]  # a crash can leave half a line at the end
        self.entries: dict[str, Any] = dict(map(json.loads, complete.splitlines()))
        file.truncate(file.seek(len(complete) + bool(complete)))

    @classmethod
    def create(cls, directory: Path, **inputs: Any) -> Journal:
        directory.mkdir(parents=True, exist_ok=True)
        partial = directory / f"{os.urandom(8).hex()}.new"
        file = partial.open("x+b")
        fcntl.flock(file, fcntl.LOCK_EX)
        journal = cls(partial.with_suffix(".jsonl"), file)
        journal.write("inputs", inputs)
        partial.rename(journal.path)
        saved.sync_directory(directory)
        saved.sync_directory(directory.parent)
        return journal

    @classmethod
    def unfinished(cls, directory: Path) -> Iterator[Journal]:
        """Yield the journals of turns whose process has died."""
        for path in sorted(directory.glob("*.jsonl")):
            with contextlib.suppress(FileNotFoundError, BlockingIOError), path.open("r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if path.exists():  # its turn may have ended just before the lock was taken
                    yield cls(path, file)

    @contextlib.contextmanager
    def running(self) -> Iterator[dict[str, Any]]:
        """Yield the turn's inputs. A turn that fails or is cancelled is over, and never resumes."""
        token, is_exiting = current.set(self), False
        try:
            yield self.entries["inputs"]
        except (KeyboardInterrupt, SystemExit):
            is_exiting = True
            raise
        finally:
            current.reset(token)
            with self._lock, self._file:
                if not is_exiting:
                    self.path.unlink()
                    saved.sync_directory(self.path.parent)

    def next_name(self, identity: object, *, only_if_recorded: bool = False) -> str:
        """Name a step by what it is and how often that has occurred, so parallel steps differ."""
        digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:32]
        with self._lock:
            name = f"{digest}-{self._counts[digest]}"
            if name in self.entries or not only_if_recorded:
                self._counts[digest] += 1
        return name

    def write(self, name: str, value: object) -> None:
        with self._lock:
            self.entries[name] = value
            if not self._file.closed:  # a cancelled tool can outlast its turn
                self._file.write(json.dumps([name, value], default=str).encode() + b"\n")
                self._file.flush()
                os.fsync(self._file.fileno())


class ModelStep:
    """One model call of the current turn. A call that fails takes no place in the journal."""

    def __init__(self, *caller: object) -> None:
        self._journal, self._caller = current.get(), caller
        self.recorded: Any = None
        if self._journal:
            name = self._journal.next_name(caller, only_if_recorded=True)
            self.recorded = self._journal.entries.get(name)

    def record(self, reply: object) -> None:
        if self._journal and reply:
            self._journal.write(self._journal.next_name(self._caller), reply)


class ToolStep:
    """One tool call. Refusals and `low` tools are recorded too, as the ledger replays neither."""

    def __init__(self, tool: str, arguments: Mapping[str, Any], key: str | None = None) -> None:
        self._journal, self._tool, self.key = current.get(), tool, key
        self._recorded: dict[str, Any] = {}
        if self._journal:
            name = self._journal.next_name([tool, gate.encode_arguments(tool, arguments)])
            self.key = f"{self._journal.path.stem}-{name}"
            self._recorded = self._journal.entries.get(self.key, {})
        self.outcome: tuple[str, bool] | None = self._recorded.get("outcome")

    def start(self) -> None:
        """Record that the tool is about to run, or raise NotRun if an earlier process ran it."""
        if self._recorded:
            raise gate.NotRun(
                f"fleetspec: {self._tool} may or may not have happened, because its process died. "
                "Do not repeat it without checking"
            )
        self._record({"started": True})

    def finish(self, text: object, *, is_error: bool = False) -> tuple[str, bool]:
        self._record({"outcome": (outcome := (str(text), is_error))})
        return outcome

    def _record(self, entry: dict[str, Any]) -> None:
        if self._journal and self.key:
            self._journal.write(self.key, entry)


async def run_tool(
    tool: str,
    arguments: Mapping[str, Any],
    work: Callable[[], Awaitable[tuple[str, bool]]],
    key: str | None,
) -> tuple[str, bool]:
    """Gate a tool, or replay it. Like `work`, return its text and whether that is an error."""
    try:
        step = ToolStep(tool, arguments, key)
    except gate.NotRun as refusal:
        return str(refusal), True
    if step.outcome:
        return step.outcome
    token, is_error = current.set(None), False
    try:
        ticket = await gate.begin_async(tool, arguments, step.key)
        if ticket.run:
            async with gate.ending_async(ticket):
                step.start()
                ticket.result, is_error = await work()
        return step.finish(ticket.result, is_error=is_error)
    except gate.NotRun as refusal:
        return step.finish(refusal, is_error=True)
    except Exception as error:
        step.finish(gate.describe_failure(error), is_error=True)
        raise
    finally:
        current.reset(token)


class JournaledTurns:
    """Runs one conversation's turns in order, and saves its state to a file after each."""

    def __init__(
        self,
        state_file: str | Path,
        load: Callable[[Any], Awaitable[None]],
        run: Callable[[str], Awaitable[tuple[Any, object]]],
    ) -> None:
        """`load` takes the saved state. `run` takes a prompt, and returns a reply and the state."""
        self._path, self._directory = Path(state_file), Path(f"{state_file}.turns")
        self._load, self._run = load, run
        self._turns, self._one_turn = Turns(), asyncio.Lock()
        self._is_loaded = False

    async def run(self, prompt: str) -> Any:
        async with self._one_turn, self._turns.turn_async():
            if not self._is_loaded and (state := saved.load(self._path)) is not None:
                await self._load(state)
            self._is_loaded = True
            for journal in Journal.unfinished(self._directory):
                await self._finish(journal)
            prompt = await asyncio.to_thread(self._turns.briefed, prompt)
            return await self._finish(
                Journal.create(self._directory, prompt=prompt, state=saved.digest(self._path))
            )

    async def _finish(self, journal: Journal) -> Any:
        with journal.running() as inputs:
            if inputs["state"] != saved.digest(self._path):
                return None  # the process died after it had saved this turn
            reply, state = await self._run(inputs["prompt"])
            saved.save(self._path, state)
            return reply
