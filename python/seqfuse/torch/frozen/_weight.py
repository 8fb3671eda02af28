"""Frozen weights: Parameters that hold their values in packed form while nobody else needs them.

A frozen weight is in one of two states:

    packed: it has no memory of its own, and the operators read a PackedWeight. That is the only
        copy of its values, unless they are rounded in it or an embedding reads them too. Then the
        weight keeps them as well, out of anybody's reach, unless it is told to drop the original.
    plain: it is an ordinary tensor.

Whatever else needs its values makes it plain first, and then works on real memory. So no read is
stale and no write is lost, by any route. The operators pack it again once it has been left alone
for a few calls, and nothing shares its memory. Both states give the same bits: below the exact
precision, the operators read the rounded form of a plain weight too.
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

from seqfuse._native import PackedWeight, get_except_at
from seqfuse.torch import _internals
from seqfuse.torch._bytecode import places_naming
from seqfuse.torch._internals import is_tracing, is_transformed, without_subclass_overrides
from seqfuse.torch._thresholds import CALLS_BEFORE_PACKING
from seqfuse.torch.frozen._rounding import EXACT, Rounding, geometry_of, rounding_behind

Result = TypeVar("Result")

TUNED_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
FLOATS = (*TUNED_FLOATS, torch.float64)  # Only the reference code takes the last.

# Stock functions that seqfuse can compute, each returning NotImplemented for a call that it cannot.
# They run the operators, which read frozen weights. So the package's __init__.py fills this in.
REPLACEMENTS: dict[Callable[..., Any], Callable[..., Any]] = {}

_UNREADABLE = (
    "this code reads the memory of a frozen weight, and bypasses the Parameter that would unpack "
    "it. Give it weight.detach(), or call seqfuse.torch.restore(model) first."
)
_NOT_EXPORTED = (
    "a model that is frozen at a lower precision cannot be exported, since the program would "
    "store the original weights and not their precision. "
    "Call seqfuse.torch.restore(model) first."
)

NO_ORIGINAL = (
    "this model was frozen with keep_original=False, so it has only rounded weights, and they "
    "would pass for the original ones. Load the checkpoint again."
)

_lock = threading.RLock()  # Guards every change of state.
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


def _on_values(function: Callable[..., Any]) -> Any:
    def method(*arguments: Any, **keywords: Any) -> Any:
        with without_subclass_overrides():
            return _call_on_values(function, arguments, keywords)

    return method


class _hidden_from_fast_path_checks(classmethod):  # type: ignore[type-arg]
    """Stock gives other results if it sees a subclass among its weights, as _fast_path.py tells.

    The module that looks need not be converted: it may only hold a part that is frozen.
    """

    places = tuple(
        place
        for kind in (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)
        for place in places_naming(kind.forward, "has_torch_function")
    )
    other = nn.Parameter.__torch_function__
    __get__: Any = get_except_at


# How a weight folds into the [out, in] matrix that the operators take, which is what is packed.
ROWS = 0  # [out, ...]
TRANSPOSE = 1  # [in, out]
STACKED = 2  # [experts, out, in]


class Packing(NamedTuple):
    """How a weight is frozen. Pickles store these in order."""

    fold: int
    is_tied: bool  # Another module reads it as it is, as an embedding does an output head's.
    precision: str
    input_sizes: tuple[float, ...] = ()  # What a probe has found, for int4.


class FrozenWeight(nn.Parameter):
    """What ``freeze`` turns a Parameter into, in place."""

    fold, is_tied = ROWS, False
    precision = EXACT
    input_sizes: tuple[float, ...] = ()
    has_original = True
    rounding: Rounding | None = None  # At any other precision.
    packed: PackedWeight | None = None  # Unless the weight is plain.
    kept: Tensor | None = None  # Its values while it is packed, if it keeps them.
    last_matrix: "FrozenWeight | None" = None  # See _as_matrix().
    calls_to_wait: float = 0

    @property
    def packing(self) -> Packing:
        return Packing(self.fold, self.is_tied, self.precision, self.input_sizes)

    @property
    def keeps_values(self) -> bool:
        return self.has_original and (self.is_tied or self.rounding is not None)

    @_hidden_from_fast_path_checks
    def __torch_function__(
        cls: Any, function: Any, types: Any, arguments: Any = (), keywords: Any = None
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
        twin = copy.deepcopy(_as_parameter(self))
        if self.has_original:
            return freeze_weight(twin, *self.packing)
        return freeze_weight(twin, *self.packing, drops_original=True, known=self.packed)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """As an ordinary Parameter. The module that owns it freezes it again."""
        if not self.has_original:
            raise RuntimeError(NO_ORIGINAL)
        plain = nn.Parameter(self.data, self.requires_grad)
        vars(plain).update({name: v for name, v in vars(self).items() if name not in _STATE})
        return plain.__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(_as_parameter(self))


_WHILE_PACKED = dict.fromkeys(("packed", "kept", "last_matrix"))
_STATE = (
    *Packing._fields,
    "rounding",
    "has_original",
    *_WHILE_PACKED,
    "calls_to_wait",
    "former_values",
)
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
    is_asked = function in _internals.ASKED_BY_COMPILER
    if is_asked and _internals.is_inside_compiler() and not is_exporting():
        return function(*arguments, **keywords)
    # Module.to() makes these two calls even if it has nothing to change.
    if function in _CONVERSIONS and type(weight := arguments[0]) is FrozenWeight:
        sample = weight.new_empty(0, 0)
        if (
            "memory_format" not in keywords
            and function(sample, *arguments[1:], **keywords) is sample
        ):
            return weight
    if function == _ASSIGN_DATA and arguments[0] is arguments[1]:
        return None

    weights = [t for t in _tensors_in((arguments, keywords)) if type(t) is FrozenWeight]
    if is_asked and any(weight.rounding for weight in weights) and _internals.is_inside_export():
        raise RuntimeError(_NOT_EXPORTED)
    aliases = [_thaw(weight) for weight in weights]  # While they live, nothing is packed again.
    if function in (_ASSIGN_DATA, Tensor.set_) and weights and arguments[0] is weights[0]:
        # As a Parameter it is not rounded; see rounding_behind().
        vars(weights[0]).pop("former_values", []).append(nn.Parameter(aliases[0], False))
    result = function(*arguments, **keywords)
    for tensor in _tensors_in(result if torch.is_grad_enabled() else ()):
        node: Any = tensor.grad_fn
        if node is not None:  # Backward will read the weights too.
            node.metadata.setdefault("frozen weights", []).extend(aliases)
    for weight in weights:
        if not weight.is_cpu:
            unfreeze_weight(weight)
        elif weight.rounding:
            _mark(weight)  # It may have been given other memory.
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
        if is_dynamo_compiling():
            return as_it_is(weight)
        with _lock:
            return _internals.unobserved(function, weight, inference=weight.is_inference())

    as_it_is = _internals.uncompiled(guarded)
    return guarded


@_exclusive
def _pack(weight: FrozenWeight) -> None:
    if not (weight.packed or why_plain(weight)):
        _leave_memory(weight)


@_exclusive
def _leave_memory(weight: FrozenWeight) -> None:
    matrix = _matrix(weight.data, weight.fold)
    packed = weight.rounding.of(matrix) if weight.rounding else PackedWeight(matrix)
    kept = weight.data if weight.keeps_values else None
    unreadable = _internals.unreadable_like(weight, _UNREADABLE)
    storage: Any = unreadable.untyped_storage()
    storage.frozen = packed, weight.fold, kept  # For behind_view().
    weakref.finalize(storage, _forget, vars(weight), packed, kept).atexit = False
    vars(weight).update(packed=packed, kept=kept)
    weight.data = unreadable


def _forget(state: dict[str, Any], packed: PackedWeight, kept: Tensor | None) -> None:
    """The weight has been given other memory, perhaps behind our back."""
    if state.get("packed") is packed and state.get("kept") is kept:
        state.update(_WHILE_PACKED)


@_exclusive
def _thaw(weight: FrozenWeight) -> Tensor:
    """Makes the weight plain, and returns an alias that keeps it so."""
    if packed := weight.packed:
        weight.data = _values(weight)
        if weight.rounding and not weight.has_original:
            weight.rounding.of(_matrix(weight.data, weight.fold), packed)
        vars(weight).update(_WHILE_PACKED)
    weight.calls_to_wait = CALLS_BEFORE_PACKING
    return weight.data


def _matrix(values: Tensor, fold: int) -> Tensor:
    if fold == TRANSPOSE:
        return values.t()
    return values.flatten(1) if fold == ROWS else values.flatten(0, 1)


@_exclusive
def _values(weight: FrozenWeight) -> Tensor:
    """For reading alone, which need not disturb the weight."""
    if weight.kept is not None:
        return weight.kept
    if weight.packed:
        return _unpack(weight.packed, weight.fold).view(weight.shape).detach()
    return weight.data


def _unpack(packed: PackedWeight, fold: int) -> Tensor:
    shape = packed.shape[::-1] if fold == TRANSPOSE else packed.shape
    values = torch.empty(shape, dtype=packed.dtype, device="cpu")
    packed.unpack_into(values.t() if fold == TRANSPOSE else values)
    return values


@_exclusive
def _as_parameter(weight: FrozenWeight) -> nn.Parameter:
    return nn.Parameter(_values(weight), weight.requires_grad)


@_exclusive
def _mark(weight: FrozenWeight) -> None:
    if weight.rounding and not weight.packed and can_freeze(weight):
        weight.rounding.mark(_matrix(weight.data, weight.fold))


@_exclusive
def _rounded(weight: FrozenWeight) -> PackedWeight | None:
    """A plain weight's rounded form."""
    if weight.rounding is None or weight.dtype not in FLOATS or weight.dim() < 2:
        return None
    return weight.rounding.of(_matrix(weight.data, weight.fold))


