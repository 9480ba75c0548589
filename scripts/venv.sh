# Sourced by the other scripts, from the root of the checkout.

# ensure_venv FOLDER INSTALL_FUNCTION FILE...: builds the environment, unless the files are as they were last time.
ensure_venv() {
    local venv=$1 install=$2 stamp
    shift 2
    stamp=$( (pwd; cat "$@") | sha256sum)
    [ "$(cat "$venv/.installed" 2>/dev/null)" = "$stamp" ] && return
    [ -x "$venv/bin/pip" ] || "$(find_python)" -m venv "$venv"
    echo "Installing into $venv; the first time takes a few minutes." >&2
    "$install" "$venv/bin/python" -m pip --disable-pip-version-check
    echo "$stamp" >"$venv/.installed"
}

# install_torchvision PYTHON PIP...: vLLM imports it for a model with a vision tower. It lies apart, as transformers would
# import it in every process. Its C operators do not load beside a CPU torch, and only their registration needs them.
install_torchvision() {
    local folder
    folder=$(dirname "$1")/../vision
    "$@" install --quiet --no-deps --upgrade --target "$folder" -r tests/requirements/torchvision.txt
    : >"$folder/torchvision/_meta_registrations.py"
}

find_python() {
    local python
    for python in ${PYTHON:-python3 python3.12 python3.11}; do
        if "$python" -c 'import sys; sys.exit(sys.version_info[:2] not in [(3, 11), (3, 12)])' 2>/dev/null; then
            echo "$python"
            return
        fi
    done
    echo "Python 3.11 or 3.12 is needed; install one, or name it in PYTHON." >&2
    echo false
}
