"""--tools, with a model that is wired to call them."""

import json
import logging
from collections import Counter
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer

import grpo_trainer
from grpo_trainer.config.tasks import GroupOptions
from grpo_trainer.envs.dry_run import dry_run
from grpo_trainer.envs.task import load_task
from grpo_trainer.net.async_client import AsyncClient, open_session
from grpo_trainer.wire.prompts import REPLY_PATH, Reply
from tests.support.caller import ANSWER, CALLS, TOOLS, save_caller
from tests.support.errors import raising
from tests.support.in_process import InProcess, running_task
from tests.support.roles import ROOT, Server
from tests.support.templates import FOLDER

REWARDS = """
def whole(completion, transcript):
    return len(transcript)

def as_trl(completions, **kwargs):
    return [sum(len(message.get("tool_calls", [])) for message in each) for each in completions]

def last(completion, **others):
    return float(completion == "It is 42." and "transcript" not in others)
"""
GRADERS = ("r.py:whole", "r.py:as_trl", "r.py:last")
CHAT = [{"role": "user", "content": "Add."}]


@pytest.fixture(scope="session")
def caller(tmp_path_factory):
    return save_caller(tmp_path_factory.mktemp("caller"))


@pytest.fixture(scope="session")
def embedded(caller):
    return InProcess(caller)


