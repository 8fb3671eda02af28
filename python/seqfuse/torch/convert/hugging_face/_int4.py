"""What rounding to 4 bits needs to know of a model. The loaders decide the same."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torch import nn

from seqfuse import _native
from seqfuse.torch._internals import children_of, parameters_of
from seqfuse.torch._transformers import PreTrainedModel
from seqfuse.torch.dispatch._routing import as_operands
from seqfuse.torch.guard._attachment import Role, role_of


def outside_layers(model: nn.Module) -> Iterator[Any]:
    """The parameters of a model's heads and front ends."""
    modules: list[Any] = [model] if isinstance(model, PreTrainedModel) else []
    while modules:
        if not isinstance(module := modules.pop(), nn.ModuleList | None):
            yield from parameters_of(module).values()
            modules += children_of(module).values()


def probe(model: Any) -> dict[int, tuple[float, ...]]:
    """By a weight's id, how large its inputs are, if this is a decoder that the loaders know.

    Native code reads the weights, and runs no module.
    """
    if role_of(model) is not Role.TRANSFORMERS_STACK:
        return {}
    named = model.named_parameters(remove_duplicate=False)
    weights = {name.replace(".base_layer.", "."): weight for name, weight in named}
    with suppress(_native.ArgumentError, NotImplementedError):
        config = model.config.to_dict() | {"auto_map": None}  # Its classes say what the model is.
        found = _native.probe(json.dumps(config, default=str), as_operands(weights.copy(), {}))
        return {id(weights[name]): tuple(sizes) for name, sizes in found.items()}
    return {}
