"""Good requests, and seeded ways to spoil them."""

import json

from tests.support.groups import ENV, TRAINER

UNWRITABLE = {"<long>": b"9" * 5000, "<nearly as long>": b"9" * 4000, "<huge>": b"1e400", "<tiny>": b"-1e-400"}
"""Texts that stand for numbers which Python's json cannot write."""
ODD = [
    *(None, True, False, 0, -1, 1, 2, 300, 2**31, 2**63, -(2**63) - 1, 10**40, 0.5, -0.0, 1e-320, 1e308, float("nan")),
    *("", "a", "-1", "\0", "\ud800", "é" * 3000, "../../x", "float32", [], [[]], [None], [-1], [2**40], [[1]] * 9),
    *("nan", "-inf", "1e400", "half \ud83d", {"\ud83d": float("inf")}, 2**64, "\x1b[2J\n\x9b\x7f", *UNWRITABLE),
    *({}, {"": None}, {"1": 1e300}, {"role": 1}, [{"role": "user", "content": None}], json.loads("[" * 60 + "]" * 60)),
]
VERSION = {"attempt": "a", "number": 0}
GROUP = {
    "tokens": [[1, 2, 3], [1, 2, 4]],
    "masks": [[-100, 2, 3], [-100, 2, 4]],
    "scores": [0, 1],
    "inference_logprobs": [[1.0, -0.5, -1.0]] * 2,
    "advantages": [[0, 1, 1]],
    "messages": [[{"role": "user", "content": "a"}]] * 2,
    "generation_params": {"temperature": 0.7, "max_tokens": 5, "top_p": 1},
    "overrides": [{"temperature": 1.0}, {"sft": False, "unscored": True}],
    "group_overrides": {"sft": False},
    "finish_reasons": ["stop", "length"],
    "reward_parts": {"a": [0, 1], "b": [1, None]},
    "episode_ids": [0, "b"],
    "ref_logprobs": [[1, -0.25, -1e-7]],
    "distill_token_ids": [[[1, 2]]],
    "distill_logprobs": [[[-1.0, -2]]],
    "failures": {"1": "a"},
    "logged": [{"a": 1}, {}],
    "logged_metrics": {"a": [0.5]},
    "prompting": {"prompt_format": "chat"},
    "grader_errors": {"0": "a"},
    "draws": {
        "seed": 1,
        "indices": [3],
        "too_long": 0,
        "passed_over": 0,
        "outcomes": {"data": "a", "tied": {"3": True}},
    },
    "env_id": 0,
    "group_id": None,
    "weight_version": VERSION,
}
POSITION = {"env_name": "sums", "seed": 1, "next_index": 2, "skipped": [0]}
PACING = {"weight_version": VERSION, "max_staleness": 1, "steps_per_publish": 1, "vocab_size": 300, "min_envs": 1}
API_REQUESTS = [
    *[("POST", "/scored_data", GROUP)] * 3,
    ("POST", "/scored_data_list", [GROUP, GROUP]),
    ("POST", "/register", TRAINER | PACING | {"data_positions": [POSITION]}),
    ("POST", "/register-env", ENV | {"instance": "a"}),
    ("GET", "/batch", {"attempt": "a", "step": 1}),
    ("GET", "/batch", {"attempt": "a", "step": 1, "start": 1}),
    ("POST", "/acknowledge", {"attempt": "a", "step": 0}),
    ("POST", "/publish", VERSION),
    ("GET", "/status-env", {"env_id": 0}),
    ("POST", "/disconnect-env", {"env_id": 1}),
    ("POST", "/reserve", {"env_id": 0, "holding": ["a"], "limit": 1, "evaluating": None, "attempt": "b", "seed": 1}),
    ("POST", "/reserve", {"env_id": 0, "holding": [], "limit": 1, "selects_from": "a"}),
    ("POST", "/evaluation_result", {"env_id": 0, "evaluation_id": "a", "correct": 1, "total": 2}),
    ("POST", "/finish", {"attempt": "b"}),
]
SAMPLING = {
    **{"n": 1, "max_tokens": 1, "min_tokens": 0, "temperature": 1.0, "top_p": 0.9, "top_k": 5, "min_p": 0.0, "seed": 1},
    **{"presence_penalty": 0, "repetition_penalty": 1.1, "logit_bias": {"5": 1}, "stop": ["a"], "stop_token_ids": [5]},
    **{"logprobs": 0, "prompt_logprobs": 0, "ignore_eos": False},
}
CHAT = {"messages": [{"role": "user", "content": "a"}], "chat_template_kwargs": {"a": 1}, "add_generation_prompt": True}
SERVER_REQUESTS = [
    ("POST", "/generate", {"prompt": {"prompt_token_ids": [1, 2]}, **SAMPLING}),
    ("POST", "/v1/completions", {"prompt": ["a", [1]], "model": None, **SAMPLING}),
    ("POST", "/v1/chat/completions", {**CHAT, **SAMPLING, "top_logprobs": 1}),
    ("POST", "/tokenize", CHAT),
]
TENSORS = {"names": ["model.norm.weight"], "dtypes": ["float32"], "shapes": [[128]]}
PLACE = {
    "master_address": "127.0.0.1",
    "master_port": 1,
    "world_size": 2,
    "backend": "gloo",
}  # Refused before any dialling.
WEIGHT_REQUESTS = [
    ("POST", "/init_weight_update_communicator", PLACE | TENSORS | {"bucket_bytes": 9, "timeout": 1}),
    ("POST", "/update_weight", {"checksums": {"model.norm.weight": [128, 1]}}),
    ("POST", "/v1/weights/verify", {"checksums": {"model.norm.weight": [128, 1]}}),
    ("POST", "/v1/weights/part", {"offset": 0, "content": "AAAA"}),
    ("POST", "/v1/weights/delta", {"checksums": {"model.norm.weight": [128, 1]}}),
    (
        "POST",
        "/v1/weights/adapter",
        {"checksums": {"a": [1, 1]}, "config": {"r": 8, "lora_alpha": 8, "target_modules": ["a"]}},
    ),
    ("POST", "/v1/weights/publish", {"number": 1}),
    ("POST", "/v1/weights/score", {"prompt": [1, 2]}),
    ("POST", "/sleep", {"level": 2}),
    ("POST", "/wake_up", {"tags": "weights"}),
]


def mutated(value, rng):
    """A copy in which one place is dropped, doubled, or given an odd value."""
    if not (isinstance(value, dict | list) and value) or rng.random() < 0.05:
        return rng.choice(ODD)
    copied, roll = value.copy(), rng.random()
    key = rng.choice(list(value)) if isinstance(value, dict) else rng.randrange(len(value))
    if roll < 0.1:
        del copied[key]
    elif roll < 0.2 and isinstance(value, list):
        copied.append(value[key])
    else:
        copied[key] = mutated(value[key], rng)
    return copied


def mutated_bytes(value, rng):
    for _ in range(rng.randint(1, 3)):
        value = mutated(value, rng)
    body = json.dumps(value).encode()
    for text, number in UNWRITABLE.items():
        body = body.replace(json.dumps(text).encode(), number)
    at = rng.randrange(len(body))
    return rng.choices([body, body[:at], body[:at] + rng.randbytes(1) + body[at + 1 :]], [8, 1, 1])[0]
