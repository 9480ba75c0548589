"""Training and sampling on a device other than the CPU. A tensor that is left on the CPU fails here as on a GPU."""

import logging
import multiprocessing
import random
from concurrent.futures import ProcessPoolExecutor
from logging.handlers import BufferingHandler
from unittest import mock

import peft
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from grpo_trainer.doctor.tiny import byte_tokenizer
from grpo_trainer.engines.embedded.kernels import use_decoding_kernels
from grpo_trainer.engines.embedded.scheduler import Scheduler
from grpo_trainer.engines.embedded.sequence import Sequence
from grpo_trainer.wire.generation import Sampling
from tests.support import second_device
from tests.support.learning import VERSION, distance, learn, learner_of, step_groups, weights
from tests.support.models import random_model
from tests.unit.engines.test_embedded import SYSTEM, run

pytestmark = pytest.mark.xdist_group("second device")

LORA = {"weight_bridge_mode": "lora_only", "kl_coef": 0.1, "gradient_checkpointing": True}
STEPS = {
    "bfloat16": (torch.bfloat16, {}),
    "lora-kl-recomputed": (torch.bfloat16, LORA),
    "float16": (torch.float16, {"objective": "cispo"}),
    "offloaded": (torch.bfloat16, {"offload_optimizer": True, "micro_batch_tokens": 64}),
    "adafactor": (torch.bfloat16, {"optimizer": "adafactor", "objective": "gspo", "entropy_coef": 0.01}),
    "stochastic-rounding": (torch.bfloat16, {"update_precision": "stochastic", "dual_clip": 3.0}),
}
METRICS = ["train/grad_norm", "policy/loss", "policy/entropy", "policy/kl", "policy/logprob_gap_max"]
SAMPLINGS = [
    {"max_tokens": 6},
    {"temperature": 0.0, "logprobs": 3},
    {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "min_p": 0.05},
    {"top_p": 0.5},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": 0.5},
    {"logit_bias": {65: 50.0, 66: 100.0}, "min_tokens": 2, "stop_token_ids": [66]},
    {"logit_bias": {65: 100.0}, "stop": ["AA"], "include_stop_str_in_output": True, "skip_special_tokens": False},
    {"max_tokens": 1, "prompt_logprobs": 2},
]
# The engine turns these into sequences, random numbers and stop ids, before any tensor exists.
NOT_FOR_THE_SCHEDULER = {"n", "seed", "ignore_eos"}


@pytest.fixture(scope="module")
def on():
    """Calls `function(device, ...)` in the one process that has the second device."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), second_device.register) as child:
        yield lambda device, function, *arguments: child.submit(_watched, function, device, *arguments).result()


def _watched(function, device, *arguments):
    """A shortcut that fails its trial is dropped with a warning, which would hide a mix-up inside the shortcut."""
    warnings = BufferingHandler(capacity=1000)
    warnings.setLevel(logging.WARNING)
    with (
        mock.patch.object(logging.getLogger("grpo_trainer"), "handlers", [warnings]),
        sdpa_kernel(SDPBackend.MATH),  # The only one that both devices have.
    ):
        result = function(torch.device(device), *arguments)
    assert not [each.getMessage() for each in warnings.buffer if not each.name.endswith(".health")]
    return result


def two_steps(device, dtype, flags):
    """The second step's metrics, and how the weights have moved."""
    model = random_model("qwen2", num_hidden_layers=1)
    groups = step_groups(model)
    model = model.to(dtype)
    if "weight_bridge_mode" in flags:
        adapter = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"])
        model = peft.get_peft_model(model, adapter, autocast_adapter_dtype=False).eval()
    before = weights(model)
    learner = learner_of(model.to(device), lr=1e-3, **flags)
    metrics = [learn(learner, step, groups, VERSION) for step in (1, 2)][-1]
    assert {each.device.type for each in model.parameters()} == {device.type}
    assert metrics["train/skipped"] is None
    return [metrics[key] or 0.0 for key in METRICS], (weights(model).cpu() - before).numpy()


def completions(device):
    """The log-probs of every position, from rows that join late, leave early, and have an adapter or none."""
    model = random_model("qwen2", num_hidden_layers=1).to(device).requires_grad_(False)
    use_decoding_kernels(model)
    scheduler = Scheduler(model, byte_tokenizer())
    adapter = {model.model.layers[0].self_attn.v_proj: (torch.randn(4, 128).to(device), torch.randn(64, 4).to(device))}
    *sequences, scored = (
        Sequence(
            [*SYSTEM, *range(at // 2)],
            Sampling(**{"max_tokens": 4} | fields),
            frozenset(fields.get("stop_token_ids", ())),
            random.Random(at),
            adapter if at % 3 == 2 else None,
        )
        for at, fields in enumerate(SAMPLINGS)
    )
    run(scheduler, {0: sequences[:4], 2: sequences[4:]})
    return scheduler.score([scored], None)[1:] + [at for each in (*sequences, scored) for at in each.logprobs]


def two_steps_with_tensors_left_on_the_cpu(device):
    def on_the_cpu(self, data, dtype=None):
        return torch.tensor(data, dtype=dtype or self.dtype)

    with mock.patch.object(torch.Tensor, "new_tensor", on_the_cpu):
        return two_steps(device, torch.bfloat16, {})


def evaluate(device, expression):
    return eval(
        expression, {"torch": torch, "here": torch.ones(2, 2, device=device), "host": torch.ones(2, 2)}
    ).tolist()


@pytest.mark.parametrize("case", STEPS)
def test_training_on_a_second_device_equals_training_on_the_cpu(on, case):
    (metrics, moved), (expected, expected_move) = (on(each, two_steps, *STEPS[case]) for each in ("second", "cpu"))
    assert expected_move.any()
    assert metrics == pytest.approx(expected, rel=1e-5)
    assert distance(torch.tensor(moved), torch.tensor(expected_move)) < 1e-5


def test_every_sampling_option_on_a_second_device_gives_the_cpus_tokens(on):
    assert set().union(*SAMPLINGS) == set(Sampling.__struct_fields__) - NOT_FOR_THE_SCHEDULER
    found, expected = on("second", completions), on("cpu", completions)
    assert found == [pytest.approx(each, abs=1e-4) for each in expected]


def test_a_tensor_left_on_the_cpu_fails_a_step_only_on_the_second_device(on):
    on("cpu", two_steps_with_tensors_left_on_the_cpu)
    with pytest.raises(RuntimeError, match="same device"):
        on("second", two_steps_with_tensors_left_on_the_cpu)


def test_the_second_device_mixes_with_the_cpu_only_where_cuda_does(on):
    for allowed in ("here * host.sum()", "here[host.long()]", "here.copy_(2 * host)", "host.copy_(2 * here)"):
        assert on("second", evaluate, allowed) == on("cpu", evaluate, allowed)
    for mixed in ("here + host", "host @ here", "torch.cat([here, host])", "host[here.long()]", "here.numpy()"):
        with pytest.raises((RuntimeError, TypeError), match=r"same device|to numpy"):
            on("second", evaluate, mixed)
