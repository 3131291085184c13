"""An AutoGen team of two agents, the first of which streams its replies."""

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_core.tools import FunctionTool, StaticWorkbench
from autogen_ext.models.openai import OpenAIChatCompletionClient
from autogen_ext.models.replay import ReplayChatCompletionClient
from common import DATA, ENDPOINT, MODEL, delete_file, serve, write_file
from timeouts import cancellable

from fleetspec.guest.adapters.autogen import Gated, Guard

tools = StaticWorkbench([FunctionTool(tool, tool.__doc__) for tool in (write_file, delete_file)])
model = OpenAIChatCompletionClient(model=MODEL, **ENDPOINT)
greeter = AssistantAgent(
    "greeter", ReplayChatCompletionClient(["hi"] * 9), model_client_stream=True
)
clerk = AssistantAgent("clerk", model, workbench=Gated(tools), max_tool_iterations=10)
guard = Guard(RoundRobinGroupChat([greeter, clerk], max_turns=2), DATA / "state.json")


async def reply(prompt):
    return (await guard.run(prompt)).messages[-1].to_text()


serve(cancellable(reply))
