#!/usr/bin/env bash
# A 14B model held once, over 2 GPUs of 80 GB: a trainer's rank sits beside each of vLLM's workers, and needs 21 GB.
# The optimizer's state does not fit beside them, and takes 237 GB of the host's memory. Under LoRA there is next to none.
# Set any variable below, or DTYPE, or those of task.sh, such as DATA and REWARD.
# Arguments go to grpo-run.
set -euo pipefail
: "${MODEL:=Qwen/Qwen2.5-14B-Instruct}" "${STEPS:=100}" "${MAX_LEN:=4096}" "${MAX_NEW_TOKENS:=1024}"
: "${SERVER_SHARE:=0.6}" "${SAVE_PATH:=runs/single_copy_14b}"
[ -n "${DATA-}" ] || : "${ENVIRONMENT:=gsm8k}"
source "$(dirname "$0")/task.sh"
choose_task "$@"

exec grpo-run --model "$MODEL" --engine vllm ${DTYPE:+--dtype "$DTYPE"} "${TASK_FLAGS[@]}" --save-path "$SAVE_PATH" \
    --weight-bridge-mode shared_vllm --single-copy --tensor-parallel-size 2 --gpu-memory-utilization "$SERVER_SHARE" \
    --max-model-len "$MAX_LEN" --seq-len "$MAX_LEN" --max-new-tokens "$MAX_NEW_TOKENS" --training-steps "$STEPS" \
    --batch-size 1 --gradient-accumulation-steps 128 --gradient-checkpointing --offload-optimizer --lr 1e-6 "$@"
