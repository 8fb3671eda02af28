#!/usr/bin/env bash
# Installs a finished build, moves it, and uses it through find_package and pkg-config.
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

read -ra flags < <(PKG_CONFIG_PATH="$(dirname "$library")/pkgconfig" pkg-config --cflags --libs seqfuse)
cc -std=c99 "$root/examples/layer_norm.c" "${flags[@]}" -o "$work/layer_norm"
LD_LIBRARY_PATH=$(dirname "$library") "$work/layer_norm" | grep 'y: -1.34'

echo "Internal symbols that are exported, and dependencies on Highway:"
internal='seqfuse::(cpu|reference|c_api|Team|Context|detail::(Plan|Signature|Slot|Description)::)|^[0-9a-f]+ . (std|hwy)::'
! { nm -DC --defined-only "$library" | grep -E "$internal" || readelf -d "$library" | grep hwy; }
