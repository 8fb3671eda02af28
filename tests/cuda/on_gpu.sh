#!/usr/bin/env bash
# Tests and benchmarks on a GPU machine, which needs no network or compiler. See docs/cuda.md.
#   on_gpu.sh build VERSION  Beforehand: fills build-gpu, for that version of Python.
#   on_gpu.sh [STAGE...]     Runs these, by default in this order:
stages=(smoke python benchmark demo tests sanitize alternatives profile)
# A stage that fails does not stop the others. Settings:
#   LIMIT=570     Seconds for the whole run.
#   LOGS=FOLDER   Gets a file for each stage.
#   DEVICE=cpu    Rehearses without a GPU: C++ on the emulator, and Python on the CPU.
#   ARGS=...      For benchmarks/gpu.py.
set -uo pipefail
cd "$(dirname "$0")/../.." || exit
built=$PWD/build-gpu

build() {
  set -e
  local work=$PWD/build-for-gpu-$1
  [ -d "$work/python" ] ||
    micromamba create --yes --quiet --prefix "$work/python" --channel conda-forge "python=$1" pip
  export PATH=$work/python/bin:$PATH CXX=${CXX:-g++} CC=${CC:-gcc}
  pip install --quiet apache-tvm-ffi cmake nanobind ninja nvidia-cudnn-frontend scikit-build-core
  rm -rf "$built"
  # GoogleTest's source leaves out the tests that need oneDNN.
  pip install --verbose --no-build-isolation --no-deps --no-compile --target "$built" . \
    -Cbuild-dir="$work/cmake" -Cbuild.targets={_native,seqfuse_{cuda,cuda_emulated,tests}} \
    -Ccmake.define.SEQFUSE_BUILD_{CUDA,TESTS}=ON -Ccmake.define.CMAKE_CUDA_ARCHITECTURES="${CUDAARCHS:-90}" \
    -Ccmake.define.SEQFUSE_GTEST_SOURCE=/usr/src/googletest
  cp "$work"/cmake/tests/{cpp/seqfuse_tests,cuda/libseqfuse_cuda_emulated.so} "$built"
  grep --quiet libcudnn.so "$built/seqfuse/libseqfuse_cuda.so" ||
    { echo "CMake found no cudnn.h: install cuDNN's headers" >&2 && exit 1; }
  du --summarize --human-readable "$built"
}

# limited SECONDS COMMAND...: ending a process is also what ends a kernel that spins.
limited() {
  local left=$((deadline - EPOCHSECONDS))
  ((left > 0)) || { echo "no time is left" && return 124; }
  timeout --verbose --kill-after=5 $(($1 < left ? $1 : left)) "${@:2}" </dev/null
}

# in_parallel FUNCTION ARGUMENTS...: calls it with those and each line of the input, of which there
# must be one. Every call starts its own process, since a bad access ruins a process's context.
in_parallel() {
  local lines
  lines=$(grep .) || { echo "FAILED: there is nothing to run" && return 1; }
  xargs --max-procs=$((($(nproc) + 1) / 2)) -I{} bash -c '
    SECONDS=0
    report=$("$@" 2>&1) && echo "passed ${*: -1} in $SECONDS s" && exit
    printf "%s\nFAILED %s\n" "${report:0:30000}" "${*: -1}"
    exit 1' - "$@" {} <<<"$lines"
}

# cpp_test SECONDS [WRAPPER...] NAME. Exit status 0 also comes of a skip, or a wrapper that ran nothing.
cpp_test() {
  local report
  report=$(limited "${@:1:$#-1}" "$built/seqfuse_tests" --gtest_filter="${*: -1}" 2>&1) &&
    [[ $report == *"[  PASSED  ] 1 test"* ]] && return
  echo "${report:0:3000}"
  return 1
}

# each_cpp_test FILTER SECONDS [WRAPPER...]
each_cpp_test() {
  limited 10 "$built/seqfuse_tests" --gtest_filter="$1" --gtest_list_tests |
    awk '/^[^ ]*\.$/ { suite = $1 } /^  / { print suite $1 }' | in_parallel cpp_test "${@:2}"
}

python_tests() { limited 150 python3 -m pytest --quiet --tb=short --device="$device" "$@"; }

# time_rows PATTERN
time_rows() {
  limited 120 python3 benchmarks/gpu.py --device="$device" ${ARGS:-} "$1" || { echo "FAILED $1" && false; }
}

