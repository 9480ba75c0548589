"""Running out of memory costs a pass, or ends the run with its work saved. The errors are injected."""

import copy
import weakref

import pytest
import torch

from grpo_trainer.distributed.out_of_memory import is_out_of_memory
from grpo_trainer.errors import OutOfMemory
from tests.support.errors import raising
from tests.support.learning import VERSION, distance, learn, learner_of, step_groups, weights
from tests.support.models import load, random_model


def no_memory(*_):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


def limit_passes(model, most_tokens, where, spared=0):
    """Passes of more tokens fail, half-way through their forward or backward pass, after the first `spared`."""
    sizes = []

    def hook(_module, _inputs, output):
        sizes.append(output.shape[1])
        if len(sizes) > spared and sizes[-1] > most_tokens:
            if where == "forward":
                no_memory()
            if output.requires_grad:
                output.register_hook(no_memory)

    model.model.layers[0].mlp.register_forward_hook(hook)
    return sizes


def gradients_at_each_update(learner):
    found, step = [], learner.optimizer.step

    def recording_step(lr):
        found.append(torch.cat([each.gradient.flatten() for each in learner.optimizer._slots.values()]))
        step(lr)

    learner.optimizer.step = recording_step
    return found


@pytest.mark.parametrize(
    ("where", "flags"),
    [
        ("forward", {}),
        ("backward", {}),
        ("backward", {"micro_batch_tokens": 95, "objective": "gspo", "offload_optimizer": True}),
        ("forward", {"kl_coef": 0.1, "gradient_checkpointing": True, "updates_per_batch": 2}),
    ],
)
def test_a_step_that_runs_out_of_memory_has_the_same_gradient(model_folder, caplog, where, flags):
    models = load(model_folder("qwen2")), load(model_folder("qwen2"))
    batches = [step_groups(models[0], seed=step) + step_groups(models[0], seed=9 + step) for step in range(4)]
    learners = [learner_of(each, model_name=model_folder("qwen2"), lr=1e-4, **flags) for each in models]
    expected, found = map(gradients_at_each_update, learners)
    metrics = []
    for step, groups in enumerate(batches, 1):
        if step == 3:
            sizes, before = (
                limit_passes(models[1], 55, where, spared=int("micro_batch_tokens" in flags)),
                weights(models[1]),
            )
        metrics += [[learn(each, step, groups, VERSION) for each in learners]]
        if step == 3:
            failures, third = caplog.text.count("out of memory"), len(found) - flags.get("updates_per_batch", 1)
            assert not torch.equal(before, weights(models[1]))
    print(f"step 3's gradient is off by {distance(found[third], expected[third]):.1e}")
    assert max(map(distance, found[: third + 1], expected)) < 1e-5 and distance(found[-1], expected[-1]) < 1e-3
    assert failures > 0 and max(sizes) > 55 >= sizes[-1]
    for key in ("policy/loss", "policy/entropy", "policy/clipped_share", "train/tokens"):
        assert metrics[2][1][key] == pytest.approx(metrics[2][0][key], rel=1e-4, abs=1e-6)


def test_a_later_update_on_a_batch_keeps_the_first_ones_logprobs_through_a_new_cut():
    models = (model := random_model("llama")), copy.deepcopy(model)
    learners = [learner_of(each, lr=1e-3, updates_per_batch=2, importance_cap=2) for each in models]
    expected, found = map(gradients_at_each_update, learners)
    groups, sizes = step_groups(model), limit_passes(models[1], 55, "forward", spared=1)
    for learner in learners:
        learn(learner, 1, groups)
    assert len(sizes) > 3 and distance(found[1], expected[1]) < 1e-5


def test_the_failed_pass_is_freed_before_the_next_and_the_smaller_size_lasts():
    learner, outputs, alive = learner_of(model := random_model("llama")), [], []
    groups = step_groups(model)

    def watch(_module, _inputs, output):
        alive.append(sum(each() is not None for each in outputs))
        outputs.append(weakref.ref(output.untyped_storage()))

    model.model.layers[0].input_layernorm.register_forward_hook(watch)
    sizes = limit_passes(model, 100, "forward")
    learn(learner, 1, groups)
    assert sizes[0] > 100 and set(alive) == {0}
    sizes.clear()
    learn(learner, 2, groups)
    assert max(sizes) <= 100


def test_a_sequence_that_cannot_fit_ends_with_advice_and_the_weights_untouched():
    learner = learner_of(model := random_model("llama"), offload_optimizer=True)
    groups, before = step_groups(model), weights(model)
    limit_passes(model, 10, "backward")
    with raising("out_of_memory", OutOfMemory, naming=r"on a single sequence.*--gradient-checkpointing") as raised:
        learn(learner, 1, groups)
    assert "--offload-optimizer" not in str(raised.value) and torch.equal(before, weights(model))


def test_the_cpus_own_refusal_counts_and_other_errors_do_not():
    with pytest.raises(RuntimeError) as refusal:
        torch.empty(2**60, dtype=torch.uint8)
    with pytest.raises(RuntimeError) as other:
        torch.ones(2) + torch.ones(3)
    assert is_out_of_memory(refusal.value) and not is_out_of_memory(other.value)


@pytest.mark.parametrize("flags", [{}, {"optimizer": "adamw_8bit"}])
def test_the_optimizers_state_is_there_before_the_first_step(flags):
    learner = learner_of(model := random_model("qwen2"), **flags)
    before = sum(each.nbytes for each in learner.tensors())
    learn(learner, 1, step_groups(model))
    assert sum(each.nbytes for each in learner.tensors()) == before > 1.4 * weights(model).nbytes
