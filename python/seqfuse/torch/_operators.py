"""The operators in PyTorch: registered with torch.library, with autograd and fake kernels.

All of it is derived from the operators' descriptions, so nothing here knows any one operator.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch
from torch import Tensor, get_num_threads, is_grad_enabled
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.nn import Parameter

from seqfuse import _native
from seqfuse._arguments import DTYPE_NAMES, slot_of
from seqfuse._native import NEEDS_GRADIENT, PLAIN, survey
from seqfuse.torch.cuda import _resources

Tensors = dict[str, Tensor | None]
Options = dict[str, Any]

_DTYPES = [getattr(torch, name, None) for name in DTYPE_NAMES]


def _allocate(shape: tuple[int, ...], dtype: int, model: Tensor | None, first: Tensor) -> Tensor:
    if model is not None and model.shape == shape:
        return torch.empty_like(model, dtype=_DTYPES[dtype])
    return first.new_empty(shape, dtype=_DTYPES[dtype])


ALLOCATOR = _native.Allocator(torch.empty_like, _allocate, _resources)


def _dtype_number(tensor: Tensor) -> int:
    if tensor.dtype not in _DTYPES:
        raise _native.ArgumentError(f"the dtype {tensor.dtype} is not supported")
    return _DTYPES.index(tensor.dtype)


def is_tracing() -> bool:
    """Whether anything is recording or transforming the operators that run."""
    return (
        is_compiling()
        or _len_torch_dispatch_stack() > 0
        or _are_functorch_transforms_active()
        or _is_tracing()
    )


@dataclass(frozen=True)
class _Tape:
    """What a kind of call keeps for backward, as places in its inputs followed by its outputs."""

    inputs: tuple[str, ...]
    wanted: tuple[str, ...]
    saves: bool
    kept: tuple[int, ...]
    kept_names: tuple[str, ...]
    incoming: tuple[str | None, ...]  # For each output, the name of its gradient if it has one.
    outgoing: tuple[str, ...]  # The same for each input.


class Operator:
    """Calls go through ``torch.ops.seqfuse``, unless all tensors are plain and nothing is tracing.

    Then they take a shorter way to the same ``run`` and ``backward``.
    """

    def __init__(self, name: str, *, cheap_to_keep: tuple[str, ...] = ()) -> None:
        """``cheap_to_keep`` names optional outputs that make the backward pass faster."""
        self.name = name
        self.native = _native.operators[name]
        self.cheap_to_keep = cheap_to_keep
        self.option_names = tuple(option.name for option in self.native.options)
        self.slot_names = frozenset(slot.name for slot in self.native.slots)
        self.saved_names = tuple(slot.name for slot in self.native.slots if slot.role == "saved")
        self.packable = frozenset(slot.name for slot in self.native.slots if slot.packable)
        has_backward = name + "_backward" in _native.operators
        self.gradient = Operator(name + "_backward") if has_backward else None
        self.registered = self._register()
        self._tapes: dict[tuple[Any, ...], _Tape] = {}

    def __call__(
        self, tensors: Tensors, options: Options, wanted: tuple[str, ...] = ("y",)
    ) -> Sequence[Tensor]:
        """Returns the wanted outputs in order. Others may follow them."""
        if forward_ad._current_level >= 0:
            raise NotImplementedError(f"seqfuse's {self.name} has no forward-mode derivative")
        verdict = None if is_tracing() else survey(tensors, Tensor, Parameter, is_grad_enabled())
        if verdict == PLAIN:
            return self.run(tensors, options, wanted, False)

        given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
        if verdict == NEEDS_GRADIENT:
            save = self._can_save(given)
            tape = self._tape(tuple(given), wanted + self.cheap_to_keep if save else wanted, save)
            return _apply_eager((self, given, options, tape, len(wanted)), *given.values())

        if not is_compiling() and _are_functorch_transforms_active():
            raise NotImplementedError(f"seqfuse's {self.name} does not work under torch.func")
        for name, tensor in given.items():
            if not isinstance(tensor, Tensor):
                kind = type(tensor).__name__
                raise _native.ArgumentError(f"{self.name}: {name} must be a tensor, got {kind}")
        save = (
            is_grad_enabled()
            and any(t.requires_grad for t in given.values())
            and self._can_save(given)
        )
        return self._dispatch(given, options, wanted + self.cheap_to_keep if save else wanted, save)

    def run(
        self, tensors: Any, options: Options, wanted: tuple[str, ...], save: bool
    ) -> list[Tensor]:
        return self.native.call(tensors, options, wanted, save, ALLOCATOR, get_num_threads(), None)

    def _can_save(self, tensors: dict[str, Tensor]) -> bool:
        return self.gradient is not None and not self._has_packed(tensors)

    def _dispatch(
        self, tensors: dict[str, Tensor], options: Options, wanted: tuple[str, ...], save: bool
    ) -> list[Tensor]:
        values = [options.get(name) for name in self.option_names]
        return self.registered(
            list(tensors.values()), " ".join(tensors), " ".join(wanted), save, *values
        )

    def _has_packed(self, tensors: dict[str, Tensor]) -> bool:
        return bool(self.packable) and any(
            t.dim() == 4 and slot_of(name) in self.packable for name, t in tensors.items()
        )

    def _tape(self, inputs: tuple[str, ...], wanted: tuple[str, ...], saves: bool) -> _Tape:
        key = inputs, wanted, saves
        tape = self._tapes.get(key)
        if tape is None:
            slots = self.gradient.slot_names if self.gradient else frozenset()
            outputs = wanted + self.saved_names if saves else wanted
            # A program exported without gradients saves nothing, so it keeps all inputs.
            names = inputs + outputs if saves else inputs
            kept = {i: name for i, name in enumerate(names) if not saves or slot_of(name) in slots}
            has_gradient = [self.gradient is None or "grad." + name in slots for name in outputs]
            incoming = tuple(
                "grad." + name if has else None
                for name, has in zip(outputs, has_gradient, strict=True)
            )
            outgoing = tuple("grad." + name for name in inputs)
            tape = self._tapes[key] = _Tape(
                inputs, wanted, saves, tuple(kept), tuple(kept.values()), incoming, outgoing
            )
        return tape

    def remember(
        self,
        ctx: Any,
        tape: _Tape,
        options: Options,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
    ) -> None:
        everything = (*inputs, *outputs)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*[everything[place] for place in tape.kept])
        ctx.call = self, tape, options, outputs[0].shape, outputs[0].dtype

    def backward(
        self, ctx: Any, needed: Sequence[bool], gradients: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        if self.gradient is None:
            raise RuntimeError(f"seqfuse has no second derivatives: {self.name} was differentiated")
        _, tape, options, shape, dtype = ctx.call
        tensors = dict(zip(tape.kept_names, ctx.saved_tensors, strict=True))
        if not tape.saves:
            tensors = self._run_again(tensors, options, tape.wanted)
        if gradients[0] is None:  # Only the optional outputs were used.
            gradients = [
                tensors[tape.kept_names[0]].new_zeros((), dtype=dtype).expand(shape),
                *gradients[1:],
            ]
        for name, gradient in zip(tape.incoming, gradients, strict=False):
            if name:
                tensors[name] = gradient
        asked = tuple(compress(tape.outgoing, needed))
        found = iter(self.gradient(tensors, options, asked))
        return [next(found) if needs else None for needs in needed]

    def _run_again(
        self, inputs: dict[str, Tensor], options: Options, wanted: tuple[str, ...]
    ) -> dict[str, Tensor]:
        if self._has_packed(inputs):
            raise RuntimeError(
                f"{self.name}: a frozen model has no backward pass; see seqfuse.torch.restore"
            )
        tape = self._tape(tuple(inputs), wanted, True)
        everything = (*inputs.values(), *self._dispatch(inputs, options, wanted, True))
        return {
            name: everything[place] for name, place in zip(tape.kept_names, tape.kept, strict=True)
        }

    def _register(self) -> Any:
        qualified = f"seqfuse::{self.name}"
        options = "".join(f", {option.type}? {option.name}" for option in self.native.options)
        torch.library.define(
            qualified, f"(Tensor[] tensors, str names, str wanted, bool save{options}) -> Tensor[]"
        )

        def unpack(
            tensors: list[Tensor], names: str, wanted: str, save: bool, *values: Any
        ) -> tuple[dict[str, Tensor], Options, tuple[str, ...], bool]:
            return (
                dict(zip(names.split(), tensors, strict=True)),
                dict(zip(self.option_names, values, strict=True)),
                tuple(wanted.split()),
                save,
            )

        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
            tensors, options, wanted, save = unpack(*inputs)
            tape = self._tape(tuple(tensors), wanted, save)
            ctx.mark_non_differentiable(
                *(t for t, name in zip(output, tape.incoming, strict=True) if not name)
            )
            self.remember(ctx, tape, options, inputs[0], output)

        def backward(ctx: Any, gradients: list[Tensor | None]) -> tuple[Any, ...]:
            of_tensors = self.backward(ctx, ctx.needs_input_grad[0], gradients)
            return of_tensors, *[None] * (3 + len(self.option_names))

        torch.library.impl(qualified, "default", lambda *arguments: self.run(*unpack(*arguments)))
        torch.library.register_fake(
            qualified,
            lambda *arguments: self.native.allocate(*unpack(*arguments), ALLOCATOR, _dtype_number),
        )
        torch.library.register_autograd(qualified, backward, setup_context=setup_context)
        return getattr(torch.ops.seqfuse, self.name).default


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
_apply_eager = super(torch.autograd.Function, _Eager).apply

ATTENTION = Operator("attention")
EMBEDDING = Operator("embedding")
ENCODER = Operator("encoder")
FEED_FORWARD = Operator("feed_forward")
LAYER_NORM = Operator("layer_norm", cheap_to_keep=("mean", "variance"))
LINEAR = Operator("linear")
LSTM = Operator("lstm")
MULTI_HEAD_ATTENTION = Operator("multi_head_attention")
SPARSE_EMBEDDING_BACKWARD = Operator("sparse_embedding_backward")
