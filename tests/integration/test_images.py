"""Images on real servers, through every bridge, and through the rollout API."""

import select
import socket

import pytest
import torch
from transformers import AutoProcessor

from grpo_trainer.model.wrappers import tower_parameters
from grpo_trainer.runs.report.main import write_report
from grpo_trainer.trainer.loop import train_steps
from grpo_trainer.wire.images import Image, image_part, part_by_url, with_image_parts
from tests.support.groups import TRAINER, posted
from tests.support.models import load
from tests.support.roles import Server, read_metrics, with_torchvision
from tests.support.training import start_env, training
from tests.support.vision import image, logprobs_after, picture, plain_inputs, question

SEEN = question("Compare", picture(0), "with", picture(1, 16, 56))
SLOW = pytest.mark.slow


def case(engine, family, *marks):
    marks = [pytest.mark.xdist_group(f"images-{engine}-{family}"), *marks]
    return pytest.param((engine, family), marks=marks, id=f"{engine}-{family}")


CASES = [case("vllm", "idefics3")]
CASES += [case("transformers", family, SLOW) for family in ("idefics3", "gemma3", "qwen2_5_vl")]
CASES += [case("vllm", family, SLOW) for family in ("qwen2_5_vl", "qwen3_5")]


@pytest.fixture(scope="module", params=CASES)
def served(request, tmp_path_factory, vision_folder):
    engine, family = request.param
    flags = {"images": True, "enable_lora": True, "max_lora_rank": 16, "env": with_torchvision()}
    server = Server(tmp_path_factory.mktemp("serve"), vision_folder(family), engine, **flags)
    server.tolerance = 0.1 if family == "qwen3_5" else 1e-3  # On a CPU, vLLM has only bfloat16 kernels for it.
    try:
        yield server.ready()
    finally:
        server.stop()


def chat_request(server, chat):
    request = {"model": server.model, "messages": with_image_parts(chat, part_by_url), "max_tokens": 6, "seed": 0}
    return request | {"logprobs": True, "return_token_ids": True}


@torch.no_grad()
def gaps(server, *folders, chat=SEEN):
    """How far the server's log-probs for a chat are from those of each model, in plain transformers."""
    inputs = plain_inputs(server.model, chat)
    ids = server.post("/v1/prompt", {"messages": with_image_parts(chat, part_by_url)})["tokens"]
    assert ids == inputs["input_ids"][0].tolist()
    urls = [part_by_url(each)["image_url"]["url"] for each in chat[0]["content"] if "image" in each]
    unsampled = dict.fromkeys(range(259, 330), -100)  # transformers would take a sampled image token for a slot.
    [(answer, _)], _ = server.generate(ids, images=urls, max_tokens=6, seed=0, logit_bias=unsampled)
    _, reply = server.generate(ids + answer, images=urls, max_tokens=1, prompt_logprobs=0)
    served = torch.tensor([at[str(x)] for x, at in zip(answer, reply["prompt_logprobs"][len(ids) :], strict=True)])
    return [float((logprobs_after(load(each), inputs, answer) - served).abs().max()) for each in folders]


@pytest.mark.parametrize(
    ("kind", "trains_tower"),
    [
        ("single-copy", True),
        pytest.param("single-copy", False, marks=SLOW),
        pytest.param("broadcast", True, marks=SLOW),
        pytest.param("broadcast", False, marks=SLOW),
        ("lora", False),
        pytest.param("lora-single-copy", False, marks=SLOW),
    ],
)
def test_after_three_steps_an_image_that_the_server_has_seen_is_scored_as_the_checkpoint_does(
    served, start, api, tmp_path, kind, trains_tower
):
    start_env(start, served, api.url, "Pictures")
    flags = {"train_vision_tower": trains_tower, "training_steps": 3, "max_staleness": 0}
    with training(
        served, api.url, run := tmp_path / "run", kind, lr=1e-2 if "lora" in kind else 2e-3, **flags
    ) as parts:
        assert gaps(served, served.model)[0] < served.tolerance
        train_steps(parts)
        [checkpoint] = run.glob("*step_3")
        now, before = gaps(served, checkpoint, served.model)
    steps, _ = read_metrics(run)
    print(f"{now:.1e} from the checkpoint, {before:.1e} from the base")
    assert now < served.tolerance and before > 3 * max(now, 1e-2)
    assert len(steps) == 3 and all(each["policy/logprob_gap_max"] < served.tolerance for each in steps)
    if "lora" not in kind:
        dtype = parts.learner.model.module.dtype  # A frozen tower is saved as it was served, perhaps rounded.
        towers = (tower_parameters(load(each).to(dtype)).values() for each in (checkpoint, served.model))
        assert any(not torch.equal(*pair) for pair in zip(*towers, strict=True)) == trains_tower
    assert AutoProcessor.from_pretrained(checkpoint).image_processor
    write_report(run)
    assert '<img class="thumbnail" src="data:image/jpeg' in (run / "report.html").read_text()
    assert "data:image/png" not in (run / "samples.jsonl").read_text()


def test_openais_route_shows_the_image(served):
    replies = [served.post("/v1/chat/completions", chat_request(served, question(picture(x), "?"))) for x in (0, 0, 1)]
    first, again, other = ([at["logprob"] for at in each["choices"][0]["logprobs"]["content"]] for each in replies)
    assert first == pytest.approx(again, abs=served.tolerance) and first[0] != pytest.approx(other[0], abs=1e-4)


def test_a_bad_image_is_refused_and_no_url_is_fetched(served, tmp_path):
    (local := tmp_path / "cat.png").write_bytes(image(0).content)
    with socket.create_server(("127.0.0.1", 0)) as host:
        remote = f"http://127.0.0.1:{host.getsockname()[1]}/cat.png"
        for url in (remote, local.as_uri(), Image.of(image(0).content[:99]).url):
            chat = {"messages": [{"role": "user", "content": [image_part(url)]}]}
            for path, body in (("/v1/chat/completions", chat | {"model": served.model}), ("/v1/prompt", chat)):
                assert not served.request("POST", path, body).ok
        assert select.select([host], [], [], 0)[0] == []
    without_tokens = served.request("POST", "/generate", {"prompt": "What is it?", "images": [image(0).url]})
    assert without_tokens.status_code == 422 and "image_misplaced" in without_tokens.text
    assert served.generate([1, 2], max_tokens=1)


@SLOW
def test_vllm_on_a_cpu_is_refused_for_gemmas_images(start, vision_folder):
    server = start("grpo-serve", model=vision_folder("gemma3"), engine="vllm", images=True, env=with_torchvision())
    assert "--engine transformers" in server.refusal()


def test_through_kills_of_the_api_no_queued_group_loses_its_image(start):
    api = start("grpo-api").ready()
    api.post("/register", TRAINER | {"batch_size": 2, "takes_images": True})
    for number in range(9):
        api.post("/scored_data", posted(number, images=image(number % 5).url))
        if number % 4 == 0:
            api.process.kill()
            api.process.wait()
            api = start("grpo-api", port=api.port).ready()
    for number in range(9):
        [group] = api.get("/batch", {"step": number + 1})["batch"]
        urls = [api.get("/image", {"reference": each})["url"] for [each] in group["images"]]
        assert group["tokens"][0][1] == number and urls == [image(number % 5).url] * 2
        api.post("/acknowledge", {"step": number + 1})
