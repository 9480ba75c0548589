#!/usr/bin/env bash
# A 14B model held once, over 2 GPUs of 80 GB: a trainer's rank sits beside each of vLLM's workers.
# By the memory plan, each trainer rank takes 45 GB, and the checkpoints up to 828 GB of disk.
# The optimizer's state does not fit on them, so the run needs 245 GB of the host's memory, and each update is slow:
# AdamW runs on the CPU while the server is paused. Under LoRA there is next to no state.
# Set any variable below, or DTYPE or SERVER_SHARE, or those of task.sh, such as DATA and REWARD.
# Arguments go to grpo-run.
set -euo pipefail
: "${MODEL:=Qwen/Qwen2.5-14B-Instruct}" "${STEPS:=100}" "${MAX_LEN:=4096}" "${MAX_NEW_TOKENS:=1024}"
: "${SAVE_PATH:=runs/single_copy_14b}"
[ -n "${DATA-}" ] || : "${ENVIRONMENT:=gsm8k}"
source "$(dirname "$0")/task.sh"
choose_task "$@"

exec grpo-run --model "$MODEL" --engine vllm ${DTYPE:+--dtype "$DTYPE"} "${TASK_FLAGS[@]}" --save-path "$SAVE_PATH" \
    --weight-bridge-mode shared_vllm --single-copy --tensor-parallel-size 2 ${SERVER_SHARE:+--gpu-memory-utilization "$SERVER_SHARE"} \
    --max-model-len "$MAX_LEN" --seq-len "$MAX_LEN" --max-new-tokens "$MAX_NEW_TOKENS" --training-steps "$STEPS" \
    --batch-size 1 --gradient-accumulation-steps 128 --gradient-checkpointing --offload-optimizer --lr 1e-6 "$@"
