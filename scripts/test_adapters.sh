#!/usr/bin/env bash
# Installs OpenEnv and verifiers, each into an environment of its own, and runs tests/adapters. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/venv.sh

install() { "$@" install --quiet --no-deps -r "tests/requirements/adapters/$package.txt"; }
for package in openenv verifiers; do # They need different versions of mcp.
    ensure_venv ".venv-$package" install "tests/requirements/adapters/$package.txt"
done

export GRPO_TEST_OPENENV=$PWD/.venv-openenv/bin/python GRPO_TEST_VERIFIERS=$PWD/.venv-verifiers/bin/python
exec scripts/test.sh --override-ini testpaths=tests/adapters -m slow "$@"
