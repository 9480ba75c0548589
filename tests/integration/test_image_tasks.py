"""Images in SFT, graders, tools, agents and the dry run, on the embedded engine's own routes."""

import json

import pytest
import torch
from transformers import AutoTokenizer

import grpo_trainer
from grpo_trainer.engines.prompts.template import ChatTemplate
from grpo_trainer.envs.tools.rollout import _as_content
from grpo_trainer.model.processor import ImageProcessor
from grpo_trainer.trainer.training import open_training
from grpo_trainer.wire.images import images_in
from tests.support.demonstrations import sft_config, write_rows
from tests.support.environments import __file__ as ENVIRONMENTS
from tests.support.in_process import InProcess, running_task
from tests.support.learning import distance
from tests.support.models import load
from tests.support.ranks import gradient_of_samples
from tests.support.roles import Role, read_metrics
from tests.support.vision import image, logprobs_after, picture, plain_inputs, question

CODE = """
import numpy as np
from PIL import Image
from grpo_trainer.envs import Environment, MultiTurnEnvironment, Problem, Step

def width(completion, image):
    return image.width

def as_trl(completions, images, **others):
    return [each[0].height for each in images]

def solve(prompt, images, model):
    from openai import OpenAI

    for url in (images[0], images[1], images[0]):
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": prompt}]
        OpenAI().chat.completions.create(model=model, messages=[{"role": "user", "content": content}])
    return 1.0

class Screens(MultiTurnEnvironment):
    stop = list("abcdefghijklmnopqrstuvwxyz")

    def train_problems(self):
        return [Problem("Look.")]

    def step(self, completion):
        screen = Image.fromarray(np.random.default_rng(5).integers(256, size=(24, 40, 3), dtype=np.uint8))
        return Step([{"role": "user", "content": [{"type": "image", "image": screen}]}])

class Own(Environment):
    def train_problems(self):
        prompts = "Look.", [{"role": "user", "content": "Look at <image>."}]
        return [Problem(each, columns={"image": "cat"}, images=Image.new("RGB", (16, 16))) for each in prompts]

    def reward(self, problem, completion):
        return float(problem.columns["image"] == "cat" and problem.image_urls == self.train_problems()[0].images)

class Blind(Screens):
    def train_problems(self):
        return [Problem("Look.", images=[Image.new("RGB", (16, 16))])]

    def reset(self, problem):
        return [{"role": "user", "content": problem.prompt}]
"""
ROWS = [
    {"image": image(seed).url, "prompt": "What is it?", "completion": word} for seed, word in enumerate(("A", "Bee"))
]


@pytest.fixture(scope="module")
def server(vision_folder):
    return InProcess(vision_folder("qwen2_5_vl"), images=True)


@pytest.fixture(autouse=True)
def own_code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "seeing.py").write_text(CODE)


@torch.no_grad()
def gap(folder, sample, pictures):
    """Between what the sampler recorded and transformers' own pass over the same ids."""
    inputs, ids = plain_inputs(folder, question(*pictures)), torch.tensor(sample.tokens)[None]
    model, is_slot = load(folder), torch.ones_like(ids)
    is_slot[0, sample.positions] = 0
    types = is_slot * (ids == model.config.image_token_id)
    inputs |= {"input_ids": ids, "attention_mask": torch.ones_like(ids), "mm_token_type_ids": types}
    logprobs = model(**inputs).logits[0, sample.positions - 1].log_softmax(-1)
    expected = logprobs[range(len(sample.positions)), sample.tokens[sample.positions]]
    return float((expected - torch.tensor(sample.arrays["sampler_logprobs"])).abs().max())


@pytest.mark.anyio
async def test_a_whole_group_sees_the_image_and_its_graders_get_it(server, vision_folder, tmp_path):
    flags = {"data": write_rows(tmp_path / "rows.jsonl", ROWS), "eval_fraction": 0, "images": True}
    async with running_task(server, reward=("seeing.py:width", "seeing.py:as_trl"), **flags) as (task, runner):
        group = await runner.scored_group(task.train[0], 2, seed=0)
    assert [each.reward_parts for each in group.episodes] == [{"width": 40, "as_trl": 24}] * 2
    [pictured] = [picture(x) for x in (0, 1) if group.episodes[0].samples[0].images == (image(x),)]
    assert all(gap(vision_folder("qwen2_5_vl"), each.samples[0], [pictured]) < 1e-4 for each in group.episodes)


@pytest.mark.anyio
async def test_an_agents_calls_with_other_images_are_other_samples(server, vision_folder, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"images": [image(0).url, image(1).url], "prompt": "What?"}])
    async with running_task(server, data=rows, eval_fraction=0, images=True, agent="seeing.py:solve") as (task, runner):
        [episode] = (await runner.scored_group(task.train[0], 1, seed=0)).episodes
    assert [each.images for each in episode.samples] == [(image(seed),) for seed in (0, 1, 0)]
    for sample, seed in zip(episode.samples, (0, 1, 0), strict=True):
        assert gap(vision_folder("qwen2_5_vl"), sample, [picture(seed)]) < 1e-4


