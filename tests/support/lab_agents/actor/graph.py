"""A LangGraph agent. It has no model client's package, which would take minutes to load here."""

import sys
from pathlib import Path


def build(call):
    sys.path.append("/app/packages")
    from langchain_core.messages import convert_to_messages, convert_to_openai_messages
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition

    from fleetspec.guest.adapters.langgraph import Guard

    def read_file(path: str) -> str:
        """Read a file."""
        return Path(path).read_text()

    def write_file(path: str, text: str) -> str:
        """Write a file."""
        return f"wrote {Path(path).write_text(text)}"

    def refund(amount: int) -> str:
        """Refund a customer."""
        return f"refund {call('POST', '/refunds', {'amount': amount})['body']['number']}"

    def model(state):
        request = {"messages": convert_to_openai_messages(state["messages"])}
        reply = call("POST", "/chat/completions", request, "MODEL")["body"]
        return {"messages": convert_to_messages([reply["choices"][0]["message"]])}

    guard, builder = Guard(), StateGraph(MessagesState)
    tools = ToolNode([read_file, write_file, refund], wrap_tool_call=guard.wrap_tool_call)
    builder.add_node("model", model).add_node("tools", tools)
    builder.add_edge(START, "model").add_edge("tools", "model")
    builder.add_conditional_edges("model", tools_condition)
    graph = builder.compile(checkpointer=InMemorySaver())
    return lambda prompt: guard.invoke(graph, prompt, "only")["messages"][-1].content
