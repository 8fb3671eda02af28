"""The native stack for PyTorch's tensors, with gradients off."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqfuse import _native
from seqfuse.torch.dispatch._operators import LINEAR, Operator, Options
from seqfuse.torch.dispatch._routing import ORDINARY_OR_NONE, SURVEYED
from seqfuse.torch.frozen._weight import FrozenWeight, operand_of

MOST_NAMES = 1024


class StackBlock(NamedTuple):
    operator: Operator
    names: dict[str, str]  # For each slot, the name of the step's tensor.
    options: Options


class Stack:
    """It holds no tensor. Each step hands it the weights, so none is ever stale."""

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
        operands = self._operands(weights)
        twin.native, twin.is_settled = self.native.holding(operands), operands is weights
        return twin

    def run(self, tensors: dict[str, Any], cache: _native.StackCache | None) -> Tensor:
        """The hidden states come first, as "x"."""
        tensors = self._operands(tensors)
        x, rows = tensors["x"], tensors.get("rows")
        shape = x.shape[:-1] if rows is None else rows.shape
        y = tensors["y"] = x.new_empty(*shape, self._width or x.shape[-1])
        self.native.run(tensors, cache, torch.get_num_threads())
        return y

    def _operands(self, tensors: dict[str, Any]) -> dict[str, Any]:
        if _native.survey(tensors, SURVEYED, self._is_packable, False) == _native.PLAIN:
            return tensors
        return {name: self._operand(name, tensor) for name, tensor in tensors.items()}

    def _operand(self, name: str, tensor: Any) -> Any:
        if type(tensor) not in ORDINARY_OR_NONE:
            raise _native.ArgumentError(f"stack: {name} is a {type(tensor).__name__}")
        if type(tensor) is FrozenWeight:
            return operand_of(tensor, self._is_packable.get(name, False))
        return tensor if tensor is None else tensor.resolve_neg()
