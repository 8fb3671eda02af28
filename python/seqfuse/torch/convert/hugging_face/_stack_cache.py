"""transformers' dynamic cache as a stack's. Its layers' keys and values become views of that.

A step appends there in place, but only while those layers alone can reach the memory. So, as in
stock, no tensor that anybody holds shares memory with later keys.
"""

import sys
from types import SimpleNamespace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from seqfuse._native import StackCache
from seqfuse.torch._internals import CAN_COUNT_OWNERS, count_owners
from seqfuse.torch.convert.hugging_face._caches import Entry, cross_entry, own_entry
from seqfuse.torch.convert.hugging_face._parts import Parts
from seqfuse.torch.dispatch._stack import Stack

_ROUND = 64  # Each capacity has a plan of its own.


class _Held(NamedTuple):
    native: StackCache
    # Each layer's keys and values to the full capacity, and their place.
    own: list[tuple[Any, ...]]
    cross: list[tuple[Any, ...]]


_HELD: WeakKeyDictionary[Any, _Held] = WeakKeyDictionary()  # By the first layer of a cache.


def _place_of(keys: Tensor, values: Tensor) -> tuple[Any, ...]:
    return keys.data_ptr(), values.data_ptr(), keys.stride(), values.stride()


def _count_holders(entry: Any) -> int:
    """A number that rises with each reference to its keys, its values or their memory."""
    return sum(sys.getrefcount(t) + count_owners(t) for t in (entry.keys, entry.values))


def _count_sole_holders() -> int:
    whole = [torch.empty(1, device="cpu") for _ in range(2)]
    layer = SimpleNamespace(keys=whole[0][:1], values=whole[1][:1])
    return _count_holders(SimpleNamespace(keys=layer.keys, values=layer.values))


_SOLE_HOLDERS = _count_sole_holders()


def _lie_in(entries: list[Entry], buffers: list[tuple[Any, ...]]) -> bool:
    return len(entries) == len(buffers) and all(
        _place_of(entry.keys, entry.values) == place
        and entry.keys.shape == entry.values.shape == (*keys.shape[:2], entry.length, keys.shape[3])
        for entry, (keys, _, place) in zip(entries, buffers, strict=True)
    )


class CachedStep:
    """Nothing in the user's cache changes before ``commit``."""

    def __init__(self, own: list[Entry], cross: list[Entry]) -> None:
        self.own, self.cross, self.past = own, cross, own[0].length
        self.has_memory = bool(cross) and cross[0].is_complete
        self.held = _HELD.pop(own[0].layer, None)  # It is freed, unless this step commits.

    @staticmethod
    def of(cache: Any, layers: list[Parts], crosses: bool) -> "CachedStep | None":
        """None if its layers differ, or hold a memory's keys that are not the stack's own."""
        is_pair = layers[0].cross_attention is not None
        own: Any = [own_entry(cache, parts.attention.core, is_pair) for parts in layers]
        cores = [p.cross_attention.core for p in layers if p.cross_attention and crosses]
        cross: Any = [cross_entry(cache, core) for core in cores]
        if not (CAN_COUNT_OWNERS and all(own) and all(cross)):
            return None
        if len({e.length for e in own}) > 1 or len({e.length for e in cross}) > 1:
            return None
        if len({id(entry.layer) for entry in own}) < len(own):  # A layer that is run twice.
            return None
        step = CachedStep(own, cross)
        if not step.has_memory:
            return step
        held = step.held.cross if step.held else []
        return step if _lie_in(cross, held) and cross[0].length == held[0][0].shape[2] else None

    def native(self, stack: Stack, x: Tensor) -> StackCache:
        """With the tokens that the layers hold now, and room for those of x."""
        held, past, length = self.held, self.past, self.past + x.shape[1]
        if held and past and length <= held.native.capacity and self._is_intact(held):
            held.native.crop([past] * len(held.native.lengths))
            return held.native
        # A beam search replaces the tensors at every step, so room in them would be wasted.
        is_replaced = held and length <= held.native.capacity
        capacity = -(-(length + (0 if is_replaced else length // 4 + 32)) // _ROUND) * _ROUND
        if held and self.has_memory:  # A fork shares the memory's keys and values.
            native = held.native.fork()
            native.crop([0] * len(native.lengths))
            native.reserve(capacity)
        else:
            native = StackCache(stack.native, len(x), capacity, str(x.dtype).removeprefix("torch."))
        if past:
            others = [None] * (1 + bool(self.cross))  # For the other blocks of a layer.
            keys = [tensor for entry in self.own for tensor in (entry.keys, *others)]
            native.append(keys, [t for entry in self.own for t in (entry.values, *others)])
        self.held = _Held(native, [], held.cross if held and self.has_memory else [])
        return native

    def _is_intact(self, held: _Held) -> bool:
        is_alone = all(_count_holders(entry) <= _SOLE_HOLDERS for entry in self.own)
        return is_alone and _lie_in(self.own, held.own) and self.past <= held.native.lengths[0]

    def commit(self, tokens: int) -> None:
        held, blocks, length = self.held, 2 + bool(self.cross), self.past + tokens
        assert held is not None

        def buffers(block: int) -> list[tuple[Any, ...]]:
            pairs: Any = [
                held.native.read(i * blocks + block, "torch") for i in range(len(self.own))
            ]
            return [(*pair, _place_of(*pair)) for pair in pairs]

        if not held.own:
            held.own.extend(buffers(0))
            for buffer in (tensor for *pair, _ in held.own for tensor in pair):
                buffer[:, :, length:].zero_()  # A pickle of a view holds all of its storage.
        for entry, (keys, values, _) in zip(self.own, held.own, strict=True):
            entry.keys, entry.values = keys.narrow(2, 0, length), values.narrow(2, 0, length)
            entry.commit()
        if self.cross and not self.has_memory:
            held.cross[:] = buffers(1)
            for entry, (keys, values, _) in zip(self.cross, held.cross, strict=True):
                entry.keys, entry.values = keys.detach(), values.detach()
                entry.commit()
        _HELD[self.own[0].layer] = held
