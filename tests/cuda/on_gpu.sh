#!/usr/bin/env bash
# Builds, tests and benchmarks on a GPU machine that needs no network. See docs/cuda.md.
#   on_gpu.sh pack       Beforehand, where `make build` has run: gathers the headers and sources it needs.
#   on_gpu.sh [STAGE...] Builds, then runs these of: tests sanitize python demo benchmark.
# A stage that fails does not stop the others. Logs go to $OUT, or else to build-gpu.
set -uo pipefail
cd "$(dirname "$0")/../.."
packed=$PWD/build-packed build=$PWD/build-gpu
logs=${OUT:-$build}

if [ "${1:-}" = pack ]; then
  mkdir -p "$packed/highway" && cp -r /usr/include/hwy "$packed/highway" &&
    cp -r /usr/src/googletest .venv/lib/python*/site-packages/include "$packed"
  exit
fi

export SEQFUSE_FORCE_CUDA=${SEQFUSE_FORCE_CUDA:-1} PYTHONPATH=$build/site PYTHONUNBUFFERED=1
cpp_tests=$build/tests/cpp/seqfuse_tests

build() {
  python3 -m pip install --verbose --no-index --no-build-isolation --no-deps --upgrade \
    --target "$build/site" . -Cbuild-dir="$build" \
    -Cbuild.targets=_native -Cbuild.targets=seqfuse_cuda -Cbuild.targets=seqfuse_tests \
    -Ccmake.define.SEQFUSE_BUILD_TESTS=ON -Ccmake.define.CMAKE_CUDA_ARCHITECTURES="${CUDAARCHS:-native}" \
    -Ccmake.define.CMAKE_DISABLE_FIND_PACKAGE_hwy=ON \
    -Ccmake.define.FETCHCONTENT_SOURCE_DIR_HIGHWAY="$packed/highway" \
    -Ccmake.define.SEQFUSE_CUDNN_FRONTEND="$packed/include" \
    -Ccmake.define.SEQFUSE_GTEST_SOURCE="$packed/googletest"
}

# Each test in a process of its own, since a bad access takes the context with it. A skip fails.
each_test() {
  "$cpp_tests" --gtest_filter="$1" --gtest_list_tests |
    awk '/^[^ ]*\.$/ { suite = $1 } /^  / { print suite $1 }' |
    xargs --max-procs 8 -I{} bash -c '
      report=$("${@:2}" --gtest_filter="$1" 2>&1) && ! grep -q SKIPPED <<<"$report" &&
        echo "passed $1" || { head -c 3000 <<<"$report"; echo "FAILED $1"; exit 1; }' - {} "${@:2}" "$cpp_tests"
}

tests() { each_test '*Gpu*'; }

sanitize() {
  local status=0
  for tool in memcheck racecheck; do
    echo "$tool"
    SEQFUSE_TEST_ROUNDS=0.05 each_test 'OnGpu.*:GpuAtRoundSizes.*:*.GpuMatchesReference/*' \
      compute-sanitizer --tool "$tool" --error-exitcode 1 || status=1
  done
  return $status
}

python() { python3 -m pytest --quiet --tb=short --device cuda; }
demo() { python3 examples/demo.py --device cuda --steps 120; }
benchmark() { python3 benchmarks/gpu.py ${ARGS:-}; }

stages=("$@")
[ $# -gt 0 ] || stages=(tests python demo benchmark sanitize)
mkdir -p "$logs"
status=0
for stage in build "${stages[@]}"; do
  SECONDS=0
  if "$stage" >"$logs/$stage.log" 2>&1; then
    echo "== $stage passed in $SECONDS s"
  else
    status=1
    tail -n 15 "$logs/$stage.log"
    echo "== $stage FAILED in $SECONDS s"
    [ "$stage" != build ] || break
  fi
done
exit $status
