#!/usr/bin/env bash
# Ten steps of LoRA on one small GPU. The frozen base is held once, by the server.
# Set any variable below to change it. Arguments go to grpo-train.
set -euo pipefail

: "${GPU=0}"
: "${SERVER_SHARE:=0.45}" # Of the GPU's memory. The rest is for the trainer's activations.
: "${MODEL:=Qwen/Qwen2.5-0.5B-Instruct}" "${STEPS:=10}" "${MAX_LEN:=512}" "${MAX_NEW_TOKENS:=64}" "${RANK:=16}"
source "$(dirname "$0")/roles.sh"

# 1. The rollout API.
start_healthy api "$API_PORT" --state-dir "$SAVE_PATH/queue"

# 2. The environment. It waits for the trainer and the server.
start env "${PEERS[@]}" --env "$ENVIRONMENT" --max-new-tokens "$MAX_NEW_TOKENS"

# 3. The server, with room for adapters.
export CUDA_VISIBLE_DEVICES=$GPU
start_healthy serve "$VLLM_PORT" --model "$MODEL" --engine "$ENGINE" --max-model-len "$MAX_LEN" \
    --gpu-memory-utilization "$SERVER_SHARE" --enable-lora --max-lora-rank "$RANK"

# 4. The trainer. grpo-merge makes a plain model of the adapter that it leaves.
train --model "$MODEL" --weight-bridge-mode lora_only --single-copy --lora-r "$RANK" \
    --training-steps "$STEPS" --seq-len "$MAX_LEN" --lr 5e-5 "$@"
