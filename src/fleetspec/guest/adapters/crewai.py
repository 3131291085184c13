"""CrewAI. One `Guard` gates every tool of the process; run crews through `Guard.kickoff`."""

from __future__ import annotations

import contextvars
from typing import Any

from crewai.events import crewai_event_bus
from crewai.hooks import register_after_tool_call_hook, register_before_tool_call_hook

from fleetspec.guest import gate
from fleetspec.guest.adapters.turns import Turns

# From a call's first hook to its second: its ticket, or why it has none.
_verdict: contextvars.ContextVar[gate.Ticket | str | None] = contextvars.ContextVar("verdict")


class Guard:
    def __init__(self) -> None:
        self._turns = Turns()
        register_before_tool_call_hook(_before)
        register_after_tool_call_hook(_after)

    def kickoff(self, crew: Any, prompt: str, **inputs: Any) -> Any:
        """A task's description takes the prompt as `{prompt}`."""
        with self._turns.turn():
            try:
                return crew.kickoff(inputs={"prompt": self._turns.briefed(prompt), **inputs})
            finally:
                # Both write in the background, and the turn's end must be a safe point.
                crewai_event_bus.flush()
                for owner in (crew, *crew.agents):
                    if hasattr(owner.memory, "drain_writes"):
                        owner.memory.drain_writes()


def _before(context: Any) -> bool:
    try:
        ticket = gate.begin(context.tool_name, context.tool_input)
    except Exception as error:  # CrewAI would log it, and run the tool
        _verdict.set(str(error))
        return False
    _verdict.set(ticket if ticket.run else str(ticket.result))
    return ticket.run


def _after(context: Any) -> str | None:
    verdict = _verdict.get(None)
    _verdict.set(None)
    if not isinstance(verdict, gate.Ticket):
        return verdict
    try:
        gate.end(verdict, context.tool_result)
    except gate.NotRun as refusal:
        return str(refusal)
    return None
