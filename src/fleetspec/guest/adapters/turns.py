"""Keeps an agent awake during a turn, finds safe points, and reports forgotten actions."""

from __future__ import annotations

import asyncio
import contextlib
import json
import threading
import time
from collections.abc import AsyncIterator, Iterator

from fleetspec.guest import gate, sdk

# This must stay below the 60 s that a quiesce callback may take.
SAFE_POINT_SECONDS = 20.0
_MAX_REPORTED_ACTIONS = 20


class Turns:
    """An agent is at a safe point between turns, and while each turn only waits on the gateway.

    State is saved as each turn ends. A capture with no safe point is labelled crash-consistent.
    """

    def __init__(self) -> None:
        self._running = 0
        self._count_lock = threading.Lock()
        self._may_start = threading.Event()
        self._may_start.set()
        self._reported: set[tuple[str, str]] = set()
        sdk.quiesce(self._reach_safe_point)
        sdk.after_quiesce(self._may_start.set)

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        while not self._enter():
            self._may_start.wait()
        with self._entered():
            yield

    @contextlib.asynccontextmanager
    async def turn_async(self) -> AsyncIterator[None]:
        while not self._enter():
            await asyncio.sleep(0.05)
        with self._entered():
            yield

    def briefed(self, prompt: str) -> str:
        return "\n\n".join(filter(None, [self.news(), prompt]))

    def news(self) -> str | None:
        """Describe, for the model, the actions that it has forgotten. Each is reported once."""
        fresh = [a for a in gate.undone() if (a["id"], a["state"]) not in self._reported]
        self._reported.update((action["id"], action["state"]) for action in fresh)
        if not fresh:
            return None
        lines = [
            f"- {action['what']} with {json.dumps(action['arguments'][:500])}: {action['state']}"
            for action in fresh[-_MAX_REPORTED_ACTIONS:]
        ]
        return "\n".join(
            [
                "You were restored to an earlier moment, or interrupted. You had already begun "
                "these actions, and what they did outside this machine stands. Do not repeat them "
                "without checking.",
                *lines,
            ]
        )

    def _enter(self) -> bool:
        with self._count_lock:
            may_start = self._may_start.is_set()
            self._running += may_start
        return may_start

    @contextlib.contextmanager
    def _entered(self) -> Iterator[None]:
        try:
            with sdk.working():
                yield
        finally:
            with self._count_lock:
                self._running -= 1

    def _reach_safe_point(self) -> None:
        with self._count_lock:
            self._may_start.clear()
        deadline = time.monotonic() + SAFE_POINT_SECONDS
        while self._running > sdk.open_calls():
            if time.monotonic() > deadline:
                raise TimeoutError("a turn is under way, so there is no safe point to save at")
            time.sleep(0.05)