# The stages. One that runs several things sets `failed`, and goes on.

stage_smoke() { SEQFUSE_TEST_ROUNDS=0.1 each_cpp_test '*Gpu*' 60; }
stage_tests() { each_cpp_test '*Gpu*' 180; }

stage_python() {
  local collected
  collected=$(limited 60 python3 -m pytest --quiet --device="$device" --collect-only) ||
    { printf '%s\nFAILED to collect the tests\n' "$collected" && failed=1; }
  sed --quiet 's/^\(tests[^ ]*\.py\)::.*/\1/p' <<<"$collected" | uniq | in_parallel python_tests
}

stage_benchmark() {
  for operator in lstm attention layer_norm feed_forward embedding; do
    time_rows "$operator" || failed=1
  done
}

stage_demo() { limited 90 python3 examples/demo.py --device "$device" --steps 120; }

# Only our kernels have "seqfuse" in their names. Watching cuBLASLt's and cuDNN's would be slow.
stage_sanitize() {
  for tool in memcheck racecheck; do
    echo "$tool"
    SEQFUSE_TEST_ROUNDS=0.05 each_cpp_test 'OnGpu.*:GpuAtRoundSizes.*:*.GpuMatchesReference/*' 120 \
      ${on_gpu:+compute-sanitizer --tool $tool --kernel-name kns=seqfuse --error-exitcode 1} || failed=1
  done
}

stage_alternatives() {
  echo "## cuDNN's attention"
  SEQFUSE_FORCE_CUDA="1 cudnn_attention" time_rows attention || failed=1
  echo "## The step-wise LSTM"
  SEQFUSE_FORCE_CUDA="lstm embedding" time_rows lstm || failed=1
}

# The persistent LSTM's first launch forward and backward.
stage_profile() {
  for kernel in ForwardKernel BackwardKernel; do
    limited 90 ${on_gpu:+ncu --clock-control none --set full --launch-count 1 --kill yes \
      --kernel-name-base mangled --kernel-name "regex:lstm_persistent.*$kernel"} \
      python3 benchmarks/gpu.py --device="$device" --mode=train "lstm speech" || failed=1
  done
}

if [ "${1:-}" = build ]; then
  build "${2:?give the version of Python on the GPU machine, such as 3.12}"
  exit
fi

for stage; do
  [[ " ${stages[*]} " == *" $stage "* ]] || { echo "$stage is not one of: ${stages[*]}" >&2 && exit 2; }
done
[ $# = 0 ] || stages=("$@")
[ -x "$built/seqfuse_tests" ] || { echo "run '$0 build VERSION' first" >&2 && exit 2; }

device=${DEVICE:-cuda} deadline=$((EPOCHSECONDS + ${LIMIT:-570})) logs=${LOGS:-$built/logs}
if [ "$device" = cpu ]; then
  on_gpu=  # NVIDIA's tools start nothing without a driver.
  export SEQFUSE_CUDA_LIBRARY=$built/libseqfuse_cuda_emulated.so
else
  on_gpu=yes
  export SEQFUSE_CUDA_LIBRARY=$built/seqfuse/libseqfuse_cuda.so
fi
# The C++ tests borrow PyTorch's cuBLASLt and cuDNN.
nvidia=$(python3 -c 'import sysconfig; print(sysconfig.get_path("platlib"))')/nvidia
export LD_LIBRARY_PATH=$nvidia/cu13/lib:$nvidia/cudnn/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
export PYTHONPATH=$built${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
export SEQFUSE_FORCE_CUDA=${SEQFUSE_FORCE_CUDA:-1} built deadline device
export -f limited cpp_test python_tests

mkdir -p "$logs"
status=0
for stage in "${stages[@]}"; do
  SECONDS=0 failed=0
  if ((EPOCHSECONDS >= deadline)); then
    echo "== $stage was NOT REACHED" && status=1
  elif "stage_$stage" >"$logs/$stage.log" 2>&1 && ((!failed)); then
    echo "== $stage passed in $SECONDS s"
  else
    grep ^FAILED "$logs/$stage.log" | head --lines=12 | cut --characters=-120
    echo "== $stage FAILED in $SECONDS s; see $logs/$stage.log" && status=1
  fi
done
exit $status
