"""What the NumPy and PyTorch interfaces share."""

import math
from typing import Any

from seqfuse import _native

# In the order of the C++ DType, whose 0 stands for a tensor that is left out.
DTYPE_NAMES = ("", "bool", "int32", "int64", "float16", "bfloat16", "float32", "float64")
LISTS = (list, tuple)


def flatten(tensors: dict[str, Any]) -> dict[str, Any]:
    """Gives each entry of a list a name of its own, as in ``weight_ih[1]``."""
    entries = {}
    for name, value in tensors.items():
        if isinstance(value, LISTS):
            for index, entry in enumerate(value):
                entries[f"{name}[{index}]"] = entry
        else:
            entries[name] = value
    return entries


def slot_of(entry: str) -> str:
    return entry.partition("[")[0]


def split_flat_lstm_weights(
    flat: Any,
    input_size: int,
    state_size: int,
    num_layers: int = 1,
    bidirectional: bool = False,
    projection_size: int | None = None,
) -> dict[str, list[Any]]:
    """Views of MXNet's flat parameter vector, as keyword arguments for ``lstm``.

    ``flat`` is a NumPy array or a PyTorch tensor.
    """
    if flat.ndim != 1:
        raise _native.ArgumentError(f"lstm: the flat weights must be a vector, got {flat.shape}")
    layout = _native.flat_lstm_layout(
        len(flat), input_size, state_size, num_layers, bidirectional, projection_size
    )
    return {
        name: [flat[start : start + math.prod(shape)].reshape(shape) for start, shape in places]
        for name, places in layout.items()
    }
