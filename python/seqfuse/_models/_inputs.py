"""A caller's arrays and texts, checked."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from seqfuse._native import ArgumentError

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]


def integers(name: str, values: ArrayLike | None) -> Integers | None:
    if values is None:
        return None
    array = np.asarray(values)
    if array.size and array.dtype.kind not in "iu":
        raise ArgumentError(f"{name} must be integers, got {array.dtype}")
    return array.astype(np.int64, copy=False)


def floats(name: str, values: ArrayLike) -> Floats:
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise ArgumentError(f"{name} must be real numbers, got {array.dtype}")
    return array.astype(np.float32, copy=False)


def checked_text(name: str, text: Any) -> str:
    if not isinstance(text, str):
        remedy = "; decode it first" if isinstance(text, bytes) else ""
        raise ArgumentError(f"{name} must be a string, got {type(text).__name__}{remedy}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ArgumentError(
            f"{name} is not valid Unicode: character {error.start} is a lone surrogate; "
            "replace it, as text.encode(errors='replace').decode() does"
        ) from None
    return text


def checked_count(name: str, value: Any, least: int) -> int | None:
    if value is not None and (not isinstance(value, int | np.integer) or value < least):
        raise ArgumentError(f"{name} must be an integer, at least {least}, got {value!r}")
    return None if value is None else int(value)
