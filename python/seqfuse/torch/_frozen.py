"""Frozen weights: Parameters that hold their values in packed form while nobody else needs them.

A frozen weight is in one of two states, and has one copy of its values in either:

    packed: it has no memory of its own, and the operators read the packed matrices.
    plain: it is an ordinary tensor.

Whatever else needs its values makes it plain first, and then works on real memory. So no read is
stale and no write is lost, by any route. The operators pack it again once it has been left alone
for a few calls, and nothing shares its memory. Both states give the same bits.
"""

import copy
import math
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from functools import wraps
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling, is_exporting

from seqfuse import _native
from seqfuse._arguments import packed_shape
from seqfuse.torch import _internals
from seqfuse.torch._internals import is_tracing, is_transformed, without_subclass_overrides

Result = TypeVar("Result")

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

# Stock functions that seqfuse can compute, each returning NotImplemented for a call that it cannot.
# _interception.py fills this in.
REPLACEMENTS: dict[Callable[..., Any], Callable[..., Any]] = {}

# Packing and unpacking cost about as much as packed weights save in this many short calls.
_CALLS_BEFORE_PACKING = 4
_UNREADABLE = (
    "this code reads the memory of a frozen weight, and bypasses the Parameter that would unpack "
    "it. Give it weight.detach(), or call seqfuse.torch.restore(model) first."
)

_lock = threading.RLock()  # Guards every change of state.
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


class Layout(NamedTuple):
    """How a weight holds the [out, in] matrices that the operators take."""

    bands: int = 1  # Stacked along `out`, as the three of in_proj_weight are.
    transposed: bool = False  # The weight is [in, out].

    def split(self, weight: Tensor) -> tuple[Tensor, ...]:
        matrix = weight.t() if self.transposed else weight
        return (matrix,) if self.bands == 1 else matrix.chunk(self.bands)


MATRIX = Layout()
IN_OUT = Layout(transposed=True)
QUERY_KEY_VALUE = Layout(bands=3)


def _on_values(function: Callable[..., Any]) -> Any:
    def method(*arguments: Any, **keywords: Any) -> Any:
        with without_subclass_overrides():
            return _call_on_values(function, arguments, keywords)

    return method


class FrozenWeight(nn.Parameter):
    """What ``freeze`` turns a Parameter into, in place."""

    arrangement = MATRIX
    packed: tuple[Tensor, ...] | None = None  # Each matrix, unless the weight is plain.
    calls_to_wait: float = 0

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        if function in REPLACEMENTS:
            result = REPLACEMENTS[function](*arguments, **keywords)
            if result is not NotImplemented:
                return result
        with without_subclass_overrides():
            if not is_dynamo_compiling():
                if function in _NEED_NO_VALUES:
                    return function(*arguments, **keywords)
                return _call_on_values(function, arguments, keywords)
            if function in _GETTERS:  # Under a mode, asking the weight would bring us back here.
                return function(arguments[0].view_as(arguments[0]))
            if function in _NEED_NO_VALUES:
                return function(*arguments, **keywords)
            return torch.compiler.disable(_call_on_values)(function, arguments, keywords)

    def detach(self) -> Tensor:
        alias = super().detach()
        if sys._getframe(1).f_code is nn.Parameter.__new__.__code__:  # It insists on our type.
            alias.__class__ = FrozenWeight
        return alias

    # These never come to __torch_function__, or PyTorch calls them with it turned off.
    as_subclass = _on_values(Tensor.as_subclass)
    is_pinned = _on_values(Tensor.is_pinned)
    is_shared = _on_values(Tensor.is_shared)
    set_ = _on_values(Tensor.set_)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return freeze_weight(copy.deepcopy(_as_parameter(self)), self.arrangement)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """As an ordinary Parameter. The module that owns it freezes it again."""
        plain = nn.Parameter(self.data, self.requires_grad)
        vars(plain).update({name: v for name, v in vars(self).items() if name not in _STATE})
        return plain.__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(_as_parameter(self))


