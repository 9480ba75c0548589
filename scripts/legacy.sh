#!/usr/bin/env bash
# The trainer saves its weights every few steps, and restarts a server of its own on them.
# Set any variable below to change it. Arguments go to grpo-train.
set -euo pipefail

: "${SERVER_GPUS=0}" "${TRAINER_GPUS=1}"
: "${SERVER_SHARE:=0.85}" # Of its GPU's memory. Lower it to about 0.2 if the two are on one GPU.
: "${RESTART_INTERVAL:=5}"
: "${MODEL:=Qwen/Qwen2.5-1.5B-Instruct}" "${STEPS:=100}" "${MAX_LEN:=2048}" "${MAX_NEW_TOKENS:=256}"
source "$(dirname "$0")/roles.sh"

# 1. The rollout API.
start_healthy api "$API_PORT" --state-dir "$SAVE_PATH/queue"

# 2. The environment. It waits for the trainer and the server.
start env "${PEERS[@]}" --env "$ENVIRONMENT" --max-new-tokens "$MAX_NEW_TOKENS"

# 3. The trainer, which starts the server.
CUDA_VISIBLE_DEVICES=$TRAINER_GPUS train --model "$MODEL" --weight-bridge-mode none \
    --vllm-restart-interval "$RESTART_INTERVAL" --engine "$ENGINE" ${SERVER_GPUS:+--vllm-gpu "$SERVER_GPUS"} \
    --gpu-memory-utilization "$SERVER_SHARE" --max-model-len "$MAX_LEN" \
    --training-steps "$STEPS" --seq-len "$MAX_LEN" --lr 1e-6 "$@"
