"""Plants faults in a copy of the kernels, and fails unless the C++ tests catch each one.

All of them go into one build, and an environment variable turns one on.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
COPY = ROOT / "build-faults"

# A name, a file, code with the right expression in «», the wrong one, and the tests to run.
FAULTS = [
    (
        "a dropped tail",
        "simd/simd-inl.h",
        "if («index < size») body(Tail{index, size - index});",
        "index + 1 < size",
        "*/LayerNorm",
    ),
    (
        "a mean's lost low bits",
        "simd/norm-inl.h",
        "offset = rms ? Zero() : «deviations * Splat(share)»",
        "Zero()",
        "Cases.*",
    ),
    (
        "a norm with no epsilon",
        "simd/norm-inl.h",
        "epsilon(«static_cast<float>(epsilon)»)",
        "0",
        "*/LayerNorm",
    ),
    (
        "a product's lost depth block",
        "matmul/microkernel-inl.h",
        "product.add || «first > 0»",
        "first > kDepthBlock",
        "*/Linear",
    ),
    (
        "a streamed product's lost piece",
        "matmul/stream-inl.h",
        "piece.carried = «first % kRun != 0»",
        "false",
        "*/DeepLinear",
    ),
    (
        "a token's last block left unrotated",
        "matmul/quantize.cc",
        "if («first < depth») {",
        "first == 0",
        "*LowPrecision*",
    ),
    (
        "a negative weight read as unsigned",
        "matmul/int8_madd.cc",
        "size = «hn::Abs(b)»",
        "b",
        "Int8.*",
    ),
    (
        "a hidden slice that ends within a run",
        "dense/feed_forward.cc",
        "in_words ? «kLongestRun»",
        "kDepthBlock",
        "*LowerPrecisions*/FeedForward",
    ),
    (
        "a packed slice's bias out of step",
        "matmul/driver.cc",
        "epilogue(rows, «columns + edge»)",
        "columns",
        "Matmul.*",
    ),
    (
        "a gradient written, not added",
        "dense/linear.cc",
        "«grad.weight.accumulate»",
        "false",
        "*/Linear",
    ),
    (
        "a mask that stops short",
        "attention/masks-inl.h",
        "«key < span.end»; ++key",
        "key + 1 < span.end",
        "*/Attention",
    ),
    (
        "a wrong mask edge",
        "attention/scores-inl.h",
        "std::fill(values + «local.end»,",
        "std::min(local.end + 1, padded)",
        "*/Attention",
    ),
    (
        "a missing scale",
        "attention/backward.cc",
        "LoadRows(flat, flat, «problem_.scale»)",
        "1.0",
        "*/Attention",
    ),
    (
        "a softmax that is not rescaled",
        "attention/softmax-inl.h",
        "at.Load(to) * Splat(«own»)",
        "1.0f",
        "*/Attention",
    ),
    (
        "NaN from padding",
        "matmul/pack.cc",
        "kept = !pairs ? «0»",
        "0xFFFFFFFF",
        "Cases.*",
    ),
    (
        "a bias from the wrong slice",
        "dense/feed_forward.cc",
        "bias.pointer<float>(«global.begin»)",
        "columns.begin",
        "*/FeedForward",
    ),
    (
        "a dropout mask that repeats",
        "simd/pointwise.cc",
        "dropout.Counter(row, «columns.begin / 8»)",
        "columns.begin % 512 / 8",
        "*/Linear",
    ),
    (
        "a replicated row that shares its cell",
        "recurrent/forward.cc",
        "c_(EvenRows::Of(pass.c_[«state_team_.leader()»]))",
        "team.leader()",
        "*/Lstm",
    ),
    (
        "a reset that keeps the cell",
        "recurrent/forward.cc",
        "FillRow(c_[row], «r_.cell.c_size»)",
        "0",
        "*/Lstm",
    ),
    (
        "a gradient through a clipped cell",
        "recurrent/lstm_cell.cc",
        "at.Store(grad_c, «passes(through_f)»)",
        "through_f",
        "*/Lstm",
    ),
    (
        "a GRU's last bias outside r",
        "recurrent/cell.cc",
        "add(t.bias_hh, «shape.apart_biases»)",
        "0",
        "*/Gru",
    ),
    (
        "a gradient that skips r",
        "recurrent/gru_cell.cc",
        "emit(kN, into.n, «through_r»)",
        "into.n",
        "*/Gru",
    ),
    (
        "a reset of h before its dropout",
        "recurrent/gru_cell.cc",
        "return «masks» ? h",
        "EvenRows()",
        "*/Gru",
    ),
    (
        "a lost direct path into hx",
        "recurrent/backward.cc",
        "if («cell.c_is_h» && grad_.hx)",
        "false",
        "*/Gru",
    ),
    ("a ReLU with tanh's slope", "recurrent/rnn_cell.cc", "slope = «relu» ?", "false", "*/Rnn"),
    (
        "a packed sample from another's place",
        "recurrent/schedule.cc",
        "of_samples[«samples_[place]»]",
        "place",
        "*/Rnn",
    ),
    (
        "a row lost from a shared vector",
        "recurrent/cell-inl.h",
        "MapSome<kChains>(«(rows + 1) / 2»,",
        "rows / 2",
        "*/Rnn",
    ),
    (
        "a lone row that repeats its first value",
        "recurrent/cell-inl.h",
        "Splat(h[«depth»])",
        "0",
        "*/Gru",
    ),
    (
        "a band with the first band's saved state",
        "recurrent/schedule.cc",
        "whole_.first += «places.begin»",
        "0",
        "*/Gru",
    ),
    (
        "a gradient for the padding row",
        "dense/embedding.cc",
        "«row != shard.padding»",
        "true",
        "*/Embedding",
    ),
    (
        "a short streamed row",
        "simd/simd-inl.h",
        "reinterpret_cast<Streamed*>(to), «size»)",
        "size - kLanes",
        "StreamedOutput.*",
    ),
    (
        "a 32-bit offset",
        "matmul/matrix.h",
        "«row * row_stride»",
        "int64_t{static_cast<int32_t>(row * row_stride)}",
        "*32Bits*",
    ),
    (
        "bfloat16 ties rounded up",
        "simd/highway_gaps-inl.h",
        "hn::Set(words, 0x8000), hn::Set(words, «0x7FFF»))",
        "0x8000",
        "Cases.*",
    ),
    (
        "a NaN that ReLU swallows",
        "simd/math-inl.h",
        "return {«AtLeast(x, Zero())»,",
        "hn::IfThenElseZero(x > Zero(), x)",
        "*Hostile*/Linear",
    ),
    (
        "a slice of classes weighed by its own largest logit",
        "dense/linear_cross_entropy.cc",
        "std::exp(«double(slice.largest) - largest»)",
        "0.0",
        "*/LinearCrossEntropy",
    ),
    (
        "a head's gradient from its last chunk alone",
        "dense/linear_cross_entropy.cc",
        "«chunk > 0» || grad.weight.accumulate",
        "false",
        "*/LinearCrossEntropy",
    ),
    (
        "an adapter's gradient from its last rows alone",
        "dense/adapter.cc",
        "grad_a.accumulate || «piece.first_row > 0»",
        "false",
        "*/Linear",
    ),
    (
        "a gradient that passes a reset",
        "scan/backward.cc",
        "if («resets») FillRow(room_.gradient, size_);",
        "false",
        "*/SelectiveScan",
    ),
    (
        "a delta rule that recalls before it decays",
        "scan/strip-inl.h",
        "return token.x - «token.decay» *",
        "Values::All(1)",
        "*/GatedDeltaRule",
    ),
    (
        "a history that lags by a step",
        "conv/conv1d.cc",
        "(«c.steps - held» + step)",
        "c.steps - held - 1",
        "*/Conv1d",
    ),
    (
        "an expert's first score for all its tokens",
        "dense/experts.cc",
        "routes.In<float>(scores, «place»)",
        "places.begin",
        "*/Experts",
    ),
    ("an exponential off by 1e-6", "simd/math-inl.h", "«0.240222421f»", "0.240228f", "Math.*"),
]

SWITCH = """#pragma once
#include <cstdlib>
inline const int kPlanted = std::getenv("FAULT") ? std::atoi(std::getenv("FAULT")) : 0;
"""


def plant():
    """Returns the files that change, with their new text."""
    sources = {}
    for number, (name, file, code, wrong, _) in enumerate(FAULTS, 1):
        path = Path("src/cpu", file)
        text = sources.get(path) or '#include "cpu/planted.h"\n' + (ROOT / path).read_text()
        parts = (re.escape(part).replace(r"\ ", r"\s+") for part in re.split("[«»]", code))
        pattern, replacement = (
            "({})({})({})".format(*parts),
            rf"\1(kPlanted == {number} ? {wrong} : \2)\3",
        )
        sources[path], count = re.subn(pattern, replacement, text)
        if count == 0:
            sys.exit(f"{path} no longer has the code for {name}: {code}")
    return sources | {Path("src/cpu/planted.h"): SWITCH}


def build():
    planted = plant()
    shutil.copytree(ROOT, COPY, ignore=shutil.ignore_patterns(".*", "build*"), dirs_exist_ok=True)
    for path, text in planted.items():
        (COPY / path).write_text(text)
    subprocess.run(["cmake", "--preset", "native", "--log-level=WARNING"], cwd=COPY, check=True)
    subprocess.run(
        ["cmake", "--build", "build-native", "-t", "seqfuse_tests"], cwd=COPY, check=True
    )


def first_failure(number, tests):
    result = subprocess.run(
        [
            COPY / "build-native/tests/cpp/seqfuse_tests",
            "--gtest_fail_fast",
            f"--gtest_filter={tests}-*Differences*",
        ],
        env=os.environ | {"FAULT": str(number)},
        capture_output=True,
        text=True,
        errors="replace",
    )
    return (
        re.findall(r"\[ RUN +\] (\S+)", result.stdout.split("[  FAILED")[0])[-1]
        if result.returncode
        else None
    )


def main():
    build()
    if failure := first_failure(0, ":".join(tests for *_, tests in FAULTS)):
        sys.exit(f"{failure} fails with no fault planted")
    caught = 0
    for number, (name, *_, tests) in enumerate(FAULTS, 1):
        failure = first_failure(number, tests)
        caught += failure is not None
        print(f"{name}: {failure or 'NOT CAUGHT'}", flush=True)
    print(f"{caught} of {len(FAULTS)} faults are caught")
    return caught < len(FAULTS)


if __name__ == "__main__":
    sys.exit(main())
