"""A quick way to tell, before each call, that nothing on which a decision rested has changed."""

from collections.abc import Iterable
from itertools import chain
from typing import Any, NamedTuple

from torch import nn

from seqfuse.torch._internals import GLOBAL_HOOKS, buffers_of, children_of, hooks_of, parameters_of

Attribute = tuple[Any, str, Any]  # An owner, a name, and the value that it had.
Table = dict[Any, Any] | list[Any]


class Guard(NamedTuple):
    """What ``_native.holds(guard, module)`` checks. It says nothing of what is inside a tensor.

    It compares addresses, and keeps the objects alive, so that nothing new can take an old one's.
    A module keeps its guards, which therefore hold neither it nor its dict.
    """

    # Each (name, method) of the module's class. The instance may have its own only of the first.
    methods: tuple[tuple[str, Any], ...] = ()
    attributes: tuple[Attribute, ...] = ()
    contents: tuple[Any, ...] = ()  # See contents_of(). If empty, those may be anything.
    inner: tuple[nn.Module, ...] = ()
    tables: tuple[Table, ...] = ()


def contents_of(kinds: Iterable[type], tables: Iterable[Table]) -> tuple[Any, ...]:
    """The types of a module and of its inner ones, and the entries of its dict and of the tables.

    None ends each table. A value of ``...`` stands for any.
    """
    entries = (
        (*(table if isinstance(table, list) else chain.from_iterable(dict.items(table))), None)
        for table in tables
    )
    return *kinds, *chain.from_iterable(entries)


def snapshot_of(
    block: nn.Module,
    attributes: Iterable[Attribute],
    tables: Iterable[Table],
    with_parameters: bool,
) -> Guard:
    """Besides those, it guards the types, attributes, children and hooks of a block's modules."""
    modules = tuple(block.modules())
    watched = [*{id(table): table for table in tables}.values(), *GLOBAL_HOOKS]
    watched += map(vars, modules[1:])
    for module in modules:
        watched += [children_of(module), *hooks_of(module)]
        watched += [parameters_of(module), buffers_of(module)] if with_parameters else []
    return Guard(
        attributes=tuple({(id(a[0]), a[1]): a for a in attributes}.values()),
        contents=contents_of(map(type, modules), (vars(block), *watched)),
        inner=modules[1:],
        tables=tuple(watched),
    )
