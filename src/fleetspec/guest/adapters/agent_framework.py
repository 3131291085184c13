"""Microsoft Agent Framework. `Guard.run` runs a turn with the gate as its last middleware."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any

from agent_framework import AgentSession, FunctionMiddleware

from fleetspec.guest import gate
from fleetspec.guest.adapters import saved
from fleetspec.guest.adapters.turns import Turns


class Gate(FunctionMiddleware):  # type: ignore[misc]
    async def process(self, context: Any, call_next: Callable[[], Awaitable[None]]) -> None:
        given, known = context.arguments, context.metadata
        arguments = dict(given) if isinstance(given, Mapping) else given.model_dump(mode="json")
        key = known.get("function_call_occurrence_id") or known.get("call_id")
        try:
            ticket = await asyncio.to_thread(gate.begin, context.function.name, arguments, key)
            if not ticket.run:
                context.result = ticket.result
                return
            async with gate.ending_async(ticket):
                await call_next()
                ticket.result = _text(context.result)
        except gate.NotRun as refusal:
            context.result = str(refusal)


class Guard:
    def __init__(self, agent: Any, state_file: str | Path) -> None:
        self._agent, self._path = agent, Path(state_file)
        self._turns, self._one_turn = Turns(), asyncio.Lock()
        self._session: Any = None

    async def run(self, prompt: str) -> Any:
        async with self._one_turn, self._turns.turn_async():
            if self._session is None:
                state = saved.load(self._path)
                self._session = (
                    AgentSession.from_dict(state) if state else self._agent.create_session()
                )
            message = await asyncio.to_thread(self._turns.briefed, prompt)
            response = await self._agent.run(message, session=self._session, middleware=[Gate()])
            saved.save(self._path, self._session.to_dict())
            return response


def _text(result: object) -> str:
    parts = result if isinstance(result, list) else [result]
    return "".join(str(getattr(part, "text", part)) for part in parts)
