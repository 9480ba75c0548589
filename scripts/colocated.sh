#!/usr/bin/env bash
# The server and the trainer take turns on one GPU: the server sleeps during each step.
# Set any variable below to change it. Arguments go to grpo-train.
set -euo pipefail

: "${GPU=0}"
: "${SERVER_SHARE:=0.7}" # Of the GPU's memory, while awake. The trainer's state is on the CPU meanwhile.
: "${MODEL:=Qwen/Qwen2.5-1.5B-Instruct}" "${STEPS:=100}" "${MAX_LEN:=2048}" "${MAX_NEW_TOKENS:=256}"
source "$(dirname "$0")/roles.sh"

# 1. The rollout API.
start_healthy api "$API_PORT" --state-dir "$SAVE_PATH/queue"

# 2. The environment. It waits for the trainer and the server.
start env "${PEERS[@]}" --env "$ENVIRONMENT" --max-new-tokens "$MAX_NEW_TOKENS"

# 3. The server, able to sleep.
export CUDA_VISIBLE_DEVICES=$GPU
start_healthy serve "$VLLM_PORT" --model "$MODEL" --engine "$ENGINE" --max-model-len "$MAX_LEN" \
    --gpu-memory-utilization "$SERVER_SHARE" --enable-sleep-mode

# 4. The trainer, on the same GPU.
train --model "$MODEL" --weight-bridge-mode shared_vllm --colocate \
    --training-steps "$STEPS" --seq-len "$MAX_LEN" --lr 1e-6 "$@"
