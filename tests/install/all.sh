#!/usr/bin/env bash
# Every other way of installing the last commit, each outside the checkout. It builds up to seven times.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
git clone --quiet "$root" "$work/source"
cd "$work"
awk '/^```python/ { inside = 1; next } /^```/ { inside = 0 } inside' source/docs/converting.md >example.py

# Runs that page's examples in a new environment that holds only this package and PyTorch.
try() {
  echo "== $1 with $2"
  [ -d "$2" ] || tools/bin/pip install --quiet --no-compile --target "$2" "$2"
  python3 -m venv --clear environment
  environment/bin/pip install --quiet "$1"
  PYTHONPATH="$work/$2" environment/bin/python example.py
}

python3 -m venv tools
tools/bin/pip install --quiet build
tools/bin/python -m build --outdir dist source >/dev/null
contents=$(python3 -m zipfile --list dist/*.whl)
grep -q _native.pyi <<<"$contents"
if grep -E 'lib[gi]?omp|hwy|libseqfuse_cuda' <<<"$contents"; then exit 1; fi

try dist/*.whl torch==2.10.0
try dist/*.whl torch
try dist/*.tar.gz torch
source/tests/install/wheel.sh "$work/source" "$work/wheelhouse"
try wheelhouse/*.whl torch
source/tests/install/from_git.sh "$work/source"

echo "== add_subdirectory"
cmake -S source/tests/install -B outside -DSEQFUSE_SOURCE="$work/source" >/dev/null
cmake --build outside --parallel "$(nproc)" >/dev/null
outside/char_lstm source/LICENSE 1 | grep -a 'bits a character'
