"""transformers' caches, lent to a stack.

While a layer of a cache is lent, its keys and values lie in a StackCache that nobody else can
reach. It answers for its length, and notes how it is cropped and reordered. Whatever else is asked
of it first gives it tensors of its own, and its stock class back. The next step copies them in.
"""

import os
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from seqfuse._native import StackCache
from seqfuse.torch._internals import uncompiled, unobserved
from seqfuse.torch._transformers import (
    CROP_REMOVES,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    EncoderDecoderCache,
    StaticCache,
    StaticLayer,
    StaticSlidingWindowLayer,
)
from seqfuse.torch.dispatch._stack import Stack
from seqfuse.torch.guard._known_code import KnownCode

_ROUND = 64  # Each capacity has a plan of its own.
_STATIC = (StaticLayer, StaticSlidingWindowLayer)
_METHODS = ("update", "crop", "reorder_cache", "batch_select_indices", "get_seq_length")
_CACHE_CODE = {kind: KnownCode(kind, ["update"]) for kind in (DynamicCache, StaticCache)}
_LAYER_CODE = {
    kind: KnownCode(kind, [name for name in _METHODS if hasattr(kind, name)])
    for kind in (DynamicLayer, DynamicSlidingWindowLayer, *_STATIC)
}

_lock = threading.RLock()  # Threads may copy one cache at once.
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


class Borrower(NamedTuple):
    """A kind of stack. Any two of one kind can go on with each other's loans."""

    heads: tuple[tuple[int, int], ...]  # Each layer's number of key heads, and their width.
    crosses: bool
    windows: tuple[int | None, ...] | None  # If its blocks have those, and a head follows them.
    rounds: bool = False  # Its weights are rounded, so its keys and values may be too.


@dataclass
class _Loan:
    borrower: Borrower
    dtype: torch.dtype
    layers: list[Any]  # Weakly, since they hold this.
    codes: list[KnownCode]
    most_tokens: float  # With more, the layers would fail or forget what the stack still sees.
    length: int
    native: Any = None
    beams: int = 1
    is_edited: bool = False
    is_whole: bool = True  # No layer has been given back.

    @property
    def has_static(self) -> bool:
        return any(code.kind in _STATIC for code in self.codes)


@dataclass
class _Share:
    """A layer's part in a loan."""

    loan: _Loan
    block: int
    is_cross: bool
    first: int  # It has no use for the tokens before this one, or a static layer still has them.
    edits: list[tuple[str, Any]] = field(default_factory=list)  # Calls since the last step.

    @property
    def length(self) -> int:
        return max(0, self.loan.length + sum(n for name, n in self.edits if name == "crop"))


def room_of(layer: Any) -> Any:
    """The tokens that a static layer holds, or a sliding one's window."""
    return getattr(layer, "max_cache_len", None) or getattr(layer, "sliding_window", None)


def _window_of(layer: Any) -> int | None:
    return room_of(layer) if layer.is_sliding else None


def _records(layer: Any) -> bool:
    """Such a sliding layer forgets only when it is cropped."""
    return getattr(layer, "record_past", False)


def _fill(layer: Any, share: _Share) -> None:
    """Gives a stock layer its tensors, by its own methods."""
    loan, first, is_static = share.loan, share.first, type(layer) in _STATIC
    pair = loan.native.read(share.block, "torch")
    if share.is_cross:
        pair = [tensor.repeat_interleave(loan.beams, 0) for tensor in pair]
    else:
        if layer.is_sliding and not _records(layer):
            first = max(first, loan.length - room_of(layer))
        pair = [tensor[:, :, first : loan.length] for tensor in pair]
    if is_static and not share.first:
        layer.reset()
    layer.update(*(tensor.to(loan.dtype) for tensor in pair))
    if layer.is_sliding:
        setattr(layer, "cumulative_length_int" if is_static else "cumulative_length", loan.length)
    for name, argument in share.edits:
        getattr(layer, name)(argument if name == "crop" else torch.tensor(argument, device="cpu"))


_STOCK_KINDS: dict[type, Any] = {}  # By the class that a lent layer has.


def given_back(layer: Any) -> Any:
    """The layer, as a stock one."""
    if is_dynamo_compiling():
        return _given_back_uncompiled(layer) if type(layer) in _STOCK_KINDS else layer
    with _lock:
        if kind := _STOCK_KINDS.get(type(layer)):
            state, stock = super(type(layer), layer).__dict__, object.__new__(kind)
            vars(stock).update(state)
            if share := vars(stock).pop("share", None):
                share.loan.is_whole = False
                unobserved(_fill, stock, share, inference=torch.is_inference_mode_enabled())
            state.update(vars(stock))
            object.__setattr__(layer, "__class__", kind)
            state.pop("share", None)
    return layer


_given_back_uncompiled = uncompiled(given_back)


