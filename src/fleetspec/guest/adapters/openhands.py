"""OpenHands. `Guard` opens the conversation, and confirms each action only if the gate does."""

from __future__ import annotations

import functools
import threading
import weakref
from typing import Any

from openhands.sdk import Conversation, ToolDefinition
from openhands.sdk.conversation.response_utils import get_agent_final_response
from openhands.sdk.conversation.state import ConversationState
from openhands.sdk.event import AgentErrorEvent, ObservationEvent
from openhands.sdk.security.confirmation_policy import AlwaysConfirm

from fleetspec.guest import gate
from fleetspec.guest.adapters.turns import Turns

_TOOLS_WITHOUT_EFFECTS = ("finish", "think")
# The conversations whose actions a Guard confirms, by `id()`.
_guarded: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class Guard:
    def __init__(self, agent: Any, **options: Any) -> None:
        """`options` go to the Conversation. Give it `persistence_dir` and `conversation_id`."""
        self._turns, self._one_turn = Turns(), threading.Lock()
        self._tickets: dict[str, gate.Ticket] = {}
        callbacks = [*options.pop("callbacks", ()), self._observe]
        # The conversation is private, because its `run` executes pending actions without the gate.
        self._conversation = Conversation(agent, callbacks=callbacks, **options)
        self._conversation.set_confirmation_policy(AlwaysConfirm())
        _guarded[id(self._conversation)] = self._conversation
        _gate_other_conversations()

    def run(self, prompt: str) -> str:
        with self._one_turn, self._turns.turn():
            self._run_pending()  # finishes a turn that an earlier process died in
            self._conversation.send_message(self._turns.briefed(prompt))
            self._conversation.run()
            self._run_pending()
            return str(get_agent_final_response(self._conversation.state.events))

    def _run_pending(self) -> None:
        state = self._conversation.state
        while pending := ConversationState.get_unmatched_actions(state.active_branch()):
            if reason := self._first_refusal(pending):
                self._conversation.reject_pending_actions(reason)
                # On loading, OpenHands hides actions without a result from the model.
                with state:
                    state.rebuild_view()
                while self._tickets:
                    gate.end(self._tickets.popitem()[1], f"it was not run: {reason}")
            self._conversation.run()

    def _first_refusal(self, pending: list[Any]) -> str | None:
        """Ask the gate about each action. OpenHands confirms all of a step's actions, or none."""
        for event in pending:
            if event.tool_name not in _TOOLS_WITHOUT_EFFECTS:
                arguments = _arguments(event.action)
                try:
                    ticket = gate.begin(event.tool_name, arguments, event.id)
                except gate.NotRun as refusal:
                    return str(refusal)
                if not ticket.run:
                    return f"{event.tool_name} has run already, and gave: {ticket.result}"
                self._tickets[event.tool_call_id] = ticket
        return None

    def _observe(self, event: Any) -> None:
        is_result = isinstance(event, ObservationEvent | AgentErrorEvent)
        if is_result and (ticket := self._tickets.pop(event.tool_call_id, None)):
            failed = isinstance(event, AgentErrorEvent)
            gate.end(ticket, event.error if failed else event.observation.text)


@functools.cache
def _gate_other_conversations() -> None:
    """Gate the tools of sub-agents, at the one method that every tool call passes.

    A sub-agent has a conversation of its own, which confirms its actions automatically.
    """
    call = ToolDefinition.__call__

    @functools.wraps(call)
    def gated(tool: Any, action: Any, conversation: Any = None) -> Any:
        if id(conversation) in _guarded or tool.name in _TOOLS_WITHOUT_EFFECTS:
            return call(tool, action, conversation)
        try:
            with gate.ending(gate.begin(tool.name, _arguments(action))) as ticket:
                if not ticket.run:
                    raise gate.NotRun(f"{tool.name} has run already, and gave: {ticket.result}")
                observation = call(tool, action, conversation)
                ticket.result = observation.text
        except gate.NotRun as refusal:
            raise ValueError(str(refusal)) from None  # OpenHands shows a ValueError to the model
        return observation

    ToolDefinition.__call__ = gated


def _arguments(action: Any) -> Any:
    return action.model_dump(mode="json", exclude={"kind"})
