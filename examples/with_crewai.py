from common import ENDPOINT, MODEL, delete_file, serve, write_file
from crewai import LLM, Agent, Crew, Task
from crewai.tools import tool

from fleetspec.guest.adapters.crewai import Guard

guard = Guard()
clerk = Agent(
    role="Clerk",
    goal="Keep notes",
    backstory="You keep a user's notes.",
    llm=LLM(model=MODEL, **ENDPOINT),
    tools=[tool(write_file), tool(delete_file)],
)


def reply(prompt):
    task = Task(description="{prompt}", expected_output="What was done", agent=clerk)
    return guard.kickoff(Crew(agents=[clerk], tasks=[task], cache=False), prompt).raw


serve(reply)
