#!/usr/bin/env bash
# A 14B model on 8 GPUs of 80 GB: served on two, and trained on six. Each update is broadcast over NCCL.
# By the memory plan, each trainer rank takes 58 GB, and the checkpoints up to 828 GB of disk.
# Set any variable below, or DTYPE, or those of task.sh, such as DATA and REWARD. An argument goes to the role that takes it.
set -euo pipefail

: "${SERVER_GPUS=0,1}" "${TENSOR_PARALLEL:=2}" "${SERVER_SHARE:=0.85}"
: "${TRAINER_GPUS=2,3,4,5,6,7}" # The trainer starts a rank on each.
: "${MODEL:=Qwen/Qwen2.5-14B-Instruct}" "${STEPS:=100}" "${MAX_LEN:=2048}" "${MAX_NEW_TOKENS:=512}"
source "$(dirname "$0")/roles.sh"
sort_arguments "$@"

# 1. The rollout API.
start_healthy api "$API_PORT" --state-dir "$SAVE_PATH/queue" "${API_FLAGS[@]}"

# 2. The environment. It waits for the trainer and the server.
start env "${PEERS[@]}" --max-new-tokens "$MAX_NEW_TOKENS" "${ENV_FLAGS[@]}"

# 3. The server. Each of its workers gets a weight-updater thread.
CUDA_VISIBLE_DEVICES=$SERVER_GPUS start_healthy serve "$VLLM_PORT" --model "$MODEL" --engine "$ENGINE" \
    --max-model-len "$MAX_LEN" --tensor-parallel-size "$TENSOR_PARALLEL" --gpu-memory-utilization "$SERVER_SHARE" \
    ${DTYPE:+--dtype "$DTYPE"} "${SERVE_FLAGS[@]}"

# 4. The trainer.
CUDA_VISIBLE_DEVICES=$TRAINER_GPUS train --model "$MODEL" --weight-bridge-mode shared_vllm --use-shared-memory \
    --training-steps "$STEPS" --seq-len "$MAX_LEN" --batch-size 1 --gradient-accumulation-steps 64 --lr 1e-6 \
    --gradient-checkpointing "${TRAIN_FLAGS[@]}"
