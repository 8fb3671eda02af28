"""Any number of texts through a model, a few at a time."""

import collections
import contextlib
import itertools
import os
import sys
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from seqfuse import _native
from seqfuse._models._inputs import Floats, checked_count, checked_text
from seqfuse._models._source import is_at_terminal
from seqfuse._models._texts import Item
from seqfuse._native import ArgumentError

Result = TypeVar("Result")

# Some 500 tokens: enough rows for one thread's products, and few enough that threads end together.
_CHUNK_CHARACTERS = 2000
_CHARACTERS_OF_SPECIAL_TOKENS = 8
# With fewer chunks than this for each thread, too many would idle at the end.
_CHUNKS_A_THREAD = 6
_PROGRESS_SECONDS = 2.0


def checked_items(name: str, items: Any, takes_pairs: bool = False) -> Iterator[Item]:
    def checked(index: int, item: Any) -> Item:
        if takes_pairs and isinstance(item, list | tuple | np.ndarray) and len(item) == 2:
            first, second = (checked_text(f"{name}[{index}][{i}]", item[i]) for i in (0, 1))
            return first, second
        return checked_text(f"{name}[{index}]", item)

    is_table = hasattr(items, "keys") and getattr(items, "ndim", 2) != 1
    is_scalar = isinstance(items, str | bytes) or getattr(items, "ndim", 1) == 0
    if is_table or is_scalar or not isinstance(items, Iterable):
        raise ArgumentError(f"{name} must be a list of strings, got {type(items).__name__}")
    return itertools.starmap(checked, enumerate(items))


class Job:
    """Texts that are in memory are checked at once, so that a long job cannot fail near its end."""

    def __init__(self, texts: Any, threads: int, takes_pairs: bool = False) -> None:
        texts = [texts] if isinstance(texts, str) else texts
        self._items: Iterable[Item] = checked_items("texts", texts, takes_pairs)
        if isinstance(texts, list | tuple | np.ndarray):
            self._items = list(self._items)
        self._count = len(texts) if isinstance(texts, Sized) else None
        threads = checked_count("threads", threads, 0) or _native.default_threads()
        self._threads = min(threads, os.cpu_count() or 1)

    def rows(self, compute: Callable[[list[Item], int], Floats]) -> Floats:
        """What ``compute(items, threads)`` gives for each chunk, end to end."""
        with contextlib.closing(self.results(compute)) as results:
            first = next(results)
            if not isinstance(self._items, list):
                return np.concatenate([first, *results])
            rows, done = np.empty((len(self._items), first.shape[1]), np.float32), 0
            for part in itertools.chain([first], results):
                rows[done : done + len(part)] = part
                done += len(part)
            return rows

    def results(
        self, compute: Callable[[list[Item], int], Result]
    ) -> Generator[Result, None, None]:
        """In order, and at least one. In a long job each thread takes chunks of its own: none waits
        for another, and some tokenise while the others compute."""
        chunks = _chunks(self._items)
        enough = _CHUNKS_A_THREAD * self._threads
        first = list(itertools.islice(chunks, enough))
        if len(first) < enough:
            yield compute([item for chunk in first for item in chunk], self._threads)
            return
        chunks = itertools.chain(first, chunks)
        pool = ThreadPoolExecutor(self._threads)
        pending: collections.deque[tuple[int, Future[Result]]] = collections.deque()
        progress = _Progress(self._count)
        try:
            while True:
                for chunk in itertools.islice(chunks, enough - len(pending)):
                    pending.append((len(chunk), pool.submit(compute, chunk, 1)))
                if not pending:
                    return
                count, future = pending.popleft()
                yield future.result()
                progress.add(count)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C waits for no chunk.
            progress.erase()


def _chunks(items: Iterable[Item]) -> Iterator[list[Item]]:
    chunk, size = [], 0
    for item in items:
        chunk.append(item)
        size += len(item) if isinstance(item, str) else len(item[0]) + len(item[1])
        size += _CHARACTERS_OF_SPECIAL_TOKENS
        if size >= _CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


class _Progress:
    """A line at a terminal, while a job is long."""

    def __init__(self, total: int | None) -> None:
        self._total, self._done, self._line = total, 0, ""
        self._start = time.monotonic()
        self._next = self._start + (_PROGRESS_SECONDS if is_at_terminal() else float("inf"))

    def add(self, count: int) -> None:
        self._done += count
        now = time.monotonic()
        if now < self._next:
            return
        self._next = now + _PROGRESS_SECONDS / 8
        line = f"seqfuse: {self._done:,} texts"
        if self._total:
            left = round((now - self._start) * (self._total / self._done - 1))
            line += f" of {self._total:,}, {left // 60}:{left % 60:02} left"
        self._write(line)

    def erase(self) -> None:
        if self._line:
            self._write("")

    def _write(self, line: str) -> None:
        print(line.ljust(len(self._line)), end="\r", file=sys.stderr, flush=True)
        self._line = line
