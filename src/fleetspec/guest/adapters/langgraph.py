"""LangGraph. Give `Guard.wrap_tool_call` to the ToolNode, and run turns through `invoke`."""

from __future__ import annotations

import asyncio
import functools
import itertools
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from langchain_core.messages import ToolMessage
from langgraph.errors import GraphInterrupt
from langgraph.graph import END
from langgraph.types import Command, interrupt

from fleetspec.guest import gate
from fleetspec.guest.adapters.turns import Turns

# The result of an action whose tool called `interrupt()`. LangGraph resumes by running the whole
# node again, so each further run of that tool is a new action under the next key.
_PAUSED = {"paused": "the tool called interrupt(), and runs again when the graph resumes"}


class Guard:
    def __init__(self) -> None:
        self._turns = Turns()
        self._paused_tasks: set[str] = set()

    def wrap_tool_call(self, request: Any, execute: Callable[[Any], Any]) -> Any:
        call, replay = request.tool_call, _task(request) in self._paused_tasks
        try:
            for key in _keys(call):
                ticket = gate.begin(call["name"], call["args"], key, replay=replay)
                if ticket.result != _PAUSED:
                    break
            if not ticket.run:
                return _replayed(call, key, ticket)
            with gate.ending(ticket, functools.partial(self._describe, request)):
                message = execute(request)
                ticket.result = getattr(message, "content", message)
            return message
        except gate.NotRun as refusal:
            return _message(call, refusal, "error")

    async def awrap_tool_call(self, request: Any, execute: Callable[[Any], Awaitable[Any]]) -> Any:
        call, replay = request.tool_call, _task(request) in self._paused_tasks
        try:
            for key in _keys(call):
                ticket = await gate.begin_async(call["name"], call["args"], key, replay=replay)
                if ticket.result != _PAUSED:
                    break
            if not ticket.run:
                return _replayed(call, key, ticket)
            async with gate.ending_async(ticket, functools.partial(self._describe, request)):
                message = await execute(request)
                ticket.result = getattr(message, "content", message)
            return message
        except gate.NotRun as refusal:
            return _message(call, refusal, "error")

    def invoke(self, graph: Any, prompt: str | Command, thread_id: str) -> Any:
        """Run one turn of a graph that has `messages` and a checkpointer, and return its state.

        To answer an `interrupt()`, pass `Command(resume=answer)` as the prompt.
        """
        config = {"configurable": {"thread_id": thread_id}}
        with self._turns.turn():
            if _was_cut_off(graph.get_state(config)):
                graph.invoke(None, config, durability="sync")
            return graph.invoke(self._input(prompt), config, durability="sync")

    async def ainvoke(self, graph: Any, prompt: str | Command, thread_id: str) -> Any:
        config = {"configurable": {"thread_id": thread_id}}
        async with self._turns.turn_async():
            try:
                if _was_cut_off(await graph.aget_state(config)):
                    await graph.ainvoke(None, config, durability="sync")
                given = await asyncio.to_thread(self._input, prompt)
                return await graph.ainvoke(given, config, durability="sync")
            except asyncio.CancelledError:
                await _close_cancelled_turn(graph, config)
                raise

    def _input(self, prompt: str | Command) -> Any:
        if isinstance(prompt, Command):
            return prompt
        return {"messages": [("user", self._turns.briefed(prompt))]}

    def _describe(self, request: Any, error: BaseException) -> object:
        if not isinstance(error, GraphInterrupt):
            return gate.describe_failure(error)
        self._paused_tasks.add(_task(request))
        return _PAUSED


def _task(request: Any) -> str:
    """Identify one run of a node. The id stays the same when that run is resumed."""
    return str(request.runtime.config.get("metadata", {}).get("langgraph_checkpoint_ns"))


def _keys(call: Any) -> Iterator[str]:
    yield call["id"]
    yield from (f"{call['id']}/{pauses}" for pauses in itertools.count(1))


def _replayed(call: Any, key: str, ticket: gate.Ticket) -> Any:
    if key != call["id"]:
        # A node's answers are handed out in order. Use up this tool's, or another tool gets it.
        interrupt(f"{call['name']} has already finished; resume with any value")
    return _message(call, ticket.result)


def _was_cut_off(state: Any) -> bool:
    """Whether a process died in the thread's last turn. The gate replays the tools it had begun."""
    return bool(state.next) and not any(task.error or task.interrupts for task in state.tasks)


async def _close_cancelled_turn(graph: Any, config: Any) -> None:
    """Drop the turn's remaining steps, or the next turn would take it for a crash and run them."""
    state = await graph.aget_state(config)
    if not _was_cut_off(state):
        return
    messages = state.values.get("messages")
    if calls := messages and getattr(messages[-1], "tool_calls", None):
        text = "the turn was cancelled, so this call may not have run"
        answers = [_message(call, text, "error") for call in calls]
        await graph.aupdate_state(config, {"messages": answers}, as_node=state.next[0])
    await graph.aupdate_state(config, None, as_node=END)


def _message(call: Any, content: object, status: str = "success") -> Any:
    return ToolMessage(str(content), name=call["name"], tool_call_id=call["id"], status=status)
