#!/usr/bin/env bash
# What a new user does: launch.sh, then one question. Run on a fresh clone, before the tests'
# own packages are installed, it shows that the server's dependencies are enough by themselves.
set -euo pipefail
cd "$(dirname "$(realpath "$0")")/.."
log=$(mktemp)
./launch.sh --model HuggingFaceTB/SmolLM2-135M-Instruct --ranks 2 --backend cpu --port 0 2>"$log" &
server=$!
trap 'kill $server 2>/dev/null || true; tail -n 5 "$log"; rm "$log"' EXIT
until url=$(grep -oP 'serving .* at \Khttp://[\d.]+:\d+' "$log"); do
  kill -0 $server && ((SECONDS < 1800)) || exit 1
  sleep 1
done
curl --silent --fail --retry 3 --max-time 60 "$url/completion" \
  -d '{"prompt": "[INST] What is the capital of France? [/INST]", "temperature": 0}' | grep -o Paris
kill $server
wait $server
