"""The converted classes. Each is a subclass of the stock one, made on first use.

It also bears the stock one's name and module, by which transformers looks up much about a model.
"""

import importlib
from functools import cache, wraps
from typing import Any

from torch import nn

from seqfuse.torch._hugging_face._families import FAMILIES, Family
from seqfuse.torch._hugging_face._layer import Converted, FusedLayer, expected_children
from seqfuse.torch._hugging_face._model import RECIPE, WholeModel
from seqfuse.torch._hugging_face._stack import SKIPS_PADDING, PackingStack


@cache
def _converted_class(family: Family, name: str) -> type[nn.Module]:
    stock = getattr(importlib.import_module(family.module), name)
    ours: Any = {family.layer: FusedLayer, family.stack: PackingStack}.get(name, WholeModel)

    @wraps(stock.forward)  # Trainers and pipelines read a model's signature.
    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        return WholeModel.forward(self, *arguments, **keywords)

    def reduce(self: Any, _protocol: int) -> Any:
        state = self.__getstate__()
        state.pop(RECIPE, None)
        return _new, (family, name), state

    members = {
        "__module__": family.module,
        "__reduce_ex__": reduce,
        "family": family,
        "expected": expected_children(family.layout),
        "forward": forward if ours is WholeModel else ours.forward,
        "stock_forward": stock.forward,
    }
    return type(name, (stock, ours), members)


def _new(family: Family, name: str) -> nn.Module:
    """For pickle, which would find the stock class under the name."""
    return object.__new__(_converted_class(family, name))


def _convert(module: nn.Module, *roles: str) -> None:
    kind = type(module)
    if (
        isinstance(module, Converted)
        or "forward" in vars(module)
        or getattr(module, "is_decoder", False)
    ):
        return
    for family in FAMILIES:
        if kind.__module__ == family.module and kind.__name__ in (
            getattr(family, role) for role in roles
        ):
            module.__class__ = _converted_class(family, kind.__name__)


def convert(module: nn.Module, skip_padding: bool) -> None:
    _convert(module, "layer", "stack")
    if skip_padding and isinstance(module, PackingStack):
        vars(module)[SKIPS_PADDING] = True


def fuse_whole(module: nn.Module) -> None:
    _convert(module, "model")


def revert(module: nn.Module) -> None:
    if isinstance(module, Converted):
        module.__class__ = type(module).__bases__[0]
        for name in (RECIPE, SKIPS_PADDING):
            vars(module).pop(name, None)
