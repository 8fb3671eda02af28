#!/usr/bin/env bash
# floors.sh [PIP FLAGS]: builds and runs the package with the oldest CMake that CMakeLists.txt allows,
# and the oldest of each requirement in pyproject.toml. PYTHON names another interpreter.
set -euo pipefail
cd "$(dirname "$0")/../.."
work=$(mktemp -d)
trap 'rm -rf "$work" build-floors' EXIT
"${PYTHON:-python3}" -m venv "$work"
export PATH="$work/bin:$PATH"

pip install --quiet --upgrade ninja pip tomli
python - >"$work/floors.txt" <<'PYTHON'
import pathlib, re, tomli
settings = tomli.loads(pathlib.Path("pyproject.toml").read_text())
cmake = re.search(r"VERSION ([\d.]+)", pathlib.Path("CMakeLists.txt").read_text())[1]
for floor in (f"cmake>={cmake}", *settings["build-system"]["requires"], *settings["project"]["dependencies"]):
    print(floor.replace(">=", "=="))
PYTHON
cat "$work/floors.txt"
pip install --quiet --requirement "$work/floors.txt"
pip install --quiet --no-build-isolation --no-deps . -Cbuild-dir=build-floors "$@"
python tests/install/smoke.py
echo "It builds and runs at the floors."
