"""GSM8K as an environment server: grpo-env --env gsm8k, which also takes the command line of Atropos's own.

python environments/gsm8k_server.py --data FOLDER --eval-limit 200
python environments/gsm8k_server.py serve --slurm false --env.group_size 8 --openai.base_url http://127.0.0.1:9001/v1
"""

import sys

from grpo_trainer.cli.commands import env
from grpo_trainer.envs.atropos_flags import translate
from grpo_trainer.errors import UserError
from grpo_trainer.logs import log_to_stderr

if __name__ == "__main__":
    log_to_stderr(env.name)
    try:
        flags = translate(sys.argv[1:])
    except UserError as error:
        print(f"{env.name}: error: {error}", file=sys.stderr)
        sys.exit(error.EXIT_CODE)
    env(["--env", "gsm8k", *flags])
