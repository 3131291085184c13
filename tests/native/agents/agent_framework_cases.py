"""An Agent Framework agent with a sub-agent, and a tool whose arguments are not JSON's types."""

import datetime
import enum
import uuid

from agent_framework import Agent
from agent_framework.openai import OpenAIChatCompletionClient
from common import DATA, ENDPOINT, MODEL, delete_file, serve
from timeouts import cancellable

from fleetspec.guest.adapters.agent_framework import Guard


class Colour(enum.Enum):
    RED = "red"


def write_file(day: datetime.date, order: uuid.UUID, colour: Colour) -> str:
    """Describe an order."""
    return f"{day.year} {order.int} {colour.name}"


async def search(text: str) -> str:
    """Delegate a task."""
    return (await Agent(model, tools=[delete_file]).run(text)).text


model = OpenAIChatCompletionClient(model=MODEL, **ENDPOINT)
agent = Agent(model, tools=[write_file, delete_file, search])
guard = Guard(agent, DATA / "state.json")


async def reply(prompt):
    return (await guard.run(prompt)).text


serve(cancellable(reply))
