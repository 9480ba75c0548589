"""With this folder on PYTHONPATH, a server's last worker has the fault that the file GRPO_TEST_FAULT names.

With GRPO_TEST_MEMORY_TOKENS, a trainer's rank runs out of memory in every larger pass from step 3 on.
With GRPO_TEST_HOLD, a trainer stops before each call to the route that `hold` in that folder names.
"""

import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from time import sleep


def faulty(tensors):
    switch = Path(os.environ["GRPO_TEST_FAULT"])
    for count, (name, tensor) in enumerate(tensors):
        fault = switch.read_text() if count == 5 and switch.exists() else None
        if fault == "error":
            raise OSError("the test's own fault")
        if fault == "die":
            os.kill(os.getpid(), 9)
        while fault == "stall" and switch.exists():
            sleep(0.05)
        if fault != "skip":
            yield name, tensor


def withhold_from_vllms_loader(model):
    """Under "withhold NAME", the tensor of the model's files whose key ends so never reaches the loader."""
    switch, load = Path(os.environ["GRPO_TEST_FAULT"]), model.load_weights

    def load_weights(tensors):
        fault, _, withheld = (switch.read_text() if switch.exists() else "").partition(" ")
        return load((key, each) for key, each in tensors if not (fault == "withhold" and key.endswith(withheld)))

    model.load_weights = load_weights


def is_faulty(rank):
    return rank == int(os.environ.get("GRPO_TEST_FAULTY_RANK", "0"))


def break_receiver(module):
    if "GRPO_TEST_FAULT" not in os.environ:
        return
    construct = module.Receiver.__init__

    def with_fault(receiver, model):
        if is_faulty(model.rank):
            load = model.load
            model.load = lambda tensors: load(faulty(tensors))
            if hasattr(model._model, "load_weights"):
                withhold_from_vllms_loader(model._model)
        construct(receiver, model)

    module.Receiver.__init__ = with_fault


def break_embedded_engine(module):
    """A step fails under "bad step". Under "lost device", so does every wait for the device, as on a broken GPU."""
    if "GRPO_TEST_FAULT" not in os.environ:
        return
    switch = Path(os.environ["GRPO_TEST_FAULT"])

    def failing(function, *faults):
        def call(*arguments):
            if switch.exists() and switch.read_text() in faults:
                raise RuntimeError("the test's own fault")
            return function(*arguments)

        return call

    module.Scheduler.step = failing(module.Scheduler.step, "bad step", "lost device")
    module.synchronize = failing(module.synchronize, "lost device")


def starve_learner(module):
    if "GRPO_TEST_MEMORY_TOKENS" not in os.environ:
        return
    original = module.Learner._gradient

    def refuse(_module, inputs):
        if module.torch.is_grad_enabled() and inputs[0].shape[1] > int(os.environ["GRPO_TEST_MEMORY_TOKENS"]):
            raise module.torch.OutOfMemoryError("CUDA out of memory.")

    def _gradient(learner, samples, loss, step, version):
        if step == 3 and is_faulty(learner.model.ranks.rank):
            *_, last = (each for name, each in learner.model.module.named_modules() if name.endswith(".mlp"))
            last.register_forward_pre_hook(refuse)
        return original(learner, samples, loss, step, version)

    module.Learner._gradient = _gradient


def hold_calls(module):
    if "GRPO_TEST_HOLD" not in os.environ:
        return
    folder, call = Path(os.environ["GRPO_TEST_HOLD"]), module.Client.call

    def held_call(client, method, path, *arguments, **options):
        if (folder / "hold").read_text() == path:
            (folder / "held").touch()
            while (folder / "held").exists():
                sleep(0.05)
        return call(client, method, path, *arguments, **options)

    module.Client.call = held_call


PATCHES = {
    "grpo_trainer.bridge.server.receiver": break_receiver,
    "grpo_trainer.engines.embedded.engine": break_embedded_engine,
    "grpo_trainer.trainer.learner": starve_learner,
    "grpo_trainer.net.client": hold_calls,
}


class PatchOnImport:
    @staticmethod
    def find_spec(name, path, target=None):
        if name not in PATCHES:
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def exec_module(module):
            execute(module)
            PATCHES[name](module)

        spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, PatchOnImport)
