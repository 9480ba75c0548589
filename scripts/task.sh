# Sourced by every recipe: turns the variables that name a user's task into flags.
#
#   DATA          A file, a folder or a hub name, as --data takes it.
#   REWARD        One grader, whose path may hold spaces; or several, with spaces between them.
#   ENVIRONMENT   As --env takes it. With DATA it is dataset by default, which poses the problems as they are.
#   EVAL_LIMIT    The most held-out problems that an evaluation answers, while the trainer waits. Empty means all.

: "${DATA=}" "${REWARD=}" "${ENVIRONMENT=}" "${EVAL_LIMIT=200}"
if [ -f "${REWARD%:*}" ] || [ -d "${REWARD#model:}" ]; then GRADERS=("$REWARD"); else read -ra GRADERS <<<"$REWARD"; fi

# choose_task ARGUMENT...: sets TASK_FLAGS. An argument replaces its variable, as the commands refuse these flags twice.
choose_task() {
    local word
    for word; do
        case ${word%%=*} in
        --env) ENVIRONMENT= ;;
        --data) DATA= ;;
        --reward) GRADERS=() ;;
        esac
    done
    TASK_FLAGS=(${ENVIRONMENT:+--env "$ENVIRONMENT"} ${DATA:+--data "$DATA"} ${GRADERS:+--reward "${GRADERS[@]}"}
        ${EVAL_LIMIT:+--eval-limit "$EVAL_LIMIT"})
}
