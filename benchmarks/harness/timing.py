"""How everything is timed, and the machine's own limits."""

import ctypes
import math
import statistics
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate, repeat
from pathlib import Path
from typing import Any, NamedTuple

import torch

Call = Callable[[], Any]

ROUNDS = 5  # The fewest whose range holds the true median nine times in ten.
PATIENCE = 1.0  # Multiplies every time limit.
STEADY = 1.04  # The most that a steady ratio's interval spans.
FAR_BEHIND = 1.3
# Idle threads spin for a while before they sleep, and each library has a pool of its own.
SECONDS_TO_GO_QUIET = 0.06
SECONDS_A_TURN = 0.012
SECONDS_A_TURN_AFTER_REST = 0.05
SECONDS_A_READING = 0.0005  # So that reading the clock, or entering C++, costs next to nothing.


@dataclass(frozen=True)
class NativeLoop:
    """A call that is repeated inside C or C++, so that its time has no Python in it."""

    run: Callable[[int], None]
    results: tuple[Any, ...]

    def __call__(self) -> tuple[Any, ...]:
        self.run(1)
        return self.results


class Ratio(NamedTuple):
    median: float
    low: float
    high: float

    @classmethod
    def of(cls, samples: list[float]) -> "Ratio":
        """With the sign test's 90% interval, which assumes nothing of the noise's shape."""
        ordered, count = sorted(samples), len(samples)
        tails = accumulate(math.comb(count, below) / 2**count for below in range(count))
        dropped = max(sum(tail <= 0.05 for tail in tails) - 1, 0)
        return cls(statistics.median(ordered), ordered[dropped], ordered[-1 - dropped])

    def __str__(self) -> str:
        median, low, high = (f"{x:.{1 if self.median >= 10 else 2}f}" for x in self)
        return f"{median}x ({low}-{high})"


class Times(dict[Any, float]):
    """The seconds that each contender's call takes: the median over its turns."""

    def __init__(self, turns: dict[Any, list[float]]) -> None:
        super().__init__({name: statistics.median_low(some) for name, some in turns.items()})
        self._turns = turns

    def ratio(self, name: Any, base: Any) -> Ratio:
        """One's time over the other's, round by round, so that a slow spell cancels out."""
        pairs = zip(self._turns[name], self._turns[base], strict=False)
        return Ratio.of([seconds / base_seconds for seconds, base_seconds in pairs])

    def fastest_rival(self) -> Any:
        """Of all but the first contender, the fastest that took part in every round."""
        first, *rivals = self._turns
        stayed = (name for name in rivals if len(self._turns[name]) == len(self._turns[first]))
        return min(stayed, key=self.__getitem__)


def _seconds_a_call(call: Call, count: int) -> float:
    start = time.perf_counter()
    if isinstance(call, NativeLoop):
        call.run(count)
    else:
        for _ in repeat(None, count):
            call()
    return (time.perf_counter() - start) / count


def _turn(call: Call, seconds: float) -> float:
    """The first third only warms the caches and wakes the threads, unless the call is long."""
    start = time.perf_counter()
    reading = _seconds_a_call(call, 1)
    if reading > SECONDS_A_TURN_AFTER_REST:
        return reading
    while time.perf_counter() < start + seconds / 3:
        reading = _seconds_a_call(call, math.ceil(SECONDS_A_READING / reading))
    readings: list[float] = []
    while not readings or time.perf_counter() < start + seconds:
        readings.append(_seconds_a_call(call, math.ceil(SECONDS_A_READING / reading)))
    return statistics.median(readings)


def race(
    calls: dict[Any, Call],
    seconds: float = 3.0,
    *,
    own_threads: Collection[Any] | None = None,
    only_fastest: bool = False,
) -> Times:
    """The calls take turns until their ratios to the first are steady, or `seconds` have passed.

    `own_threads` names those that do not run on OpenMP's pool; by default, any may not. With
    `only_fastest`, only the first's fastest rival matters, and those far behind it stop early.
    """
    apart = calls if own_threads is None else own_threads
    pools = {name: index for index, name in enumerate(apart, 1)}  # OpenMP's is 0.
    turn_seconds = SECONDS_A_TURN_AFTER_REST if pools else SECONDS_A_TURN
    for call in calls.values():
        call()
    turns: dict[Any, list[float]] = {name: [] for name in calls}
    first, *rivals = calls
    stop, spinning = time.perf_counter() + PATIENCE * seconds, -1
    while True:
        rounds = len(turns[first]) + 1
        for name in [first, *rivals][:: 1 if rounds % 2 else -1]:  # So nobody always goes first.
            if pools and pools.get(name, 0) != spinning:
                time.sleep(SECONDS_TO_GO_QUIET)
                spinning = pools.get(name, 0)
            turns[name].append(_turn(calls[name], turn_seconds))
        times = Times(turns)
        if only_fastest and rounds >= 2:
            best = {name: min(turns[name]) for name in rivals}
            rivals = [name for name in rivals if best[name] < FAR_BEHIND * min(best.values())]
        judged = [times.fastest_rival()] if only_fastest else rivals
        ratios = (times.ratio(name, first) for name in judged)
        steady = all(ratio.high <= STEADY * ratio.low for ratio in ratios)
        if rounds >= ROUNDS and (steady or time.perf_counter() > stop):
            return times


def alternate(calls: dict[Any, Call], seconds: float = 0.4) -> Times:
    """A race of calls that share one thread pool, and so need no rests. Each may get `seconds`."""
    return race(calls, seconds * len(calls), own_threads=())


def native_library(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(
        str(Path(__file__).parents[2] / "build" / "benchmarks" / f"libseqfuse_{name}.so")
    )


def _best_seconds(call: Call) -> float:
    """Noise only ever lowers a limit, and a limit that is too low flatters every share of it."""
    return min(_turn(call, SECONDS_A_TURN) for _ in range(10))


def peak_flops() -> float:
    """Measured anew each time, since on a shared host it changes from one minute to the next."""
    multiply_adds = native_library("machine").seqfuse_multiply_adds
    multiply_adds.restype = ctypes.c_double
    threads = torch.get_num_threads()
    return multiply_adds(threads) / _best_seconds(lambda: multiply_adds(threads))


@cache
def copy_bandwidth() -> float:
    """Bytes read and written a second, in a copy of 256 MB."""
    source, target = torch.ones(2, 64 << 20)
    return 2 * source.nbytes / _best_seconds(lambda: target.copy_(source))


def read_bandwidth() -> float:
    """Bytes a second, with the best number of streams for each thread. It too is measured anew."""
    read = native_library("machine").seqfuse_read_memory
    read.restype = ctypes.c_double
    calls = [partial(read, torch.get_num_threads(), streams) for streams in (1, 2, 4, 8)]
    return max(call() / _best_seconds(call) for call in calls)
