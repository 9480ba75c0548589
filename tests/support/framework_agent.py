"""An agent in OpenAI's Agents SDK, as its users write one for any server of chat completions."""

from agents import Agent, Runner, function_tool, set_default_openai_api, set_tracing_disabled

set_default_openai_api("chat_completions")
set_tracing_disabled(True)


@function_tool
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


async def solve(prompt, model):
    agent = Agent(name="Adder", instructions="Answer briefly.", model=model, tools=[add])
    first = await Runner.run(agent, prompt)
    second = await Runner.run(agent, [*first.to_input_list(), {"role": "user", "content": "So what is the sum?"}])
    return second.final_output
