"""Every bridge on every engine: after real training, the server computes what the saved checkpoint does."""

from statistics import mean
from types import SimpleNamespace

import pytest

from grpo_trainer.trainer.loop import train_steps
from tests.support.errors import raising
from tests.support.models import gap, load
from tests.support.roles import read_metrics
from tests.support.training import start_env, training

PROMPT = [at % 250 for at in range(300)]  # Long enough for vLLM's prefix cache, which must not outlive an update.


def assert_serves(server, checkpoint):
    trained, base = load(checkpoint), load(server.model)
    for route in (server.complete, server.generate):
        [(ids, logprobs)], _ = route(PROMPT, max_tokens=16, ignore_eos=True)
        gaps = gap(trained, PROMPT, ids, logprobs), gap(base, PROMPT, ids, logprobs)
        print("gap {:.1e}, from the base {:.1e}".format(*gaps))
        assert gaps[0] < 1e-3 and gaps[1] > 0.02


def train_and_check(server, kind, start, api, folder, steps=3, **flags):
    env = start_env(start, server, api.url)
    with training(server, api.url, folder, kind, training_steps=steps, max_staleness=0, **flags) as trainer:
        server.generate(PROMPT)
        train_steps(trainer)
        [checkpoint] = folder.glob(f"*step_{steps}")
        assert_serves(server, checkpoint)
    env.succeeds()
    metrics, evaluations = read_metrics(folder)
    # Within a round of several steps, only the first meets the weights that sampled.
    measured = metrics[:: flags.get("vllm_restart_interval") or flags.get("sync_every", 1)]
    assert max(each["policy/logprob_gap_max"] for each in measured) < 1e-3
    assert (metrics[-1]["sync/bytes"] == 0) == (kind == "single-copy")
    assert (metrics[-1]["queue/dropped"], len(evaluations)) == (0, 2)
    return metrics


@pytest.mark.parametrize("kind", ["single-copy", "broadcast", "lora", "lora-single-copy"])
def test_the_server_ends_up_serving_the_checkpoint(server, kind, start, api, tmp_path):
    metrics = train_and_check(server, kind, start, api, tmp_path / "run")
    assert [each["weight_version"] for each in metrics] == [1, 2, 3]
    assert_serves(server, next(tmp_path.glob("run/*step_3")))  # Also once the trainer has gone.


def test_a_colocated_server_ends_up_serving_the_checkpoint(embedded_server, start, api, tmp_path):
    train_and_check(embedded_server, "colocated", start, api, tmp_path / "run")


@pytest.mark.slow
def test_vllm_at_tensor_parallel_2_ends_up_serving_the_checkpoint(faulty_server, start, api, tmp_path):
    train_and_check(faulty_server("vllm"), "broadcast", start, api, tmp_path / "run")


@pytest.mark.parametrize("engine", ["transformers", pytest.param("vllm", marks=pytest.mark.slow)])
def test_a_restarted_server_ends_up_serving_the_checkpoint(engine, unstarted_server, start, api, tmp_path):
    server = unstarted_server(engine, "qwen2")
    metrics = train_and_check(server, "restart", start, api, tmp_path / "run", vllm_restart_interval=3, engine=engine)
    assert [each["weight_version"] for each in metrics] == [0, 0, 1]
    assert not server.listens() and not (tmp_path / "run/.served").exists()


@pytest.mark.slow
def test_a_model_that_vllm_has_quantised_is_refused_by_name():
    """No quantised model runs on every CPU, so the worker holds only a config. Any other attribute is an error."""
    from vllm_patching.worker import VllmModel

    config = SimpleNamespace(model_config=SimpleNamespace(model="small", quantization="awq", multimodal_config=None))
    model = VllmModel(SimpleNamespace(device="cpu", rank=0, vllm_config=config, get_model=lambda: None))
    for method in (model.shareable, model.shapes):
        with raising("model_quantised", naming=r"'small' are quantised \(awq\)"):
            method()


@pytest.mark.parametrize(("engine", "kind"), [("vllm", "single-copy"), ("transformers", "colocated")])
def test_the_reward_rises(shared_server, start, api, tmp_path, engine, kind):
    start_env(start, server := shared_server(engine, "llama"), api.url, "Letters", group_size=8)
    flags = {"training_steps": 25, "gradient_accumulation_steps": 16, "lr": 2e-3}
    with training(server, api.url, tmp_path / "run", kind, **flags) as trainer:
        train_steps(trainer)
    rewards = [each["reward/mean"] for each in read_metrics(tmp_path / "run")[0]]
    print(f"reward {mean(rewards[:3]):.2f} -> {mean(rewards[-3:]):.2f}")
    assert mean(rewards[-3:]) > mean(rewards[:3]) + 0.3
