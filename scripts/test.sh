#!/usr/bin/env bash
# Installs the checkout into .venv, building the native host, and runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
[ -d .venv ] || python3 -m venv .venv
.venv/bin/pip install --quiet --editable ".[test]"
exec .venv/bin/pytest --numprocesses auto --dist worksteal "$@"
