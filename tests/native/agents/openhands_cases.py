"""The OpenHands example, with a tool that runs a sub-agent as openhands-tools does."""

from unittest import mock

from common import DATA, serve
from openhands.sdk import Agent, LocalConversation, Tool, ToolDefinition, register_tool
from openhands.sdk.conversation.response_utils import get_agent_final_response

from fleetspec.guest.adapters.openhands import Guard

with mock.patch("common.serve"):
    from with_openhands import NOTES, Notes, agent


def delegate(action):
    conversation = LocalConversation(agent.model_copy(), workspace=DATA, visualizer=None)
    conversation.send_message(action.text)
    conversation.run()
    return get_agent_final_response(conversation.state.events)


class SearchTool(ToolDefinition):
    @classmethod
    def create(cls, conv_state=None):
        return [cls(description="Delegate a task.", executor=Notes(delegate), **NOTES)]


register_tool(SearchTool.name, SearchTool)
parent = Agent(llm=agent.llm, tools=[Tool(name="search")])
serve(Guard(parent, workspace=DATA, visualizer=None).run)
