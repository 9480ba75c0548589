"""Real steps in 16 bits on the device, against the same steps in float32 on the CPU."""

import peft
import pytest
import torch

from grpo_trainer.config.roles import TrainConfig
from grpo_trainer.model.loading import load_model
from grpo_trainer.runs.checkpoints import Progress, read_checkpoint
from grpo_trainer.trainer.checkpoint import restore, save_checkpoint
from tests.support.learning import distance, learn, learner_of, step_groups, weights
from tests.support.models import gap, load
from tests.support.streams import PROMPT
from tests.support.training import BRIDGES, begin_write, bridge_to

# Several micro-batches a step, and no clipping, which would hide a gradient of the wrong size.
STEP = {"lr": 1e-3, "micro_batch_tokens": 96, "max_grad_norm": 1e6}


def moved_by(learner, groups, steps, **hooks):
    """How the weights have moved."""
    before = weights(learner.model.module)
    for step in steps:
        assert learn(learner, step, groups, **hooks)["train/skipped"] is None
    return (weights(learner.model.module) - before).cpu()


def first_moments(learner):
    """AdamW's running mean of the gradient. Unlike the step itself, it does not magnify the rounding of a small one."""
    return torch.cat([state["exp_avg"].flatten().cpu() for _, state in learner.optimizer.state()])


def twin_on_the_cpu(model, folder):
    """A float32 copy. A shared model cannot be copied whole, as its tensors lie in the server's memory."""
    twin = load(folder)
    if hasattr(model, "active_peft_config"):
        twin = peft.get_peft_model(twin, model.active_peft_config).eval()
    twin.load_state_dict(model.state_dict())
    return twin


@pytest.mark.parametrize(
    ("kind", "dtype", "flags"),
    [
        pytest.param("lora-single-copy", "bfloat16", {"kl_coef": 0.1, "gradient_checkpointing": True}, id="lora"),
        pytest.param("single-copy", "float16", {}, id="float16"),
        pytest.param("single-copy", "bfloat16", {"offload_optimizer": True}, id="offload"),
    ],
)
def test_a_step_has_the_cpus_gradient_and_reaches_the_server(
    start, model_folder, device, engine, kind, dtype, flags, report
):
    settings = {"dtype": dtype, "gpu_memory_utilization": 0.2} | ({"enable_lora": True} if "lora" in kind else {})
    server = start("grpo-serve", model=model_folder("qwen2"), engine=engine, **settings).ready()
    original = load(server.model)
    groups = step_groups(original, noise=0.0)  # No ratio lies near a clip, where rounding would decide.
    flags = STEP | BRIDGES[kind] | flags
    with bridge_to(server, kind) as bridge:
        assert {(each.device, each.dtype) for each in bridge.model.module.parameters()} == {
            (device, getattr(torch, dtype))
        }
        expected = learner_of(
            twin_on_the_cpu(bridge.model.module, server.model), **flags | {"offload_optimizer": False}
        )
        moved_by(expected, groups, [1])
        learner = learner_of(bridge.model.module, **flags)
        for step in range(1, 6):
            bridge.take_turn()
            assert moved_by(learner, groups, [step], before_write=lambda: begin_write(bridge)).any()
            bridge.publish()
            if step == 1:
                error = distance(first_moments(learner), first_moments(expected))
                report(f"the gradient is within {error:.1e} of float32's")
                assert error < 0.1

        home = torch.device("cpu") if flags.get("offload_optimizer") else device
        kept = [state[name] for _, state in learner.optimizer.state() for name in ("master", "exp_avg", "exp_avg_sq")]
        assert {(each.device, each.dtype) for each in kept} == {(home, torch.float32)}
        assert (learner.loss_scale > 1) == (dtype == "float16")
        [(ids, logprobs)], _ = server.generate(PROMPT, max_tokens=32, ignore_eos=True)
        assert 3 * gap(bridge.model.module, PROMPT, ids, logprobs) < gap(original, PROMPT, ids, logprobs)


@pytest.mark.parametrize("sums_on_device", [True, False])
def test_an_offloaded_optimizer_takes_the_steps_of_one_on_the_device(model_folder, device, sums_on_device):
    folder, flags = model_folder("qwen2"), STEP | {"model_name": "unused"}
    groups = step_groups(load(folder), noise=0.0)
    offloaded = learner_of(load_model(folder, torch.float32, device), sums_on_device, **flags, offload_optimizer=True)
    expected = learner_of(load_model(folder, torch.float32, device), **flags)
    assert distance(moved_by(offloaded, groups, [1, 2, 3]), moved_by(expected, groups, [1, 2, 3])) < 0.02
    assert distance(first_moments(offloaded), first_moments(expected)) < 0.02


@pytest.mark.parametrize("offloaded", [False, True])
def test_a_restored_learner_takes_the_step_that_the_saved_one_takes(model_folder, device, tmp_path, offloaded):
    folder = model_folder("qwen2")
    flags = STEP | {"model_name": folder, "offload_optimizer": offloaded}
    saved, restored = (learner_of(load_model(folder, torch.bfloat16, device), **flags) for _ in range(2))
    moved_by(saved, step_groups(load(folder)), [1, 2])
    save_checkpoint(saved, Progress.at_start(TrainConfig.from_flags(**flags)), tmp_path / "step_2")
    restore(restored, read_checkpoint(tmp_path / "step_2", TrainConfig.from_flags(**flags)))
    assert torch.equal(weights(restored.model.module), weights(saved.model.module))

    groups = step_groups(load(tmp_path / "step_2"), noise=0.0, seed=1)
    # A GPU adds some gradients in no fixed order.
    assert distance(moved_by(restored, groups, [3]), moved_by(saved, groups, [3])) < 0.05
    assert distance(first_moments(restored), first_moments(saved)) < 0.02