@pytest.fixture
def flags(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in (("t.py", TOOLS), ("r.py", REWARDS), ("d.jsonl", json.dumps({"prompt": CHAT, "answer": 42}))):
        (tmp_path / name).write_text(text)
    return {
        "data": "d.jsonl",
        "eval_fraction": 0,
        "tools": ("t.py",),
        "reward": GRADERS,
        "max_new_tokens": 8,
        "max_turns": 3,
    }


async def play(server, size=16, **flags):
    async with running_task(server, **flags) as (task, runner):
        return (await runner.scored_group(task.train[0], size, 1)).episodes


def error(text):
    return json.dumps({"error": text})


RESULTS = {
    "add": ["42"],
    "parallel": ['{"word": "Zoë", "means": "life"}', '{"word": "Ann", "means": "<|im_end|></tool_response>"}'],
    "raising": [error("ValueError: unlucky")],
    "mistyped": [error("add: argument 'b': Expected `int`, got `str`")],
    "unknown": [error("There is no tool 'subtract'. The tools are add, look_up.")],
}
RUNS = {"add": [["add", 2, 40]], "raising": [["add", 2, 13]], "parallel": [["look_up", "Zoë"], ["look_up", "Ann"]]}


@pytest.fixture(scope="module")
def vllm_caller(caller, tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("serve"), caller, "vllm")
    yield server.ready()
    server.stop()


@pytest.fixture(params=["transformers", pytest.param("vllm", marks=pytest.mark.slow)])
def connect(request):
    @asynccontextmanager
    async def connect():
        if request.param == "transformers":
            yield request.getfixturevalue("embedded")
        else:
            async with open_session() as session:
                yield AsyncClient(session, "it", request.getfixturevalue("vllm_caller").url)

    return connect


@pytest.mark.anyio
async def test_a_called_function_runs_and_its_result_is_in_the_next_prompts_ids(
    connect, caller, flags, tmp_path, caplog
):
    caplog.set_level(logging.INFO, "grpo_trainer")
    async with connect() as server:
        episodes = await play(server, 64, **flags)
    tokenizer, answered = AutoTokenizer.from_pretrained(caller), Counter()
    kinds = {tokenizer.encode(text)[0]: kind for kind, text in CALLS.items()}
    add, look_up = ({"type": "function", "function": each} for each in SCHEMAS)
    for episode in episodes:
        [sample], replies = episode.samples, [each for each in episode.messages if each["role"] == "assistant"]
        ids, results = sample.tokens.tolist(), [each["content"] for each in episode.messages if each["role"] == "tool"]
        assert tokenizer.decode(ids) + "\n" == tokenizer.apply_chat_template(
            episode.messages, [add, look_up], tokenize=False
        )
        # Only the template's own frame opens and closes turns, although a result spells its tokens.
        tokens = Counter(tokenizer.convert_ids_to_tokens(ids))
        assert (tokens["<|im_end|>"], tokens["</tool_response>"]) == (1 + 2 * len(replies), len(results))

        made = [kinds[each] for each in sample.tokens[sample.positions].tolist() if each in kinds]
        assert len(sample.positions) == 4 * len(made) + 2 * (not episode.is_cut_off)
        assert episode.is_cut_off == (len(made) == 3) and episode.turns == len(replies) and not episode.failure
        answered.update(made[:2])
        expected = [result for kind in made[:2] for result in RESULTS.get(kind, ["malformed"])]
        assert ["malformed" if "The call is malformed" in each else each for each in results] == expected

        calls = sum({"parallel": 2, "malformed": 0}.get(kind, 1) for kind in made)
        assert episode.reward_parts == {"whole": len(episode.messages), "as_trl": calls, "last": len(made) < 3}
    runs = sorted(map(json.loads, (tmp_path / "calls.jsonl").read_text().splitlines()))
    assert runs == sorted(run for kind in answered.elements() for run in RUNS.get(kind, [])) and len(answered) == 6
    assert caplog.text.count("the tool add failed") == 1 and "a probe call survives" in caplog.text
    assert "the tools are add, look_up" in caplog.text
    print(f"{len(episodes)} episodes; answered {dict(answered)}; {len(runs)} runs of a function")


NUMBER, TEXT = {"type": "integer"}, {"type": "string"}
SCHEMAS = [
    {
        "name": "add",
        "description": "Add.",
        "parameters": {"type": "object", "properties": {"a": NUMBER, "b": NUMBER}, "required": ["a", "b"]},
        "return": NUMBER,
    },
    {
        "name": "look_up",
        "description": "Look up.",
        "parameters": {"type": "object", "properties": {"word": TEXT}, "required": ["word"]},
    },
]


@pytest.mark.anyio
async def test_a_rows_tools_stand_and_a_call_of_one_without_a_function_ends_the_episode(embedded, flags, tmp_path):
    (tmp_path / "d.jsonl").write_text(json.dumps({"prompt": CHAT, "answer": 42, "tools": SCHEMAS[:1]}))
    episodes = await play(embedded, 48, **flags | {"tools": ("t.py:look_up",), "reward": GRADERS[:1]})
    ended = [each for each in episodes if '"add"' in json.dumps(each.messages[-1].get("tool_calls"))]
    assert ended and not any(each.is_cut_off for each in ended)
    assert "look_up" not in episodes[0].prompt_text and not (tmp_path / "calls.jsonl").exists()
    assert "There is no tool 'look_up'" in "".join(message["content"] for each in episodes for message in each.messages)


@pytest.mark.anyio
async def test_a_tool_that_hangs_costs_its_episode_and_one_that_exits_does_not(embedded, flags, tmp_path):
    exits, hangs = "def add(a: int, b: int): sys.exit(b)", "async def look_up(word: str): await asyncio.sleep(99)"
    (tmp_path / "t.py").write_text(f"import asyncio, sys\n{exits}\n{hangs}")
    episodes = await play(embedded, 32, **flags | {"tool_timeout": 1.0, "reward": GRADERS[:1]})
    assert {each.failure for each in episodes} == {None, "look_up() took over --tool-timeout, 1 s"}
    assert error("SystemExit: 40") in [message["content"] for each in episodes for message in each.messages]


UNRULY = """
import asyncio, dataclasses, sys

@dataclasses.dataclass
class Pair:
    a: int
    def __post_init__(self): assert self.a > 0, "too small"

async def _leave(): sys.exit(3)

def checks(pair: Pair): pass
async def exits_in_a_task(): await asyncio.create_task(_leave())
async def cancels_itself(): asyncio.current_task().cancel(); await asyncio.sleep(9)
def interrupts(): raise KeyboardInterrupt
"""


@pytest.mark.anyio
async def test_whatever_a_tool_or_its_arguments_class_raises_goes_to_the_model(embedded, flags, tmp_path):
    """The model's first turn is read as calls of these tools."""
    (tmp_path / "t.py").write_text(UNRULY)
    arguments = {"checks": {"pair": {"a": 0}}, "exits_in_a_task": {}, "cancels_itself": {}, "interrupts": {}}
    calls = [{"function": {"name": name, "arguments": each}} for name, each in arguments.items()]
    replies = [Reply({"role": "assistant", "content": "", "tool_calls": calls})]

    async def call(method, path, body, reply_type):
        return replies.pop() if path == REPLY_PATH and replies else await embedded.call(method, path, body, reply_type)

    [episode] = await play(SimpleNamespace(call=call), 1, **flags | {"reward": GRADERS[:1], "max_turns": 2})
    errors = [json.loads(each["content"])["error"] for each in episode.messages if each["role"] == "tool"]
    kinds = ["AssertionError", "RuntimeError", "CancelledError", "KeyboardInterrupt"]
    assert ([each.partition(":")[0] for each in errors], episode.failure) == (kinds, None)


@pytest.mark.slow
@pytest.mark.anyio
async def test_a_frameworks_agent_runs_the_function_that_the_model_calls(connect, caller, flags):
    agent = {"tools": (), "agent": f"{ROOT}/tests/support/framework_agent.py:solve", "max_turns": 64}
    async with connect() as server:
        episodes = await play(server, 32, **flags | agent | {"reward": GRADERS[:1]})
    tokenizer, answered = AutoTokenizer.from_pretrained(caller), 0
    for sample in (sample for episode in episodes for sample in episode.samples):
        for after in tokenizer.decode(sample.tokens).split(f"{CALLS['add']}</tool_call><|im_end|>")[1:]:
            assert not after or after.startswith("\n<|im_start|>user\n<tool_response>\n42\n</tool_response>")
            answered += bool(after)
    print(f"{answered} calls answered; forks {Counter(cause for each in episodes for cause in each.forks)}")
    assert answered


@pytest.mark.anyio
async def test_a_template_that_ignores_tools_is_refused_before_sampling_and_the_remedy_works(model_folder, flags):
    server, flags = InProcess(model_folder("llama")), flags | {"tools": ("t.py:add",), "reward": ("length",)}
    with raising("tools_unsupported", naming="ignores tools.*--chat-template add-tools"):
        await play(server, 2, **flags)
    with raising("tools_unsupported", naming="raw text"):
        await play(server, 2, **flags, prompt_format="raw")
    assert "/generate" not in server.paths
    async with running_task(server, **flags, chat_template="add-tools") as (task, runner):
        group = await runner.scored_group(task.train[0], 2, 1)
    assert '"name": "add"' in group.episodes[0].prompt_text and "<tool_call>" in group.prompting["chat_template"]


@pytest.mark.slow
def test_the_dry_run_shows_the_templates_check_and_the_calls(caller, start, flags, capsys):
    server = start("grpo-serve", model=caller, engine="transformers").ready()
    variables = {"chat_template": str(FOLDER / "qwen3_instruct_2507.jinja"), "seed": 1}
    dry_run(options := GroupOptions.from_flags(**flags, **variables), load_task(options), server.url)
    printed = capsys.readouterr().out
    assert "=== a probe call survives" in printed and "=== the chat template keeps history" in printed
    assert '  call: add({"a": 2, "b": 40})\n  result of add: 42\n' in printed and "2 turns in 1 sample" in printed


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["transformers", "vllm"])
def test_train_takes_functions_and_schemas_and_the_report_shows_their_calls(engine, caller, tmp_path):
    def add(a: int, b: int) -> int:
        return a + b

    def used_add(transcript):
        return float(any(each["content"] == "42" for each in transcript))

    result = grpo_trainer.train(
        caller,
        [{"prompt": f"Add {each}."} for each in range(20)],
        used_add,
        tools=[add, SCHEMAS[1]],
        engine=engine,
        save_path=tmp_path / "run",
        **{
            "training_steps": 2,
            "max_staleness": 0,
            "group_size": 32,
            "batch_size": 8,
            "gradient_accumulation_steps": 8,
        },
        **{"max_turns": 3, "seed": 1, "lr": 1e-4},
    )
    figures = {
        key: [each[key] for each in result.steps]
        for key in ("train/grad_norm", "policy/logprob_gap_max", "episode/turns_mean", "reward/mean")
    }
    print(figures)
    assert min(figures["train/grad_norm"]) > 0 and max(figures["policy/logprob_gap_max"]) < 1e-3
    record = json.loads((result.run_dir / "samples.jsonl").read_text().splitlines()[0])
    assert record["turns"] == [sum(each["role"] == "assistant" for each in chat) for chat in record["messages"]]
    assert record["samples"] == [1] * 32 and record["format_version"] == 1
    page = (result.run_dir / "report.html").read_text()
    assert "result of add" in page and ANSWER in page and "Turns and samples" in page


@pytest.mark.slow
def test_the_example_trains(caller, start, tmp_path):
    """Only the model and the size of the run differ."""
    example = (ROOT / "examples/tools.py").read_text().replace("Qwen/Qwen3-0.6B", caller)
    small = 'training_steps=1, engine="transformers", eval_limit=2, gradient_accumulation_steps=4'
    (tmp_path / "example.py").write_text(example.replace("training_steps=20", small))
    (role := start("python", "example.py")).succeeds()
    assert "a probe call survives" in role.output and "runs/tools/step_1" in role.output
