#!/usr/bin/env bash
# Tests the project on a GPU machine. It needs no network, no vLLM and no models; docs/tested.md lists what it does need.
#   scripts/test_gpu.sh --prepare     where there is a network: gathers a few wheels into .gpu-wheels
#   scripts/test_gpu.sh [PART...]     runs all parts, or those named, and writes gpu-results/summary.md
#   scripts/test_gpu.sh --help        lists the parts
# PYTHON names the interpreter that has torch. Its own packages are left as they are.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3} wheels=.gpu-wheels venv=.venv-gpu
# What a machine that is set up for PyTorch is unlikely to have.
small_packages=(msgspec tyro typeguard docstring-parser)
export PIP_DISABLE_PIP_VERSION_CHECK=1

if [ "${1:-}" = --prepare ]; then
    rm -rf "$wheels"
    for version in 3.11 3.12; do
        for processor in x86_64 aarch64; do
            # setuptools builds the project, and the machine's own may be too old.
            "$python" -m pip download --quiet --no-deps --only-binary :all: --dest "$wheels" \
                --python-version "$version" --platform "manylinux_2_28_$processor" --platform "manylinux2014_$processor" \
                --constraint tests/requirements/locked.txt "${small_packages[@]}" setuptools
        done
    done
    echo "The wheels are in $wheels ($(du -sh "$wheels" | cut -f1)); copy that folder to the GPU machine with the checkout."
    exit
fi
[ "${1:-}" != --help ] || exec "$python" -m tests.gpu.parts --help
if [ ! -d "$wheels" ]; then
    echo "There is no $wheels; run scripts/test_gpu.sh --prepare where there is a network, and copy it here." >&2
    exit 2
fi

# --system-site-packages would miss torch where that is itself in a virtual environment, so a .pth file names its folders.
"$python" -m venv --clear --without-pip "$venv"
"$python" -c 'import site, sys; print(f"import site; list(map(site.addsitedir, {sys.path[1:]}))")' \
    >"$("$venv/bin/python" -c 'import site; print(site.getsitepackages()[0])')/machine.pth"
"$venv/bin/python" -m pip install --quiet --no-index --find-links "$wheels" --no-deps --ignore-installed \
    "${small_packages[@]}" --editable .

export HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1 PATH=$PWD/$venv/bin:$PATH
exec "$venv/bin/python" -m tests.gpu.parts "$@"
