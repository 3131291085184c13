"""CrewAI. One `Guard` gates every tool of the process; run crews through `Guard.kickoff`."""

from __future__ import annotations

import contextvars
import dataclasses
import functools
from pathlib import Path
from typing import Any

from crewai import BaseLLM
from crewai.events import crewai_event_bus
from crewai.hooks import register_after_tool_call_hook, register_before_tool_call_hook
from crewai.utilities.agent_utils import extract_tool_call_info, is_tool_call_list
from crewai.utilities.paths import db_storage_path

from fleetspec.guest import gate
from fleetspec.guest.adapters import journal
from fleetspec.guest.adapters.turns import Turns


@dataclasses.dataclass
class _Call:
    """What the hook before a tool passes to the hook after it."""

    tool: str
    outer: _Call | None  # the call that delegated to this call's agent
    turn: journal.Journal | None
    step: journal.ToolStep | None = None
    ticket: gate.Ticket | None = None
    answer: str | None = None  # what the model is told if the tool does not run


_call: contextvars.ContextVar[_Call | None] = contextvars.ContextVar("call", default=None)
_in_model_call = contextvars.ContextVar("in_model_call", default=False)


class Guard:
    def __init__(self) -> None:
        self._turns = Turns()
        register_before_tool_call_hook(_before)
        register_after_tool_call_hook(_after)

    def kickoff(self, crew: Any, prompt: str, **inputs: Any) -> Any:
        """Run the crew, after finishing any run of the same crew that a process died in.

        A task's description takes the prompt as `{prompt}`.
        """
        directory = Path(db_storage_path(), f"{crew.key}.turns")
        agents = filter(None, (*crew.agents, crew.manager_agent, *(t.agent for t in crew.tasks)))
        for model in (crew.manager_llm, crew.planning_llm, *(agent.llm for agent in agents)):
            if isinstance(model, BaseLLM):
                _journal_replies(model.__class__)
        with self._turns.turn():
            for unfinished in journal.Journal.unfinished(directory):
                _run(crew, unfinished)
            inputs = {"prompt": self._turns.briefed(prompt), **inputs}
            return _run(crew, journal.Journal.create(directory, crew=inputs))


def _run(crew: Any, turn: journal.Journal) -> Any:
    with turn.running() as inputs:
        try:
            return crew.kickoff(inputs=inputs["crew"])
        finally:
            # Events and memory are written in the background, and a turn must end at a safe point.
            crewai_event_bus.flush()
            for owner in (crew, *crew.agents):
                if hasattr(owner.memory, "drain_writes"):
                    owner.memory.drain_writes()


@functools.cache
def _journal_replies(model_class: Any) -> None:
    """Wrap the class's `call`, since CrewAI's hooks neither see tool calls nor supply a reply."""
    call = model_class.call

    @functools.wraps(call)
    def journaled(model: Any, *args: Any, **options: Any) -> Any:
        agent, task = options.get("from_agent"), options.get("from_task")
        if agent is None or _in_model_call.get():
            return call(model, *args, **options)
        step = journal.ModelStep(agent.role, getattr(task, "key", None))
        if isinstance(step.recorded, dict):
            return options["response_model"].model_validate_json(step.recorded["structured"])
        if step.recorded:
            return step.recorded
        token = _in_model_call.set(True)
        try:
            reply = call(model, *args, **options)
        finally:
            _in_model_call.reset(token)
        step.record(_storable(reply))
        return reply

    model_class.call = journaled


def _storable(reply: Any) -> object:
    """Convert any provider's tool calls to OpenAI's form, which CrewAI always accepts."""
    if isinstance(reply, list) and is_tool_call_list(reply):
        return [
            {"id": call_id, "function": {"name": name, "arguments": arguments}}
            for call_id, name, arguments in filter(None, map(extract_tool_call_info, reply))
        ]
    return {"structured": reply.model_dump_json()} if hasattr(reply, "model_dump_json") else reply


def _before(context: Any) -> bool:
    call = _Call(context.tool_name, _call.get(), journal.current.get())
    _call.set(call)
    try:
        call.step = journal.ToolStep(call.tool, context.tool_input)
        if call.step.outcome:
            call.answer = call.step.outcome[0]
        else:
            call.ticket = gate.begin(call.tool, context.tool_input, call.step.key)
            if call.ticket.run:
                call.step.start()
            else:
                call.answer = str(call.ticket.result)
    except Exception as error:  # CrewAI would log the error and run the tool
        call.answer = str(error)
    journal.current.set(None)
    return call.answer is None


def _after(context: Any) -> str | None:
    call = _call.get()
    if call is None or call.tool != context.tool_name:  # another hook blocked the tool first
        return None
    _call.set(call.outer)
    journal.current.set(call.turn)
    result = context.tool_result if call.answer is None else call.answer
    try:
        if call.ticket:
            gate.end(call.ticket, result)
    except gate.NotRun as refusal:
        result = call.answer = str(refusal)
    if call.step:
        call.step.finish(result)
    return call.answer