def precision_of(weight: Tensor) -> str:
    """Of its products. The packer leaves a narrow weight exact, whatever was asked."""
    packed = (weight.packed or _rounded(weight)) if type(weight) is FrozenWeight else None
    return packed.format.precision if packed else EXACT


_SOLE_OWNER = _internals.count_owners(torch.empty(1, device="cpu"))


@_exclusive
def why_plain(weight: FrozenWeight) -> str:
    """Why it cannot be packed now. Most reasons are ways to write to it behind its back."""
    if weight.packed:
        return ""
    if not _internals.CAN_PACK:
        return "this release of PyTorch lacks a function that packing needs"
    if not can_freeze(weight):
        return "it is not a contiguous matrix of 16-bit or 32-bit floats"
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
        _internals.CAN_FREEZE
        and type(weight) in (nn.Parameter, FrozenWeight)
        and weight.is_cpu
        and weight.layout == torch.strided
        and weight.dtype in TUNED_FLOATS
        and weight.dim() >= 2
        and weight.numel() > 0
        and weight.is_contiguous()
    )


def freeze_weight(
    weight: Any,
    fold: int,
    is_tied: bool = False,
    precision: str = EXACT,
    input_sizes: tuple[float, ...] = (),
    *,
    drops_original: bool = False,
    known: PackedWeight | None = None,
) -> nn.Parameter:
    """``known`` is the packed matrix from which its values were read, if they were."""
    packing = Packing(fold, is_tied, precision, input_sizes)
    with _lock:
        if is_only_rounded(weight):
            return weight
        if type(weight) is not FrozenWeight or weight.packing != packing:
            unfreeze_weight(weight)
            rounding = None if precision == EXACT else Rounding(precision, input_sizes)
            vars(weight).update(packing._asdict(), rounding=rounding)
            weight.__class__ = FrozenWeight
        if drops_original and _internals.CAN_PACK:
            _drop_original(weight, known)
        _mark(weight)
        weight.calls_to_wait = 0
        _pack(weight)
    return weight


