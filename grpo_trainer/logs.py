"""The form of every role's log."""

import logging


def log_to_stderr(command: str) -> None:
    def label(record: logging.LogRecord) -> bool:
        record.label = "warning: " if record.levelno >= logging.WARNING else ""
        return True

    handler = logging.StreamHandler()
    handler.addFilter(label)
    handler.setFormatter(logging.Formatter(f"%(asctime)s {command}: %(label)s%(message)s", "%H:%M:%S"))
    for package in ("grpo_trainer", "vllm_patching"):
        logger = logging.getLogger(package)
        logger.handlers = [handler]
        logger.setLevel(logging.INFO)
        logger.propagate = False
