#!/usr/bin/env bash
# Set up .venv if needed, then lint, type-check and test. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$(realpath "$0")")/.."
source scripts/venv.sh
ensure_venv tests -e '.[dev]'
export PATH=$PWD/.venv/bin:$PATH
ruff check .
ruff format --check .
mypy
lint-imports
exec pytest "$@"
