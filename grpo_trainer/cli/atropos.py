"""python -m grpo_trainer.cli.atropos FILE.py [ARGUMENT...]: runs an Atropos environment that expects transformers 4.

Its `tokenize_for_trainer` takes what `apply_chat_template` returns for a list of ids, which since version 5 is a dict.
"""

import functools
import runpy
import sys
from pathlib import Path
from typing import Any


def main(argv: list[str]) -> None:
    if not (argv and Path(argv[0]).is_file()):
        sys.exit("usage: python -m grpo_trainer.cli.atropos FILE.py [ARGUMENT...]")
    from transformers import PreTrainedTokenizerBase

    base: Any = PreTrainedTokenizerBase
    base.apply_chat_template = functools.partialmethod(base.apply_chat_template, return_dict=False)
    sys.argv, sys.path[0] = argv, str(Path(argv[0]).resolve().parent)  # As Python sets them for a script.
    runpy.run_path(argv[0], run_name="__main__")


if __name__ == "__main__":
    main(sys.argv[1:])
