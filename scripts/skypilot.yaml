# GRPO as a SkyPilot job group. IT HAS NOT RUN ON KUBERNETES; docs/clusters.md says what has. From the checkout:
#
#   export GRPO_TOKEN=$(openssl rand -hex 32)
#   sky jobs launch scripts/skypilot.yaml --secret GRPO_TOKEN --env MODEL=Qwen/Qwen2.5-1.5B-Instruct
#
# It needs a ReadWriteMany volume called grpo-runs. To scale a task, change its num_nodes, and nothing else.
# It asks for 4 GPUs of 80 GB. For your own task, set DATA, ENVIRONMENT=dataset and REWARD.
# By the memory plan, each trainer rank takes 32 GB, and the checkpoints up to 28 GB of disk.
name: grpo
execution: parallel
primary_tasks: [trainer]
termination_delay: 30s

---
name: data
resources: {infra: kubernetes, cpus: 2+, job_recovery: {max_restarts_on_errors: 5}}
workdir: .
volumes: {/runs: grpo-runs}
secrets: {GRPO_TOKEN: null}
envs: {DATA: "openai/gsm8k:main", ENVIRONMENT: gsm8k, RUN: /runs/grpo}
setup: PATH=$PATH:~/.local/bin && uv venv --allow-existing --python 3.12 ~/grpo && uv pip install --python ~/grpo .
run: |
  export PATH=~/grpo/bin:$PATH
  exec grpo-data --host 0.0.0.0 --port 8001 --data "$DATA" --env "$ENVIRONMENT" --state-dir "$RUN/data"

---
name: rollout
num_nodes: 2
resources: {infra: kubernetes, accelerators: "H100:1", job_recovery: {max_restarts_on_errors: 5}}
workdir: .
secrets: {GRPO_TOKEN: null}
envs: {MODEL: Qwen/Qwen2.5-0.5B-Instruct, ENGINE: vllm, MAX_LEN: 2048, DTYPE: auto, SERVER_SHARE: 0.85} # ENGINE may be sglang.
setup: PATH=$PATH:~/.local/bin && uv venv --allow-existing --python 3.12 ~/grpo && uv pip install --python ~/grpo ".[$ENGINE]"
run: |
  export PATH=~/grpo/bin:$PATH
  trap 'kill $(jobs -pr) 2>/dev/null; wait' EXIT
  grpo-serve --host 0.0.0.0 --port 9001 --model "$MODEL" --engine "$ENGINE" --max-model-len "$MAX_LEN" \
    --dtype "$DTYPE" --gpu-memory-utilization "$SERVER_SHARE" \
    --tensor-parallel-size $((SKYPILOT_NUM_GPUS_PER_NODE > 1 ? SKYPILOT_NUM_GPUS_PER_NODE : 1)) &
  if [ "$SKYPILOT_NODE_RANK" = 0 ]; then
    grpo-router --host 0.0.0.0 --port 9000 \
      --vllm-urls $(seq -f "http://rollout-%g.$SKYPILOT_JOBGROUP_NAME:9001" 0 $((SKYPILOT_NUM_NODES - 1))) &
  fi
  wait -n

---
name: reward
resources: {infra: kubernetes, cpus: 4+, job_recovery: {max_restarts_on_errors: 5}}
workdir: .
secrets: {GRPO_TOKEN: null}
envs: {REWARD: gsm8k}
setup: PATH=$PATH:~/.local/bin && uv venv --allow-existing --python 3.12 ~/grpo && uv pip install --python ~/grpo .
run: |
  export PATH=~/grpo/bin:$PATH
  source scripts/task.sh
  exec grpo-reward --host 0.0.0.0 --port 8002 --reward "${GRADERS[@]}"

---
name: api
resources: {infra: kubernetes, cpus: 2+, job_recovery: {max_restarts_on_errors: 5}}
workdir: .
volumes: {/runs: grpo-runs}
secrets: {GRPO_TOKEN: null}
envs: {REPLAY_FRACTION: 0.25, RUN: /runs/grpo}
setup: PATH=$PATH:~/.local/bin && uv venv --allow-existing --python 3.12 ~/grpo && uv pip install --python ~/grpo .
run: |
  export PATH=~/grpo/bin:$PATH
  exec grpo-api --host 0.0.0.0 --port 8000 --replay-fraction "$REPLAY_FRACTION" --state-dir "$RUN/queue"

