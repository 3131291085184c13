"""AutoGen. Wrap the agent's workbench in `Gated`, and run turns through `Guard.run`."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Any

from autogen_core import CancellationToken
from autogen_core.models import CreateResult
from autogen_core.tools import TextResultContent, ToolResult, Workbench

from fleetspec.guest.adapters import journal


class Gated(Workbench):  # type: ignore[misc]
    """Gates a workbench. It offers no streaming, so every tool call passes `call_tool`."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    async def call_tool(
        self,
        name: str,
        arguments: Mapping[str, Any] | None = None,
        cancellation_token: Any = None,
        call_id: str | None = None,
    ) -> Any:
        result = None

        async def work() -> tuple[str, bool]:
            nonlocal result
            result = await self._inner.call_tool(name, arguments, cancellation_token, call_id)
            return result.to_text("(an image)"), result.is_error

        call = asyncio.ensure_future(journal.run_tool(name, arguments or {}, work, call_id))
        if cancellation_token:
            cancellation_token.link_future(call)
        try:
            text, is_error = await call
        except asyncio.CancelledError:
            if not (cancellation_token and cancellation_token.is_cancelled()):
                raise
            # An AssistantAgent would wait forever for a tool call that raises CancelledError.
            text, is_error = "the call was cancelled", True
        if result is not None and result.to_text("(an image)") == text:
            return result
        return ToolResult(name=name, result=[TextResultContent(content=text)], is_error=is_error)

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
        self._agent = agent
        self._turns = journal.JournaledTurns(state_file, agent.load_state, self._run)
        _journal_replies(agent)

    async def run(self, prompt: str) -> Any:
        """Run one turn, after finishing a turn that an earlier process died in."""
        return await self._turns.run(prompt)

    async def _run(self, prompt: str) -> tuple[Any, object]:
        token = CancellationToken()
        turn = asyncio.ensure_future(self._agent.run(task=prompt, cancellation_token=token))
        try:
            result = await asyncio.shield(turn)
        except asyncio.CancelledError:
            token.cancel()  # AutoGen runs tools in tasks of their own, which only the token reaches
            turn.cancel()
            await asyncio.gather(turn, return_exceptions=True)
            raise
        # A team's state is valid only when it has stopped; saved earlier, it resumes as finished.
        return result, await self._agent.save_state()


def _journal_replies(agent: Any) -> None:
    """Wrap the model client of an agent, or those of a team. AutoGen has no hook for this."""
    client = getattr(agent, "_model_client", None)
    if client is not None and not isinstance(client, _JournaledClient):
        agent._model_client = _JournaledClient(client, agent.name)
    for name in ("_team", "_wrapped_agent"):
        if inner := getattr(agent, name, None):
            _journal_replies(inner)
    for member in getattr(agent, "_participants", ()):
        _journal_replies(member)


class _JournaledClient:
    def __init__(self, client: Any, agent_name: str) -> None:
        self._client, self._agent_name = client, agent_name

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    async def create(self, *args: Any, **options: Any) -> Any:
        step = journal.ModelStep(self._agent_name)
        if step.recorded:
            return CreateResult.model_validate(step.recorded)
        reply = await self._client.create(*args, **options)
        step.record(reply.model_dump(mode="json"))
        return reply

    async def create_stream(self, *args: Any, **options: Any) -> AsyncIterator[Any]:
        step = journal.ModelStep(self._agent_name)
        if step.recorded:
            yield CreateResult.model_validate(step.recorded)
            return
        async for chunk in self._client.create_stream(*args, **options):
            if isinstance(chunk, CreateResult):
                step.record(chunk.model_dump(mode="json"))
            yield chunk
