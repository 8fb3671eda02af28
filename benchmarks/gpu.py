"""Times the cuda rows of workloads.json in bfloat16, beside PyTorch. Prints Markdown."""

import argparse
import copy
import json
import statistics
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from harness.problems import Problem, Row, build, modes_of
from harness.timing import Call
from peers.comparison import MODES, milliseconds
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import PackedSequence

import seqfuse.torch as sf

ROUNDS = 3
SECONDS_A_ROUND = 0.04
AGREEMENT = 0.05  # Of the result's norm. Two bfloat16 programs differ by about a fifth of it.
ATTENTION = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
}


@dataclass(frozen=True)
class Measurement:
    ours: float  # Seconds, as are the next two.
    deferred: float  # With no wait for the check of indices and lengths, as PyTorch has none.
    peers: dict[str, float]
    rate: str
    disagreeing: set[str]  # Peers.


def seconds(call: Call, device: str) -> float:
    """The best round's mean. It includes the host's time where that is longer."""
    synchronize = torch.get_device_module(device).synchronize

    def mean(count: int) -> float:
        synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call()
        synchronize()
        return (time.perf_counter() - start) / count

    mean(2)
    count = max(int(SECONDS_A_ROUND / mean(2)), 2)
    return min(mean(count) for _ in range(ROUNDS))


def describe_card() -> str:
    source, target = torch.randn(2, 1 << 28, device="cuda")
    matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    copied = 2 * source.nbytes / seconds(lambda: target.copy_(source), "cuda")
    flops = 2 * 8192**3 / seconds(lambda: matrix @ matrix, "cuda")
    return (
        f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}. Measured limits: "
        f"{flops / 1e12:.0f} TFLOP/s in a large product, {copied / 1e12:.2f} TB/s in a large copy."
    )


def shrunk(row: Row) -> Row:
    """With tiny sizes, in the same order."""
    return {key: value.bit_length() if type(value) is int else value for key, value in row.items()}


def placed(problem: Problem, device: str, dtype: torch.dtype) -> Problem:
    """The values are those of bfloat16 in every dtype."""

    def moved(x: Any) -> Any:
        x = x.to(device)
        floats = isinstance(x, (nn.Module, PackedSequence)) or x.is_floating_point()
        return x.to(torch.bfloat16).to(dtype) if floats else x

    stock, ours = (moved(copy.deepcopy(module)) for module in (problem.stock, problem.ours))
    return replace(problem, stock=stock, ours=ours, inputs=tuple(map(moved, problem.inputs)))


def peers(
    base: Problem, device: str, compiles: bool
) -> Iterator[tuple[str, Problem, AbstractContextManager[Any]]]:
    problem = placed(base, device, torch.bfloat16)
    yield "eager", problem, nullcontext()
    if base.operator == "attention":
        yield from ((name, problem, sdpa_kernel(kind)) for name, kind in ATTENTION.items())
    elif base.operator == "lstm":
        yield "float16", placed(base, device, torch.float16), nullcontext()
        yield "TF32", placed(base, device, torch.float32), nullcontext()  # cuDNN's default.
    elif compiles:
        torch.compiler.reset()
        yield (
            "compiled",
            replace(problem, stock=torch.compile(problem.stock, dynamic=False)),
            nullcontext(),
        )


def measure(operator: str, row: Row, mode: str, device: str, compiles: bool) -> Measurement:
    """Without dropout, it also checks that the peers agree with us."""
    base = build(operator, row)
    problem = placed(base, device, torch.bfloat16)
    ours = problem.call(problem.ours, mode)
    expected, times, disagreeing = ours(), {}, set()
    for name, theirs, setting in peers(base, device, compiles):
        with setting:
            try:
                call = theirs.call(theirs.stock, mode)
                results = call()
            except RuntimeError as error:
                if name in ATTENTION and str(error).startswith("No "):  # "No available kernel".
                    continue
                raise
            times[name] = seconds(call, device)
        # A table's gradient is left out: its rows are long sums, which a peer may round as it goes.
        count = 0 if mode == "train" and "dropout" in row else 1 if operator == "embedding" else 2
        for a, b in zip(expected[:count], results, strict=False):
            if not (a.float() - b.float()).norm() <= AGREEMENT * b.float().norm():
                disagreeing.add(name)
    waiting = seconds(ours, device)
    with sf.cuda.deferred_checks():
        deferred = seconds(ours, device)
    training = mode == "train"
    if base.flops:
        rate = f"{base.flops[training] / waiting / 1e12:.1f} TFLOP/s"
    else:
        assert base.bytes  # Counted for float32.
        rate = f"{base.bytes[training] / 2 / waiting / 1e12:.2f} TB/s"
    return Measurement(waiting, deferred, times, rate, disagreeing)


def print_table(rows: list[tuple[str, Row]], mode: str, device: str, compiles: bool) -> bool:
    """Returns whether every peer agreed."""
    print(f"\n### {MODES[mode]}, in ms\n")
    print("| Row | seqfuse | Checks deferred | Peers | Ratio | Rate |\n" + "|---" * 6 + "|")
    ratios, agreed = defaultdict(list), True
    for operator, row in rows:
        with torch.set_grad_enabled(mode == "train"):
            result = measure(operator, row, mode, device, compiles)
        ratios[operator].append(ratio := min(result.peers.values()) / result.ours)
        verdict = f"{ratio:.2f}x" if ratio >= 1 else f"**{ratio:.2f}x, lost**"
        if result.disagreeing:
            verdict, agreed = f"**disagrees with {', '.join(sorted(result.disagreeing))}**", False
        cells = (
            f"{operator} {row['name']}",
            milliseconds(result.ours),
            milliseconds(result.deferred),
            ", ".join(f"{name} {milliseconds(t)}" for name, t in result.peers.items()),
            verdict,
            result.rate,
        )
        print(f"| {' | '.join(cells)} |", flush=True)
    means = (f"{name} {statistics.geometric_mean(some):.2f}x" for name, some in ratios.items())
    print(f"\nGeometric means: {', '.join(means)}.")
    return agreed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "rows", nargs="?", default="", help='only rows whose "operator name" holds this'
    )
    parser.add_argument(
        "--compile", action="store_true", help="torch.compile too; it takes minutes"
    )
    parser.add_argument("--mode", choices=MODES, help="only this one")
    parser.add_argument(
        "--device",
        default="cuda",
        choices=["cuda", "cpu"],
        help="cpu only rehearses, at tiny sizes",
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
    if not rows:
        parser.error(f'no row holds "{arguments.rows}"')
    if arguments.device == "cpu":
        print("A rehearsal on the CPU: the times mean nothing.")
        rows = [(operator, shrunk(row)) for operator, row in rows]
    elif missing := {operator for operator, _ in rows} - sf.cuda.OPERATORS:
        raise SystemExit(f"{', '.join(missing)} would run stock PyTorch; set SEQFUSE_FORCE_CUDA=1")
    else:
        print(describe_card())
    agreed = True
    for mode in [arguments.mode] if arguments.mode else MODES:
        if chosen := [(operator, row) for operator, row in rows if mode in modes_of(row)]:
            agreed &= print_table(chosen, mode, arguments.device, arguments.compile)
    if not agreed:
        raise SystemExit("some results disagree with PyTorch's")


if __name__ == "__main__":
    main()
