# Sourced by the recipes: starts roles in the background, waits on their health, and stops them at exit.

source "$(dirname "${BASH_SOURCE[0]}")/task.sh"
: "${ENGINE:=auto}" "${VLLM_PORT:=9001}" "${API_PORT:=8000}"
: "${SAVE_PATH:=runs/$(basename "$0" .sh)-$(date +%Y%m%d-%H%M%S)}"
PEERS=(--vllm-port "$VLLM_PORT" --atropos-url "http://127.0.0.1:$API_PORT")
LAUNCHER=()
declare -A PIDS=()

# sort_arguments ARGUMENT...: sets API_FLAGS, ENV_FLAGS, SERVE_FLAGS and TRAIN_FLAGS to the flags that each role takes.
# All that follows -- is for the server, which passes on to vLLM what it does not know.
sort_arguments() {
    choose_task "$@"
    API_FLAGS=() ENV_FLAGS=("${TASK_FLAGS[@]}") SERVE_FLAGS=() TRAIN_FLAGS=()
    local roles=train
    while (($#)); do
        [[ $1 = -- ]] && SERVE_FLAGS+=("${@:2}") && break
        [[ $1 = --* ]] && roles=$(roles_taking "${1%%=*}")
        [[ $roles = *api* ]] && API_FLAGS+=("$1")
        [[ $roles = *env* ]] && ENV_FLAGS+=("$1")
        [[ $roles = *serve* ]] && SERVE_FLAGS+=("$1")
        [[ $roles = *train* ]] && TRAIN_FLAGS+=("$1")
        shift
    done
    if ! [[ " ${ENV_FLAGS[*]}" =~ \ --(env|data)[\ =] ]]; then
        echo "The task is arithmetic, which only a tiny model has to learn; for another, set ENVIRONMENT=gsm8k, or DATA." >&2
    fi
}

# roles_taking FLAG. A flag that no role knows goes to the trainer, which refuses it by name.
roles_taking() {
    local name=${1//_/-}
    case ${name/#--no-/--} in
    --trust-remote-code | --images) echo env serve train ;;
    --model | --model-name | --load-in-4bit | --image-size) echo serve train ;;
    --chat-template*) echo env serve ;;
    --algorithm | --seed | --temperature | --atropos-url | --vllm-port | --vllm-urls) echo env train ;;
    --env | --data | --eval-data | --eval-fraction | --eval-limit | --prompt-column | --answer-column | --system-prompt | \
        --reward | --reward-weights | --grader-* | --group-size | --weight | --dynamic-sampling | --max-resamples | \
        --max-new-tokens | --max-prompt-tokens | --max-turns | --tools | --top-[kp] | --tool-timeout | --request-timeout | \
        --env-args | --judge-* | --prompt-selection | \
        --data-encoding | --prompt-format | --stop | \
        --agent | --agent-command | --max-agents) echo env ;;
    --engine | --dtype | --max-model-len | --tensor-parallel-size | --*gpu-memory-utilization | --vllm-gpu | \
        --served-model-name | --enable-lora | --max-lora-rank | --enable-sleep-mode) echo serve ;;
    --state-dir | --max-queued-groups | --replay-*) echo api ;;
    *) echo train ;;
    esac
}

# start ROLE FLAG...: runs grpo-ROLE, or for serve-2 grpo-serve, which logs to the run directory.
start() {
    (umask 077 && mkdir -p "$SAVE_PATH/logs")
    echo "Starting grpo-$1; it logs to $SAVE_PATH/logs/$1.log"
    "grpo-${1%%-*}" "${@:2}" >>"$SAVE_PATH/logs/$1.log" 2>&1 &
    PIDS[$1]=$!
}

# start_healthy ROLE PORT FLAG...: starts a role that listens, and waits until it is well.
start_healthy() {
    if (: <"/dev/tcp/127.0.0.1/$2") 2>/dev/null; then
        echo "Port $2 is already in use; stop what holds it, or set VLLM_PORT and API_PORT." >&2
        exit 1
    fi
    start "$1" --port "$2" "${@:3}"
    until curl --silent --fail --noproxy '*' --max-time 5 --output /dev/null "http://127.0.0.1:$2/health"; do
        require_no_failure
        sleep 0.2
    done
}

# train FLAG...: runs the trainer to its end, on this terminal.
train() {
    "${LAUNCHER[@]}" grpo-train "${PEERS[@]}" --save-path "$SAVE_PATH" "$@" &
    PIDS[train]=$!
    while kill -0 "${PIDS[train]}" 2>/dev/null; do
        require_no_failure
        sleep 0.2
    done
    local trainer=${PIDS[train]}
    unset "PIDS[train]"
    wait "$trainer"
    echo "Done; the results are in $SAVE_PATH"
}

require_no_failure() {
    local role
    for role in "${!PIDS[@]}"; do
        if [ "$role" != train ] && ! kill -0 "${PIDS[$role]}" 2>/dev/null; then
            if ! wait "${PIDS[$role]}" || [ "$role" != env ]; then # Only the environment leaves when the run is done.
                echo "grpo-$role has ended. Its last lines:" >&2
                tail -n 20 "$SAVE_PATH/logs/$role.log" >&2
                exit 1
            fi
            unset "PIDS[$role]"
        fi
    done
}

stop_roles() {
    trap '' INT TERM
    if [ -n "${PIDS[train]-}" ] && kill "${PIDS[train]}" 2>/dev/null; then wait "${PIDS[train]}" || true; fi # It saves.
    # shellcheck disable=SC2046 # Only the jobs that still run, whose ids cannot have passed to a stranger.
    kill $(jobs -pr) 2>/dev/null || true
    wait
}

command -v grpo-train >/dev/null || { echo "grpo-train is not on PATH; install this package first." >&2 && exit 1; }
command -v curl >/dev/null || { echo "The recipes need curl; install it." >&2 && exit 1; }
trap stop_roles EXIT
trap 'exit 130' INT
trap 'exit 143' TERM HUP
