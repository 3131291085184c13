"""AutoGen. Wrap the agent's workbench in `Gated`, and run turns through `Guard.run`."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from autogen_core.tools import TextResultContent, ToolResult, Workbench

from fleetspec.guest import gate
from fleetspec.guest.adapters import saved
from fleetspec.guest.adapters.turns import Turns


class Gated(Workbench):  # type: ignore[misc]
    """Not a stream workbench, so that `call_tool` is the only way to a tool."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    async def call_tool(
        self,
        name: str,
        arguments: Mapping[str, Any] | None = None,
        cancellation_token: Any = None,
        call_id: str | None = None,
    ) -> Any:
        try:
            ticket = await asyncio.to_thread(gate.begin, name, arguments or {}, call_id)
            if not ticket.run:
                return _result(name, ticket.result)
            async with gate.ending_async(ticket):
                result = await self._inner.call_tool(name, arguments, cancellation_token, call_id)
                ticket.result = result.to_text("(an image)")
            return result
        except gate.NotRun as refusal:
            return _result(name, refusal, is_error=True)

    async def list_tools(self) -> Any:
        return await self._inner.list_tools()

    async def start(self) -> None:
        await self._inner.start()

    async def stop(self) -> None:
        await self._inner.stop()

    async def reset(self) -> None:
        await self._inner.reset()

    async def save_state(self) -> Any:
        return await self._inner.save_state()

    async def load_state(self, state: Mapping[str, Any]) -> None:
        await self._inner.load_state(state)


class Guard:
    def __init__(self, agent: Any, state_file: str | Path) -> None:
        """`agent` may be a team."""
        self._agent, self._path = agent, Path(state_file)
        self._turns, self._one_turn = Turns(), asyncio.Lock()
        self._unloaded = True

    async def run(self, prompt: str) -> Any:
        """Saved only once it has stopped: state from mid-handover would resume as finished."""
        async with self._one_turn, self._turns.turn_async():
            if self._unloaded and (state := saved.load(self._path)) is not None:
                await self._agent.load_state(state)
            self._unloaded = False
            task = await asyncio.to_thread(self._turns.briefed, prompt)
            result = await self._agent.run(task=task)
            saved.save(self._path, await self._agent.save_state())
            return result


def _result(name: str, text: object, *, is_error: bool = False) -> Any:
    return ToolResult(name=name, result=[TextResultContent(content=str(text))], is_error=is_error)
