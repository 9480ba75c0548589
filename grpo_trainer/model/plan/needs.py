"""How many bytes each part of a run takes, from the model's shape alone.

The trainer's figures are held against a trace of its own code (tests/integration/test_plan_trace.py). The server's
working memory and the CUDA context are allowances, which have not been measured on a GPU.
"""

import math
from dataclasses import dataclass, replace

from grpo_trainer.config.checks import layer_indices
from grpo_trainer.config.training import TrainingOptions
from grpo_trainer.model.plan.facts import GB, Linear, ModelShape, Tower

CONTEXT_BYTES = 750_000_000
"""What a process holds on a GPU beside its tensors: the CUDA context, kernels, and the libraries' workspaces."""
PROCESS_BYTES = 2 * GB
"""What a process with torch holds on the host."""
FRAGMENTATION = 0.04
"""The share that the caching allocator is allowed to lose between blocks."""
LOGITS_PER_CHUNK = 2**26
"""The trainer projects onto the vocabulary in chunks of this many logits."""
GRAPH_BYTES = GB // 2
"""A server's CUDA graphs."""
DEFAULT_MAX_LORA_RANK = 64

_STATE_BYTES = {"adamw": 8.0, "adamw_8bit": 2.04, "adafactor": 0.02}


@dataclass(frozen=True)
class Trainer:
    """A trainer, and how it holds its model. Every figure is for one rank."""

    shape: ModelShape
    options: TrainingOptions
    width: int
    """The bytes of one weight."""
    ranks: int = 1
    shares_weights: bool = False

    @property
    def trained_values(self) -> int:
        """How many values the whole run trains."""
        shape, options = self.shape, self.options
        if options.uses_lora:
            return options.lora.lora_r * sum(each.inputs + each.outputs for each in self._adapted)
        tower = shape.tower.parameters if shape.tower else 0
        if options.train_layer_indices is None:
            return shape.parameters - tower * (not options.train_vision_tower)
        chosen = layer_indices("train_layer_indices", options.train_layer_indices, shape.layers)
        return sum(shape.layer_parameters[each] for each in chosen) + tower * options.train_vision_tower

    def resting(self) -> dict[str, int]:
        """What stays on the device from step to step."""
        options, weights = self.options, self._base_bytes()
        own = {
            "weights": 0 if self.shares_weights else weights,
            "adapter": self.width * self.trained_values if options.uses_lora else 0,
            "reference model": weights if options.learning.kl_coef and not options.uses_lora else 0,
            "teacher": self._teacher._base_bytes() if self._teacher else 0,
        }
        return own if options.optimization.offload_optimizer else own | self._optimizer()

    def stepping(self, tokens: int, recomputes: bool, sums_on_device: bool = True) -> dict[str, int]:
        """What is on the device at the peak of a step whose micro-batches hold this many tokens."""
        gradients = 4 * self._own_values if sums_on_device else 0
        passing = max(
            self._pass(tokens, recomputes), 0 if self.options.optimization.offload_optimizer else self._update()
        )
        if self._teacher:  # Its pass comes before the student's, when no gradient is held.
            passing = max(passing, self._teacher._pass_without_gradient(tokens) - gradients)
        # A critic holds its curvature, and two copies of the hidden states, all in float32.
        critic = {"critic": 4 * self.shape.hidden * (self.shape.hidden + 2 * max(tokens, self.options.seq_len))}
        own = {"gradients": gradients, "activations and buffers": passing}
        if tower := self.shape.tower:
            own["vision tower's activations"] = self._tower_pass(tower, tokens, recomputes)
        return self.resting() | own | (critic if self.options.learning.has_critic else {})

    def offloaded(self) -> int:
        """What --offload-optimizer keeps on the host."""
        if not self.options.optimization.offload_optimizer:
            return 0
        return sum(self._optimizer().values()) + 4 * self._own_values + self._update()

    def checkpoint(self) -> int:
        """A whole checkpoint's bytes on disk, with its training state."""
        values = self.trained_values if self.options.uses_lora else self.shape.parameters
        return values * self.width + sum(self._optimizer().values()) * self.trained_values // self._own_values

    def _base_bytes(self) -> int:
        """Every rank holds the whole of a 4-bit base, and a shard of any other."""
        shape = self.shape
        whole = shape.parameters * self.width if shape.dequantised_by_trainer else shape.weight_bytes(self.width)
        return whole if shape.in_four_bits else whole // self.ranks

    @property
    def _teacher(self) -> "Trainer | None":
        """A teacher that takes memory of its own. The ranks hold it as they do a base."""
        if self.shape.teacher is None or (self.shape.teacher_is_own and self.options.uses_lora):
            return None
        return replace(self, shape=self.shape.teacher)

    @property
    def _adapted(self) -> list[Linear]:
        options = self.options
        kinds = tuple(f".{kind}" for listed in options.lora.lora_target_modules for kind in listed.split(","))
        layers = options.lora.lora_layer_indices and layer_indices(
            "lora_layer_indices", options.lora.lora_layer_indices
        )
        chosen = [
            each
            for each in self.shape.linears
            if (".all-linear" in kinds or not kinds or f".{each.name}".endswith(kinds))
            and (not layers or each.layer in layers)
        ]
        return chosen or self.shape.linears  # A mistyped name is the bridge's to refuse.

    @property
    def _own_values(self) -> int:
        """Every rank holds the whole of an adapter."""
        return self.trained_values if self.options.uses_lora else math.ceil(self.trained_values / self.ranks)

    @property
    def _trains_embedding(self) -> bool:
        return not self.options.uses_lora and self.options.train_layer_indices is None

    @property
    def _rounds(self) -> bool:
        return self.width < 4 and self.options.optimization.update_precision == "stochastic"

    def _optimizer(self) -> dict[str, int]:
        shape, options = self.shape, self.options
        state = _STATE_BYTES[options.optimization.optimizer] * self._own_values
        if (
            options.optimization.optimizer == "adamw_8bit" and self._trains_embedding
        ):  # An embedding's state has 32 bits.
            state += 6 * shape.vocab * shape.hidden
        has_masters = (self.width < 4 or options.optimization.offload_optimizer) and not self._rounds
        return {"master weights": 4 * self._own_values * has_masters, "optimizer state": int(state)}

    def _update(self) -> int:
        """Without masters, an update makes the largest tensor in float32. Adafactor makes two more like it."""
        copies = self._rounds + 2 * (self.options.optimization.optimizer == "adafactor")
        return 0 if self.options.uses_lora else 4 * copies * self.shape.largest_tensor // self.ranks

    def _pass(self, tokens: int, recomputes: bool) -> int:
        """The backward pass peaks in the head, in the last layer, or at its end, in the embedding."""
        shape, width, full = self.shape, self.width, not self.options.uses_lora
        tokens = max(tokens, self.options.seq_len) if shape.packs else self.options.seq_len
        state, layer = tokens * shape.hidden * width, tokens * self._kept_by_layer()
        kept = shape.layers * (state if recomputes else layer)
        head_gradient = shape.vocab * shape.hidden * width * self._trains_embedding

        logits = min(LOGITS_PER_CHUNK, tokens * shape.vocab) * 12  # Three float32 copies.
        in_head = (
            kept
            + tokens * shape.hidden * (4 + width * (3 if full else 1))
            + max(logits + head_gradient, 3 * head_gradient)
        )
        scratch = 2 * state + 2 * tokens * max(shape.mlp_width * width, 8 * shape.hidden)
        scratch = max(scratch, shape.expanded_layer_bytes(width))  # By then, some of the layer's tensors are free.
        in_layer = kept + layer * recomputes + scratch + head_gradient * (shape.tied_head or self.ranks > 1)
        if self.ranks == 1 or shape.in_four_bits:
            return max(in_head, in_layer)

        # FSDP keeps the embedding and the head gathered, gathers a layer ahead, and reduces gradients in float32.
        root, one = shape.parameters - sum(shape.layer_parameters), max(shape.layer_parameters)
        gathered = (root + 2 * one) * width
        at_start = gathered + root * width  # The buffer that the root arrived in.
        # While one layer's gradient is being reduced, the next one's takes the place of its activations.
        reducing = 4 * one * full + max(in_layer + one * width * full // 3, kept + head_gradient + one * width * full)
        reduced = max(root * width, root * (4 + width) // self.ranks + head_gradient)
        at_end = (4 * root + reduced) * self._trains_embedding
        return max(at_start, gathered + in_head, gathered + reducing, at_end)

    def _tower_pass(self, tower: Tower, tokens: int, recomputes: bool) -> int:
        """An allowance. A frozen tower takes one image at a time, and keeps nothing."""
        if not self.options.train_vision_tower:
            return encoder_bytes(tower, self.width, self.options.seq_len)
        layers = 1 + tower.layers / 12 if recomputes else tower.layers
        return int(layers * encoder_bytes(tower, self.width, max(tokens, self.options.seq_len)))

    def _pass_without_gradient(self, tokens: int) -> int:
        """It holds one layer's activations, or one chunk of logits, and under FSDP the gathered weights."""
        shape, width, tokens = self.shape, self.width, max(tokens, self.options.seq_len)
        in_layer = tokens * self._kept_by_layer() + shape.expanded_layer_bytes(width)
        in_head = 2 * tokens * shape.hidden * width + 14 * min(LOGITS_PER_CHUNK, tokens * shape.vocab)
        root, one = shape.parameters - sum(shape.layer_parameters), max(shape.layer_parameters)
        return max(in_layer, in_head) + 2 * (root + one) * width * (self.ranks > 1 and not shape.in_four_bits)

    def _kept_by_layer(self) -> int:
        """The bytes that one layer keeps of one token for the backward pass."""
        shape, options, width = self.shape, self.options, self.width
        queries, keys = shape.heads * shape.head_size, shape.key_heads * shape.head_size
        # A norm keeps its input in float32, and what its weight multiplies if that is trained.
        norms = shape.norm_width * (4 if options.uses_lora else 4 + width)
        values = 2 * shape.hidden + 3 * queries + 2 * keys + 4 * shape.mlp_width
        if options.uses_lora:
            adapted = self._adapted
            values += options.lora.lora_r * len(adapted) // shape.layers
            if options.lora.lora_dropout:  # Each adapter then keeps an input of its own, and a mask.
                values += 2 * sum(each.inputs for each in adapted) // shape.layers
        scores = shape.heads * options.seq_len * (4 + 2 * width) if shape.eager_attention else 0
        return norms + values * width + scores


def encoder_bytes(tower: Tower, width: int, tokens: int) -> int:
    """What one of a tower's layers holds, if half of so many tokens are images'."""
    return tokens // 2 * tower.kept * width


def with_allowances(parts: dict[str, int]) -> int:
    """What a process with these tensors takes of a GPU."""
    return int(sum(parts.values()) * (1 + FRAGMENTATION)) + CONTEXT_BYTES


def cache_bytes_a_token(shape: ModelShape, width: int, workers: int = 1) -> int:
    """For one of a server's workers. With fewer KV heads than workers, each has a copy of one."""
    return 2 * shape.layers * max(shape.key_heads // workers, 1) * shape.head_size * width


def server_workspace(shape: ModelShape, width: int, gpu_bytes: int, engine: str, sequences: int | None) -> int:
    """An allowance for a server's largest pass, its sampler and its CUDA graphs, by default at the engine's sizes."""
    larger = engine == "vllm" and gpu_bytes >= 70 * 2**30  # As vLLM's are on an H100.
    tokens, sequences = 8192 if larger or engine != "vllm" else 2048, sequences or (1024 if larger else 256)
    in_layer = tokens * (6 * shape.hidden + 3 * shape.mlp_width) * width + shape.expanded_layer_bytes(width)
    in_layer += encoder_bytes(shape.tower, width, tokens) if shape.tower else 0
    return in_layer + sequences * shape.vocab * 24 + GRAPH_BYTES


def adapter_slots(shape: ModelShape, width: int, rank: int, slots: int) -> int:
    """A server makes room for adapters on every linear layer, at a rank that is a power of two."""
    rank = max(1 << (rank - 1).bit_length(), 8)
    return slots * rank * width * sum(each.inputs + each.outputs for each in shape.linears)


def receive_buffer(shape: ModelShape, width: int, options: TrainingOptions) -> int:
    """What a server's worker takes beyond its share while weights are copied to it, checksums included."""
    return max(2 * options.bridge.bucket_bytes, shape.largest_tensor * width) + GB // 4
