"""OpenHands. `Guard` opens the conversation, and confirms each action only if the gate does."""

from __future__ import annotations

import threading
from typing import Any

from openhands.sdk import Conversation
from openhands.sdk.conversation.response_utils import get_agent_final_response
from openhands.sdk.conversation.state import ConversationState
from openhands.sdk.event import AgentErrorEvent, ObservationEvent
from openhands.sdk.security.confirmation_policy import AlwaysConfirm

from fleetspec.guest import gate
from fleetspec.guest.adapters.turns import Turns

_ONLY_WORDS = ("finish", "think")


class Guard:
    def __init__(self, agent: Any, **options: Any) -> None:
        """`options` are a Conversation's. Give `persistence_dir` and `conversation_id`."""
        self._turns, self._one_turn = Turns(), threading.Lock()
        self._tickets: dict[str, gate.Ticket] = {}
        callbacks = [*options.pop("callbacks", ()), self._observe]
        # Private, since its `run` carries out whatever lacks a result, with no question asked.
        self._conversation = Conversation(agent, callbacks=callbacks, **options)
        self._conversation.set_confirmation_policy(AlwaysConfirm())

    def run(self, prompt: str) -> str:
        with self._one_turn, self._turns.turn():
            self._work_off()  # what an earlier process had begun
            self._conversation.send_message(self._turns.briefed(prompt))
            self._conversation.run()
            self._work_off()
            return str(get_agent_final_response(self._conversation.state.events))

    def _work_off(self) -> None:
        state = self._conversation.state
        while pending := ConversationState.get_unmatched_actions(state.active_branch()):
            if objection := self._objection(pending):
                self._conversation.reject_pending_actions(objection)
                while self._tickets:
                    gate.end(self._tickets.popitem()[1], f"it was not run: {objection}")
            self._conversation.run()

    def _objection(self, pending: list[Any]) -> str | None:
        """OpenHands confirms a step's actions all together, or none."""
        for event in pending:
            if event.tool_name not in _ONLY_WORDS:
                arguments = event.action.model_dump(mode="json", exclude={"kind"})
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
