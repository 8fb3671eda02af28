"""What time and memory may not depend on, as ratios beside their bounds. Exits with 1 past one."""

import ctypes
import itertools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness.timing import Call, alternate
from numpy.typing import NDArray

import seqfuse
import seqfuse.torch as sf

Row = tuple[str, float, float]  # What is compared, the ratio, and its bound.
Fill = Callable[..., NDArray[Any]]
SECONDS = 0.15

random = np.random.default_rng(0)


def normal(*shape: int) -> NDArray[Any]:
    return random.standard_normal(shape, np.float32)


def weight(outputs: int, inputs: int) -> NDArray[Any]:
    return normal(outputs, inputs) / np.float32(inputs**0.5)


def training(operator: seqfuse.Operator, threads: int = 1, **arguments: Any) -> Call:
    """Forward and backward. The incoming gradient is the output, so it has its kind of values."""
    floats = [
        name
        for name, value in arguments.items()
        if isinstance(value, list) or getattr(value, "dtype", None) == np.float32
    ]

    def step() -> None:
        result = operator(**arguments, save_for_backward=True, threads=threads)
        result.backward(y=result.y, **dict.fromkeys(floats, True))

    return step


def embedding(rows: int = 2000, vocabulary: int = 2000, data: Fill = normal) -> Call:
    indices = random.integers(vocabulary, size=rows)
    return training(seqfuse.embedding, indices=indices, weight=data(vocabulary, 64))


def layer_norm(rows: int = 500, data: Fill = normal) -> Call:
    return training(seqfuse.layer_norm, x=data(rows, 256), scale=normal(256), shift=normal(256))


def feed_forward(rows: int = 256, data: Fill = normal) -> Call:
    weights = {"weight1": weight(512, 128), "weight2": weight(128, 512)}
    return training(seqfuse.feed_forward, x=data(rows, 128), activation="gelu", **weights)


def attention(steps: int = 256, data: Fill = normal, **options: Any) -> Call:
    operands = {name: data(1, 2, steps, 64) for name in ("query", "key", "value")}
    return training(seqfuse.attention, **operands, **options)


def lstm(steps: int = 64, batch: int = 8, data: Fill = normal, **options: Any) -> Call:
    weights = {"weight_ih": [weight(512, 128)], "weight_hh": [weight(512, 128)]}
    return training(seqfuse.lstm, x=data(steps, batch, 128), state_size=128, **weights, **options)


def ratio(call: Call, base: Call) -> float:
    seconds = alternate({"call": call, "base": base}, SECONDS)
    return seconds["call"] / seconds["base"]


def values() -> Iterator[Row]:
    factors = {"zero": 0, "subnormal": 1e-41, "tiny": 1e-20, "huge": 1e20, "infinite": np.inf}
    for operator in (embedding, layer_norm, feed_forward, attention, lstm):
        calls = {
            kind: operator(data=lambda *shape, factor=factor: normal(*shape) * np.float32(factor))
            for kind, factor in {"usual": 1, **factors, "NaN": np.nan}.items()
        }
        seconds = alternate(calls, SECONDS)
        usual = seconds.pop("usual")
        slowest = max(seconds, key=lambda kind: seconds[kind])
        yield f"{operator.__name__}, slowest values ({slowest})", seconds[slowest] / usual, 1.5


def peak_bytes(call: Call) -> int:
    """What a call adds to the process at its peak, outputs and scratch included."""

    def kilobytes(field: str) -> int:
        return int(Path("/proc/self/status").read_text().split(field + ":")[1].split()[0])

    seqfuse.clear_cache()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = kilobytes("VmRSS")
    call()
    return 1024 * (kilobytes("VmHWM") - before)


def keep_freed_memory() -> None:
    """Otherwise each large call takes fresh pages, whose cost on a virtual machine swings 4x."""
    trim_threshold, most_mappings = -1, -4
    ctypes.CDLL(None).mallopt(trim_threshold, -1)
    ctypes.CDLL(None).mallopt(most_mappings, 0)


def growth() -> Iterator[Row]:
    """Both sizes are past the second-level cache, so that they differ only in their work."""
    keep_freed_memory()
    cases: dict[str, tuple[Callable[[int], Call], int]] = {
        "embedding, rows": (lambda n: embedding(200_000 * n), 10),
        "embedding, vocabulary": (lambda n: embedding(vocabulary=200_000 * n), 10),
        "layer_norm, rows": (lambda n: layer_norm(40_000 * n), 10),
        "feed_forward, rows": (lambda n: feed_forward(4096 * n), 10),
        "attention, steps": (lambda n: attention(1024 * n), 100),
        "attention in a window, steps": (
            lambda n: attention(8192 * n, window_left=128, window_right=0),
            10,
        ),
        "lstm, steps": (lambda n: lstm(512 * n), 10),
        "lstm, batch": (lambda n: lstm(batch=64 * n), 10),
    }
    for name, (make, arithmetic) in cases.items():
        usual, large = make(1), make(10)
        yield f"{name} x 10, time", ratio(large, usual), 1.25 * arithmetic
        yield f"{name} x 10, memory", peak_bytes(large) / peak_bytes(usual), 1.25 * 10


def shapes() -> Iterator[Row]:
    half = np.linspace(0, 128, 16).astype(np.int64)
    yield "lstm, half padding", ratio(lstm(128, 16, lengths=half), lstm(128, 16)), 0.65

    layer = sf.freeze(torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True))
    x, offsets = torch.randn(1008, 256), torch.tensor([0, *range(512, 1009, 16)])
    packed = ratio(lambda: layer(x, offsets=offsets), lambda: layer(x.view(63, 16, 256)))
    yield "encoder layer, 512 + 31 x 16 tokens packed, over 63 x 16", packed, 1.5

    keys, query = normal(1, 4, 7500, 32), normal(1, 4, 1, 32)

    def decode(lengths: Iterator[int]) -> Call:
        def call() -> None:
            some = keys[:, :, : next(lengths)]
            seqfuse.attention(query=query, key=some, value=some, threads=1)

        return call

    new = decode(itertools.cycle(random.permutation(5000) + 1))
    known = decode(itertools.cycle(range(250, 5000, 500)))
    yield "attention, 5,000 new lengths, over known ones", ratio(new, known), 1.25


def threads() -> Iterator[Row]:
    cores = torch.get_num_threads()
    weights = {name: [seqfuse.pack_weight(weight(512, 128))] for name in ("weight_ih", "weight_hh")}
    x, h, c, y = normal(4, 1, 1, 128)

    def step(threads: int) -> Call:
        tensors = {"x": x, "hx": h, "cx": c, "y": y, "hy": h, "cy": c}
        return lambda: seqfuse.lstm(**tensors, **weights, state_size=128, threads=threads)

    yield "lstm, one step on all cores, over one", ratio(step(cores), step(1)), 1.1
    for batch in (1, 16):
        crowded = ratio(lstm(128, batch, threads=4 * cores), lstm(128, batch, threads=cores))
        yield f"lstm, batch {batch}, 4 threads a core, over 1", crowded, 5


STUDIES = {study.__name__: study for study in (values, growth, shapes, threads)}

if __name__ == "__main__":
    print("| Comparison | Ratio | Bound |\n|---|---|---|")
    exceeded = False
    for study in sys.argv[1:] or STUDIES:
        for name, measured, bound in STUDIES[study]():
            exceeded |= measured > bound
            print(f"| {name} | {measured:.2f} | {bound:g} |", flush=True)
    sys.exit(exceeded)
