#!/usr/bin/env bash
# A 72B model on 64 GPUs of 80 GB: two nodes with two servers each, and six nodes of ranks that need 70 GB each.
# A server's worker holds 37 GB of weights. See multi_node.sh.
export MODEL=${MODEL:-Qwen/Qwen2.5-72B-Instruct} TENSOR_PARALLEL=${TENSOR_PARALLEL:-4}
exec "$(dirname "$0")/multi_node.sh" "$@"
