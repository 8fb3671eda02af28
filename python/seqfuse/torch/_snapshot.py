"""A quick way to tell that nothing about some modules has changed since they were examined."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

from torch import nn
from torch.nn.modules import module as hooks

from seqfuse import _native

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class Snapshot:
    """Which objects the modules' types, attributes, children, parameters and hooks were.

    It keeps them alive, so that nothing new can take an old one's address. It says nothing about
    what is inside a tensor.
    """

    def __init__(self, modules: Iterable[nn.Module], *others: dict[str, Any]) -> None:
        self._modules = tuple(modules)
        tables = [*others, *(getattr(hooks, "_global" + name) for name in _HOOKS)]
        for module in self._modules:
            tables += [vars(module), module._modules, module._parameters]
            tables += [getattr(module, name) for name in _HOOKS]
        self._tables = tuple(tables)
        held: list[Any] = [*map(type, self._modules)]
        for table in tables:
            held += [*chain.from_iterable(dict.items(table)), None]
        self._held = tuple(held)

    def holds(self) -> bool:
        return _native.unchanged(self._modules, self._tables, self._held)
