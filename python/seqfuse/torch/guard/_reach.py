"""Whether a module's forward may call a function of torch.nn.functional, by reading its code.

This only chooses where to intercept, which costs time. A wrong answer changes no result.
"""

import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

_MOST_CALLS = 5  # Between the forward and the function.
_NOT_FOLLOWED = {"torch", "numpy", "seqfuse", *sys.stdlib_module_names} - {"__main__"}


def calls_attention(module: nn.Module) -> bool:
    """Itself, or through a method, a helper, an alias or an object that it holds."""
    kind, target = type(module), "scaled_dot_product_attention"
    held = [value for name, value in vars(module).items() if name != "forward" and callable(value)]
    return any(
        _leads_to(target, code, kind, _MOST_CALLS)
        for code in (inspect.getattr_static(kind, "forward"), *held)
    )


def calls_linear(kind: Any) -> bool:
    return _leads_to("linear", kind.forward, kind, _MOST_CALLS)


def _leads_to(target: str, value: Any, owner: type, calls: int) -> bool:
    """``owner`` is the class of whose methods a function may be one."""
    if value is getattr(nn.functional, target):
        return True
    if isinstance(value, partial):
        return _leads_to(target, value.func, object, calls)
    if isinstance(value, MethodType | staticmethod | classmethod):
        return _leads_to(target, value.__func__, owner, calls)
    if isinstance(value, FunctionType):
        return calls > 0 and _calls(target, inspect.unwrap(value), owner, calls - 1)
    if type(value) is dict:  # A table of implementations.
        return any(callable(f) and _leads_to(target, f, object, calls) for f in value.values())
    if callable(value) and not isinstance(value, nn.Module | type):  # A child answers for itself.
        call = inspect.getattr_static(type(value), "__call__")
        return isinstance(call, FunctionType) and _leads_to(target, call, type(value), calls)
    return False


@lru_cache(4096)
def _calls(target: str, function: Any, owner: type, calls: int) -> bool:
    if not isinstance(function, FunctionType):
        return False
    names = set(_names_in(function.__code__))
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
    return any(_leads_to(target, value, object, calls) for value in outer) or any(
        _leads_to(target, method, owner, calls) for method in methods
    )


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
