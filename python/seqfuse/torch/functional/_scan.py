from typing import Any

from torch import Tensor

from seqfuse.torch.dispatch._calls import split_arguments
from seqfuse.torch.dispatch._operators import GATED_DELTA_RULE, SELECTIVE_SCAN, Operator


def _run(operator: Operator, arguments: dict[str, Any]) -> tuple[Tensor, Tensor]:
    y, next_state, *_ = operator(*split_arguments(operator, arguments), ("y", "next_state"))
    return y, next_state


def selective_scan(
    x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, **arguments: Any
) -> tuple[Tensor, Tensor]:
    """The SelectiveScan operator, with the C++ names and defaults. Returns y and the next state."""
    return _run(SELECTIVE_SCAN, {"x": x, "dt": dt, "a": a, "b": b, "c": c} | arguments)


def gated_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **arguments: Any
) -> tuple[Tensor, Tensor]:
    """The GatedDeltaRule operator, likewise."""
    tensors = {"query": query, "key": key, "value": value, "g": g, "beta": beta}
    return _run(GATED_DELTA_RULE, tensors | arguments)
