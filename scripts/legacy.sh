#!/usr/bin/env bash
# The trainer saves its weights every few steps, and restarts a server of its own on them.
# The default model needs 2 GPUs of 40 GB.
# By the memory plan, the trainer's rank takes 38 GB, and the checkpoints up to 93 GB of disk.
# Set any variable below, or DTYPE, or those of task.sh, such as DATA and REWARD. An argument goes to the role that takes it.
set -euo pipefail

: "${SERVER_GPUS=0}" "${TRAINER_GPUS=1}"
# The server's share of its GPU's memory. Where the two are on one GPU, the memory plan chooses it by default.
[ "$SERVER_GPUS" = "$TRAINER_GPUS" ] || : "${SERVER_SHARE:=0.85}"
: "${RESTART_INTERVAL:=5}"
: "${MODEL:=Qwen/Qwen2.5-1.5B-Instruct}" "${STEPS:=100}" "${MAX_LEN:=2048}" "${MAX_NEW_TOKENS:=256}"
source "$(dirname "$0")/roles.sh"
sort_arguments "$@"

# 1. The rollout API.
start_healthy api "$API_PORT" --state-dir "$SAVE_PATH/queue" "${API_FLAGS[@]}"

# 2. The environment. It waits for the trainer and the server.
start env "${PEERS[@]}" --max-new-tokens "$MAX_NEW_TOKENS" "${ENV_FLAGS[@]}"

# 3. The trainer, which starts the server.
CUDA_VISIBLE_DEVICES=$TRAINER_GPUS train --model "$MODEL" --weight-bridge-mode none \
    --vllm-restart-interval "$RESTART_INTERVAL" --engine "$ENGINE" ${SERVER_GPUS:+--vllm-gpu "$SERVER_GPUS"} \
    ${DTYPE:+--dtype "$DTYPE"} ${SERVER_SHARE:+--gpu-memory-utilization "$SERVER_SHARE"} --max-model-len "$MAX_LEN" \
    --training-steps "$STEPS" --seq-len "$MAX_LEN" --lr 1e-6 "${SERVE_FLAGS[@]}" "${TRAIN_FLAGS[@]}"
