#!/usr/bin/env bash
# The server and the trainer take turns: the server sleeps during each step. The default model needs 1 GPU of 40 GB.
# By the memory plan, the trainer's rank takes 38 GB, and the checkpoints up to 87 GB of disk.
# The trainer's state waits on the CPU while the server is awake, so the run needs 26 GB of the host's memory.
# Set any variable below, or DTYPE, or those of task.sh, such as DATA and REWARD. An argument goes to the role that takes it.
set -euo pipefail

: "${GPU=0}"
: "${SERVER_SHARE=}" # Of the GPU's memory, while awake. By default the memory plan chooses it.
: "${MODEL:=Qwen/Qwen2.5-1.5B-Instruct}" "${STEPS:=100}" "${MAX_LEN:=2048}" "${MAX_NEW_TOKENS:=256}"
source "$(dirname "$0")/roles.sh"
sort_arguments "$@"

# 1. The rollout API.
start_healthy api "$API_PORT" --state-dir "$SAVE_PATH/queue" "${API_FLAGS[@]}"

# 2. The environment. It waits for the trainer and the server.
start env "${PEERS[@]}" --max-new-tokens "$MAX_NEW_TOKENS" "${ENV_FLAGS[@]}"

# 3. The server, able to sleep.
export CUDA_VISIBLE_DEVICES=$GPU
start_healthy serve "$VLLM_PORT" --model "$MODEL" --engine "$ENGINE" --max-model-len "$MAX_LEN" \
    --enable-sleep-mode ${DTYPE:+--dtype "$DTYPE"} ${SERVER_SHARE:+--gpu-memory-utilization "$SERVER_SHARE"} "${SERVE_FLAGS[@]}"

# 4. The trainer, on the same GPU.
train --model "$MODEL" --weight-bridge-mode shared_vllm --colocate \
    --training-steps "$STEPS" --seq-len "$MAX_LEN" --lr 1e-6 "${TRAIN_FLAGS[@]}"
