#!/usr/bin/env bash
# Installs into .venv-quickstart, and teaches SmolLM2-135M-Instruct to add. Arguments go to grpo-run.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/venv.sh

install() { "$@" install --quiet -r requirements.txt; }
ensure_venv .venv-quickstart install requirements.txt pyproject.toml

exec .venv-quickstart/bin/grpo-run \
    --model-name HuggingFaceTB/SmolLM2-135M-Instruct --env arithmetic \
    --training-steps 20 --batch-size 4 --gradient-accumulation-steps 8 --group-size 8 \
    --max-new-tokens 16 --lr 2e-5 --max-staleness 0 \
    --save-path "runs/quickstart-$(date +%Y%m%d-%H%M%S)" "$@"
