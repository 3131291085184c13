import uuid

from common import DATA, ENDPOINT, MODEL, delete_file, serve, write_file
from openhands.sdk import LLM, Action, Agent, Observation, Tool, ToolDefinition, register_tool
from openhands.sdk.tool import ToolExecutor

from fleetspec.guest.adapters.openhands import Guard


class NoteAction(Action):
    name: str
    text: str = ""


class NoteObservation(Observation):
    pass


class Notes(ToolExecutor):
    def __init__(self, work):
        self.work = work

    def __call__(self, action, conversation=None):
        return NoteObservation.from_text(self.work(action))


NOTES = {"action_type": NoteAction, "observation_type": NoteObservation}


class WriteFileTool(ToolDefinition):
    @classmethod
    def create(cls, conv_state=None):
        executor = Notes(lambda action: write_file(action.name, action.text))
        return [cls(description=write_file.__doc__, executor=executor, **NOTES)]


class DeleteFileTool(ToolDefinition):
    @classmethod
    def create(cls, conv_state=None):
        executor = Notes(lambda action: delete_file(action.name))
        return [cls(description=delete_file.__doc__, executor=executor, **NOTES)]


for definition in (WriteFileTool, DeleteFileTool):
    register_tool(definition.name, definition)
agent = Agent(
    llm=LLM(model=f"openai/{MODEL}", **ENDPOINT),
    tools=[Tool(name="write_file"), Tool(name="delete_file")],
)
guard = Guard(
    agent,
    workspace=DATA,
    persistence_dir=DATA / "state",
    conversation_id=uuid.UUID(int=1),
    visualizer=None,
)
serve(guard.run)
