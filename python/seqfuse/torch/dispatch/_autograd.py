"""An operator's place in autograd: what a call keeps, and its backward pass."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from seqfuse import _native
from seqfuse._arguments import slot_of
from seqfuse.torch._internals import (
    has_no_memory,
    is_tracing,
    is_transformed,
    saved_tensor_hooks,
    version_of,
)
from seqfuse.torch.dispatch._routing import ORDINARY_OR_NONE
from seqfuse.torch.frozen._weight import FrozenWeight, former_values_of, values_of

Options = dict[str, Any]


@dataclass(frozen=True)
class Tape:
    """What a kind of call keeps for backward, as places in its inputs followed by its outputs."""

    inputs: tuple[str, ...]
    wanted: tuple[str, ...]
    saves: bool
    kept: tuple[int, ...]
    kept_names: tuple[str, ...]
    unread: tuple[str, ...]  # Those of them that only a second derivative needs.
    left_out: tuple[int, ...]  # The inputs that are not kept.
    idle: str | None  # The one of those whose shape the backward operator needs.
    incoming: tuple[str | None, ...]  # For each output, the name of its gradient if it has one.
    outgoing: tuple[str, ...]  # The same for each input.


class Differentiable(ABC):
    """The half of an operator that its eager and its registered form share."""

    def __init__(
        self, name: str, linear_in: tuple[str, ...], product: tuple[str, ...], borrowed: str | None
    ) -> None:
        self.name = name
        self.native = _native.operators[name]
        self.linear_in = linear_in
        self.product = product
        self.borrowed = borrowed
        self.slot_names = frozenset(slot.name for slot in self.native.slots)
        self.saved_names = tuple(slot.name for slot in self.native.slots if slot.role == "saved")
        self.gradient: Differentiable | None = None
        self._tapes: dict[tuple[Any, ...], Tape] = {}

    @abstractmethod
    def __call__(self, tensors: Any, options: Options, wanted: tuple[str, ...]) -> Sequence[Tensor]:
        """By whichever way suits the tensors."""

    @abstractmethod
    def dispatch(
        self, tensors: dict[str, Tensor], options: Options, wanted: tuple[str, ...], save: bool
    ) -> list[Tensor]:
        """Through ``torch.ops.seqfuse``."""

    @abstractmethod
    def decomposed(
        self,
        tensors: dict[str, Tensor],
        options: Options,
        wanted: tuple[str, ...],
        elementary: bool,
    ) -> list[Tensor]:
        """In stock PyTorch."""

    def is_product(self, names: Iterable[str], options: Options) -> bool:
        """Then its backward pass needs nothing of the forward one but the factors."""
        if not self.product or any(v for name, v in options.items() if name != "allow_bfloat16"):
            return False
        return all(name in self.product for name in names)

    def _idle_factor(self, tensors: dict[str, Tensor]) -> str | None:
        """Each enters only the other's gradient. So a layer that does not train keeps no input."""
        a, b, _ = self.product
        return a if not tensors[b].requires_grad else None if tensors[a].requires_grad else b

    def tape(
        self, inputs: tuple[str, ...], wanted: tuple[str, ...], saves: bool, idle: str | None = None
    ) -> Tape:
        key = inputs, wanted, saves, idle
        tape = self._tapes.get(key)
        if tape is None:
            slots = self.gradient.slot_names if self.gradient else frozenset()
            slots = slots.difference([self.borrowed])
            outputs = wanted + self.saved_names if saves else wanted
            # A call that saves nothing keeps all its inputs, to run again.
            names = inputs + outputs if saves else inputs
            unneeded = [n for n in self.linear_in if n not in slots] if saves else [idle]
            kept = {
                i: name
                for i, name in enumerate(names)
                if (name not in unneeded if i < len(inputs) else slot_of(name) in slots)
            }
            has_gradient = [self.gradient is None or "grad." + name in slots for name in outputs]
            incoming = tuple(
                "grad." + name if has else None
                for name, has in zip(outputs, has_gradient, strict=True)
            )
            outgoing = tuple("grad." + name for name in inputs)
            tape = self._tapes[key] = Tape(
                inputs,
                wanted,
                saves,
                tuple(kept),
                tuple(kept.values()),
                tuple(name for name in kept.values() if slot_of(name) not in slots),
                tuple(i for i in range(len(inputs)) if i not in kept),
                idle,
                incoming,
                outgoing,
            )
        return tape

    def remember(
        self,
        ctx: Any,
        tape: Tape,
        options: Options,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
    ) -> None:
        """An input may be given other memory before backward, so its memory is kept with it.

        Under hooks that would be packed twice, so there the caller gives views of its Parameters.
        """
        everything = (*inputs, *outputs)
        kept = [everything[place] for place in tape.kept]
        ctx.frozen, ctx.borrowed = [], None
        if not (saved_tensor_hooks() or is_tracing()):
            if self.borrowed in tape.wanted and tape.saves:
                output = outputs[tape.wanted.index(self.borrowed)]
                ctx.borrowed = output.detach(), version_of(output)
            for tensor in kept[: len(inputs) - len(tape.left_out)]:
                if is_frozen := type(tensor) is FrozenWeight:
                    ctx.frozen.append((len(kept), former_values_of(tensor)))
                kept.append(tensor if is_frozen else tensor.data)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*kept)
        ctx.call = self, tape, options, outputs[0].shape, outputs[0].dtype
        if tape.left_out:
            ctx.left_out = [(inputs[place].shape, inputs[place].dtype) for place in tape.left_out]

    def backward(
        self, ctx: Any, needed: Sequence[bool], gradients: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        if self.gradient is None:
            raise RuntimeError(f"seqfuse's {self.name} has no derivative of its own")
        _, tape, options, *_ = ctx.call
        saved = list(ctx.saved_tensors)
        for place, former in ctx.frozen:
            saved[place] = former[0] if former else saved[place]
        kept, memory = saved[: len(tape.kept)], saved[len(tape.kept) :]
        if not needs_more_than_kernels(gradients):
            try:
                return self._by_kernel(ctx, memory + kept[len(memory) :], needed, gradients)
            except RuntimeError:  # Asking beforehand would slow every call.
                if not any(g is not None and has_no_memory(g) for g in gradients):
                    raise
        kept[: len(memory)] = map(_with_memory, kept, memory)
        inputs = dict(zip(tape.kept_names, kept, strict=True))
        for index, place in enumerate(tape.left_out):
            size, kind = ctx.left_out[index]
            inputs[tape.inputs[place]] = torch.zeros(
                size, dtype=kind, device=kept[0].device, requires_grad=True
            )
        inputs = {name: inputs[name] for name in tape.inputs}
        return self.differentiate(inputs, options, tape.wanted, needed, gradients)

    def _by_kernel(
        self,
        ctx: Any,
        kept: Sequence[Tensor],
        needed: Sequence[bool],
        gradients: Sequence[Tensor | None],
    ) -> list[Tensor | None]:
        _, tape, options, shape, dtype = ctx.call
        backward = self.gradient
        assert backward is not None
        if not (tape.saves or tape.idle or self.is_product(tape.inputs, options)):
            tape, kept = self._run_again(dict(zip(tape.inputs, kept, strict=True)), options, tape)
        tensors: Any = dict(zip(tape.kept_names, kept, strict=True))
        for name in tape.unread:
            del tensors[name]
        if tape.idle:  # Memory that is never touched takes no time.
            tensors[tape.idle] = kept[0].new_empty(ctx.left_out[0][0], dtype=dtype)
        if ctx.borrowed:  # It is given back now, since the graph may live on.
            (output, version), ctx.borrowed = ctx.borrowed, None
            if version_of(output) == version:
                tensors[self.borrowed] = output
        if gradients[0] is None:  # Only the optional outputs were used.
            gradients = [kept[0].new_zeros((), dtype=dtype).expand(shape), *gradients[1:]]
        for name, gradient in zip(tape.incoming, gradients, strict=False):
            if name:
                tensors[name] = gradient
        found = iter(backward(tensors, options, tuple(compress(tape.outgoing, needed))))
        return [next(found) if needs else None for needs in needed]

    def differentiate(
        self,
        inputs: dict[str, Tensor],
        options: Options,
        wanted: tuple[str, ...],
        needed: Sequence[bool],
        gradients: Sequence[Tensor | None],
    ) -> list[Tensor | None]:
        """The backward pass through the decomposition, which can itself be differentiated."""
        create_graph = is_grad_enabled()
        with (
            torch.enable_grad(),
            torch.autocast(next(iter(inputs.values())).device.type, enabled=False),
        ):
            # A tensor that is given twice gets a gradient for each place.
            places = {name: values_of(tensor).view_as(tensor) for name, tensor in inputs.items()}
            outputs = self.decomposed(places, options, wanted, elementary=True)
        pairs = [
            (y, g)
            for y, g in zip(outputs, gradients, strict=False)
            if g is not None and y.requires_grad
        ]
        if not pairs:
            return [None] * len(needed)
        found = iter(
            torch.autograd.grad(
                [y for y, _ in pairs],
                list(compress(places.values(), needed)),
                [gradient for _, gradient in pairs],
                create_graph=create_graph,
                allow_unused=True,
            )
        )
        return [next(found) if needs else None for needs in needed]

    def _run_again(
        self, inputs: dict[str, Tensor], options: Options, tape: Tape
    ) -> tuple[Tape, list[Tensor]]:
        tape = self.tape(tape.inputs, tape.wanted, True)
        everything = (*inputs.values(), *self.dispatch(inputs, options, tape.wanted, True))
        return tape, [everything[place] for place in tape.kept]


def _with_memory(tensor: Tensor, memory: Tensor) -> Tensor:
    """The tensor's place in the graph, with the values that it had in the forward pass."""
    if tensor is memory or tensor.is_set_to(memory):
        return tensor
    with torch.enable_grad():
        former = tensor.view_as(tensor)
    former.data = memory
    return former


def needs_more_than_kernels(gradients: Sequence[Tensor | None]) -> bool:
    """Whether a backward pass is itself being differentiated or batched."""
    if is_grad_enabled() or is_transformed():
        return True
    return not ORDINARY_OR_NONE.issuperset(map(type, gradients))


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *tensors: Tensor) -> tuple[Tensor, ...]:
        operator, inputs, options, tape, returned = call
        outputs = operator.run(inputs, options, tape.wanted, tape.saves)
        operator.remember(ctx, tape, options, tensors, outputs)
        return tuple(outputs[:returned])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.call[0].backward(ctx, ctx.needs_input_grad[1:], gradients)


# Function.apply itself only adds handling for torch.func, which never comes this way.
apply_eager = super(torch.autograd.Function, _Eager).apply
