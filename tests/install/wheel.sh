#!/usr/bin/env bash
# wheel.sh REPOSITORY DESTINATION: follows cibuildwheel's configuration on the last commit, with this
# system in the place of the container. So the wheel asks for this system's glibc, or about that.
set -euo pipefail
repository=$(realpath "$1")
destination=$(realpath "$2")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
git clone --quiet "$repository" "$work/source"
cd "$work/source"
python3 -m venv "$work/tools"
python3 -m venv "$work/environment"
"$work/tools/bin/pip" install --quiet abi3audit auditwheel patchelf tomli
export PATH="$work/tools/bin:$PATH"

# setting KEY...: a value under [tool.cibuildwheel], with its placeholders filled in.
setting() {
  python -c 'import functools, sys, tomli
value = functools.reduce(dict.get, ["tool", "cibuildwheel", *sys.argv[1:]], tomli.load(sys.stdin.buffer))
print(value.format(project=".", wheel="dist/*.whl", dest_dir="repaired"))' "$@" <pyproject.toml
}

eval "$(setting linux before-all)"
pip wheel --quiet --no-deps --wheel-dir dist "-Cwheel.py-api=$(setting config-settings wheel.py-api)" .
eval "$(setting linux repair-wheel-command)"
abi3audit --strict repaired/*-abi3-*manylinux*.whl
"$work/environment/bin/pip" install --quiet repaired/*.whl
PATH="$work/environment/bin:$PATH" bash -c "$(setting test-command)"
mkdir -p "$destination"
cp repaired/*.whl "$destination"
