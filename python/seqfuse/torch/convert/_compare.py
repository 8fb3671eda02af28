"""A converted model against its stock self, on the user's own input."""

import copy
import math
import statistics
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seqfuse.torch.convert._in_place import restore
from seqfuse.torch.convert._report import report
from seqfuse.torch.convert._roles import module_of
from seqfuse.torch.guard._attachment import attachment_of

_LEAST_TURNS = 3
_SECONDS = 1.0
_CALLS_IN_A_TURN = 3  # At most. The first one warms the caches.


@dataclass(frozen=True)
class Comparison:
    error: float  # The largest difference in any output, relative to that output's largest value.
    seconds: float
    stock_seconds: float

    @property
    def speedup(self) -> float:
        return self.stock_seconds / self.seconds

    def __str__(self) -> str:
        return (
            f"seqfuse {self.seconds * 1e3:.3f} ms, stock {self.stock_seconds * 1e3:.3f} ms: "
            f"{self.speedup:.2f}x as fast, with a relative error of {self.error:.1e}"
        )


def compare(model: Any, /, *arguments: Any, **keywords: Any) -> Comparison:
    """Calls a converted model and a restored copy of it, and prints the error and both times.

    Both run in eval mode with gradients off. The model and the arguments are left as they were.
    """
    module = module_of(model)
    if not (any(map(attachment_of, module.modules())) or any(e.fused for e in report(module))):
        raise ValueError("compare: the model is not converted; call accelerate or freeze first")
    stock = restore(copy.deepcopy(module)).eval()
    if module is not model:
        pipeline = copy.copy(model)
        pipeline.model, stock = stock, pipeline
    modes = {inner: inner.training for inner in module.modules()}
    try:
        module.eval()
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            comparison = _race([model, stock], arguments, keywords)
    finally:
        for inner, training in modes.items():
            inner.training = training
    print(comparison)
    return comparison


def _race(models: list[Any], arguments: Any, keywords: Any) -> Comparison:
    """They take turns, so both meet the same noise."""

    def call(model: Any) -> tuple[Any, float]:
        # A model may write to its arguments, as to a cache, and may draw random numbers.
        fresh, fresh_keywords = _copied((arguments, keywords))
        torch.default_generator.manual_seed(0)
        start = time.perf_counter()
        result = model(*fresh, **fresh_keywords)
        return result, time.perf_counter() - start

    (ours, _), (theirs, seconds) = map(call, models)
    error = _error(list(_leaves(ours)), list(_leaves(theirs)))
    calls = _CALLS_IN_A_TURN if seconds < _SECONDS / 20 else 1
    turns: list[list[float]] = []
    stop = time.perf_counter() + _SECONDS
    while len(turns) < _LEAST_TURNS or time.perf_counter() < stop:
        turns.append([min(call(model)[1] for _ in range(calls)) for model in models])
    return Comparison(error, *map(statistics.median, zip(*turns, strict=True)))


def _copied(inputs: Any) -> Any:
    """deepcopy refuses a tensor that has a history, unless it has been copied already."""
    tensors = (leaf for leaf in _leaves(inputs) if isinstance(leaf, Tensor))
    return copy.deepcopy(inputs, {id(tensor): tensor.detach().clone() for tensor in tensors})


def _leaves(value: Any) -> Iterator[Any]:
    """The tensors, arrays, numbers and strings in it. Other objects, as caches, are passed over."""
    if isinstance(value, Tensor | np.ndarray | np.number | int | float | str):
        yield value
    elif isinstance(value, Mapping):
        yield from _leaves(list(value.values()))
    elif isinstance(value, list) and {*map(type, value)} == {float}:  # A pipeline's vector.
        yield np.array(value)
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _leaves(item)
    elif is_dataclass(value) or isinstance(value, torch.distributions.Distribution):
        yield from _leaves(vars(value))


def _error(ours: list[Any], theirs: list[Any]) -> float:
    """NaN if the results hold nothing to compare."""
    if len(ours) != len(theirs):
        return math.inf
    return max(map(_distance, ours, theirs), default=math.nan)


def _distance(ours: Any, theirs: Any) -> float:
    """Infinite if tokens, labels or shapes differ, or if only one side is finite somewhere."""
    if isinstance(ours, str) or isinstance(theirs, str):
        return 0.0 if ours == theirs else math.inf
    ours, theirs = (torch.as_tensor(value) for value in (ours, theirs))
    if ours.shape != theirs.shape:
        return math.inf
    differs = (ours != theirs) & ~(ours.isnan() & theirs.isnan())
    if not differs.any():
        return 0.0
    if not (theirs.is_floating_point() or theirs.is_complex()):
        return math.inf
    # A score near the dtype's limit stands for "masked", and sets no scale.
    scale = theirs.abs().where(theirs.abs() < torch.finfo(theirs.dtype).max / 2, 0).max()
    gap = (ours[differs] - theirs[differs]).abs().max().double() / scale
    return math.inf if gap.isnan() else float(gap)
