#!/usr/bin/env bash
# The job group's layout under Slurm. UNTRIED: it has never been submitted.
# From the checkout, on a disk that the nodes share, and with this package on PATH: sbatch scripts/slurm.sh
#SBATCH --nodes=4 --gpus-per-node=8 --exclusive --requeue
set -euo pipefail
: "${MODEL:=Qwen/Qwen2.5-14B-Instruct}" "${ENGINE:=vllm}" "${SERVER_NODES:=2}" "${GPUS:=8}"
: "${DATA:=openai/gsm8k:main}" "${EPOCHS:=1}" "${BATCH_SIZE:=32}" "${RUN:=runs/slurm-$SLURM_JOB_ID}"
source scripts/cluster.sh
GRPO_TOKEN=$(openssl rand -hex 32) && export GRPO_TOKEN TORCH_ELASTIC_SHUTDOWN_TIMEOUT=600

mapfile -t nodes < <(scontrol show hostnames)
servers=("${nodes[@]:0:SERVER_NODES}") trainers=("${nodes[@]:SERVER_NODES}")
mapfile -t urls < <(printf 'http://%s:9001\n' "${servers[@]}")
on() { (IFS=, && srun --overlap --ntasks-per-node 1 --nodes "$1" --nodelist "${*:2:$1}" "${@:$1+2}"); }
trap 'kill $(jobs -pr) 2>/dev/null; wait' EXIT

# This script runs on the first node, and so do the small services. Only the API has to be reached from the others.
on "${#servers[@]}" "${servers[@]}" grpo-serve --host 0.0.0.0 --model "$MODEL" --engine "$ENGINE" --tensor-parallel-size "$GPUS" &
grpo-router --vllm-urls "${urls[@]}" &
grpo-data --data "$DATA" --env gsm8k --state-dir "$RUN/data" &
grpo-reward --reward gsm8k &
grpo-api --host 0.0.0.0 --replay-fraction 0.25 --state-dir "${TMPDIR:-/tmp}/grpo-queue-$SLURM_JOB_ID" &
grpo-env --data http://127.0.0.1:8001 --reward http://127.0.0.1:8002 --vllm-port 9000 --max-new-tokens 512 &

steps=$(steps_for http://127.0.0.1:8001 "$EPOCHS" "$BATCH_SIZE")
on "${#trainers[@]}" "${trainers[@]}" torchrun --nnodes "${#trainers[@]}" --nproc-per-node "$GPUS" \
    --rdzv-backend c10d --rdzv-endpoint "${trainers[0]}:29500" --rdzv-id "$SLURM_JOB_ID" --no-python \
    grpo-train --model "$MODEL" --weight-bridge-mode shared_vllm --use-shared-memory --vllm-urls "${urls[@]}" \
    --atropos-url "http://${nodes[0]}:8000" --training-steps "$steps" --batch-size 8 \
    --gradient-accumulation-steps "$BATCH_SIZE" --lr 1e-6 --save-path "$RUN/trainer" --resume
