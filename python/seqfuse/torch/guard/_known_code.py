"""Whether a module still computes what we know its class to compute.

A subclass, a patch or a hook may change that at any time, so we ask at every call.
"""

import sys
from collections.abc import Callable, Iterable
from types import BuiltinFunctionType, FunctionType
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from seqfuse.torch._bytecode import names_in, names_used
from seqfuse.torch._internals import GLOBAL_HOOKS, hooks_of
from seqfuse.torch.guard._guard import Attribute, Guard


def function_behind(value: Any) -> Any:
    """The kernels package, if installed, turns the functions that it can replace into modules."""
    if isinstance(value, nn.Module) and hasattr(value, "kernel_layer_name"):
        held = [cell.cell_contents for cell in type(value).forward.__closure__ or ()]
        return next((one for one in held if isinstance(one, FunctionType)), value)
    return value


def _is_shipped(function: Any, name: str, library: str) -> bool:
    """Whether the function, with each decorator around it, is the library's own of that name."""
    function = function_behind(function)
    if isinstance(function, BuiltinFunctionType):
        return function.__name__ in (name, name.replace("_", ""))
    if not isinstance(function, FunctionType):
        return False
    inner = getattr(function, "__wrapped__", None)
    packages = (library, "torch", "kernels") if inner else (library, "torch")
    if function.__globals__["__name__"].partition(".")[0] not in packages:
        return False
    return _is_shipped(inner, name, library) if inner else function.__code__.co_name == name


class KnownCode:
    """Some methods of a class, and the functions that they call, as their library ships them."""

    def __init__(
        self, kind: type, methods: Iterable[str], functions: Iterable[tuple[Any, str]] = ()
    ) -> None:
        """Each function is a Python module and a name."""
        self.kind = kind
        self.methods: dict[str, Any] = dict.fromkeys(methods)
        self.functions: list[list[Any]] = [[owner, name, None] for owner, name in functions]
        self.learn()

    def learn(self) -> None:
        """Notes what is not patched now."""
        library = self.kind.__module__.partition(".")[0]
        for name in self.methods:
            method = getattr(self.kind, name, None)
            owner = getattr(method, "__qualname__", "").partition(".")[0]
            if owner in (base.__name__ for base in self.kind.__mro__) and _is_shipped(
                method, name, library
            ):
                self.methods[name] = method
        for function in self.functions:
            if _is_shipped(found := getattr(function[0], function[1], None), function[1], library):
                function[2] = found
        # It asks what why_changed() does, without the reason, and quicker.
        self.guard = Guard(tuple(self.methods.items()), tuple(map(tuple, self.functions)))

    def why_changed(self, module: object, again: bool = False) -> str:
        """The caller answers for an instance's own ``forward``, which may be ours."""
        kind, own = type(module), module.__dict__
        for name, method in self.methods.items():
            if getattr(kind, name, False) is not method or (name in own and name != "forward"):
                break
        else:
            for owner, name, function in self.functions:
                if getattr(owner, name) is not function:
                    break
            else:
                return ""
        if again or is_dynamo_compiling():
            return f"{name} has been replaced"
        if None in self.methods.values() or any(f[2] is None for f in self.functions):
            self.learn()  # It was patched when we first looked.
        return self.why_changed(module, again=True)

    def attributes(self, module: nn.Module) -> list[Attribute]:
        """All that ``why_changed`` reads outside the instance."""
        places = [(type(module), name) for name in self.methods]
        places += [(owner, name) for owner, name, _ in self.functions]
        return [(owner, name, getattr(owner, name, None)) for owner, name in places]


def stock_code(kind: type, *functions: str, methods: Iterable[str] = ()) -> KnownCode:
    """A torch.nn class's forward, which calls these functions of torch.nn.functional."""
    return KnownCode(kind, ("forward", *methods), [(nn.functional, name) for name in functions])


def library_code(kind: type) -> KnownCode:
    """Any class's forward, with the methods and functions that it names, and their own helpers."""
    source, names = sys.modules[kind.__module__], names_used(kind)
    methods = [name for name in vars(kind) if name in names and callable(getattr(kind, name))]
    found = {name: function_behind(getattr(source, name, None)) for name in names}
    called = {n: f for n, f in found.items() if callable(f) and not isinstance(f, type | nn.Module)}
    helpers = {
        name
        for function in called.values()
        if isinstance(function, FunctionType) and function.__module__ == source.__name__
        for name in names_in(function)
        if isinstance(function_behind(getattr(source, name, None)), FunctionType)
    }
    return KnownCode(kind, ["forward", *methods], [(source, name) for name in {*called, *helpers}])


def has_hooks(module: nn.Module, harmless: Callable[[Any], bool] | None = None) -> bool:
    for hooks in (*hooks_of(module), *GLOBAL_HOOKS):
        if hooks and not (harmless and all(map(harmless, hooks.values()))):
            return True
    return False
