"""The rounded form of a weight, which follows the weight's values."""

import weakref
from typing import Any

import torch
from torch import Tensor

from seqfuse._native import ArgumentError, PackedWeight, fingerprint

EXACT = "exact"
PRECISIONS = (EXACT, "bfloat16", "int8", "int4")


def check_precision(precision: Any) -> None:
    if not isinstance(precision, str) or precision not in PRECISIONS:
        known = ", ".join(map(repr, PRECISIONS))
        raise ArgumentError(f"freeze: precision must be one of {known}, got {precision!r}")


def precision_for(dtype: torch.dtype, asked: str) -> str:
    """The kernels round no float64 weight, which a model may come to have after freezing."""
    return EXACT if dtype == torch.float64 else asked


class Rounding:
    """Remembers the last matrix that it packed.

    Anybody may write to a weight that has its own memory, and unseen. Reading it all is the only
    way to know, and is far quicker than packing it again.
    """

    def __init__(self, precision: str, input_sizes: tuple[float, ...] = ()) -> None:
        self.precision, self.input_sizes = precision, input_sizes
        self._last: tuple[Any, PackedWeight] | None = None

    def of(self, matrix: Tensor, known: PackedWeight | None = None) -> PackedWeight:
        """``known`` is what the matrix was unpacked from. Rounding that again would lose more."""
        in_order = matrix if matrix.is_contiguous() else matrix.t().contiguous()
        values = fingerprint(in_order.view(-1), torch.get_num_threads())
        key, last = (values, matrix.shape, matrix.stride(), matrix.dtype), self._last
        if last is None or last[0] != key:
            sizes = self.input_sizes if len(self.input_sizes) == matrix.shape[1] else ()
            packed = known or PackedWeight(
                matrix, precision_for(matrix.dtype, self.precision), sizes
            )
            last = self._last = key, packed
        return last[1]

    def mark(self, matrix: Tensor) -> None:
        """A compiled graph takes its own view of a weight, which leads only to the memory."""
        marks = vars(matrix.untyped_storage()).setdefault(
            "roundings", weakref.WeakValueDictionary()
        )
        marks[geometry_of(matrix)] = self


def geometry_of(view: Tensor) -> tuple[Any, Any, Any]:
    return view.shape, view.stride(), view.storage_offset()


def rounding_behind(view: Tensor) -> Rounding | None:
    """A Parameter that only shares the memory is another model's, and is not rounded."""
    marks = type(view) is Tensor and getattr(view.untyped_storage(), "roundings", None)
    return marks.get(geometry_of(view)) if marks else None
