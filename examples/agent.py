"""An agent for the official OpenAI client. It works a question out, and is then asked for the number alone.

grpo-run --model HuggingFaceTB/SmolLM2-135M-Instruct --env arithmetic --agent examples/agent.py:solve
grpo-run --model HuggingFaceTB/SmolLM2-135M-Instruct --env arithmetic --agent-command "python examples/agent.py"
"""

import json
import os
import sys

from openai import OpenAI


def solve(prompt: str, model: str) -> str:
    client = OpenAI()  # OPENAI_BASE_URL and OPENAI_API_KEY are the episode's.
    messages: list = []
    for question in (prompt, "Now give only the number."):
        messages.append({"role": "user", "content": question})
        chunks = client.chat.completions.create(model=model, messages=messages, stream=True)
        messages.append(
            {"role": "assistant", "content": "".join(each.choices[0].delta.content or "" for each in chunks)}
        )
    return messages[-1]["content"]


if __name__ == "__main__":
    problem = json.load(sys.stdin)
    print(json.dumps({"completion": solve(problem["prompt"], os.environ["OPENAI_MODEL"])}))