@pytest.mark.anyio
async def test_an_observation_may_be_an_image(server, vision_folder):
    flags = {"env": "seeing.py:Screens", "max_turns": 3, "images": True, "max_new_tokens": 100}
    async with running_task(server, **flags) as (task, runner):
        episodes = (await runner.scored_group(task.train[0], 2, seed=0)).episodes
    for [sample] in (each.samples for each in episodes):
        assert sample.images == (image(5),) * len(sample.images)
        assert not sample.images or gap(vision_folder("qwen2_5_vl"), sample, [picture(5)] * len(sample.images)) < 1e-4
    assert any(len(each.samples[0].images) == 2 for each in episodes)


@pytest.mark.anyio
async def test_an_environments_reward_gets_its_problems_images_and_its_own_columns(server):
    async with running_task(server, env="seeing.py:Own", images=True) as (task, runner):
        assert [(await runner.scored_group(each, 1, seed=0)).rewards for each in task.train] == [[1], [1]]


@pytest.mark.anyio
async def test_a_reset_that_leaves_the_images_out_is_warned_of(server, caplog):
    async with running_task(server, env="seeing.py:Blind", max_turns=1, images=True) as (task, runner):
        await runner.scored_group(task.train[0], 2, seed=0)
    assert "was not shown its problem's images" in caplog.text


@pytest.mark.parametrize(
    ("family", "template", "result"),
    [("qwen3_5", None, ["The screen:", picture(0)]), ("qwen2_5_vl", "add-tools", {"The screen": picture(0)})],
)
def test_a_tools_result_may_be_an_image(vision_folder, family, template, result):
    processor = ImageProcessor(folder := vision_folder(family))
    chat_template = ChatTemplate(AutoTokenizer.from_pretrained(folder), template, processor=processor)
    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": {}}}
    chat = [*question("Look."), {"role": "assistant", "content": "", "tool_calls": [call]}]
    chat += [{"role": "tool", "tool_call_id": "a", "content": _as_content(result)}]
    ids = chat_template.encode(chat, {}).ids
    assert images_in(chat) == (image(0),)
    assert processor.expansion(image(0)).text in chat_template.decode(ids).partition("The screen:")[2]


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.usefixtures("followers_find_the_tests")
def test_sft_gives_the_gradient_by_hand(vision_folder, tmp_path, ranks):
    folder, flags = vision_folder("gemma3"), {"train_vision_tower": True, "max_grad_norm": 1e9, "training_steps": 1}
    rows = [*ROWS, {"prompt": "And this?", "completion": "Text"}]
    with open_training(sft_config(folder, tmp_path, rows, trainer_procs=ranks, image_size=64, **flags)) as training:
        samples = training.algorithm.prepare(training.source.next_batch(1), training.learner)
        ours, _ = gradient_of_samples(training.learner, samples, training.algorithm.loss)
    plain, chats = load(folder), {(image(x),): question(picture(x), "What is it?") for x in (0, 1)}
    logprobs = [
        logprobs_after(plain, plain_inputs(folder, chats.get(x.images, question("And this?"))), x.tokens[x.positions])
        for x in samples
    ]
    (-torch.cat(logprobs).mean()).backward()
    assert distance(ours, torch.cat([each.grad.flatten() for each in plain.parameters()])) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["none", "lora_only"])
def test_the_commands_take_the_flags_from_the_data_and_then_from_the_checkpoint(vision_folder, tmp_path, mode):
    rows = write_rows(tmp_path / "rows.jsonl", [{"image": image(seed).url, "prompt": "What?"} for seed in range(20)])
    task = {"data": rows, "reward": f"{ENVIRONMENTS}:noise", "engine": "transformers", "max_new_tokens": 4}
    flags = task | {"model": vision_folder("idefics3"), "image_size": 32, "weight_bridge_mode": mode, "lr": 1e-2}

    def output(command, **flags):
        (role := Role(tmp_path, command, **flags)).succeeds()
        return role.output

    assert "<global-img>" in output("grpo-run", dry_run=True, **flags)
    blind = {name: each for name, each in flags.items() if name != "image_size"} | {"images": False}
    assert len({output("grpo-run", plan=True, gpu_memory_gb=24, **each) for each in (flags, blind)}) == 2
    output("grpo-run", training_steps=1, save_path="run", **flags)
    output("grpo-run", resume=True, training_steps=2, save_path="run")
    assert [each["policy/logprob_gap_max"] < 1e-3 for each in read_metrics(tmp_path / "run")[0]] == [True, True]
    [model] = tmp_path.glob("run/*step_2")
    if mode == "lora_only":
        output("grpo-merge", adapter=model, output=(model := tmp_path / "merged"))
    assert json.loads((model / "grpo_prompting.json").read_text()).items() >= {"images": True, "image_size": 32}.items()
    assert "will not see" not in output("grpo-eval", model=model, **task)


@pytest.mark.slow
def test_a_script_gives_pillows_images(vision_folder, tmp_path):
    rows = [{"image": picture(seed), "prompt": "What?"} for seed in range(20)]
    flags = {"engine": "transformers", "max_new_tokens": 4, "training_steps": 1, "save_path": tmp_path / "run"}
    result = grpo_trainer.train(vision_folder("gemma3"), rows, lambda completion, image: image.width, **flags)
    assert result.steps[0]["reward/mean"] == 40 and result.steps[0]["policy/logprob_gap_max"] < 1e-3