---
name: environment
num_nodes: 2
resources: {infra: kubernetes, cpus: 2+, job_recovery: {max_restarts_on_errors: 5}}
workdir: .
secrets: {GRPO_TOKEN: null}
envs: {GROUP_SIZE: 8, MAX_NEW_TOKENS: 512, EVAL_LIMIT: 200}
setup: PATH=$PATH:~/.local/bin && uv venv --allow-existing --python 3.12 ~/grpo && uv pip install --python ~/grpo .
run: |
  set -eo pipefail
  export PATH=~/grpo/bin:$PATH
  source scripts/cluster.sh
  at() { echo "http://$1-0.$SKYPILOT_JOBGROUP_NAME:$2"; }
  wait_healthy "$(at data 8001)" "$(at reward 8002)" "$(at api 8000)"
  # Every replica would answer the same held-out prompts, so only the first does, and it registers first.
  until [ "$SKYPILOT_NODE_RANK" = 0 ] || [[ $(ask "$(at api 8000)/status") = *'"environments":["'* ]]; do sleep 1; done
  [ "$SKYPILOT_NODE_RANK" = 0 ] || EVAL_LIMIT=0
  exec grpo-env --data "$(at data 8001)" --reward "$(at reward 8002)" --atropos-url "$(at api 8000)" \
    --vllm-urls "$(at rollout 9000)" --group-size "$GROUP_SIZE" --max-new-tokens "$MAX_NEW_TOKENS" \
    ${EVAL_LIMIT:+--eval-limit "$EVAL_LIMIT"}

---
name: trainer
num_nodes: 2
resources: {infra: kubernetes, accelerators: "H100:1", job_recovery: {max_restarts_on_errors: 5}}
workdir: .
volumes: {/runs: grpo-runs}
secrets: {GRPO_TOKEN: null}
envs:
  MODEL: Qwen/Qwen2.5-0.5B-Instruct
  ENGINE: vllm # Installed here too, so that both sides have the same torch and NCCL.
  RUN: /runs/grpo
  EPOCHS: 1
  BATCH_SIZE: 32 # Prompts a step.
  GROUP_SIZE: 8
  MAX_LEN: 2048
  LR: "1e-6"
setup: PATH=$PATH:~/.local/bin && uv venv --allow-existing --python 3.12 ~/grpo && uv pip install --python ~/grpo ".[$ENGINE]"
run: |
  set -eo pipefail
  export PATH=~/grpo/bin:$PATH
  source scripts/cluster.sh
  at() { echo "http://$1-0.$SKYPILOT_JOBGROUP_NAME:$2"; }
  wait_healthy "$(at api 8000)"
  servers=$(servers_behind "$(at rollout 9000)")
  steps=$(steps_for "$(at data 8001)" "$EPOCHS" "$BATCH_SIZE")
  export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=600 # Else torchrun gives a stopped trainer 30 seconds to save, as torch 2.11 always does.
  # With --resume, the same command goes on after a preemption.
  exec torchrun --nnodes "$SKYPILOT_NUM_NODES" --node-rank "$SKYPILOT_NODE_RANK" \
    --nproc-per-node $((SKYPILOT_NUM_GPUS_PER_NODE > 1 ? SKYPILOT_NUM_GPUS_PER_NODE : 1)) \
    --master-addr "trainer-0.$SKYPILOT_JOBGROUP_NAME" --master-port 29500 --no-python \
    grpo-train --model "$MODEL" --weight-bridge-mode shared_vllm --use-shared-memory --vllm-urls $servers \
    --atropos-url "$(at api 8000)" --training-steps "$steps" --batch-size "$GROUP_SIZE" \
    --gradient-accumulation-steps "$BATCH_SIZE" --seq-len "$MAX_LEN" --lr "$LR" \
    --checkpoint-interval 10 --save-path "$RUN/trainer" --resume
