"""The native stack for PyTorch's tensors, with gradients off."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqfuse import _native
from seqfuse.torch.dispatch._operators import Operator, Options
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

    def run(self, tensors: dict[str, Any], cache: _native.StackCache | None) -> Tensor:
        """The hidden states come first, as "x"."""
        if _native.survey(tensors, SURVEYED, self._is_packable, False) != _native.PLAIN:
            tensors = {name: self._operand(name, tensor) for name, tensor in tensors.items()}
        x = tensors["x"]
        y = tensors["y"] = x.new_empty(x.shape)
        self.native.run(tensors, cache, torch.get_num_threads())
        return y

    def _operand(self, name: str, tensor: Any) -> Any:
        if type(tensor) not in ORDINARY_OR_NONE:
            raise _native.ArgumentError(f"stack: {name} is a {type(tensor).__name__}")
        if type(tensor) is FrozenWeight:
            return operand_of(tensor, self._is_packable.get(name, False))
        return tensor if tensor is None else tensor.resolve_neg()
