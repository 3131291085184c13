from agent_framework import Agent
from agent_framework.openai import OpenAIChatCompletionClient
from common import DATA, ENDPOINT, MODEL, delete_file, serve, write_file

from fleetspec.guest.adapters.agent_framework import Guard

agent = Agent(OpenAIChatCompletionClient(model=MODEL, **ENDPOINT), tools=[write_file, delete_file])
guard = Guard(agent, DATA / "state.json")


async def reply(prompt):
    return (await guard.run(prompt)).text


serve(reply)
