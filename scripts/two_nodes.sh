#!/usr/bin/env bash
# A 14B model on two nodes of 8 GPUs: eight servers on one, and eight ranks of 55 GB on the other. See multi_node.sh.
export MODEL=${MODEL:-Qwen/Qwen2.5-14B-Instruct} TENSOR_PARALLEL=${TENSOR_PARALLEL:-1}
exec "$(dirname "$0")/multi_node.sh" "$@"
