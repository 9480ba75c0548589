#!/usr/bin/env bash
# A 72B model on 64 GPUs of 80 GB: two nodes with two servers each, and 6 trainer nodes with ranks of 70 GB.
# A server's worker holds 37 GB of weights. See multi_node.sh.
export MODEL=${MODEL:-Qwen/Qwen2.5-72B-Instruct} TENSOR_PARALLEL=${TENSOR_PARALLEL:-4}
exec "$(dirname "$0")/multi_node.sh" "$@"
