#!/usr/bin/env bash
# One node with 8 GPUs of 80 GB: four servers behind a router, and a trainer of four ranks.
# By the memory plan, each trainer rank takes 45 GB, and the checkpoints up to 427 GB of disk.
# Set any variable below, or DTYPE or SERVER_SHARE, or those of task.sh, such as DATA and REWARD.
# Arguments go to grpo-run, which places the roles and prints the layout.
set -euo pipefail
: "${MODEL:=Qwen/Qwen2.5-7B-Instruct}" "${STEPS:=100}" "${MAX_LEN:=4096}" "${MAX_NEW_TOKENS:=1024}"
: "${SERVERS:=4}" "${RANKS:=4}" "${ENGINE:=auto}" "${SAVE_PATH:=runs/split_node}"
[ -n "${DATA-}" ] || : "${ENVIRONMENT:=gsm8k}"
source "$(dirname "$0")/task.sh"
choose_task "$@"

exec grpo-run --model "$MODEL" --engine "$ENGINE" ${DTYPE:+--dtype "$DTYPE"} "${TASK_FLAGS[@]}" --save-path "$SAVE_PATH" \
    --weight-bridge-mode shared_vllm --use-shared-memory --num-servers "$SERVERS" --trainer-procs "$RANKS" \
    ${SERVER_SHARE:+--gpu-memory-utilization "$SERVER_SHARE"} \
    --max-model-len "$MAX_LEN" --seq-len "$MAX_LEN" --max-new-tokens "$MAX_NEW_TOKENS" --training-steps "$STEPS" \
    --batch-size 1 --gradient-accumulation-steps 256 --gradient-checkpointing --lr 1e-6 "$@"
