#!/usr/bin/env bash
# Installs a repository's last commit with pip and no PyTorch: with no CMake, and with the system's.
set -euo pipefail
repository=$1
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

# The system's programs, so no virtual environment's CMake, and the same without the build tools.
mkdir system bare
for folder in system bare; do ln -s /usr/bin/* "$folder"; done
rm -f bare/{cmake*,ninja*}
if nvcc=$(command -v nvcc); then export CUDACXX=$nvcc; fi

# install PROGRAMS CUDA_LIBRARIES [PIP FLAGS]
install() {
  echo "== git, with the $1 programs ${*:3}"
  python3 -m venv --clear environment
  PATH="$work/$1" environment/bin/pip install --quiet "git+file://$repository" "${@:3}"
  environment/bin/python -c 'import numpy, seqfuse
assert seqfuse.linear(x=numpy.ones((1, 3)), weight=numpy.ones((1, 3))).y == 3'
  [ "$(find environment/lib -name libseqfuse_cuda.so | wc -l)" = "$2" ]
}

install bare 0
install system 0
if [ -n "$nvcc" ]; then
  CUDAARCHS=90 install system 1 -Ccmake.define.SEQFUSE_BUILD_CUDA=ON
fi
