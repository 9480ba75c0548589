#!/usr/bin/env bash
# Installs into .venv-quickstart, and teaches SmolLM2-135M-Instruct to add.
# It needs no GPU, and fits 1 GPU of 8 GB.
# By the memory plan, the trainer's rank takes 5 GB, and the checkpoints up to 8 GB of disk.
# Set DTYPE, or the variables of task.sh, such as DATA and REWARD. Arguments go to grpo-run.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
source "$root/scripts/venv.sh"
source "$root/scripts/task.sh"
choose_task "$@"

install() { "$@" install --quiet -r requirements.txt; }
# In a subshell, so that the paths of a user's data and reward stay relative to where the user is.
(cd "$root"; ensure_venv .venv-quickstart install requirements.txt pyproject.toml)

exec "$root/.venv-quickstart/bin/grpo-run" \
    --model-name HuggingFaceTB/SmolLM2-135M-Instruct ${DTYPE:+--dtype "$DTYPE"} "${TASK_FLAGS[@]}" \
    --training-steps 8 --seed 0 --batch-size 4 --gradient-accumulation-steps 8 --group-size 8 \
    --max-new-tokens 16 --lr 2e-5 --max-staleness 0 \
    --save-path "$root/runs/quickstart-$(date +%Y%m%d-%H%M%S)" "$@"
