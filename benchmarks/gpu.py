"""The trainer's speed and memory, each bridge's pause, and a whole loop, on a random model of Qwen3-0.6B's shape.

It downloads nothing. prime-rl gives 11,900 tokens a second on an H100, at 16k tokens a sequence. That figure is with
recomputation, so only a run with --gradient-checkpointing is comparable.
"""

import gc
import logging
import random
import resource
import statistics
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import tyro
from measuring import NEVER_TIED, WARM_UP_STEPS, grpo_run
from stepping import learn
from transformers import AutoModelForCausalLM, PreTrainedModel, Qwen3Config

from grpo_trainer.base.devices import default_device, dtype_name, release_cached_gpu_memory, synchronize
from grpo_trainer.bridge.trainer.factory import open_bridge
from grpo_trainer.config.derived import server_for
from grpo_trainer.config.roles import TrainConfig
from grpo_trainer.distributed.ranks import Ranks
from grpo_trainer.doctor.main import BRIDGES
from grpo_trainer.doctor.tiny import BOS, EOS, byte_tokenizer
from grpo_trainer.model.loading import linear_layers, load_model
from grpo_trainer.model.model import Model
from grpo_trainer.model.packing import packs_of
from grpo_trainer.model.spec import ModelSpec
from grpo_trainer.net.ports import free_ports
from grpo_trainer.runs.roles import serving
from grpo_trainer.trainer.learner import Learner
from grpo_trainer.wire.atropos import PostedGroup, to_group

SHAPE = {
    "vocab_size": 151_936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "head_dim": 128,
}
TINY_SHAPE = {"vocab_size": 300, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 16}
GROUP_SIZE = 8


def save_random_model(folder: Path, shape: dict[str, int], length: int) -> str:
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8, "max_position_embeddings": max(length, 512)}
    config = Qwen3Config(**shape, **heads, tie_word_embeddings=True, bos_token_id=BOS, eos_token_id=EOS)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


