#!/usr/bin/env bash
# Installs the checkout into .venv, building the native host, and runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
[ -x .venv/bin/pip ] || python3 -m venv .venv
# Compiling every module of torch, scipy and the rest would take longer than compiling the few that are imported.
.venv/bin/pip install --quiet --no-compile --editable ".[test]"
# Each core has a worker already, so torch and BLAS gain nothing from threads of their own.
OMP_NUM_THREADS=1 exec .venv/bin/pytest --numprocesses auto --dist worksteal "$@"