_STATE = ("arrangement", "packed", "calls_to_wait")
_GETTERS = {
    getattr(Tensor, name).__get__
    for name in (
        *("shape", "ndim", "dtype", "device", "layout", "itemsize", "nbytes", "is_nested"),
        *("is_cpu", "is_cuda", "is_meta", "is_mkldnn", "is_quantized", "is_sparse"),
    )
}
_NEED_NO_VALUES = {
    *_GETTERS,
    *(
        getattr(getattr(Tensor, name), access)
        for name in ("requires_grad", "grad", "grad_fn", "is_leaf", "retains_grad")
        for access in ("__get__", "__set__")
    ),
    *(Tensor.size, Tensor.dim, Tensor.ndimension, Tensor.numel, Tensor.nelement, Tensor.__len__),
    *(Tensor.stride, Tensor.storage_offset, Tensor.element_size, Tensor.is_contiguous),
    *(Tensor.is_floating_point, Tensor.is_complex, Tensor.is_neg, Tensor.is_conj),
    *(Tensor.is_inference, Tensor.requires_grad_, Tensor.register_hook, Tensor.__hash__),
    *(Tensor.new_empty, Tensor.new_zeros, Tensor.new_ones, Tensor.new_full),
    *(torch.empty_like, torch.zeros_like, torch.ones_like, torch.is_floating_point, torch.numel),
    _internals.has_same_kind,
}
_CONVERSIONS = {Tensor.to, Tensor.cpu, Tensor.float, Tensor.double, Tensor.half, Tensor.bfloat16}
_ASSIGN_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


def _call_on_values(function: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    if getattr(function, "namespace", None) == "seqfuse":  # An exported program's operator.
        return function(*arguments, **keywords)
    if function in _internals.ASKED_BY_COMPILER and is_compiling() and not is_exporting():
        return function(*arguments, **keywords)
    # Module.to() makes these two calls even if it has nothing to change.
    if function in _CONVERSIONS and type(weight := arguments[0]) is FrozenWeight:
        sample = weight.new_empty(0, 0)
        if weight.packed and function(sample, *arguments[1:], **keywords) is sample:
            return weight
    if function == _ASSIGN_DATA and arguments[0] is arguments[1]:
        return None

    weights = [t for t in _tensors_in((arguments, keywords)) if type(t) is FrozenWeight]
    aliases = [_thaw(weight) for weight in weights]  # While they live, nothing is packed again.
    result = function(*arguments, **keywords)
    for tensor in _tensors_in(result if torch.is_grad_enabled() else ()):
        node: Any = tensor.grad_fn
        if node is not None:  # Backward will read the weights too.
            node.metadata.setdefault("frozen weights", []).extend(aliases)
    for weight in weights:
        if not weight.is_cpu:
            unfreeze_weight(weight)
    return result


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)


# The two changes of state. Each step of either leaves a whole weight, so both may be interrupted.


def _exclusive(function: Callable[[FrozenWeight], Result]) -> Callable[[FrozenWeight], Result]:
    @wraps(function)
    def guarded(weight: FrozenWeight) -> Result:
        with _lock:
            return _internals.unobserved(function, weight, inference=weight.is_inference())

    return guarded


@_exclusive
def _pack(weight: FrozenWeight) -> None:
    if weight.packed or why_plain(weight):
        return
    packed = tuple(map(_pack_matrix, weight.arrangement.split(weight.data)))
    unreadable = _internals.unreadable_like(weight, _UNREADABLE)
    storage: Any = unreadable.untyped_storage()
    storage.frozen = weight.shape, weight.arrangement, packed  # For behind_view().
    weakref.finalize(storage, _forget, vars(weight), packed).atexit = False
    weight.packed = packed
    weight.data = unreadable


def _forget(state: dict[str, Any], packed: tuple[Tensor, ...]) -> None:
    """The weight has been given other memory, perhaps behind our back."""
    if state.get("packed") is packed:
        state["packed"] = None


@_exclusive
def _thaw(weight: FrozenWeight) -> Tensor:
    """Makes the weight plain, and returns an alias that keeps it so."""
    if weight.packed:
        weight.data = _unpack(weight.shape, weight.arrangement, weight.packed)
        weight.packed = None
    weight.calls_to_wait = _CALLS_BEFORE_PACKING
    return weight.data


def _pack_matrix(matrix: Tensor) -> Tensor:
    shape = packed_shape(*matrix.shape)
    return torch.from_numpy(_native.pack(matrix)).view(matrix.dtype).view(shape[1:]).expand(shape)


def _unpack(shape: torch.Size, layout: Layout, packed: tuple[Tensor, ...]) -> Tensor:
    values = packed[0].new_empty(shape)
    for source, matrix in zip(packed, layout.split(values), strict=True):
        _native.unpack(source, matrix)
    return values


@_exclusive
def _as_parameter(weight: FrozenWeight) -> nn.Parameter:
    """For reading alone, which need not disturb the weight."""
    packed = weight.packed
    values = _unpack(weight.shape, weight.arrangement, packed) if packed else weight.data
    return nn.Parameter(values, weight.requires_grad)


_SOLE_OWNER = _internals.count_owners(torch.empty(1, device="cpu"))


