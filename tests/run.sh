#!/usr/bin/env bash
# Set up .venv if needed, then lint, type-check and test. --quick leaves out the type checks and the
# slow tests. Other arguments go to pytest; -n 0 runs the tests one at a time.
set -euo pipefail
cd "$(dirname "$(realpath "$0")")/.."
source scripts/venv.sh
# The tests start hundreds of processes, which need bytecode, but only of the modules they import.
unset PYTHONDONTWRITEBYTECODE
PIP_COMPILE=0 ensure_venv tests -e '.[dev]'
export PATH=$PWD/.venv/bin:$PATH
ruff check .
ruff format --check .
pytest=(pytest -n auto --dist loadgroup --no-loadscope-reorder)
if [[ ${1:-} == --quick ]]; then
  exec "${pytest[@]}" -m "not slow" "${@:2}"
fi
lint-imports
nice -n 19 mypy & # A first run takes a minute, which it finds while tests wait.
"${pytest[@]}" "$@"
wait $! || { echo "mypy has failed; its report is above" >&2 && exit 1; }
