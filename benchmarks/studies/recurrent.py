"""The LSTM, the GRU and the RNN: against their peers, at lower precision, and in a server."""

import copy
import os
import random
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from harness.problems import RECURRENT, Row, build, cpu_rows, modes_of
from harness.timing import Call, alternate
from peers.comparison import MODES, header, measure, milliseconds
from peers.libraries import PEERS
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import seqfuse.torch as sf


def _row(name: str, steps: int, batch: int, input: int, hidden: int, **others: object) -> Row:
    sizes = {"steps": steps, "batch": batch, "input": input, "hidden": hidden, "layers": 1}
    return {"name": name, **sizes, **others}


TYPICAL = ("stream-step", "speaker", "forecast", "ocr", "word-lm")  # Of workloads.json.
NARROW = [
    _row("audio-8", 48000, 1, 1, 8, modes=["infer"]),
    _row("audio-16", 48000, 1, 1, 16, modes=["infer"]),
    _row("audio-20", 2000, 1, 1, 20),
    _row("keyword", 500, 2, 40, 64),
    _row("swarm-8", 8, 4096, 4, 8),
    _row("swarm-32", 12, 2048, 16, 32),
]


def _drawn_rows(count: int = 8) -> list[Row]:
    """Sizes that nothing was tuned to, each with at most 10^9 multiply-adds in an LSTM."""
    draw, rows = random.Random(0), []
    while len(rows) < count:
        steps, batch, input, hidden = (
            round(most ** draw.random()) for most in (300, 3000, 300, 100)
        )
        hidden = 5 * hidden + draw.randrange(5)
        if steps * batch * 4 * hidden * (input + hidden) <= 1e9:
            name = f"{steps} x {batch} x {input} x {hidden}"
            rows.append(_row(name, steps, batch, input, hidden, bidirectional=len(rows) % 4 == 3))
    return rows


def _against_peers(title: str, rows: list[Row]) -> Iterator[str]:
    peers = [PEERS["pytorch"], PEERS["onnxruntime"]]
    for mode, heading in MODES.items():
        if not any(mode in modes_of(row) for row in rows):
            continue
        yield header(
            f"{heading} of {title}",
            *(
                "Row",
                *(f"{kind.upper()}{unit}" for kind in RECURRENT for unit in (", ms", " ratio")),
            ),
        )
        for row in [row for row in rows if mode in modes_of(row)]:
            cells = [row["name"]]
            for kind in RECURRENT:
                result = measure(kind, row, mode, peers, seconds=1)
                assert result
                ratio = f"**{result.ratio}**" if result.verdict == "lost" else str(result.ratio)
                cells += [milliseconds(result.ours), ratio]
            yield f"| {' | '.join(cells)} |"


def recurrent(pattern: str) -> Iterator[str]:
    rows = [row for _, row in cpu_rows("lstm ") if row["name"] in TYPICAL] + NARROW
    yield from _against_peers("recurrent layers", [row for row in rows if pattern in row["name"]])


def recurrent_drawn(_: str) -> Iterator[str]:
    yield from _against_peers("random steps x batch x input x hidden", _drawn_rows())


@torch.no_grad()
def recurrent_precisions(_: str) -> Iterator[str]:
    yield header("Frozen recurrent layers, in ms", "Row", "float32", "bfloat16", "int8")
    for _operator, row in cpu_rows("lstm "):
        for kind in ("lstm", "gru") if row["hidden"] >= 256 and "projection" not in row else ():
            problem = build(kind, row)
            frozen = {
                p: sf.freeze(copy.deepcopy(problem.ours), precision=p)
                for p in (None, "bfloat16", "int8")
            }
            times = alternate({str(p): problem.call(m, "infer") for p, m in frozen.items()}, 0.1)
            exact, *lower = times.values()
            cells = " | ".join(f"{milliseconds(t)} ({exact / t:.2f}x)" for t in lower)
            yield f"| {kind} {row['name']} | {milliseconds(exact)} | {cells} |"


def _calls_a_second(call: Call, callers: int, threads: int, seconds: float) -> float:
    counts, ready = [0] * callers, threading.Barrier(callers)

    @torch.no_grad()
    def serve(caller: int) -> None:
        torch.set_num_threads(threads)
        call()
        ready.wait()
        start = time.perf_counter()
        while time.perf_counter() - start < seconds:
            call()
            counts[caller] += 1
        rates.append(counts[caller] / (time.perf_counter() - start))

    rates: list[float] = []
    workers = [threading.Thread(target=serve, args=(caller,)) for caller in range(callers)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    return sum(rates)


def _rates(call: Call, settings: list[tuple[int, int]], seconds: float) -> list[str]:
    """For each count of callers and of threads, the median and the range of five turns."""
    rounds = [[_calls_a_second(call, *setting, seconds) for setting in settings] for _ in range(5)]
    by_setting = map(sorted, zip(*rounds, strict=True))
    return [f"{rates[2]:.0f} ({rates[0]:.0f}-{rates[-1]:.0f})" for rates in by_setting]


@contextmanager
def _busy_cores() -> Iterator[None]:
    command = [sys.executable, "-Sc", "while True: pass"]
    others = [subprocess.Popen(command) for _ in os.sched_getaffinity(0)]
    try:
        yield
    finally:
        for other in others:
            other.kill()
            other.wait()


def serving(_: str) -> Iterator[str]:
    """On the busy machine, other programs want every core."""
    yield header(
        "Calls a second to one frozen LSTM, from all callers together",
        *("steps x batch x hidden", "1 caller", "2 callers", "4 callers"),
        *("Busy machine, 1 thread", "Busy machine, all threads"),
    )
    threads = torch.get_num_threads()
    calls = {
        f"{steps} x {batch} x {hidden}": partial(
            sf.freeze(nn.LSTM(hidden, hidden)), torch.randn(steps, batch, hidden)
        )
        for steps, batch, hidden in ((200, 1, 256), (50, 4, 512), (100, 16, 128))
    }
    cells = {
        name: _rates(call, [(callers, threads) for callers in (1, 2, 4)], 0.15)
        for name, call in calls.items()
    }
    with _busy_cores():  # Last, since the library remembers that for a while.
        for name, call in calls.items():
            cells[name] += _rates(call, [(1, 1), (1, threads)], 0.4)
    for name, some in cells.items():
        yield f"| {name} | {' | '.join(some)} |"
    torch.set_num_threads(threads)


@torch.no_grad()
def packed_sequences(_: str) -> Iterator[str]:
    yield header(
        "One sample of 2,000 steps and 255 of 10, in ms", "Layer", "seqfuse", "PyTorch", "Ratio"
    )
    x = pack_sequence([torch.randn(steps, 64) for steps in [2000] + [10] * 255])
    for name, kind in RECURRENT.items():
        stock = kind(64, 128, bidirectional=True)
        models = {"ours": sf.freeze(copy.deepcopy(stock)), "stock": stock}
        times = alternate({who: partial(model, x) for who, model in models.items()})
        both = " | ".join(map(milliseconds, times.values()))
        yield f"| {name} | {both} | {times.ratio('stock', 'ours')} |"


RECURRENT_STUDIES = (recurrent, recurrent_drawn, recurrent_precisions, packed_sequences, serving)
