# NOT YET RUN: it needs a GPU. QLoRA: the server and the trainer share one base in 4 bits. The other settings are our defaults.
# It fits 1 GPU of 16 GB, or a larger one.
# By the memory plan, the trainer's rank takes 4 GB, and the checkpoints up to 3 GB of disk.
#   pip install ".[vllm-4bit]"
#   grpo-run --config configs/gsm8k_qwen_qlora.yaml
model: Qwen/Qwen2.5-7B-Instruct
env: gsm8k
weight_bridge_mode: lora_only
load_in_4bit: true
training_steps: 200
max_prompt_tokens: 512
max_new_tokens: 1024
seq_len: 1536
max_model_len: 1536
eval_interval: 50
eval_limit: 200
save_path: runs/gsm8k_qwen_qlora
