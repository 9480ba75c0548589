#!/usr/bin/env bash
# A 14B model served on GPUs 0-1, and trained on six more of 80 GB. Each update is broadcast over NCCL.
# Set any variable below to change it. Arguments go to grpo-train.
set -euo pipefail

: "${SERVER_GPUS=0,1}" "${TENSOR_PARALLEL:=2}"
: "${TRAINER_GPUS=2,3,4,5,6,7}" # The trainer starts a rank on each, which needs 64 GB.
: "${MODEL:=Qwen/Qwen2.5-14B-Instruct}" "${STEPS:=100}" "${MAX_LEN:=2048}" "${MAX_NEW_TOKENS:=512}"
source "$(dirname "$0")/roles.sh"

# 1. The rollout API.
start_healthy api "$API_PORT" --state-dir "$SAVE_PATH/queue"

# 2. The environment. It waits for the trainer and the server.
start env "${PEERS[@]}" --env "$ENVIRONMENT" --max-new-tokens "$MAX_NEW_TOKENS"

# 3. The server. Each of its workers gets a weight-updater thread.
CUDA_VISIBLE_DEVICES=$SERVER_GPUS start_healthy serve "$VLLM_PORT" --model "$MODEL" --engine "$ENGINE" \
    --max-model-len "$MAX_LEN" --tensor-parallel-size "$TENSOR_PARALLEL" --gpu-memory-utilization 0.85

# 4. The trainer.
CUDA_VISIBLE_DEVICES=$TRAINER_GPUS train --model "$MODEL" --weight-bridge-mode shared_vllm --use-shared-memory \
    --training-steps "$STEPS" --seq-len "$MAX_LEN" --batch-size 1 --gradient-accumulation-steps 64 --lr 1e-6 \
    --gradient-checkpointing "$@"
