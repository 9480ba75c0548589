#!/usr/bin/env bash
# Servers on some nodes, and the trainer on others, with 8 GPUs each. Every node needs the same GRPO_TOKEN, and
# the trainer's nodes one disk for SAVE_PATH. The default model needs 24 GPUs of 80 GB, with 2 trainer nodes.
# By the memory plan, each trainer rank takes 54 GB, and the checkpoints up to 1,835 GB of disk.
# Set any variable below, or DTYPE on the servers' nodes, or those of task.sh, such as DATA and REWARD, on trainer node 0.
#
#   on each of SERVER_HOSTS:     scripts/multi_node.sh serve [flags of grpo-serve]
#   on TRAINER_HOSTS, from 0:    scripts/multi_node.sh train NUMBER [flags of grpo-train, grpo-env and grpo-api]
set -euo pipefail
: "${SERVER_HOSTS:?list the hosts that serve}" "${TRAINER_HOSTS:?list the hosts that train}"
: "${GPUS:=8}" "${TENSOR_PARALLEL:=2}" "${SERVERS_A_NODE:=$((GPUS / TENSOR_PARALLEL))}" "${SERVER_SHARE:=0.85}"
: "${MODEL:=Qwen/Qwen2.5-32B-Instruct}" "${STEPS:=100}" "${MAX_LEN:=4096}" "${MAX_NEW_TOKENS:=1024}"
: "${SAVE_PATH:=runs/$(basename "$MODEL")}"
source "$(dirname "$0")/roles.sh"
read -ra trainers <<<"$TRAINER_HOSTS"

case ${1-} in
serve)
    for ((number = 0; number < SERVERS_A_NODE; number++)); do
        start "serve-$(hostname)-$number" --host 0.0.0.0 --port $((VLLM_PORT + number)) --model "$MODEL" --engine "$ENGINE" \
            --vllm-gpu "$(seq -s , $((number * TENSOR_PARALLEL)) $(((number + 1) * TENSOR_PARALLEL - 1)))" \
            --tensor-parallel-size "$TENSOR_PARALLEL" --max-model-len "$MAX_LEN" --gpu-memory-utilization "$SERVER_SHARE" \
            ${DTYPE:+--dtype "$DTYPE"} "${@:2}"
    done
    wait
    echo "Every server has ended; their logs are in $SAVE_PATH/logs." >&2 && exit 1
    ;;
train)
    sort_arguments "${@:3}"
    PEERS=(--atropos-url "http://127.0.0.1:$API_PORT" --vllm-urls)
    for host in $SERVER_HOSTS; do
        mapfile -t -O ${#PEERS[@]} PEERS < <(seq -f "http://$host:%g" "$VLLM_PORT" $((VLLM_PORT + SERVERS_A_NODE - 1)))
    done
    if [ "${2:?give the number of this node}" = 0 ]; then # Only rank 0 talks to the other roles.
        start_healthy api "$API_PORT" "${API_FLAGS[@]}"
        start env "${PEERS[@]}" --max-new-tokens "$MAX_NEW_TOKENS" "${ENV_FLAGS[@]}"
    fi
    export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=600 # Else torchrun gives a stopped trainer 30 seconds to save, as torch 2.11 always does.
    LAUNCHER=(torchrun --nnodes "${#trainers[@]}" --node-rank "$2" --nproc-per-node "$GPUS" --master-addr "${trainers[0]}" --no-python)
    train --model "$MODEL" --weight-bridge-mode shared_vllm --training-steps "$STEPS" --seq-len "$MAX_LEN" \
        --batch-size 1 --gradient-accumulation-steps 512 --gradient-checkpointing --lr 1e-6 --resume \
        "${SERVE_FLAGS[@]}" "${TRAIN_FLAGS[@]}" # It says which of these belong on the servers' nodes.
    ;;
*) echo "Give serve, or train and the number of this node." >&2 && exit 2 ;;
esac
