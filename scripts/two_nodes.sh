#!/usr/bin/env bash
# A 14B model on 16 GPUs of 80 GB: a node of eight servers, and 1 trainer node with ranks of 55 GB.
# See multi_node.sh.
export MODEL=${MODEL:-Qwen/Qwen2.5-14B-Instruct} TENSOR_PARALLEL=${TENSOR_PARALLEL:-1}
exec "$(dirname "$0")/multi_node.sh" "$@"
