"""An agent for the official OpenAI client. The model answers a question, and is then asked for its final answer.

grpo-run --model HuggingFaceTB/SmolLM2-135M-Instruct --env arithmetic --agent examples/agent.py:solve
grpo-run --model HuggingFaceTB/SmolLM2-135M-Instruct --env arithmetic --agent-command "python examples/agent.py"
"""

import json
import os
import sys

from openai import OpenAI


def solve(prompt: str, model: str, stream: bool = False) -> str:
    client = OpenAI()  # OPENAI_BASE_URL and OPENAI_API_KEY are the episode's.
    messages: list = []
    for question in (prompt, "So what is the final answer?"):
        messages.append({"role": "user", "content": question})
        if stream:
            chunks = client.chat.completions.create(model=model, messages=messages, stream=True)
            text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        else:
            text = client.chat.completions.create(model=model, messages=messages).choices[0].message.content or ""
        messages.append({"role": "assistant", "content": text})
    return text


if __name__ == "__main__":
    problem = json.load(sys.stdin)
    print(json.dumps({"completion": solve(problem["prompt"], os.environ["OPENAI_MODEL"], stream=True)}))
