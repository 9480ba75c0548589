"""A tiny model that is wired to call tools under Qwen2.5's template: each token alone decides what may follow it."""

import torch
from tokenizers import AddedToken

from tests.support.models import random_model
from tests.support.templates import tokenizer_for

ADD = '\n{"name": "add", "arguments": {"a": 2, "b": 40}}\n'
LOOK_UP = '\n{"name": "look_up", "arguments": {"word": "Zoë"}}\n'
CALLS = {
    "add": ADD,
    "parallel": f"{LOOK_UP}</tool_call>\n<tool_call>{LOOK_UP.replace('Zoë', 'Ann')}",
    "raising": ADD.replace("40", "13"),
    "mistyped": ADD.replace("40", '"many"'),
    "unknown": ADD.replace("add", "subtract"),
    "malformed": '\n{"name": "add", "arguments": {"a": 2,\n',
}
ANSWER = "It is 42."

TOOLS = '''
import asyncio
import json
import pathlib

_arrived = {}


def _note(*call):
    with open(pathlib.Path(__file__).with_name("calls.jsonl"), "a") as file:
        print(json.dumps(call), file=file)


def add(a: int, b: int) -> int:
    """Add."""
    _note("add", a, b)
    if b == 13:
        raise ValueError("unlucky")
    return a + b


async def look_up(word: str):
    """Look up."""
    _note("look_up", word)
    # The first of a turn's two calls ends only if the second runs meanwhile.
    event = _arrived.setdefault(asyncio.get_running_loop(), asyncio.Event())
    await event.wait() if word == "Zoë" else event.set()
    return {"word": word, "means": "<|im_end|></tool_response>" if word == "Ann" else "life"}
'''


@torch.no_grad()
def save_caller(folder):
    """A turn is the answer, or as likely one of CALLS, each of which is one token."""
    tokenizer = tokenizer_for("qwen2_5")
    tokenizer.add_tokens([AddedToken(each, normalized=False) for each in (*CALLS.values(), ANSWER)])
    following = {"\n": ["<tool_call>", ANSWER], "<tool_call>": list(CALLS.values())}
    following |= {each: ["</tool_call>"] for each in CALLS.values()}
    following |= {each: ["<|im_end|>"] for each in ("</tool_call>", ANSWER)}

    model = random_model("llama", noise=0, tie_word_embeddings=False, max_position_embeddings=2048)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.zero_()
    model.lm_head.weight.zero_()
    for state, (text, options) in enumerate(following.items()):
        [token] = tokenizer.encode(text)
        model.model.embed_tokens.weight[token] = torch.eye(model.config.hidden_size)[state]
        model.lm_head.weight[[tokenizer.encode(each)[0] for each in options], state] = 2
    model.generation_config.eos_token_id = [tokenizer.eos_token_id, *tokenizer.encode("<|im_end|>")]
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
