"""Times the cuda rows of workloads.json in bfloat16, beside PyTorch. Prints Markdown."""

import argparse
import copy
import json
import statistics
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from comparison import MODES, milliseconds
from problems import Problem, Row, build, modes_of
from timing import Call
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import PackedSequence

import seqfuse.torch as sf

ROUNDS = 3
MILLISECONDS_A_ROUND = 40
AGREEMENT = 0.05  # Of the result's norm. Two bfloat16 programs differ by about a fifth of it.
ATTENTION = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
}


def seconds(call: Call) -> float:
    """The best round's mean, by CUDA events. It includes the host's time where that is longer."""

    def mean_milliseconds(count: int) -> float:
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(count):
            call()
        stop.record()
        stop.synchronize()
        return start.elapsed_time(stop) / count

    mean_milliseconds(2)
    count = max(int(MILLISECONDS_A_ROUND / mean_milliseconds(2)), 2)
    return min(mean_milliseconds(count) for _ in range(ROUNDS)) / 1000


def describe_card() -> str:
    source, target = torch.randn(2, 1 << 28, device="cuda")
    matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    copied = 2 * source.nbytes / seconds(lambda: target.copy_(source))
    flops = 2 * 8192**3 / seconds(lambda: matrix @ matrix)
    return (
        f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}. Measured limits: "
        f"{flops / 1e12:.0f} TFLOP/s in a large product, {copied / 1e12:.2f} TB/s in a large copy."
    )


def on_gpu(problem: Problem, dtype: torch.dtype) -> Problem:
    """The values are those of bfloat16 in every dtype."""

    def moved(x: Any) -> Any:
        x = x.to("cuda")
        floats = isinstance(x, (nn.Module, PackedSequence)) or x.is_floating_point()
        return x.to(torch.bfloat16).to(dtype) if floats else x

    stock, ours = (moved(copy.deepcopy(module)) for module in (problem.stock, problem.ours))
    return replace(problem, stock=stock, ours=ours, inputs=tuple(map(moved, problem.inputs)))


def peers(
    base: Problem, compiles: bool
) -> Iterator[tuple[str, Problem, AbstractContextManager[Any]]]:
    problem = on_gpu(base, torch.bfloat16)
    if base.operator == "attention":
        yield from ((name, problem, sdpa_kernel(kind)) for name, kind in ATTENTION.items())
        return
    yield "eager", problem, nullcontext()
    if base.operator == "lstm":
        yield "float16", on_gpu(base, torch.float16), nullcontext()
        yield "TF32", on_gpu(base, torch.float32), nullcontext()  # cuDNN's default.
    elif compiles:
        torch.compiler.reset()
        yield (
            "compiled",
            replace(problem, stock=torch.compile(problem.stock, dynamic=False)),
            nullcontext(),
        )


def measure(
    operator: str, row: Row, mode: str, compiles: bool
) -> tuple[float, str, dict[str, float]]:
    """Our time, our rate, and each peer's time. Without dropout, it checks that they agree."""
    base = build(operator, row)
    problem = on_gpu(base, torch.bfloat16)
    ours = problem.call(problem.ours, mode)
    expected, times = ours(), {}
    for name, theirs, setting in peers(base, compiles):
        with setting:
            try:
                call = theirs.call(theirs.stock, mode)
                results = call()
            except RuntimeError as error:
                if name in ATTENTION and str(error).startswith("No "):  # "No available kernel".
                    continue
                raise
            times[name] = seconds(call)
        # A table's gradient is left out: its rows are long sums, which a peer may round as it goes.
        count = 0 if mode == "train" and "dropout" in row else 1 if operator == "embedding" else 2
        for a, b in zip(expected[:count], results, strict=False):
            if not (a.float() - b.float()).norm() <= AGREEMENT * b.float().norm():
                print(f"| **{operator} {row['name']} disagrees with {name}** |")
    with sf.cuda.deferred_checks():  # PyTorch does not wait for its index check either.
        time = seconds(ours)
    training = mode == "train"
    if base.flops:
        return time, f"{base.flops[training] / time / 1e12:.1f} TFLOP/s", times
    assert base.bytes  # Counted for float32.
    return time, f"{base.bytes[training] / 2 / time / 1e12:.2f} TB/s", times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "rows", nargs="?", default="", help='only rows whose "operator name" holds this'
    )
    parser.add_argument(
        "--compile", action="store_true", help="torch.compile too; it takes minutes"
    )
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    workloads = json.loads(Path(__file__).with_name("workloads.json").read_text())
    rows = [
        (operator, row)
        for operator, listed in workloads.items()
        for row in listed
        if row["on"] != "cpu" and arguments.rows in f"{operator} {row['name']}"
    ]
    if missing := {operator for operator, _ in rows} - sf.cuda.OPERATORS:
        raise SystemExit(f"{', '.join(missing)} would run stock PyTorch; set SEQFUSE_FORCE_CUDA=1")
    print(describe_card())
    for mode, title in MODES.items():
        print(
            f"\n### {title}, in ms\n\n| Row | seqfuse | Peers | Ratio | Rate |\n" + "|---" * 5 + "|"
        )
        ratios = defaultdict(list)
        for operator, row in rows:
            if mode not in modes_of(row):
                continue
            with torch.set_grad_enabled(mode == "train"):
                time, rate, times = measure(operator, row, mode, arguments.compile)
            ratios[operator].append(ratio := min(times.values()) / time)
            others = ", ".join(f"{name} {milliseconds(t)}" for name, t in times.items())
            verdict = f"{ratio:.2f}x" if ratio >= 1 else f"**{ratio:.2f}x, lost**"
            cells = (f"{operator} {row['name']}", milliseconds(time), others, verdict, rate)
            print(f"| {' | '.join(cells)} |", flush=True)
        means = (f"{name} {statistics.geometric_mean(some):.2f}x" for name, some in ratios.items())
        print(f"\nGeometric means: {', '.join(means)}.")


if __name__ == "__main__":
    main()
