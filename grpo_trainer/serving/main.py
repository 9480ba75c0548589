"""grpo-serve: checks what can be checked in a moment, then starts an engine."""

import importlib
import logging
import os

from grpo_trainer.config.engines import ENGINES, choose_engine
from grpo_trainer.config.roles import ServeConfig
from grpo_trainer.importing import heavy_imports
from grpo_trainer.models.files import require_model
from grpo_trainer.net.ports import listen

log = logging.getLogger(__name__)


def main(config: ServeConfig) -> None:
    engine = choose_engine(config)
    listen(config.host, config.port).close()
    require_model(config.model_name)
    log.info("starting the %s engine for %s on port %d", engine, config.model_name, config.port)
    if config.vllm_gpu is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = config.vllm_gpu
    with heavy_imports():
        module = importlib.import_module(ENGINES[engine].module)
    module.serve(config)
