#!/usr/bin/env bash
# Set up .venv if needed, then serve. Flags go to llama-serve; try --help.
set -euo pipefail
root=$(dirname "$(realpath "$0")")
source "$root/scripts/venv.sh"
ensure_venv server -r requirements.txt
exec "$root/.venv/bin/python" -m llama_serve "$@"
