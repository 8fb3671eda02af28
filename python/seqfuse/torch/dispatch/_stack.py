"""The native stack for PyTorch's tensors, with gradients off."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqfuse import _native
from seqfuse.torch.dispatch._operators import LINEAR, Operator, Options
from seqfuse.torch.dispatch._routing import as_operands

MOST_NAMES = 1024


class StackBlock(NamedTuple):
    operator: Operator
    names: dict[str, str]  # For each slot, the name of the step's tensor.
    options: Options


class Stack:
    """It holds no tensor, so none is ever stale. Each step or ``holding`` gives the weights."""

    def __init__(self, blocks: Sequence[StackBlock]) -> None:
        self.blocks = blocks
        self.native = _native.Stack([(b.operator.name, b.names, b.options) for b in blocks])
        self._is_packable = {
            name: slot in block.operator.packable
            for block in blocks
            for slot, name in block.names.items()
        }
        self.is_settled = True  # No weight that it holds is waiting to be packed again.
        self._width: int | None = None

    def holding(self, weights: dict[str, Any]) -> "Stack":
        """The same stack, for steps that leave these out. Nothing may replace them meanwhile."""
        twin, last = copy.copy(self), self.blocks[-1]
        twin._width = weights[last.names["weight"]].shape[0] if last.operator is LINEAR else None
        operands = as_operands(weights, self._is_packable)
        twin.native, twin.is_settled = self.native.holding(operands), operands is weights
        return twin

    def run(self, tensors: dict[str, Any], cache: _native.StackCache | None) -> Tensor:
        """The hidden states come first, as "x"."""
        tensors = as_operands(tensors, self._is_packable)
        x, rows = tensors["x"], tensors.get("rows")
        shape = x.shape[:-1] if rows is None else rows.shape
        y = tensors["y"] = x.new_empty(*shape, self._width or x.shape[-1])
        self.native.run(tensors, cache, torch.get_num_threads())
        return y
