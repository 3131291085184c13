import os

from common import DATA, ENDPOINT, MODEL, delete_file, serve, write_file
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

from fleetspec.guest.adapters.langgraph import Guard

guard, tools = Guard(), [write_file, delete_file]
model = ChatOpenAI(model=MODEL, **ENDPOINT).bind_tools(tools)

builder = StateGraph(MessagesState)
builder.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
builder.add_node("tools", ToolNode(tools, wrap_tool_call=guard.wrap_tool_call))
builder.add_edge(START, "model").add_edge("tools", "model")
builder.add_conditional_edges("model", tools_condition)

if "FLEETSPEC_MEMORY_URL" in os.environ:
    from postgres_saver import postgres_saver

    checkpointer = postgres_saver()
else:
    checkpointer = SqliteSaver.from_conn_string(str(DATA / "state.db"))

with checkpointer as saver:
    graph = builder.compile(checkpointer=saver)
    serve(lambda prompt: guard.invoke(graph, prompt, thread_id="main")["messages"][-1].content)
