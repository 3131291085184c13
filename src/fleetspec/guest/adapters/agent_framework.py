"""Microsoft Agent Framework. `Guard.run` runs a turn with the gate as its last middleware."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from agent_framework import (
    AgentMiddlewareLayer,
    AgentSession,
    ChatMiddleware,
    ChatResponse,
    FunctionMiddleware,
)

from fleetspec.guest.adapters import journal

_in_tool = contextvars.ContextVar("in_tool", default=False)


class Gate(FunctionMiddleware):  # type: ignore[misc]
    async def process(self, context: Any, call_next: Callable[[], Awaitable[None]]) -> None:
        given, metadata = context.arguments, context.metadata
        arguments = given if isinstance(given, Mapping) else given.model_dump(mode="json")
        key = metadata.get("function_call_occurrence_id") or metadata.get("call_id")

        async def work() -> tuple[str, bool]:
            token = _in_tool.set(True)
            try:
                await call_next()
            finally:
                _in_tool.reset(token)
            return _text(context.result), False

        text, _ = await journal.run_tool(context.function.name, arguments, work, key)
        if context.result is None or text != _text(context.result):  # it was refused or replayed
            context.result = text


class _ModelJournal(ChatMiddleware):  # type: ignore[misc]
    async def process(self, context: Any, call_next: Callable[[], Awaitable[None]]) -> None:
        step = journal.ModelStep()
        if step.recorded:
            context.result = ChatResponse.from_dict(step.recorded)
        else:
            await call_next()
            step.record(context.result.to_dict())


class Guard:
    def __init__(self, agent: Any, state_file: str | Path) -> None:
        self._agent, self._session = agent, agent.create_session()
        self._turns = journal.JournaledTurns(state_file, self._load, self._run)
        _gate_sub_agents()

    async def run(self, prompt: str) -> Any:
        """Run one turn, after finishing a turn that an earlier process died in."""
        return await self._turns.run(prompt)

    async def _load(self, state: Any) -> None:
        self._session = AgentSession.from_dict(state)

    async def _run(self, prompt: str) -> tuple[Any, object]:
        middleware = [_ModelJournal(), Gate()]
        response = await self._agent.run(prompt, session=self._session, middleware=middleware)
        return response, self._session.to_dict()


@functools.cache
def _gate_sub_agents() -> None:
    """Add the gate to each agent that a gated tool runs, since middleware is not inherited."""
    run = AgentMiddlewareLayer.run

    @functools.wraps(run)
    def gated(agent: Any, *args: Any, middleware: Any = None, **options: Any) -> Any:
        present = [*_as_list(agent.middleware), *_as_list(middleware)]
        if _in_tool.get() and not any(isinstance(each, Gate) for each in present):
            middleware = [*_as_list(middleware), Gate()]
        return run(agent, *args, middleware=middleware, **options)

    AgentMiddlewareLayer.run = gated


def _as_list(middleware: Any) -> list[Any]:
    return list(middleware) if isinstance(middleware, Sequence) else [middleware] * bool(middleware)


def _text(result: object) -> str:
    parts = result if isinstance(result, list) else [result]
    return "".join(str(getattr(part, "text", part)) for part in parts)
