from agents import Agent, Runner, function_tool


@function_tool
def lookup(number: int) -> str:
    """Looks up a fact."""
    return f"fact-{number}"


agent = Agent(name="collector", model="gpt-5", tools=[lookup])
print(Runner.run_sync(agent, "Collect the facts.", max_turns=100).final_output)
