"""RMS norms that a model writes out in elementary operations, as T5 and Llama do.

Neither a class's name nor a trial on numbers proves what it computes. So its forward is run on
symbols, which allow the steps of that one formula and nothing else: no other function, no branch on
a shape or a value, and no side effect.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from seqfuse.torch._bytecode import catches_exceptions
from seqfuse.torch._internals import children_of, is_tracing, parameters_of, weight_of
from seqfuse.torch.dispatch._operators import LAYER_NORM
from seqfuse.torch.dispatch._routing import ORDINARY_TENSORS, lacks_kernel
from seqfuse.torch.modules._blocks import Examiner, examined

# Each step that may be taken from a product of factors, and the factor that it gives.
_STEPS = {
    ("x x", "mean"): "variance",
    ("variance", "+"): "variance+epsilon",
    ("variance+epsilon", 0.5): "rms",
    ("variance+epsilon", -0.5): "1/rms",
    ("rms", -1): "1/rms",
    ("weight", "+1"): "1+weight",
}
_RESULTS = {"1/rms weight x": False, "1+weight 1/rms x": True}
_FUNCTIONS = ("mean", "pow", "rsqrt", "sqrt", "square")
_DTYPES = ("float32", "bfloat16", "float16")  # Such code narrows float64, which we would not.


@dataclass(frozen=True, eq=False)
class _Symbol:
    """Stands for a tensor. What is not defined here raises, as does a step that is not listed."""

    formula: str
    dtype: torch.dtype
    given_dtype: torch.dtype
    epsilon: float = 0.0

    def _after(self, step: str | float) -> "_Symbol":
        return replace(self, formula=_STEPS[self.formula, step])

    def __mul__(self, other: "_Symbol") -> "_Symbol":
        formula = " ".join(sorted(f"{self.formula} {other.formula}".split()))
        dtype = torch.promote_types(self.dtype, other.dtype)
        return _Symbol(formula, dtype, self.given_dtype, self.epsilon + other.epsilon)

    def __truediv__(self, other: "_Symbol") -> "_Symbol":
        return self * other**-1

    def __add__(self, number: float) -> "_Symbol":
        if self.formula == "weight" and number == 1:
            return self._after("+1")
        return replace(self._after("+"), epsilon=float(number))

    __radd__ = __add__

    def __pow__(self, exponent: float) -> "_Symbol":
        return self * self if exponent == 2 else self._after(exponent)

    pow = __pow__
    __iadd__ = __imul__ = __ipow__ = __itruediv__ = None  # They may write to the input or weight.

    def square(self) -> "_Symbol":
        return self**2

    def sqrt(self) -> "_Symbol":
        return self**0.5

    def rsqrt(self) -> "_Symbol":
        return self**-0.5

    def mean(self, dim: int, keepdim: bool = False) -> "_Symbol":
        return self._after("mean" if dim == -1 and keepdim else "another mean")

    def to(self, dtype: torch.dtype) -> "_Symbol":
        if dtype not in (torch.float32, self.given_dtype):
            raise TypeError
        return replace(self, dtype=dtype)

    def type_as(self, other: "_Symbol") -> "_Symbol":
        return self.to(other.dtype)

    def float(self) -> "_Symbol":
        return self.to(torch.float32)

    def __bool__(self) -> bool:
        raise TypeError


_TORCH = SimpleNamespace(
    **{name: getattr(_Symbol, name) for name in _FUNCTIONS},
    **{name: getattr(torch, name) for name in (*_DTYPES, "float", "half")},
)


class _Sealed:
    """An object whose attributes are what a function says, and cannot be set."""

    def __init__(self, find: Callable[[str], Any]) -> None:
        object.__setattr__(self, "find", find)

    def __getattribute__(self, name: str) -> Any:
        return object.__getattribute__(self, "find")(name)

    def __setattr__(self, name: str, value: Any) -> None:
        raise TypeError


def _confined(module: nn.Module, dtype: torch.dtype, examiner: Examiner, name: str) -> Any:
    """An attribute as the forward sees it: a symbol for its weight, a number or a method."""
    kind, value = type(module), getattr(module, name)
    if name != "forward":
        if isinstance(value, Tensor) and name in parameters_of(module):
            return _Symbol("weight", dtype, dtype)
        if value is None or isinstance(value, int | float):
            examiner.watch([(weakref.proxy(module), name, value)], list)
            return value
        if name in vars(module) or not isinstance(value, MethodType):
            raise TypeError
    code = getattr(kind, name)
    examiner.watch([(kind, name, code)], list)
    if not isinstance(code, FunctionType) or code.__closure__ or catches_exceptions(code):
        raise TypeError  # A handler would hide a step that the symbols refuse.
    names = {"torch": _TORCH} if code.__globals__.get("torch") is torch else {}
    function = FunctionType(code.__code__, names | {"__builtins__": {}}, name, code.__defaults__)
    return MethodType(function, _Sealed(partial(_confined, module, dtype, examiner)))


class RmsNorm(NamedTuple):
    weight_name: str
    epsilon: float
    adds_one: bool  # It scales by 1 + weight.


def _examine(module: nn.Module, examiner: Examiner) -> dict[torch.dtype, RmsNorm]:
    """For each dtype of its data and its weight in which the module is an RMS norm, which one."""
    functions = [(torch, name, getattr(torch, name)) for name in _FUNCTIONS]
    examiner.watch(functions, lambda: [parameters_of(module)])
    names = [name for name, weight in parameters_of(module).items() if weight is not None]
    is_stock = all(isinstance(function, BuiltinFunctionType) for *_, function in functions)
    if len(names) != 1 or children_of(module) or not is_stock:
        return {}
    found = {}
    for dtype in (getattr(torch, name) for name in _DTYPES):
        try:
            y = _confined(module, dtype, examiner, "forward")(_Symbol("x", dtype, dtype))
        except Exception:  # It is anybody's code, and does something else.
            continue
        if type(y) is _Symbol and y.formula in _RESULTS and y.dtype == dtype and y.epsilon > 0:
            found[dtype] = RmsNorm(names[0], y.epsilon, _RESULTS[y.formula])
    return found


def is_rms_norm(module: nn.Module) -> bool:
    return torch.float32 in _examine(module, Examiner())


def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
    """A compiler gets the module's own code, which it fuses with its neighbours."""
    if len(arguments) == 1 and not (keywords or is_tracing()):
        (x,) = arguments
        if not lacks_kernel(x, "layer_norm") and (norm := examined(self, _examine).get(x.dtype)):
            weight = weight_of(self, norm.weight_name)
            fits = type(weight) in ORDINARY_TENSORS and weight.dtype == x.dtype
            if fits and x.dim() and weight.shape == (x.size(-1),):
                scale = 1 + weight.float() if norm.adds_one else weight
                options = {"epsilon": norm.epsilon, "rms": True}
                return LAYER_NORM({"x": x, "scale": scale}, options)[0]
    return type(self).forward(self, *arguments, **keywords)
