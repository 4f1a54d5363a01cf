#!/usr/bin/env bash
# Builds the wheel, installs it outside the checkout, and serves from it on two ranks.
# It borrows the dependencies that launch.sh installs. Run on a fresh clone, before the tests' own
# packages join them, it shows that the declared ones are enough.
set -euo pipefail
cd "$(dirname "$(realpath "$0")")/.."
./launch.sh --version
python=$PWD/.venv/bin/python
site='import sysconfig; print(sysconfig.get_path("purelib"))'
work=$(mktemp -d)
server=
trap 'kill $server 2>/dev/null || true; tail -n 20 "$work/log"; rm -rf "$work"' EXIT
touch "$work/log"

# From a copy, since setuptools would pack whatever an earlier build has left in build/.
mkdir "$work/source"
git ls-files --cached --others --exclude-standard | tar -cT - | tar -xC "$work/source"
cd "$work"
(cd source && find llama_serve -type f | sort) >wanted
"$python" -m pip wheel --quiet --no-deps ./source
rm -r source

echo "The wheel must hold all of llama_serve/, and nothing else"
"$python" -c 'import sys, zipfile; print(*zipfile.ZipFile(sys.argv[1]).namelist(), sep="\n")' ./*.whl |
  grep -v '\.dist-info/' | sort | diff wanted -

# A folder that a .pth file names has its own .pth files ignored, so the checkout is out of reach.
"$python" -m venv --without-pip venv
"$python" -m pip --python venv/bin/python install --quiet --no-deps ./*.whl
"$python" -c "$site" >"$(venv/bin/python -c "$site")/dependencies.pth"
venv/bin/python -c 'import llama_serve; print(llama_serve.__file__)' | grep -F "$work/venv/"

key=$(venv/bin/llama-serve keys add smoke --database keys.db)
venv/bin/llama-serve --model HuggingFaceTB/SmolLM2-135M-Instruct --ranks 2 --backend cpu \
  --database keys.db --port 0 2>log &
server=$!
until url=$(grep -oP 'serving at \K\S+' log); do
  kill -0 $server && ((SECONDS < 1800)) || exit 1
  sleep 1
done
ask() { curl --silent --show-error --fail --retry 3 --max-time 60 "$url$1" "${@:2}"; }
ask / -o /dev/null
ask /page/main.js -o /dev/null
ask /completion -H "Authorization: Bearer $key" \
  -d '{"prompt": "[INST] What is the capital of France? [/INST]", "temperature": 0}' | grep -o Paris
kill $server
wait $server
