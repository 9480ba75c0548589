# Sourced by the cluster jobs: questions to services that may not be up yet.

# ask URL: prints the answer, or gives up after WAIT_SECONDS. The token goes in by a pipe, as a command line is public.
ask() {
    local said=0 deadline=$((SECONDS + ${WAIT_SECONDS:-3600})) token=${GRPO_TOKEN:-$(cat "${GRPO_TOKEN_FILE:-/dev/null}")} reply
    while reply=$(printf 'Authorization: Bearer %s\n' "$token" |
        curl --silent --noproxy '*' --max-time 60 --header @- --write-out '\n%{http_code}' "$1" || true); do
        case ${reply##*$'\n'} in
        200) echo "${reply%$'\n'*}" && return ;;
        4??) echo "$1 refuses: ${reply%$'\n'*}" >&2 && return 1 ;;
        esac
        ((SECONDS < deadline)) || { echo "$1 has not come up; see that task's log." >&2 && return 1; }
        ((said++ % 60)) || echo "Waiting for $1" >&2
        sleep 0.5
    done
}

wait_healthy() {
    local url
    for url; do ask "$url/health" >/dev/null || return; done
}

# servers_behind ROUTER_URL
servers_behind() {
    ask "$1/servers" | python -c 'import json, sys; print(*json.load(sys.stdin))'
}

# steps_for DATA_URL EPOCHS PROMPTS_A_STEP
steps_for() {
    ask "$1/catalogue" | python -c "import json, sys; print(max(int(json.load(sys.stdin)['count'] * $2 / $3), 1))"
}
