"""With this folder on PYTHONPATH, a server's last worker has the fault that the file GRPO_TEST_FAULT names."""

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


class PatchOnImport:
    @staticmethod
    def find_spec(name, path, target=None):
        if name != "grpo_trainer.bridge.receiver":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def exec_module(module):
            execute(module)
            construct = module.Receiver.__init__

            def with_fault(receiver, model):
                if model.rank == int(os.environ.get("GRPO_TEST_FAULTY_RANK", "0")):
                    load = model.load
                    model.load = lambda tensors: load(faulty(tensors))
                construct(receiver, model)

            module.Receiver.__init__ = with_fault

        spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, PatchOnImport)
