"""The native model of a known family for PyTorch's tensors, with gradients off."""

import json
from typing import Any

import torch
from torch import Tensor

from seqfuse import _native
from seqfuse.torch.dispatch._routing import as_operands


class Transformer:
    """``live`` is what the modules have in place of the config's settings; see family.h."""

    def __init__(
        self, config: Any, live: Any, weights: dict[str, Tensor], is_packable: dict[str, bool]
    ) -> None:
        self.weights, self._is_packable = weights, is_packable
        texts = json.dumps(config, default=str), json.dumps(live, default=float)
        self.native = _native.Transformer(*texts, list(weights))

    def run(
        self,
        ids: Tensor,
        real: Tensor | None,
        token_types: Tensor | None,
        y: Tensor,
        angles: dict[str, Any],
        skips_padding: bool,
        first_only: bool,
    ) -> None:
        weights = as_operands(self.weights.copy(), self._is_packable)
        threads = torch.get_num_threads()
        self.native.run(
            weights, ids, real, token_types, y, angles, skips_padding, first_only, threads
        )
