#!/usr/bin/env bash
# The job group's layout under Slurm. UNTRIED: it has never been submitted.
# From the checkout, on a disk that the nodes share, and with this package on PATH: sbatch scripts/slurm.sh
# The default model needs 32 GPUs of 80 GB.
# By the memory plan, each trainer rank takes 40 GB, and the checkpoints up to 828 GB of disk.
# Set any variable below, or DTYPE or EVAL_LIMIT. For your own task, set DATA, ENVIRONMENT=dataset and REWARD.
# Arguments go to grpo-train.
#SBATCH --nodes=4 --gpus-per-node=8 --exclusive --requeue
# --exclusive gives every CPU but not all memory, through which a resume reads the optimizer's state.
#SBATCH --mem=0
# At the time limit Slurm allows only 30 seconds, so the trainer is stopped ten minutes before it, and saves.
#SBATCH --signal=TERM@600
set -euo pipefail
: "${MODEL:=Qwen/Qwen2.5-14B-Instruct}" "${ENGINE:=vllm}" "${SERVER_NODES:=2}" "${GPUS:=8}" "${SERVER_SHARE:=0.85}"
: "${EPOCHS:=1}" "${BATCH_SIZE:=32}" "${RUN:=runs/slurm-$SLURM_JOB_ID}"
: "${DATA:=openai/gsm8k:main}" "${ENVIRONMENT:=gsm8k}"
[ "$ENVIRONMENT" != gsm8k ] || : "${REWARD:=gsm8k}"
: "${REWARD:?name the graders of your task}"
source scripts/task.sh
source scripts/cluster.sh
GRPO_TOKEN=$(openssl rand -hex 32) && export GRPO_TOKEN
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=600 # Else torchrun gives a stopped trainer 30 seconds to save, as torch 2.11 always does.

mapfile -t nodes < <(scontrol show hostnames)
servers=("${nodes[@]:0:SERVER_NODES}") trainers=("${nodes[@]:SERVER_NODES}")
mapfile -t urls < <(printf 'http://%s:9001\n' "${servers[@]}")
on() { (IFS=, && srun --overlap --ntasks-per-node 1 --nodes "$1" --nodelist "${*:2:$1}" "${@:$1+2}"); }
trap 'kill $(jobs -pr) 2>/dev/null; wait' EXIT

# This script runs on the first node, and so do the small services. Only the API has to be reached from the others.
on "${#servers[@]}" "${servers[@]}" grpo-serve --host 0.0.0.0 --model "$MODEL" --engine "$ENGINE" --tensor-parallel-size "$GPUS" \
    --gpu-memory-utilization "$SERVER_SHARE" ${DTYPE:+--dtype "$DTYPE"} &
grpo-router --vllm-urls "${urls[@]}" &
grpo-data --data "$DATA" --env "$ENVIRONMENT" --state-dir "$RUN/data" &
grpo-reward --reward "${GRADERS[@]}" &
grpo-api --host 0.0.0.0 --replay-fraction 0.25 --state-dir "${TMPDIR:-/tmp}/grpo-queue-$SLURM_JOB_ID" &
grpo-env --data http://127.0.0.1:8001 --reward http://127.0.0.1:8002 --vllm-port 9000 --max-new-tokens 512 \
    ${EVAL_LIMIT:+--eval-limit "$EVAL_LIMIT"} &

steps=$(steps_for http://127.0.0.1:8001 "$EPOCHS" "$BATCH_SIZE")
# torchrun stops only its own node's ranks, so srun has to end the others when one node fails.
on "${#trainers[@]}" "${trainers[@]}" --kill-on-bad-exit=1 torchrun --nnodes "${#trainers[@]}" --nproc-per-node "$GPUS" \
    --rdzv-backend c10d --rdzv-endpoint "${trainers[0]}:29500" --rdzv-id "$SLURM_JOB_ID" --no-python \
    grpo-train --model "$MODEL" --weight-bridge-mode shared_vllm --use-shared-memory --vllm-urls "${urls[@]}" \
    --atropos-url "http://${nodes[0]}:8000" --training-steps "$steps" --batch-size 8 \
    --gradient-accumulation-steps "$BATCH_SIZE" --gradient-checkpointing --lr 1e-6 --save-path "$RUN/trainer" --resume "$@"
