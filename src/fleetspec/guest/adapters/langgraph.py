"""LangGraph. Give `Guard.wrap_tool_call` to the ToolNode, and run turns through `invoke`."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from langchain_core.messages import ToolMessage

from fleetspec.guest import gate
from fleetspec.guest.adapters.turns import Turns


class Guard:
    def __init__(self) -> None:
        self._turns = Turns()

    def wrap_tool_call(self, request: Any, execute: Callable[[Any], Any]) -> Any:
        call = request.tool_call
        try:
            ticket = gate.begin(call["name"], call["args"], call["id"])
            if not ticket.run:
                return _message(call, ticket.result)
            with gate.ending(ticket):
                message = execute(request)
                ticket.result = getattr(message, "content", message)
            return message
        except gate.NotRun as refusal:
            return _message(call, refusal, "error")

    async def awrap_tool_call(self, request: Any, execute: Callable[[Any], Awaitable[Any]]) -> Any:
        call = request.tool_call
        try:
            ticket = await asyncio.to_thread(gate.begin, call["name"], call["args"], call["id"])
            if not ticket.run:
                return _message(call, ticket.result)
            async with gate.ending_async(ticket):
                message = await execute(request)
                ticket.result = getattr(message, "content", message)
            return message
        except gate.NotRun as refusal:
            return _message(call, refusal, "error")

    def invoke(self, graph: Any, prompt: str, thread_id: str) -> Any:
        """One turn of a graph that has `messages` and a checkpointer. Gives its state."""
        config = {"configurable": {"thread_id": thread_id}}
        with self._turns.turn():
            if _was_cut_off(graph.get_state(config)):
                graph.invoke(None, config, durability="sync")
            given = {"messages": [("user", self._turns.briefed(prompt))]}
            return graph.invoke(given, config, durability="sync")

    async def ainvoke(self, graph: Any, prompt: str, thread_id: str) -> Any:
        config = {"configurable": {"thread_id": thread_id}}
        async with self._turns.turn_async():
            if _was_cut_off(await graph.aget_state(config)):
                await graph.ainvoke(None, config, durability="sync")
            given = {"messages": [("user", await asyncio.to_thread(self._turns.briefed, prompt))]}
            return await graph.ainvoke(given, config, durability="sync")


def _was_cut_off(state: Any) -> bool:
    """Its process died in a turn. The gate answers for the tools that had begun."""
    return bool(state.next) and not any(task.error or task.interrupts for task in state.tasks)


def _message(call: Any, content: object, status: str = "success") -> Any:
    return ToolMessage(str(content), name=call["name"], tool_call_id=call["id"], status=status)
