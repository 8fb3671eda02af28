"""Opening models that were pickled in format 1.

They have classes of our making, and their configs name an attention implementation of ours.
"""

import sys
from functools import partial
from importlib import import_module
from typing import Any

from torch import nn

from seqfuse.torch._transformers import (
    EAGER,
    HAS_REGISTRY,
    AttentionInterface,
    AttentionMaskInterface,
    implementation_of,
    set_implementation,
)
from seqfuse.torch.guard._attachment import Role, attach

_STOCK_NAMES = {"seqfuse_sdpa": "sdpa", "seqfuse_eager": "eager"}


def _new(family: Any, name: str) -> nn.Module:
    """The family is a ``Family`` with the fields that it had then."""
    module: nn.Module = object.__new__(getattr(import_module(family.module), name))
    role = {
        family.layer: Role.TRANSFORMERS_LAYER,
        family.stack: Role.TRANSFORMERS_STACK,
        family.model: Role.TRANSFORMERS_MODEL,
    }[name]

    def set_state(state: dict[str, Any]) -> None:
        del vars(module)["__setstate__"]
        skips_padding = state.pop("_seqfuse_skips_padding", False)
        module.__setstate__(state)
        for inner in module.modules():
            migrate_config(inner)
        attach(module, role=role, skips_padding=skips_padding, frozen=name == family.model)

    vars(module)["__setstate__"] = set_state
    return module


def migrate_config(module: nn.Module) -> None:
    _rename(vars(module).get("config"))


def _rename(config: Any) -> None:
    if stock := _STOCK_NAMES.get(implementation_of(config) or ""):
        set_implementation(config, stock)


# The pickle of any other family calls nothing of ours that can reach its config. So the old names
# are registered, and the first call through one renames it.


def _mask(stock: str, *arguments: Any, **keywords: Any) -> Any:
    _rename(keywords.get("config"))
    return AttentionMaskInterface()[stock](*arguments, **keywords)


def _attend(stock: str, module: nn.Module, *arguments: Any, **keywords: Any) -> Any:
    migrate_config(module)
    function = AttentionInterface().get(stock) or getattr(
        sys.modules[type(module).__module__], EAGER
    )
    return function(module, *arguments, **keywords)


for _old, _stock in _STOCK_NAMES.items() if HAS_REGISTRY else ():
    AttentionInterface.register(_old, partial(_attend, _stock))
    AttentionMaskInterface.register(_old, partial(_mask, _stock))