def _drop_original(weight: Any, known: PackedWeight | None) -> None:
    """Whoever else holds its memory keeps that."""
    values = _thaw(weight)
    if known:
        weight.rounding.of(_matrix(values, weight.fold), known)
    weight.has_original, weight.grad = False, None
    weight.requires_grad_(False)
    _leave_memory(weight)


def is_only_rounded(weight: Any) -> bool:
    return type(weight) is FrozenWeight and not weight.has_original


def unfreeze_weight(weight: Any) -> None:
    with _lock:
        if type(weight) is FrozenWeight:
            _thaw(weight)
            weight.__class__ = nn.Parameter  # type: ignore[assignment]
            for name in _STATE:
                vars(weight).pop(name, None)


def repair(parameter: Tensor) -> None:
    """``parameter.data = frozen_weight`` comes to no method of ours, and leaves it unreadable."""
    if type(parameter) is nn.Parameter and parameter.layout == torch.strided:
        values: Any = behind_view(parameter, False)
        if values is not parameter:
            parameter.data = values.clone()


# What the operators take.


def _use(weight: FrozenWeight) -> tuple[PackedWeight | None, Tensor]:
    """Counts a call. Gives the packed matrix, if any, and a view of the weight as it now is."""
    with _lock, without_subclass_overrides():
        if not weight.packed:
            weight.calls_to_wait -= 1
            if weight.calls_to_wait <= 0:
                weight.calls_to_wait = CALLS_BEFORE_PACKING
                _pack(weight)
        packed = weight.packed or (_rounded(weight) if weight.rounding else None)
        return packed, weight.view_as(weight)


