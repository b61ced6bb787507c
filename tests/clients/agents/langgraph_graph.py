from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition


def lookup(number: int) -> str:
    """Looks up a fact."""
    return f"fact-{number}"


model = ChatOpenAI(model="gpt-5").bind_tools([lookup])
graph = StateGraph(MessagesState)
graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
graph.add_node("tools", ToolNode([lookup]))
graph.add_edge(START, "model")
graph.add_conditional_edges("model", tools_condition)
graph.add_edge("tools", "model")
print(graph.compile().invoke({"messages": ["Collect the facts."]})["messages"][-1].text)
