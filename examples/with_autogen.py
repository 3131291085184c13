from autogen_agentchat.agents import AssistantAgent
from autogen_core.tools import FunctionTool, StaticWorkbench
from autogen_ext.models.openai import OpenAIChatCompletionClient
from common import DATA, ENDPOINT, MODEL, delete_file, serve, write_file

from fleetspec.guest.adapters.autogen import Gated, Guard

tools = StaticWorkbench([FunctionTool(tool, tool.__doc__) for tool in (write_file, delete_file)])
model = OpenAIChatCompletionClient(model=MODEL, **ENDPOINT)
agent = AssistantAgent("clerk", model, workbench=Gated(tools), max_tool_iterations=10)
guard = Guard(agent, DATA / "state.json")


async def reply(prompt):
    return (await guard.run(prompt)).messages[-1].to_text()


serve(reply)