@_exclusive
def why_plain(weight: FrozenWeight) -> str:
    """Why it cannot be packed now. Most reasons are ways to write to it behind its back."""
    if weight.packed:
        return ""
    if not can_freeze(weight):
        return "it is not a contiguous floating-point matrix"
    if _internals.count_owners(weight) > _SOLE_OWNER:
        return "a state_dict, view or array shares its memory"
    if weight.data.is_shared():
        return "it is in shared memory"
    if not (_internals.allocator_owns(weight.data) or _is_private_file(weight.data_ptr())):
        weight.calls_to_wait = math.inf  # Finding out is slow, and only a write can change it.
        return "its memory belongs to an array or a buffer"
    return ""


def _is_private_file(address: int) -> bool:
    """Checkpoint loaders map their files so."""
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, access, _, _, inode, *_ = line.split()
        start, end = (int(bound, 16) for bound in span.split(b"-"))
        if start <= address < end:
            return access.endswith(b"p") and int(inode) != 0
    return False


# Freezing.


def can_freeze(weight: Any) -> bool:
    return (
        type(weight) in (nn.Parameter, FrozenWeight)
        and weight.is_cpu
        and weight.layout == torch.strided
        and weight.dtype in FLOATS
        and weight.dim() == 2
        and weight.numel() > 0
        and weight.is_contiguous()
    )


def freeze_weight(weight: Any, layout: Layout) -> nn.Parameter:
    with _lock:
        if type(weight) is not FrozenWeight:
            # survey() compares it by address.
            weight.arrangement = MATRIX if layout == MATRIX else layout
            weight.__class__ = FrozenWeight
        weight.calls_to_wait = 0
        _pack(weight)
    return weight


def unfreeze_weight(weight: Any) -> None:
    with _lock:
        if type(weight) is FrozenWeight:
            _thaw(weight)
            weight.__class__ = nn.Parameter  # type: ignore[assignment]
            for name in _STATE:
                vars(weight).pop(name, None)


# What the operators take.


def _use(weight: FrozenWeight) -> tuple[tuple[Tensor, ...] | None, Tensor]:
    """Counts a call. Gives the packed matrices, if any, and a view of the weight as it now is."""
    with _lock, without_subclass_overrides():
        if not weight.packed:
            weight.calls_to_wait -= 1
            if weight.calls_to_wait <= 0:
                weight.calls_to_wait = _CALLS_BEFORE_PACKING
                _pack(weight)
        return weight.packed, weight.view_as(weight)


def matrices_of(weight: Tensor, layout: Layout) -> tuple[Tensor, ...]:
    """``layout.split(weight)``, for an operator. It leaves a frozen weight packed."""
    if type(weight) is not FrozenWeight:
        return layout.split(weight)
    if not (is_tracing() or torch.is_grad_enabled()):
        if (packed := weight.packed) and weight.arrangement == layout:
            return packed
    elif is_compiling() and not is_transformed():
        with without_subclass_overrides():
            return layout.split(weight)
    if is_transformed() or weight.arrangement != layout:
        return layout.split(weight)
    packed, view = _use(weight)
    views: Any = layout.split(view)
    for matrix, source in zip(views, packed or (), strict=False):
        matrix.__class__, matrix.packed = FrozenWeight, (source,)
    return views


def operand_of(weight: FrozenWeight, may_be_packed: bool) -> Tensor:
    """What a kernel reads in its place."""
    if not (may_be_packed and weight.arrangement is MATRIX):
        return _thaw(weight)
    if packed := weight.packed:
        return packed[0]
    packed, view = _use(weight)
    return packed[0] if packed else view


def behind_view(view: Tensor, may_be_packed: bool) -> Tensor:
    """The same for any other tensor. A compiled graph takes its own views of a packed weight."""
    frozen = view.is_cpu and getattr(view.untyped_storage(), "frozen", None)
    if not frozen:
        return view
    shape, layout, packed = frozen
    geometry = view.shape, view.stride(), view.storage_offset()
    matrices = layout.split(torch.empty(shape, device="meta")) if may_be_packed else ()
    for source, matrix in zip(packed, matrices, strict=False):
        if geometry == (matrix.shape, matrix.stride(), matrix.storage_offset()):
            return source
    return _unpack(shape, layout, packed).as_strided(*geometry)


def values_of(tensor: Tensor) -> Tensor:
    """An ordinary tensor for stock PyTorch to compute with, through which gradients flow."""
    if type(tensor) is not FrozenWeight:
        return tensor
    # Inside torch.autograd.grad, __torch_function__ is turned off.
    return tensor.view_as(tensor) if is_dynamo_compiling() else _view_of_values(tensor, tensor)


_view_of_values = _on_values(Tensor.view_as)
