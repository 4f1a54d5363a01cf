# Sourced by launch.sh and tests/run.sh.
# `ensure_venv NAME [PIP ARGUMENTS]` makes .venv and installs into it, once per change of the
# dependency lists. NAME keeps the two callers' records apart.

ensure_venv() (
  set -euo pipefail
  cd "$(dirname "${BASH_SOURCE[0]}")/.."
  stamp=.venv/installed-$1
  shift
  # A venv holds absolute paths, so a moved checkout installs again.
  wanted=$({ pwd -P; cat requirements.txt pyproject.toml; } | cksum)
  [[ -f $stamp && $(<"$stamp") == "$wanted" ]] && exit

  exec 9<requirements.txt
  flock 9 # Two first runs at once would install over each other.
  python=${PYTHON:-python3}
  if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "llama_serve needs Python 3.11 or later; name one with PYTHON=/path/to/python" >&2
    exit 1
  fi
  echo "Installing into $PWD/.venv" >&2
  # The pip that comes with Python 3.11 takes far longer to choose versions than a current one.
  [[ -x .venv/bin/pip ]] || "$python" -m venv --upgrade-deps .venv >&2
  # torch goes first, or a package that depends on it could pull in another release.
  .venv/bin/python -m pip install "$(grep '^torch==' requirements.txt)" >&2
  .venv/bin/python -m pip install --quiet "$@" >&2
  echo "$wanted" >"$stamp"
)
