"""A problem called through NumPy, C and C++. Each call gives what Problem.call gives."""

import ctypes
import weakref
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from harness.problems import Problem, incoming_gradient
from harness.timing import Call, NativeLoop, native_library
from torch import Tensor

import seqfuse
from seqfuse._arguments import DTYPE_NAMES, flatten, slot_of

FORWARD_TRAINING, FORWARD_INFERENCE, BACKWARD = range(3)


def _statistics(problem: Problem, mode: str) -> dict[str, Tensor]:
    """A norm that trains keeps them for its backward pass, as our module and every peer do."""
    if (problem.operator, mode) != ("layer_norm", "train"):
        return {}
    return {name: torch.empty(problem.row["rows"]) for name in ("mean", "variance")}


def _is_packed(problem: Problem, mode: str, name: str) -> bool:
    """As a frozen module packs its weights."""
    return mode == "infer" and "weight" in name and problem.operator != "embedding"


def _differentiable(arguments: dict[str, Any]) -> list[str]:
    entries = flatten(arguments).items()
    return [name for name, x in entries if isinstance(x, Tensor) and x.is_floating_point()]


def from_numpy(problem: Problem, mode: str) -> Call:
    def converted(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [converted(name, entry) for entry in value]
        if not isinstance(value, Tensor):
            return value
        array = value.detach().numpy()
        return seqfuse.pack_weight(array) if _is_packed(problem, mode, name) else array

    operator = getattr(seqfuse, problem.operator)
    arguments = {name: converted(name, value) for name, value in problem.arguments.items()}
    if mode == "infer":
        return lambda: (operator(**arguments).y,)

    incoming = incoming_gradient(torch.from_numpy(operator(**arguments).y)).numpy()
    wanted = dict.fromkeys(map(slot_of, _differentiable(problem.arguments)), True)
    first = next(iter(wanted))
    arguments |= dict.fromkeys(_statistics(problem, mode), True)

    def step() -> tuple[Any, Any]:
        result = operator(**arguments, save_for_backward=True)
        gradient = getattr(result.backward(y=incoming, **wanted), first)
        return result.y, gradient[0] if isinstance(gradient, list) else gradient

    return step


class _MemoryDesc(ctypes.Structure):
    _fields_ = (
        ("ndims", ctypes.c_int32),
        ("data_type", ctypes.c_int32),
        ("flags", ctypes.c_uint32),
        ("dims", ctypes.c_int64 * 8),
        ("strides", ctypes.c_int64 * 8),
    )

    @classmethod
    def of(cls, x: Tensor) -> "_MemoryDesc":
        data_type = DTYPE_NAMES.index(str(x.dtype).removeprefix("torch."))
        return cls(x.dim(), data_type, 0, tuple(x.shape), x.stride())

    def allocate(self) -> Tensor:
        shape, strides = self.dims[: self.ndims], self.strides[: self.ndims]
        return torch.empty_strided(
            shape, strides, dtype=getattr(torch, DTYPE_NAMES[self.data_type])
        )


@cache
def _function(name: str, result: Any = ctypes.c_int32) -> Callable[..., Any]:
    function = native_library("machine")[f"seqfuse_{name}"]
    function.restype = result
    return function


def _checked(name: str, *arguments: Any) -> None:
    if _function(name)(*arguments):
        raise RuntimeError(_function("last_error", ctypes.c_char_p)().decode())


def _address(x: Tensor) -> ctypes.c_void_p:
    return ctypes.c_void_p(x.data_ptr())


def _packed(weight: Tensor) -> tuple[_MemoryDesc, Tensor]:
    layout, size = _MemoryDesc(), ctypes.c_size_t()
    given = ctypes.byref(_MemoryDesc.of(weight)), _address(weight), ctypes.byref(layout)
    _checked("pack_weight", *given, None, ctypes.byref(size))
    packed = torch.empty(size.value, dtype=torch.uint8)
    _checked("pack_weight", *given, _address(packed), ctypes.byref(size))
    return layout, packed


class _Program:
    """A problem's plans, with a buffer for each tensor that they take."""

    def __init__(self, problem: Problem, mode: str) -> None:
        self._program = ctypes.c_void_p(_function("program_new", ctypes.c_void_p)())
        weakref.finalize(self, _function("program_delete", None), self._program)
        self._buffers: dict[str, Tensor] = {}
        arguments = flatten(problem.arguments) | _statistics(problem, mode)
        for kind in [FORWARD_INFERENCE] if mode == "infer" else [FORWARD_TRAINING, BACKWARD]:
            desc = ctypes.c_void_p()
            _checked("op_desc_create", ctypes.byref(desc), problem.operator.encode(), kind)
            for name, value in arguments.items():
                self._describe(desc, name, value, _is_packed(problem, mode, name))
            self._add_pass(desc)
            _function("op_desc_destroy", None)(desc)
        self.results = (self._buffers["y"],)
        if mode == "train":
            self._buffers["grad.y"].copy_(incoming_gradient(self._buffers["y"]))
            self.results += (self._buffers["grad." + _differentiable(problem.arguments)[0]],)

    def _describe(self, desc: ctypes.c_void_p, name: str, value: Any, packs: bool) -> None:
        if isinstance(value, Tensor):
            layout, self._buffers[name] = (
                _packed(value) if packs else (_MemoryDesc.of(value), value)
            )
            _checked("op_desc_set_tensor", desc, name.encode(), ctypes.byref(layout))
        elif isinstance(value, str):
            _checked("op_desc_set_choice", desc, name.encode(), value.encode())
        else:
            _checked("op_desc_set_number", desc, name.encode(), ctypes.c_double(value))

    def _add_pass(self, desc: ctypes.c_void_p) -> None:
        plan, data = ctypes.c_void_p(), []
        _checked("plan_create", ctypes.byref(plan), desc, -1)
        while name := _function("plan_tensor_name", ctypes.c_char_p)(plan, len(data)):
            if name.decode() not in self._buffers:
                layout = _MemoryDesc()
                _checked("plan_query_tensor", plan, name, ctypes.byref(layout))
                self._buffers[name.decode()] = layout.allocate()
            data.append(_address(self._buffers[name.decode()]))
        _checked("program_add", self._program, desc, plan, (ctypes.c_void_p * len(data))(*data))

    def run(self, language: str, count: int) -> None:
        _checked(f"program_run_from_{language}", self._program, count)


def from_cpp_and_c(problem: Problem, mode: str) -> tuple[NativeLoop, NativeLoop]:
    """They share their buffers."""
    program = _Program(problem, mode)
    cpp, c = (NativeLoop(partial(program.run, name), program.results) for name in ("cpp", "c"))
    return cpp, c
