"""How everything is timed, and the machine's own limits."""

import ctypes
import statistics
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch

Call = Callable[[], Any]

ROUNDS = 5
SECONDS_A_ROUND = 0.12
# Idle threads spin for a while before they sleep, and each library has a pool of its own.
SECONDS_TO_GO_QUIET = 0.06


def _median_seconds(call: Call) -> float:
    time.sleep(SECONDS_TO_GO_QUIET)
    warm_until = time.perf_counter() + SECONDS_A_ROUND / 4
    while time.perf_counter() < warm_until:
        call()
    times: list[float] = []
    stop = time.perf_counter() + SECONDS_A_ROUND
    while (start := time.perf_counter()) < stop:
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def race(calls: dict[str, Call]) -> dict[str, float]:
    """The calls take turns for several rounds. Each one's time is its best round's median."""
    rounds = [{name: _median_seconds(call) for name, call in calls.items()} for _ in range(ROUNDS)]
    return {name: min(times[name] for times in rounds) for name in calls}


def alternate(calls: dict[str, Call], seconds: float = 0.4) -> dict[str, float]:
    """For calls that share one thread pool: they take short turns, so all meet the same noise.

    Each gets about `seconds`, and its time is the median of its turns.
    """
    turns: dict[str, list[float]] = {name: [] for name in calls}
    stop = time.perf_counter() + seconds * len(calls)
    while time.perf_counter() < stop or min(map(len, turns.values())) < 3:
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            if time.perf_counter() - start < SECONDS_A_ROUND:  # That call only warmed the caches.
                start = time.perf_counter()
                call()
            count = 1
            while time.perf_counter() - start < 0.005:
                call()
                count += 1
            turns[name].append((time.perf_counter() - start) / count)
    return {name: statistics.median(times) for name, times in turns.items()}


def native_library(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(
        str(Path(__file__).parents[2] / "build" / "benchmarks" / f"libseqfuse_{name}.so")
    )


@cache
def peak_flops() -> float:
    multiply_adds = native_library("machine").seqfuse_multiply_adds
    multiply_adds.restype = ctypes.c_double
    threads = torch.get_num_threads()
    return multiply_adds(threads) / race({"": lambda: multiply_adds(threads)})[""]


@cache
def copy_bandwidth() -> float:
    """Bytes read and written a second, in a copy of 256 MB."""
    source, target = torch.ones(2, 64 << 20)
    return 2 * source.nbytes / race({"": lambda: target.copy_(source)})[""]