@cache
def _lent_kind(kind: Any) -> type:
    def stocks(name: str) -> Any:
        return property(lambda layer: getattr(given_back(layer), name))

    class Lent(kind):  # type: ignore[misc]
        __slots__ = ()
        keys, values, __dict__ = stocks("keys"), stocks("values"), stocks("__dict__")
        __reduce_ex__, update = stocks("__reduce_ex__"), stocks("update")
        if kind is DynamicSlidingWindowLayer:
            cumulative_length = property(lambda layer: layer.share.length)
        elif kind in _STATIC:
            cumulative_length_int = property(lambda layer: layer.share.length)
            cumulative_length = stocks("cumulative_length")

        def __setattr__(self, name: str, value: Any) -> None:
            setattr(given_back(self), name, value)

        def get_seq_length(self) -> int:
            is_cross = self.share.is_cross
            return given_back(self).get_seq_length() if is_cross else self.share.length

        def crop(self, *arguments: Any, **keywords: Any) -> None:
            can_wait = CROP_REMOVES and kind not in _STATIC and not self.share.is_cross
            can_wait &= not self.is_sliding or _records(self)
            if not (can_wait and len(arguments) == 1 and -self.share.length < arguments[0] <= 0):
                return given_back(self).crop(*arguments, **keywords)
            return self.note("crop", int(arguments[0]))

        def reorder_cache(self, beam_idx: Tensor) -> None:
            self.pick("reorder_cache", beam_idx)

        def batch_select_indices(self, indices: Tensor) -> None:
            self.pick("batch_select_indices", indices)

        def pick(self, name: str, indices: Any) -> None:
            is_list = isinstance(indices, Tensor) and indices.dim() == 1 and len(indices)
            if is_list and indices.dtype in (torch.int32, torch.int64) and hasattr(kind, name):
                return self.note(name, indices.tolist())
            return getattr(given_back(self), name)(indices)

        def note(self, name: str, argument: Any) -> None:
            self.share.edits.append((name, argument))
            self.share.loan.is_edited = True

    Lent.__name__ = kind.__name__
    _STOCK_KINDS[Lent] = kind
    return Lent


def layers_in(cache: Any, count: int) -> list[Any] | None:
    """Its first layers, unless updating it would do more than to update one of them."""
    code = _CACHE_CODE.get(type(cache))
    if code is None or cache.offloading or code.why_changed(cache):
        return None
    while len(cache.layers) < count and cache.layer_class_to_replicate is not None:
        cache.layers.append(cache.layer_class_to_replicate())
    return cache.layers[:count] if len(cache.layers) >= count else None


def is_known(layer: Any) -> bool:
    return type(layer) in _LAYER_CODE and not _LAYER_CODE[type(layer)].why_changed(layer)


def give_back_static(cache: Any) -> None:
    """Stock writes to a static layer's tensors in place, so people may hold on to them."""
    if type(cache) is EncoderDecoderCache:
        give_back_static(cache.self_attention_cache)
        give_back_static(cache.cross_attention_cache)
    for layer in cache.layers if type(cache) is StaticCache else ():
        given_back(layer)


