"""The trainer's parts without a server: groups that a model might have sampled, and its gradient."""

import dataclasses
import random
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import torch

from grpo_trainer.algorithms.choice import make_algorithm
from grpo_trainer.base.devices import dtype_name
from grpo_trainer.bridge.trainer.probe import Probe
from grpo_trainer.config.roles import TrainConfig
from grpo_trainer.distributed.ranks import Ranks
from grpo_trainer.model.model import Model
from grpo_trainer.model.spec import ModelSpec
from grpo_trainer.runs.health import HealthMonitor
from grpo_trainer.trainer.learner import Learner
from grpo_trainer.trainer.loop import train_step
from grpo_trainer.trainer.metrics import pass_metrics, rollout_metrics
from grpo_trainer.trainer.overlap import HeadStart
from grpo_trainer.trainer.training import Training
from grpo_trainer.wire.atropos import PostedGroup, to_group
from grpo_trainer.wire.weights import WeightVersion
from tests.support.models import plain_logprobs

VERSION = WeightVersion("attempt", 4)
SYSTEM_PROMPT = list(range(20, 45))
MAX_NEW_TOKENS = 20


def config_of(**flags):
    return TrainConfig.from_flags(**{"model_name": "unused"} | flags)


def probe_of(module):
    return Probe(Model(ModelSpec(module.name_or_path, dtype_name(module.dtype)), Ranks(module.device), module))


def learner_of(module, sums_on_device=False, **flags):
    """For a model in memory. With weight_bridge_mode=lora_only it gets an adapter, unless it has one."""
    config = config_of(**flags)
    spec = ModelSpec(
        module.name_or_path or config.model_name, dtype_name(module.dtype), config.lora if config.uses_lora else None
    )
    if hasattr(module, "active_peft_config"):
        model = Model(dataclasses.replace(spec, lora=None), Ranks(module.device), module.get_base_model())
        model.spec, model.module, model.as_it_began = spec, module, module.disable_adapter
    else:
        model = Model(spec, Ranks(module.device), module)
    return Learner.create(model, config, 0, sums_on_device)


def samples_of(groups, config, learner=None):
    """From groups in Atropos's shape to samples that are ready for the loss, and that loss."""
    algorithm = make_algorithm(config.learning, config.seq_len)
    return algorithm.prepare([to_group(each, config.temperature) for each in groups], learner), algorithm.loss


class NoServer:
    """Stands in for the bridge and the run in the loop's own step, and keeps the step's record."""

    def __init__(self, learner):
        self.model, self.health = learner.model, HealthMonitor(learner._options)
        self.algorithm = make_algorithm(learner._options.learning, learner._options.seq_len)

    @contextmanager
    def updating(self, publish):
        self.before_write()
        self.model.version = None
        yield

    def uninterrupted(self):
        return nullcontext()

    def record(self, step, groups, *passes):
        self.metrics = rollout_metrics(groups, VERSION) | pass_metrics(passes)
        self.health.examine(self.metrics, groups, passes[0].idle == "tied", passes[0].tokens_without_logprob > 0)


def learn(learner, step, groups, version=None, before_write=lambda: None, early=(), before_the_rest=lambda: None):
    """One step of the built-in loop, on groups in Atropos's shape, of which some come `early`. Returns its metrics."""
    rest, config = vars(learner).setdefault("no_server", NoServer(learner)), learner._options
    learner.model.version, rest.before_write = version, before_write
    training = Training(config, None, rest.algorithm, learner, rest, rest)
    ahead, head_start = {id(each): to_group(each, config.temperature) for each in early}, None
    if early:
        (head_start := HeadStart(rest.algorithm, learner, step)).add(list(ahead.values()))
        before_the_rest()
    batch = [ahead.get(id(each)) or to_group(each, config.temperature) for each in groups]
    train_step(training, step, batch, False, head_start)
    return rest.metrics


@torch.no_grad()
def sampled_group(model, rng, scores, temperature=1.0, noise=0.0):
    """With noise, the sampler's log-probs are far enough from the model's for some tokens to be clipped."""
    prompt = SYSTEM_PROMPT + rng.choices(range(250), k=rng.randint(1, 9))
    answers = [rng.choices(range(7, 10), k=rng.randint(1, MAX_NEW_TOKENS)) for _ in scores]
    logprobs = [plain_logprobs(model, prompt, answer, temperature).tolist() for answer in answers]
    return PostedGroup(
        tokens=[prompt + answer for answer in answers],
        masks=[[-100] * len(prompt) + answer for answer in answers],
        scores=scores,
        inference_logprobs=[
            [1.0] * len(prompt) + [min(each - rng.uniform(-noise, noise), 0) for each in row] for row in logprobs
        ],
        generation_params={"temperature": temperature, "max_tokens": MAX_NEW_TOKENS},
        weight_version=VERSION,
    )


def step_groups(model, noise=0.5, seed=0):
    rng = random.Random(seed)
    kinds = [([0.0, 1.0, 1.0, 0.3], 1.0), ([2.0, -1.0, 0.0, 0.0], 0.6), ([0.7] * 4, 1.0)]
    return [sampled_group(model, rng, scores, temperature, noise) for scores, temperature in kinds]


def our_pass(module, groups, max_tokens=10_000, version=VERSION, **flags):
    """The learner's passes, without the optimizer that would take the gradient out of the model."""
    no_optimizer = SimpleNamespace(zero_grad=lambda: None, clip_gradient=lambda *_: 1.0)
    with patch("grpo_trainer.trainer.learner.Optimizer", return_value=no_optimizer):
        learner = learner_of(module, micro_batch_tokens=max_tokens, **flags)
    learner.model.version = version
    return learner.forward_backward(*samples_of(groups, learner._options, learner), 1)


def gradient(model):
    flat = torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])
    model.zero_grad()
    return flat


def distance(ours, expected):
    return float((ours - expected).norm() / expected.norm())


def weights(model):
    return torch.cat([each.detach().float().flatten() for each in model.parameters()])


def saved_bytes(scorer, pack):
    """What the forward pass keeps for the backward pass, the weights aside."""
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor), scorer.scoring(pack):
        own = {each.untyped_storage().data_ptr() for each in scorer.model.parameters()}
        return sum(storage.nbytes() for address, storage in kept.items() if address not in own)
