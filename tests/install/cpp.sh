#!/usr/bin/env bash
# Installs a finished build, moves it, and uses both libraries through find_package and pkg-config.
set -euo pipefail
build=$1
root=$(cd "$(dirname "$0")/../.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

cmake --install "$build" --component Unspecified --prefix "$work/first" >/dev/null
mv "$work/first" "$work/prefix"
library=$(find "$work/prefix" -name libseqfuse.so)

cmake -S "$root/tests/install" -B "$work/outside" -DCMAKE_PREFIX_PATH="$work/prefix" >/dev/null
cmake --build "$work/outside" >/dev/null
"$work/outside/char_lstm" "$root/LICENSE" 1 | grep -a 'bits a character'

# layer_norm PKG_CONFIG_NAME [--static]
layer_norm() {
  read -ra flags < <(PKG_CONFIG_PATH="$(dirname "$library")/pkgconfig" pkg-config --cflags --libs "$@")
  cc -std=c99 "$root/examples/layer_norm.c" "${flags[@]}" "${@:2}" -o "$work/layer_norm"
  "$work/layer_norm" | grep 'y: -1.34'
}
LD_LIBRARY_PATH=$(dirname "$library") layer_norm seqfuse
layer_norm seqfuse-static
layer_norm seqfuse --static

cmake -S "$root/tests/install/only_c" -B "$work/only_c" -DCMAKE_PREFIX_PATH="$work/prefix" >/dev/null
cmake --build "$work/only_c" >/dev/null
"$work/only_c/layer_norm" | grep 'y: -1.34'
if readelf -d "$work/only_c/layer_norm" "$work/outside/on_gpu_static" | grep libseqfuse; then exit 1; fi

# A static program looks for the CUDA back end beside itself, never in the working directory.
PATH="$work/outside:$PATH" env -u SEQFUSE_CUDA_LIBRARY on_gpu_static | grep -F "$(realpath "$work")/outside/libseqfuse_cuda.so"

echo "Internal symbols that are exported, and dependencies on Highway:"
internal='seqfuse::(cpu|reference|c_api|Team|Context|detail::(Plan|Signature|Slot|Description)::)|^[0-9a-f]+ . (std|hwy)::'
! { nm -DC --defined-only "$library" | grep -E "$internal" || readelf -d "$library" | grep hwy; }
