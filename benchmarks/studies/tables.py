"""What the main comparison does not show. Each study yields the lines of a Markdown table."""

import copy
import ctypes
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from harness.launcher import torchrun
from harness.memory import in_new_process, megabytes_for
from harness.problems import Problem, build, cpu_rows, modes_of
from harness.timing import Call, NativeLoop, Times, alternate, native_library, race
from peers.comparison import header, microseconds, milliseconds
from studies.families import adapters, compiled, families
from studies.fine_tuning import FINE_TUNING_STUDIES
from studies.generation import generation
from studies.hybrids import HYBRID_STUDIES
from studies.int4 import int4, int4_accuracy, int4_memory
from studies.interfaces import interfaces
from studies.loaded_models import loaded_models
from studies.older_cpus import older_cpus
from studies.precision_accuracy import precision_accuracy
from studies.precision_speed import precision_speed
from studies.recurrent import RECURRENT_STUDIES
from studies.recurrent_packages import recurrent_packages
from studies.texts import texts
from studies.whole_models import whole_models
from torch import Tensor, nn

import seqfuse.torch as sf

BENCHMARKS = Path(__file__).parents[1]

Lines = Iterator[str]


def _training(function: Callable[[], Any], leaves: list[Tensor]) -> Call:
    incoming = [torch.randn_like(y) for y in function()]
    return lambda: torch.autograd.grad(function(), leaves, incoming, allow_unused=True)


def _loop_with_resets(lstm: nn.LSTM, x: Tensor, resets: Tensor) -> Tensor:
    state, outputs = (x.new_zeros(1, x.shape[1], lstm.hidden_size),) * 2, []
    for step, goes_on in zip(x, ~resets[..., None], strict=True):
        output, state = lstm(step[None], (state[0] * goes_on, state[1] * goes_on))
        outputs.append(output)
    return torch.cat(outputs)


def _cell_loop_with_resets(cell: nn.LSTMCell, x: Tensor, resets: Tensor) -> Tensor:
    state, outputs = (x.new_zeros(x.shape[1], cell.hidden_size),) * 2, []
    for step, goes_on in zip(x, ~resets[..., None], strict=True):
        state = cell(step, (state[0] * goes_on, state[1] * goes_on))
        outputs.append(state[0])
    return torch.stack(outputs)


def _layer_norm_loop(m: Any, x: Tensor) -> Tensor:
    """A careful user's loop, with the input's product and norm taken out of it."""

    def norm(name: str, t: Tensor) -> Tensor:
        scale, shift = (getattr(m, f"{name}_norm_{part}_l0") for part in ("scale", "shift"))
        return nn.functional.layer_norm(t, t.shape[-1:], scale, shift)

    h = c = x.new_zeros(x.shape[1], m.hidden_size)
    outputs = []
    for from_x in norm("gate", x @ m.weight_ih_l0.T) + (m.bias_ih_l0 + m.bias_hh_l0):
        i, f, g, o = (from_x + norm("recurrent", h @ m.weight_hh_l0.T)).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        outputs.append(h := o.sigmoid() * norm("cell", c).tanh())
    return torch.stack(outputs)


def _relative(times: Times) -> Lines:
    first = next(iter(times))
    for name, seconds in times.items():
        ratio = "-" if name == first else times.ratio(name, first)
        yield f"| {name} | {milliseconds(seconds)} | {ratio} |"