def _apply_edits(loan: _Loan, own: list[Any], cross: list[Any]) -> bool:
    """False, with nothing changed, unless every layer has had the same, and they fit the loan."""
    edits, samples = own[0].share.edits, len(loan.native.lengths)
    orders = [edit for edit in edits if edit[0] != "crop"]
    if any(layer.share.edits != edits for layer in own):
        return False
    if any(layer.share.edits != orders for layer in cross):
        return False
    moves = []
    for _, order in orders:
        beams = loan.beams if cross else samples
        sources = [parent // beams for parent in order]
        is_within = sources == [sample // beams for sample in range(samples)]
        in_runs = sources == [source for source in sources[::beams] for _ in range(beams)]
        if min(order) < 0 or max(order) >= samples or (cross and not in_runs):
            return False
        if len(order) > samples or (len(order) < samples and loan.has_static):
            return False
        moves.append((loan.native.reorder if is_within else loan.native.select, order))
        samples = len(order)
    length, is_cropped = own[0].share.length, len(orders) < len(edits)
    sliding = [layer for layer in own if layer.is_sliding] if is_cropped else []
    if any(max(0, length + 1 - layer.sliding_window) < layer.share.first for layer in sliding):
        return False
    loan.is_whole = False  # For an interrupt.
    for move, order in moves:
        move(order, torch.get_num_threads())
    for layer in sliding:
        layer.share.first = max(0, length + 1 - layer.sliding_window)
    for layer in own + cross:
        layer.share.edits = []
    for layer in own if orders and loan.has_static else ():
        layer.share.first = 0
    loan.length, loan.is_edited, loan.is_whole = length, False, True
    return True


def _new_loan(borrower: Borrower, own: list[Any], cross: list[Any], dtype: Any) -> _Loan | None:
    layers = [given_back(layer) for layer in own + cross]
    if not all(map(is_known, layers)) or len(set(map(id, layers))) < len(layers):
        return None
    lengths = {int(layer.get_seq_length()) for layer in own}
    if len(lengths) > 1 or any(layer.is_sliding for layer in cross):
        return None
    if borrower.windows is None and any(type(layer) in _STATIC for layer in layers):
        return None  # Its masks span all of its room.
    limits = [
        room_of(layer)
        for layer, window in zip(own, borrower.windows or [None] * len(own), strict=True)
        if type(layer) is not DynamicLayer and (window is None or window != _window_of(layer))
    ]
    codes = [_LAYER_CODE[kind] for kind in set(map(type, layers))]
    references = list(map(weakref.ref, layers))
    return _Loan(borrower, dtype, references, codes, min(limits, default=torch.inf), lengths.pop())


class CachedStep:
    """What the cache holds changes only in ``commit``."""

    def __init__(self, cache: Any, loan: _Loan, own: list[Any], cross: list[Any]) -> None:
        self.cache, self.loan, self.own, self.cross = cache, loan, own, cross
        self.past, self.is_new = loan.length, loan.native is None
        self.needs_memory = bool(cross) and not cache.is_updated.get(0)

    @staticmethod
    def of(cache: Any, borrower: Borrower, dtype: Any, tokens: int) -> "CachedStep | None":
        """None if the cache is not for a stack, as when its layers differ in length."""
        count, is_pair = len(borrower.heads), type(cache) is EncoderDecoderCache
        if is_pair != borrower.crosses:
            return None
        own = layers_in(cache.self_attention_cache if is_pair else cache, count)
        cross = layers_in(cache.cross_attention_cache, count) if is_pair else []
        if not own or cross is None:
            return None
        has_memory = {bool(cache.is_updated.get(index)) for index in range(len(cross))}
        loan = own[0].share.loan if type(own[0]) in _STOCK_KINDS else None
        if not (
            loan
            and loan.is_whole
            and False not in has_memory
            and (loan.borrower, loan.dtype) == (borrower, dtype)
            and loan.layers == list(map(weakref.ref, own + cross))
            and not any(code.why_changed(object.__new__(code.kind)) for code in loan.codes)
            and (not loan.is_edited or _apply_edits(loan, own, cross))
        ):
            loan = _new_loan(borrower, own, cross, dtype)
            if len(has_memory | {bool(layer.get_seq_length()) for layer in cross}) > 1:
                return None
        if loan is None or (True in has_memory and not loan.length):
            return None
        fits = loan.length + tokens <= loan.most_tokens
        return CachedStep(cache, loan, own, cross) if fits else None

    def native(self, stack: Stack, samples: int, tokens: int, expected: int = 0) -> StackCache:
        """With room for the step's tokens, and for as many more as are expected."""
        loan, length = self.loan, self.past + tokens
        capacity = -(-(length + (expected or length // 4 + 32)) // _ROUND) * _ROUND
        if not self.is_new:
            if length > loan.native.capacity:
                loan.native.reserve(capacity)
            loan.native.crop([self.past] * samples)
            return loan.native

        is_narrow = loan.borrower.rounds and loan.dtype == torch.float32
        dtype = "float16" if is_narrow else str(loan.dtype).removeprefix("torch.")
        all_forget = all(
            window is None or (window == _window_of(layer) and not _records(layer))
            for layer, window in zip(self.own, loan.borrower.windows or (), strict=False)
        )
        loan.native = StackCache(
            stack.native, samples, capacity, dtype, 64 if all_forget else 2**62
        )
        if self.past:
            keys, values = ([None] * len(stack.blocks) for _ in range(2))
            cross = [] if self.needs_memory else self.cross
            for block, layer, is_cross in self._blocks(self.own, cross):
                tokens_of = (..., slice(None if is_cross else self.past), slice(None))
                keys[block], values[block] = layer.keys[tokens_of], layer.values[tokens_of]
            loan.native.append(keys, values, self.past)
        return loan.native

    def _blocks(self, own: list[Any], cross: list[Any]) -> Iterator[tuple[int, Any, bool]]:
        each = 2 + self.loan.borrower.crosses
        yield from ((each * index, layer, False) for index, layer in enumerate(own))
        yield from ((each * index + 1, layer, True) for index, layer in enumerate(cross))

    def commit(self, tokens: int) -> None:
        loan = self.loan
        loan.length = self.past + tokens
        for block, layer, is_cross in self._blocks(self.own, self.cross) if self.is_new else ():
            past = 0 if is_cross else self.past
            if type(layer) in _STATIC:
                first = past
                if not layer.is_initialized:
                    keys = loan.native.read(block, "torch")[0][:1, :, :0].to(loan.dtype)
                    keys = keys.expand(len(loan.native.lengths), -1, -1, -1)
                    layer.lazy_initialization(keys, keys)
            else:
                first = past - layer.keys.shape[2] if past else 0
                nothing = torch.empty(0, dtype=loan.dtype, device="cpu")
                layer.lazy_initialization(nothing, nothing)
            layer.share = _Share(loan, block, is_cross, first)
            layer.__class__ = _lent_kind(layer.__class__)
        if self.needs_memory:
            self.cache.is_updated.update(dict.fromkeys(range(len(self.cross)), True))
