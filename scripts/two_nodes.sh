#!/usr/bin/env bash
# A 14B model on 16 GPUs of 80 GB: a node of eight servers, and 1 trainer node. See multi_node.sh.
# By the memory plan, each trainer rank takes 47 GB, and the checkpoints up to 828 GB of disk.
export MODEL=${MODEL:-Qwen/Qwen2.5-14B-Instruct} TENSOR_PARALLEL=${TENSOR_PARALLEL:-1}
exec "$(dirname "$0")/multi_node.sh" "$@"
