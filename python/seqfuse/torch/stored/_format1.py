"""Opening modules that were pickled in format 1, when converting a module changed its class."""

import sys
from importlib import import_module
from typing import Any

from torch import nn

from seqfuse.torch._internals import parameters_of
from seqfuse.torch.frozen._weight import ROWS, TRANSPOSE, can_freeze, freeze_weight
from seqfuse.torch.guard._attachment import attach


class Stored(nn.Module):
    """A base of our modules, which format 1 has in the place of converted stock ones too."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        frozen = state.get("_frozen", ())
        super().__setstate__({n: v for n, v in state.items() if n not in ("_frozen", "_entries")})
        for name in frozen:
            is_in_out = name in ("linear1_weight", "linear2_weight", "gate_weight")
            if can_freeze(weight := parameters_of(self)[name]):
                freeze_weight(weight, TRANSPOSE if is_in_out else ROWS)
                attach(self, frozen=True)
        if "transformers.modeling_utils" in sys.modules:  # We may be part of one of their models.
            import_module("seqfuse.torch.stored._format1_transformers")
