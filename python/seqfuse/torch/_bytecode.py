"""What other people's functions name and may call, by reading their bytecode."""

import dis
import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

_MOST_CALLS = 5  # Between a forward and a function that it is found to call.
_NOT_FOLLOWED = {"torch", "numpy", "seqfuse", *sys.stdlib_module_names} - {"__main__"}


def _scan(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):  # A comprehension, or an inner function.
            yield from _scan(constant)


def names_in(function: Any) -> frozenset[str]:
    """The globals and attributes that it names under its decorators. None, unless it is Python."""
    function = inspect.unwrap(function)
    return frozenset(_scan(function.__code__) if isinstance(function, FunctionType) else ())


@lru_cache(256)
def names_used(kind: type) -> frozenset[str]:
    """Those in a class's forward, and in the methods that it names."""
    direct = names_in(inspect.getattr_static(kind, "forward", None))
    return direct.union(*(names_in(inspect.getattr_static(kind, name, None)) for name in direct))


def places_naming(function: Any, name: str) -> list[tuple[CodeType, int | None]]:
    """Each as the code and the line that a frame has there."""
    code = inspect.unwrap(function).__code__
    line_at = {at: line for start, end, line in code.co_lines() for at in range(start, end)}
    return [(code, line_at[s.offset]) for s in dis.get_instructions(code) if s.argval == name]


def catches_exceptions(function: FunctionType) -> bool:
    """Before Python 3.11, a handler has an opcode."""
    sets_up = any(step.opname == "SETUP_FINALLY" for step in dis.get_instructions(function))
    return sets_up or bool(getattr(function.__code__, "co_exceptiontable", None))


def may_call(value: Any, target: str, owner: type = object, calls: int = _MOST_CALLS) -> bool:
    """Whether calling the value may lead to that function of torch.nn.functional. It is a guess.

    It follows helpers, aliases, tables of functions, and the methods of the class ``owner``.
    """
    if value is getattr(nn.functional, target):
        return True
    if isinstance(value, partial):
        return may_call(value.func, target, object, calls)
    if isinstance(value, MethodType | staticmethod | classmethod):
        return may_call(value.__func__, target, owner, calls)
    if isinstance(value, FunctionType):
        return calls > 0 and _body_may_call(inspect.unwrap(value), target, owner, calls - 1)
    if type(value) is dict:
        return any(callable(f) and may_call(f, target, object, calls) for f in value.values())
    if callable(value) and not isinstance(value, nn.Module | type):  # A child answers for itself.
        call = inspect.getattr_static(type(value), "__call__")
        return isinstance(call, FunctionType) and may_call(call, target, type(value), calls)
    return False


@lru_cache(4096)
def _body_may_call(function: Any, target: str, owner: type, calls: int) -> bool:
    if not isinstance(function, FunctionType):
        return False
    names = names_in(function)
    if function.__globals__.get("__name__", "").partition(".")[0] in _NOT_FOLLOWED:
        return function.__name__ == "forward" and target in names  # As a subclass's super().
    if target in names:
        return True
    outer = [function.__globals__.get(name) for name in names]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # It is empty.
            outer.append(cell.cell_contents)
    outer += [vars(m).get(name) for m in outer if isinstance(m, ModuleType) for name in names]
    methods = [vars(base).get(name) for base in owner.__mro__ for name in names]
    return any(may_call(value, target, object, calls) for value in outer) or any(
        may_call(method, target, owner, calls) for method in methods
    )