def transpose_of(weight: Tensor) -> Tensor:
    """``weight.t()`` of an ``[in, out]`` weight, for an operator. A frozen one stays packed."""
    return _as_matrix(weight, TRANSPOSE) if type(weight) is FrozenWeight else weight.t()


def rows_of(weight: Tensor) -> Tensor:
    """Likewise ``weight.flatten(1)``, of a convolution's weight."""
    return _as_matrix(weight, ROWS) if type(weight) is FrozenWeight else weight.flatten(1)


def stacked_rows_of(weight: Tensor) -> Tensor:
    """Likewise ``weight.flatten(0, 1)``, of experts' weights."""
    return _as_matrix(weight, STACKED) if type(weight) is FrozenWeight else weight.flatten(0, 1)


def _as_matrix(weight: FrozenWeight, fold: int) -> Tensor:
    if weight.fold != fold:
        return _matrix(weight, fold)
    infers = not (is_tracing() or torch.is_grad_enabled())
    if infers:  # It reuses one tensor, since making a view would show in a short call's time.
        last = weight.last_matrix
        if last is not None and last.packed and last.packed is weight.packed:
            return last
    elif is_transformed():
        return _matrix(weight, fold)
    elif is_compiling():
        with without_subclass_overrides():
            return _matrix(weight, fold)
    with _lock:
        packed, view = _use(weight)
        matrix = _matrix(view, fold)
        if packed:
            _stand_for(weight, matrix, packed)
            if infers and weight.packed:
                _keep_matrix(weight)
    return matrix


def _stand_for(weight: FrozenWeight, matrix: Any, packed: PackedWeight | None) -> None:
    kept = _matrix(_values(weight), weight.fold) if weight.keeps_values else None
    vars(matrix).update(packed=packed, kept=kept)
    matrix.__class__ = FrozenWeight


@_exclusive
def _keep_matrix(weight: FrozenWeight) -> None:
    """It gets a storage of its own, since keeping the weight's alive would hold off _forget()."""
    matrix: Any = _internals.unreadable_like(_matrix(weight.data, weight.fold), _UNREADABLE)
    _stand_for(weight, matrix, weight.packed)
    weight.last_matrix = matrix


def operand_of(weight: FrozenWeight, may_be_packed: bool) -> Tensor | PackedWeight:
    """What a kernel reads in its place."""
    if weight.fold or not may_be_packed:
        return _values(weight) if weight.is_tied or weight.rounding else _thaw(weight)
    if packed := weight.packed:
        return packed
    packed, view = _use(weight)
    return packed or view


def behind_view(view: Tensor, may_be_packed: bool) -> Tensor | PackedWeight:
    """The same for any other tensor. A compiled graph takes its own views of a packed weight."""
    frozen = view.is_cpu and getattr(view.untyped_storage(), "frozen", None)
    if not frozen:
        rounding = rounding_behind(view) if may_be_packed and view.is_cpu else None
        return rounding.of(view) if rounding else view
    packed, fold, kept = frozen
    outputs, inputs = packed.shape
    geometry = geometry_of(view)
    strides = (1, outputs) if fold == TRANSPOSE else (inputs, 1)
    if may_be_packed and geometry == (packed.shape, strides, 0):
        return packed
    values = _unpack(packed, fold) if kept is None else kept
    return values.as_strided(*geometry[:2], values.storage_offset() + geometry[2])


def former_values_of(weight: FrozenWeight) -> list[Tensor]:
    """Empty until it is given other memory. Unlike an alias, this does not keep it unpacked."""
    return vars(weight).setdefault("former_values", [])


def is_view_of_rounded(view: Tensor) -> bool:
    if type(view) is not Tensor or not view.is_cpu:
        return False
    frozen = getattr(view.untyped_storage(), "frozen", None)
    return frozen[0].format.precision != EXACT if frozen else rounding_behind(view) is not None


def values_of(tensor: Tensor) -> Tensor:
    """An ordinary tensor for stock PyTorch to compute with, through which gradients flow."""
    if type(tensor) is not FrozenWeight:
        return tensor
    # Inside torch.autograd.grad, __torch_function__ is turned off.
    return tensor.view_as(tensor) if is_dynamo_compiling() else _view_of_values(tensor, tensor)


_view_of_values = _on_values(Tensor.view_as)
