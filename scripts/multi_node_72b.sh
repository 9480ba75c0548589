#!/usr/bin/env bash
# A 72B model on 64 GPUs of 80 GB: two nodes with two servers each, and 6 trainer nodes. See multi_node.sh.
# By the memory plan, each trainer rank takes 53 GB, and the checkpoints up to 4,072 GB of disk.
# A server's worker holds 37 GB of weights.
export MODEL=${MODEL:-Qwen/Qwen2.5-72B-Instruct} TENSOR_PARALLEL=${TENSOR_PARALLEL:-4}
exec "$(dirname "$0")/multi_node.sh" "$@"
