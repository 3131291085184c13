"""A LangGraph agent with a tool that asks its user. A prompt that is no script is the answer."""

from common import DATA, ENDPOINT, MODEL, delete_file, serve
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command, interrupt
from timeouts import cancellable

from fleetspec.guest.adapters.langgraph import Guard


def write_file(name: str, text: str) -> str:
    """Append to a note, after asking for the text if there is none."""
    text = text or interrupt("which text?")
    with (DATA / name).open("a") as note:
        note.write(text)
    return f"wrote {text}"


async def model(state):
    message = await client.ainvoke(state["messages"])
    if message.tool_calls and message.tool_calls[0]["name"] == "write_file":
        sibling = {"name": "write_file", "args": {"name": "sibling", "text": "x"}}
        message.tool_calls.append(sibling | {"id": f"{message.tool_calls[0]['id']}b"})
    return {"messages": [message]}


guard, tools = Guard(), [write_file, delete_file]
client = ChatOpenAI(model=MODEL, **ENDPOINT).bind_tools(tools)
node = ToolNode(tools, wrap_tool_call=guard.wrap_tool_call, awrap_tool_call=guard.awrap_tool_call)
builder = StateGraph(MessagesState).add_node("model", model).add_node("tools", node)
builder.add_edge(START, "model").add_edge("tools", "model")
builder.add_conditional_edges("model", tools_condition)


async def reply(prompt):
    given = prompt if prompt.startswith("SCRIPT") else Command(resume=prompt)
    async with AsyncSqliteSaver.from_conn_string(str(DATA / "state.db")) as saver:
        state = await guard.ainvoke(builder.compile(checkpointer=saver), given, "main")
    pauses = state.get("__interrupt__")
    return pauses[0].value if pauses else state["messages"][-1].content


serve(cancellable(reply))
