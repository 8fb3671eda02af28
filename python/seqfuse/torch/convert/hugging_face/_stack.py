"""All the layers of a model as one step of the native stack."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from seqfuse.torch._internals import is_autocast_on, weight_of
from seqfuse.torch.convert.hugging_face import _disentangled, _layer
from seqfuse.torch.convert.hugging_face._layer import Inputs, UnknownCall
from seqfuse.torch.convert.hugging_face._padding import Padding
from seqfuse.torch.convert.hugging_face._parts import Block, Parts
from seqfuse.torch.convert.hugging_face._stack_cache import Borrower, CachedStep
from seqfuse.torch.dispatch._operators import (
    FEED_FORWARD,
    MULTI_HEAD_ATTENTION,
    Operator,
    Options,
    Tensors,
)
from seqfuse.torch.dispatch._stack import MOST_NAMES, Stack, StackBlock
from seqfuse.torch.frozen._rounding import EXACT
from seqfuse.torch.frozen._weight import precision_of, transpose_of
from seqfuse.torch.modules._adapters import Adapters

Pairs = tuple[tuple[str, Any], ...]
# What a step gives a layer: self attention's tensors, by name, and options; and cross attention's.
Wiring = tuple[Pairs, Pairs, Pairs | None]

_MOST_STACKS = 16  # A model has one for each kind of mask that it meets.
_MASKS = ("keep_pairs", "score_bias")


class WiredStack:
    """The stack for one way of wiring the layers, and where its weights are."""

    def __init__(
        self, layers: list[Parts], wirings: tuple[Wiring, ...], ending: Sequence[StackBlock] = ()
    ) -> None:
        self._blocks: list[StackBlock] = []
        self._weights: list[tuple[str, nn.Module, str]] = []
        self._transposed: list[str] = []
        self._adapters: dict[int, Adapters] = {}  # By block.
        for parts, (own, options, cross) in zip(layers, wirings, strict=True):
            self._add(MULTI_HEAD_ATTENTION, parts.attention, dict(own), dict(options))
            if parts.cross_attention and cross is not None:
                names = dict(cross) | {"key": "memory"}
                self._add(MULTI_HEAD_ATTENTION, parts.cross_attention, names, {})
            self._add(FEED_FORWARD, parts.feed_forward, {}, {})
        self.stack = Stack([*self._blocks, *ending])

    def _add(self, operator: Operator, block: Block, names: dict[str, str], more: Options) -> None:
        for slot, owner, name in block.parameters:
            names[slot] = f"{len(self._blocks)}.{slot}"
            self._weights.append((names[slot], owner, name))
        if block.adapters.terms:
            self._adapters[len(self._blocks)] = block.adapters
            names |= {slot: f"{len(self._blocks)}.{slot}" for slot in block.adapters.slots}
        self._transposed += [names[slot] for slot in block.transposed]
        self._blocks.append(StackBlock(operator, names, block.options | more))

    def parameters(self) -> Tensors:
        found = {name: weight_of(owner, own_name) for name, owner, own_name in self._weights}
        return {name: parameter for name, parameter in found.items() if parameter is not None}

    def operands(self, parameters: Any) -> Tensors:
        """With the tensors that are derived from parameters, and so cannot be kept."""
        derived: Tensors = {name: transpose_of(parameters[name]) for name in self._transposed}
        for index, adapters in self._adapters.items():
            derived |= {f"{index}.{slot}": t for slot, t in adapters.tensors().items()}
        return parameters | derived


def borrower_of(layers: list[Parts], crosses: bool, windows: Any = None) -> Borrower:
    all_options = [parts.attention.options for parts in layers]
    return Borrower(tuple((o["n_key_heads"], o["head_dim"]) for o in all_options), crosses, windows)


def as_frozen(borrower: Borrower, first: Parts) -> Borrower:
    """Freezing again changes no module, so this is asked at each call."""
    owner, name = next(p[1:] for p in first.attention.parameters if p[0] == "output_weight")
    return borrower._replace(rounds=precision_of(weight_of(owner, name)) != EXACT)


class Layers:
    """A list of layers that all run fused. Its owner keeps it while nothing in them changes."""

    def __init__(self, name: str, modules: list[nn.Module], parts: list[Parts]) -> None:
        self.name, self.modules, self.parts = name, modules, parts
        blocks = [b for p in parts for b in (p.attention, p.cross_attention, p.feed_forward) if b]
        names = sum(len(block.parameters) + len(block.adapters.slots) for block in blocks)
        self.may_stack = names < MOST_NAMES - 16 and not any(block.drops for block in blocks)
        self.borrowers = [borrower_of(parts, crosses) for crosses in (False, True)]
        indices = [getattr(p.attention.core, "layer_idx", None) for p in parts]
        self.may_borrow = indices == list(range(len(parts)))
        self._stacks: dict[tuple[Wiring, ...], WiredStack] = {}

    def wired(self, wirings: tuple[Wiring, ...]) -> WiredStack:
        if (found := self._stacks.get(wirings)) is None:
            if len(self._stacks) >= _MOST_STACKS:
                self._stacks.clear()
            found = self._stacks[wirings] = WiredStack(self.parts, wirings)
        return found


class Step:
    def __init__(self, layers: Layers, first: Inputs, cached: CachedStep | None) -> None:
        self.layers, self.first, self.cached = layers, first, cached
        self.tensors: dict[str, Any] = {}
        self._names: dict[int, tuple[str, Tensor]] = {}  # By id. It holds them, to keep the ids.

    @staticmethod
    def of(layers: Layers, first: Inputs) -> "Step | None":
        """None if the stack is not for a call that gives its first layer these."""
        x, parts = first["hidden_states"], layers.parts[0]
        infers = not (torch.is_grad_enabled() or is_autocast_on())
        if not (layers.may_stack and infers and x.is_cpu and x.numel()):
            return None
        memory = first.get("encoder_hidden_states")
        if memory is not None and len(memory) != len(x):
            return None
        if (cache := first.get(parts.cache_name)) is None:
            return Step(layers, first, None)
        borrower = as_frozen(layers.borrowers[memory is not None], parts)
        cached = layers.may_borrow and CachedStep.of(cache, borrower, x.dtype, x.shape[1])
        if not cached or (cached.past and _layer.is_causal(parts, first)):
            return None
        return Step(layers, first, cached)

    def run(self, x: Tensor, calls: list[Inputs], padding: Padding | None) -> Tensor:
        self.tensors |= {"x": x, **(padding.of_step() if padding else {})}
        cached = self.cached
        biases = _layer.biases(self.layers.parts[0], self.first, cached.past if cached else 0)
        known: dict[tuple[Any, ...], Wiring] = {}  # Most layers are given the very same objects.
        keys = [(*inputs, *map(id, inputs.values())) for inputs in calls]
        for key, inputs, parts in zip(keys, calls, self.layers.parts, strict=True):
            if key not in known:
                known[key] = self._wiring(parts, inputs | biases, x, padding)
        wirings = [known[key] for key in keys]
        if self.layers.parts[0].layout.positions == "disentangled":
            wirings = list(map(self._with_tables, wirings, self.layers.parts, calls))
        wired = self.layers.wired(tuple(wirings))

        if not cached or cached.needs_memory:
            self.tensors["memory"] = self.first.get("encoder_hidden_states")
        tensors: dict[str, Any] = self.tensors | wired.operands(wired.parameters())
        if not cached:
            return wired.stack.run(tensors, None)
        cache = cached.native(wired.stack, *x.shape[:2])
        for name in {n for own, *_ in known.values() for slot, n in own if slot in _MASKS}:
            if tensors[name].shape[-1] != cached.past + x.shape[1]:
                raise UnknownCall
            room = cache.capacity - tensors[name].shape[-1]
            tensors[name] = nn.functional.pad(tensors[name], (0, room))
        y = wired.stack.run(tensors, cache)
        cached.commit(x.shape[1])
        return y

    def _wiring(self, parts: Parts, inputs: Inputs, x: Tensor, padding: Padding | None) -> Wiring:
        shared = (parts.cache_name, "encoder_hidden_states")
        is_alike = all(inputs.get(name) is self.first.get(name) for name in shared)
        if not (is_alike and _layer.takes(parts, inputs) and _layer.has_kernels(parts, inputs)):
            raise UnknownCall
        own, options = _layer.attending(parts, inputs, x, padding.in_stack if padding else None)
        crosses = inputs.get("encoder_hidden_states") is not None
        cross = self._named(_layer.cross_masks(inputs, x)) if crosses else None
        return self._named(own), tuple(options.items()), cross

    def _with_tables(self, wiring: Wiring, parts: Parts, inputs: Inputs) -> Wiring:
        tables, options = _disentangled.tables(parts.attention.core, inputs)
        return wiring[0] + self._named(tables), tuple(options.items()), None

    def _named(self, tensors: dict[str, Any]) -> Pairs:
        for tensor in tensors.values():
            name, _ = self._names.setdefault(id(tensor), (f"given {len(self._names)}", tensor))
            self.tensors[name] = tensor
        return tuple((slot, self._names[id(tensor)][0]) for slot, tensor in tensors.items())