def options(_pattern: str) -> Lines:
    steps, batch, width = 128, 16, 128
    x, resets = (
        torch.randn(steps, batch, width, requires_grad=True),
        torch.rand(steps, batch) < 0.05,
    )
    half = torch.linspace(0, steps, batch).round().long()[torch.randperm(batch)]

    def lstm(call: dict[str, Any] | None = None, **extras: Any) -> Call:
        module = sf.LSTM(width, width, **extras)
        return _training(lambda: module(x, **call or {})[::2], [x, *module.parameters()])

    def loop(function: Callable[..., Tensor], module: nn.Module, *arguments: Tensor) -> Call:
        return _training(lambda: [function(module, x, *arguments)], [x, *module.parameters()])

    ours = {
        "plain": lstm(),
        "resets": lstm({"resets": resets}),
        "clipping": lstm(cell_clip=(-1.0, 1.0)),
        "all cell states": lstm({"return_cells": True}),
        "recurrent dropout": lstm(recurrent_dropout=0.25),
        "layer norm, each product": lstm(layer_norm="each_product"),
        "layer norm, summed gates": lstm(layer_norm="summed_gates"),
        "low memory": lstm(low_memory=True),
        "half padding": lstm({"lengths": half}),
    }
    times = alternate(ours, 1)
    title = f"LSTM options, training at {steps} steps, batch {batch}, input and hidden {width}"
    yield header(title, "Option", "ms", "Over the plain time")
    yield from _relative(times)

    loops = {
        "resets": [
            loop(_loop_with_resets, nn.LSTM(width, width), resets),
            loop(_cell_loop_with_resets, nn.LSTMCell(width, width), resets),
        ],
        "layer norm, each product": [
            loop(_layer_norm_loop, sf.LSTM(width, width, layer_norm="each_product"))
        ],
    }
    yield header(
        "The same against a loop in PyTorch, in ms", "Option", "seqfuse", "The loop", "Ratio"
    )
    for name, rivals in loops.items():
        calls = {name: ours[name], **dict(enumerate(rivals))}
        times = race(calls, 2, own_threads=(), only_fastest=True)
        fastest = times.fastest_rival()
        both = " | ".join(milliseconds(times[who]) for who in (name, fastest))
        yield f"| {name} | {both} | {times.ratio(fastest, name)} |"

    operands = [torch.randn(batch, 4, steps, width // 4, requires_grad=True) for _ in range(3)]

    def attention(**extras: Tensor) -> Call:
        return _training(
            lambda: [sf.functional.scaled_dot_product_attention(*operands, **extras)], operands
        )

    times = alternate(
        {
            "full": attention(),
            "half padding, as lengths": attention(query_lengths=half, key_lengths=half),
            "half padding, as a key mask": attention(
                hide_keys=torch.arange(steps) >= half[:, None]
            ),
        }
    )
    yield header(
        "Attention over the same batch, in 4 heads, training", "Batch", "ms", "Over the full time"
    )
    yield from _relative(times)


@torch.no_grad()
def packing(_pattern: str) -> Lines:
    layer = sf.freeze(
        nn.TransformerEncoderLayer(384, 12, 1536, activation="gelu", batch_first=True)
    )
    lengths = torch.tensor([512] + [16] * 31)
    offsets = nn.functional.pad(lengths.cumsum(0), (1, 0))
    padded, packed = torch.randn(32, 512, 384), torch.randn(1008, 384)
    times = alternate(
        {
            "Padded to 16,384 tokens": lambda: layer(
                padded, src_key_padding_mask=torch.arange(512) >= lengths[:, None]
            ),
            "Packed": lambda: layer(packed, offsets=offsets),
            "For comparison, 8 samples of 126 tokens": lambda: layer(packed.view(8, 126, 384)),
        }
    )
    yield header("A frozen encoder layer on one sample of 512 tokens and 31 of 16", "Batch", "ms")
    for name, seconds in times.items():
        yield f"| {name} | {milliseconds(seconds)} |"


@torch.no_grad()
def small_calls(_pattern: str) -> Lines:
    machine, threads = native_library("machine"), torch.get_num_threads()
    stock = nn.LSTMCell(128, 128)
    frozen, x = sf.freeze(copy.deepcopy(stock)), torch.randn(1, 128)
    state = stock(x)
    size = ctypes.c_int64(128)
    count = 5000  # These loops pack their weights as they start, which this many calls dwarf.
    loops = {
        f"A frozen LSTM step from C++, {threads} threads": partial(
            machine.seqfuse_lstm_steps, threads, size, size, count
        ),
        "The same on 1 thread": partial(machine.seqfuse_lstm_steps, 1, size, size, count),
    }
    others = {
        "A cached call with next to no arithmetic, from C++": NativeLoop(
            machine.seqfuse_cache_hits, ()
        ),
        "A frozen LSTMCell from Python": lambda: frozen(x, state),
        "A stock LSTMCell": lambda: stock(x, state),
    }
    yield header("Small calls, at batch 1, input and hidden 128", "Call", "Microseconds")
    for name, seconds in alternate(loops | others).items():
        yield f"| {name} | {microseconds(seconds / count if name in loops else seconds)} |"


def _on_threads(threads: int, call: Call) -> Call:
    usual = torch.get_num_threads()

    def limited() -> None:
        torch.set_num_threads(threads)
        call()
        torch.set_num_threads(usual)

    return limited


def _resized(problem: Problem, change: int) -> Problem:
    """With every extent one more or one less, but for counts of 1, of layers and of heads."""
    fixed = ("layers", "heads", "shortest")
    grows = {
        n: v + change for n, v in problem.row.items() if type(v) is int and v > 1 and n not in fixed
    }
    return build(problem.operator, problem.row | grows)


def variations(pattern: str) -> Lines:
    yield header(
        "Variations of each row, as speeds relative to the row itself",
        *("Row", "Mode", "bfloat16", "float16", "Sizes - 1", "Sizes + 1", "Gain from all threads"),
        "Unfrozen, against PyTorch",
    )
    for operator, row in cpu_rows(pattern):
        for mode in modes_of(row):
            problem = build(operator, row)
            others = {"less": _resized(problem, -1), "more": _resized(problem, 1)}
            with torch.set_grad_enabled(mode == "train"):
                calls = {"row": problem.ours_for(mode)} | {
                    n: p.ours_for(mode) for n, p in others.items()
                }
                calls |= {
                    n: problem.to(getattr(torch, n)).ours_for(mode) for n in ("bfloat16", "float16")
                }
                calls["one"] = _on_threads(1, calls["row"])
                if mode == "infer":
                    calls |= {
                        "unfrozen": problem.call(problem.ours, mode),
                        "stock": problem.call(problem.stock, mode),
                    }
                times = alternate(calls)

            def rate(p: Problem, seconds: float, training: bool = mode == "train") -> float:
                return (p.flops or p.bytes or (0, 0))[training] / seconds

            speeds = [times["row"] / times[n] for n in ("bfloat16", "float16")]
            speeds += [rate(p, times[n]) / rate(problem, times["row"]) for n, p in others.items()]
            speeds += [times["one"] / times["row"]]
            unfrozen_speed = (
                f"{times['stock'] / times['unfrozen']:.2f}x" if mode == "infer" else "-"
            )
            figures = " | ".join(f"{speed:.2f}x" for speed in speeds)
            yield f"| {operator} {row['name']} | {mode} | {figures} | {unfrozen_speed} |"


def peak_megabytes(operator: str, name: str, who: str) -> float:
    row = next(row for _, row in cpu_rows(f"{operator} {name}") if row["name"] == name)
    problem = build(operator, row)
    return megabytes_for(problem.call(getattr(problem, who), "train"))


def memory(pattern: str) -> Lines:
    yield header("Peak memory of a training step, in MB", "Row", "seqfuse", "PyTorch")
    for operator, row in cpu_rows(pattern):
        if "train" not in modes_of(row) or operator in ("layer_norm", "embedding"):
            continue
        yield f"| {operator} {row['name']} | {in_new_process(__name__, operator, row['name'])} |"


def two_ranks(_pattern: str) -> Lines:
    yield header(
        "The feed_forward bert row on single-threaded ranks over gloo, in ms",
        *(
            "Mode",
            "1 rank",
            "2 ranks",
            "PyTorch's 2 ranks",
            "Against 1 rank",
            "Against PyTorch",
            "Weights a rank",
        ),
    )
    yield torchrun(2, "-m", "studies.sharded_ranks", cwd=BENCHMARKS).strip()


STUDIES = {
    study.__name__: study
    for study in (
        options,
        packing,
        small_calls,
        interfaces,
        variations,
        memory,
        whole_models,
        loaded_models,
        texts,
        two_ranks,
        families,
        adapters,
        compiled,
        precision_speed,
        precision_accuracy,
        *RECURRENT_STUDIES,
        *FINE_TUNING_STUDIES,
        *HYBRID_STUDIES,
        recurrent_packages,
        older_cpus,
        generation,
        int4,
        int4_accuracy,
        int4_memory,
    )
}

if __name__ == "__main__":
    print(" | ".join(f"{peak_megabytes(*sys.argv[1:], who):.0f}" for who in ("ours", "stock")))
