#!/usr/bin/env bash
# Ten steps of LoRA. The frozen base is held once, by the server. The default model needs 1 GPU of 8 GB.
# By the memory plan, the trainer's rank takes 4 GB, and the checkpoints up to 1 GB of disk.
# Set any variable below, or DTYPE, or those of task.sh, such as DATA and REWARD. An argument goes to the role that takes it.
set -euo pipefail

: "${GPU=0}"
: "${SERVER_SHARE=}" # Of the GPU's memory. By default the memory plan chooses it.
: "${MODEL:=Qwen/Qwen2.5-0.5B-Instruct}" "${STEPS:=10}" "${MAX_LEN:=512}" "${MAX_NEW_TOKENS:=256}"
# RANK is the older name of LORA_RANK. A torch launcher sets it too, along with WORLD_SIZE, and means a process.
if [[ ${RANK-} =~ ^[1-9][0-9]*$ && -z ${WORLD_SIZE-} ]]; then : "${LORA_RANK:=$RANK}"; fi
: "${LORA_RANK:=16}"
source "$(dirname "$0")/roles.sh"
sort_arguments "$@"

# 1. The rollout API.
start_healthy api "$API_PORT" --state-dir "$SAVE_PATH/queue" "${API_FLAGS[@]}"

# 2. The environment. It waits for the trainer and the server.
start env "${PEERS[@]}" --max-new-tokens "$MAX_NEW_TOKENS" "${ENV_FLAGS[@]}"

# 3. The server, with room for adapters.
export CUDA_VISIBLE_DEVICES=$GPU
start_healthy serve "$VLLM_PORT" --model "$MODEL" --engine "$ENGINE" --max-model-len "$MAX_LEN" \
    --enable-lora --max-lora-rank "$LORA_RANK" \
    ${DTYPE:+--dtype "$DTYPE"} ${SERVER_SHARE:+--gpu-memory-utilization "$SERVER_SHARE"} "${SERVE_FLAGS[@]}"

# 4. The trainer. grpo-merge makes a plain model of the adapter that it leaves.
train --model "$MODEL" --weight-bridge-mode lora_only --lora-r "$LORA_RANK" \
    --training-steps "$STEPS" --seq-len "$MAX_LEN" "${TRAIN_FLAGS[@]}"