def random_group(model: PreTrainedModel, prompt_tokens: int, answer_tokens: range, seed: int) -> PostedGroup:
    """Answers differ in length, as in a real run, so a kernel that is planned anew for each shape shows its cost."""
    rng, vocabulary = random.Random(seed), range(model.config.vocab_size)
    prompt = rng.choices(vocabulary, k=prompt_tokens)
    answers = [rng.choices(vocabulary, k=rng.choice(answer_tokens)) for _ in range(GROUP_SIZE)]
    masks = [[-100] * prompt_tokens + each for each in answers]
    return PostedGroup(tokens=[prompt + each for each in answers], masks=masks, scores=[0.0, 1.0] * (GROUP_SIZE // 2))


def work_of(model: PreTrainedModel, weights: int, groups: list[PostedGroup], config: TrainConfig) -> tuple[int, int]:
    """The tokens that go through the model, and their FLOPs. What is masked, or computed again, does not count.

    `weights` is the number of values in the layers' matrices.
    """
    by_group = [[episode.samples[0] for episode in to_group(group).episodes] for group in groups]
    packs = [pack for samples in by_group for pack in packs_of(samples, config.token_budget)]
    shape = model.config
    tokens = sum(len(each.tokens) for each in packs)
    layers = tokens * weights
    head = sum(len(each.predictors) for each in packs) * shape.vocab_size * shape.hidden_size
    pairs = sum(position + 1 for each in packs for position in each.positions)
    attention = 2 * pairs * shape.num_hidden_layers * shape.num_attention_heads * shape.head_dim
    # Frozen weights have no gradient to compute. The adapter's own products are left out.
    return tokens, (4 if config.uses_lora else 6) * (layers + head) + 6 * attention


def matrix_product_tflops(device: torch.device, dtype: torch.dtype) -> float:
    side, seconds = 8192 if device.type == "cuda" else 1024, []
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    for _ in range(10):
        synchronize(device)
        started = time.perf_counter()
        matrix @ matrix
        synchronize(device)
        seconds.append(time.perf_counter() - started)
    return 2 * side**3 / min(seconds) / 1e12


def peak_bytes(device: torch.device) -> int:
    """On a GPU, of tensors since the last call. On a CPU, of the process since it began."""
    if device.type != "cuda":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = torch.cuda.max_memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    return peak


def announce(config: TrainConfig, peak_tflops: float | None) -> float:
    """Say what is measured on. Returns the peak that shares are of."""
    device = default_device()
    dtype = getattr(torch, config.serving.dtype_on(device.type))
    peak = peak_tflops or matrix_product_tflops(device, dtype)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    source = "as given" if peak_tflops else "by a matrix product"
    print(f"Measured on {name}, in {dtype}; peak {peak:.3g} TFLOP/s, {source}")
    if config.gradient_checkpointing:
        print("With recomputation, as prime-rl's 11,900 tokens/s are (an H100, sequences of 16,384 tokens)")
    else:
        print("Without recomputation, so not comparable with prime-rl's figure; add --gradient-checkpointing for that")
    return peak


def time_trainer(config: TrainConfig, steps: int, peak: float) -> None:
    """Whole steps, the optimizer's included. The first of each kind warms up."""
    device, length = default_device(), config.seq_len
    model = load_model(config.model_name, getattr(torch, config.serving.dtype_on(device.type)), device)
    weights = sum(each.weight.numel() for each in linear_layers(model).values())
    spec = ModelSpec(config.model_name, dtype_name(model.dtype), config.lora if config.uses_lora else None)
    learner = Learner.create(Model(spec, Ranks(device), model), config)
    print("With LoRA:" if config.uses_lora else "With all weights trained:")
    longest = length // 2 // GROUP_SIZE
    kinds = {
        f"sequences of up to {length}": (1, range(length - length // 16, length)),
        f"a group packed into {length}": (length // 2, range(longest // 2 + 1, longest + 1)),
    }
    for kind, (prompt_tokens, answer_tokens) in kinds.items():
        groups, seconds = [random_group(model, prompt_tokens, answer_tokens, seed) for seed in range(steps + 1)], []
        for step, group in enumerate(groups, 1):
            started = time.perf_counter()
            learn(learner, config, step, [group])
            synchronize(device)
            seconds.append(time.perf_counter() - started)
        (tokens, flops), took = work_of(model, weights, groups[1:], config), sum(seconds[1:])
        share, gigabytes = flops / took / peak / 1e12, peak_bytes(device) / 1e9
        print(f"{kind:<28} {tokens / took:8.0f} tokens/s  {share:6.1%} of peak  {gigabytes:5.1f} GB at most")


def time_bridge(name: str, config: TrainConfig, steps: int) -> None:
    """On an idle server, after real steps on short sequences. The first warms up."""
    reports = []
    with open_bridge(config) as bridge:
        learner = Learner.create(bridge.model, config)
        for step in range(1, steps + 2):
            bridge.take_turn()
            learn(learner, config, step, [random_group(bridge.model.module, 8, range(4, 9), step)], bridge)
            reports.append(bridge.take_report())
    pause = statistics.median(each.pause_seconds for each in reports[1:])
    sync = statistics.median(each.sync_seconds for each in reports[1:])
    print(f"{name:<28} pause {pause:7.3f} s  sync {sync:7.3f} s  {reports[-1].sent_bytes / 1e6:7.1f} MB sent")


def time_loop(config: TrainConfig, steps: int, new_tokens: int) -> None:
    """grpo-run on the embedded engine, in single-copy. A random model hardly ever ends an answer itself."""
    prompts = 8
    run = grpo_run(
        model=config.model_name,
        engine="transformers",
        reward=NEVER_TIED,
        training_steps=WARM_UP_STEPS + steps,
        batch_size=prompts,
        gradient_accumulation_steps=GROUP_SIZE,
        max_new_tokens=new_tokens,
        max_staleness=0,
    )
    speed = prompts * GROUP_SIZE * run.mean("completion/length_mean") / run.mean("time/step")
    parts = ", ".join(f"{part} {run.mean(f'time/{part}'):.2f} s" for part in ("wait", "train", "sync"))
    print(f"{'a whole loop':<28} {speed:8.0f} tokens/s sampled and trained on  ({parts})")


def free_memory() -> None:
    gc.collect()
    release_cached_gpu_memory()


def main(
    tiny: bool = False,
    seq_len: int | None = None,
    steps: int = 3,
    gradient_checkpointing: bool = False,
    peak_tflops: float | None = None,
    bridges: tuple[str, ...] = tuple(BRIDGES),
) -> None:
    """
    Args:
        tiny: A shape that a CPU can run, to see that the benchmark works.
        seq_len: By default 16,384, and 512 with --tiny.
        peak_tflops: The data sheet's figure, such as 989 for an H100 SXM. By default a matrix product is timed.
    """
    if unknown := set(bridges) - set(BRIDGES):
        raise SystemExit(f"There is no bridge '{min(unknown)}'; choose from {', '.join(BRIDGES)}.")
    logging.getLogger("grpo_trainer.runs.health").setLevel(logging.ERROR)  # The groups are made up.
    length = seq_len or (512 if tiny else 16_384)
    with TemporaryDirectory(prefix="grpo-benchmark-") as temporary:
        folder = Path(temporary)
        config = TrainConfig.from_flags(
            model_name=save_random_model(folder / "model", TINY_SHAPE if tiny else SHAPE, length),
            engine="transformers",
            vllm_port=free_ports(1)[0],
            save_path=folder,
            batch_size=1,
            seq_len=length,
            training_steps=steps + 1,
            gradient_checkpointing=gradient_checkpointing,
        )
        peak = announce(config, peak_tflops)
        for mode in ("none", "lora_only"):
            time_trainer(config.with_flags(weight_bridge_mode=mode), steps, peak)
            free_memory()
        time_loop(config, steps, 16 if tiny else 256)
        if served := [each for each in bridges if each != "restart"]:
            with serving(server_for(config, config.vllm_port), folder / "logs"):
                for name in served:
                    free_memory()
                    time_bridge(name, config.with_flags(**BRIDGES[name]), steps)
                free_memory()
        if "restart" in bridges:  # It starts a server of its own.
            time_bridge("restart", config, steps)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
