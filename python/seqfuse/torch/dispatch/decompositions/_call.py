"""What an operator hands on to the operators that it is made of."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqfuse.torch.dispatch.decompositions._ring import Ring

Outputs = dict[str, Tensor]
Entries = Mapping[int, Tensor]  # Of a list of tensors. An optional list may be empty.
NO_ENTRIES: Entries = {}


class Call(NamedTuple):
    wanted: tuple[str, ...]
    elementary: bool
    ring: Ring
    seed: Tensor | None
    training: bool
    dropout_layer: int

    @staticmethod
    def taken_from(
        arguments: dict[str, Any], wanted: tuple[str, ...], elementary: bool, device: torch.device
    ) -> "Call":
        """Removes what it holds from ``arguments``."""
        ring = Ring(arguments.pop("nranks", 1), arguments.pop("ring_id", -1))
        seed, training = arguments.pop("seed", None), arguments.pop("training", False)
        if ring.sharded and training:
            seed = ring.agree_on_seed(seed, device)
        return Call(wanted, elementary, ring, seed, training, arguments.pop("dropout_layer", 0))

    def in_layer(self, layer: int) -> "Call":
        return Call(self.wanted, self.elementary, self.ring, self.seed, self.training, layer)
