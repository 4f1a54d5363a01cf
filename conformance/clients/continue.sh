#!/usr/bin/env bash
# Stream from a running server through Continue's own code, installed from npm into a scratch folder.
# usage: continue.sh [URL]    It needs Node.js 20, and a model that knows the capital of France.
set -euo pipefail
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cp "$(dirname "$0")/continue.mjs" "$folder"
cd "$folder"
npm install --silent --ignore-scripts @continuedev/fetch@1.9.0 @continuedev/openai-adapters@1.37.0
node continue.mjs "${1:-http://127.0.0.1:8080}"
