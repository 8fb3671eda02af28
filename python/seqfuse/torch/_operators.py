"""The operators in PyTorch: registered with torch.library, with autograd and fake kernels.

All of it is derived from the operators' descriptions, so nothing here knows any one operator.
"""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch
from torch import Tensor, get_num_threads, is_grad_enabled
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn import Parameter

from seqfuse import _native
from seqfuse._arguments import DTYPE_NAMES, slot_of
from seqfuse._native import NEEDS_GRADIENT, PLAIN, is_dense_on_cpu, survey
from seqfuse.torch._decompositions import decompose
from seqfuse.torch._frozen import FLOATS, FrozenWeight, behind_view, operand_of, values_of
from seqfuse.torch._internals import (
    TRACED_TENSORS,
    has_no_memory,
    is_tracing,
    is_transformed,
    without_subclass_overrides,
)
from seqfuse.torch.cuda import OPERATORS as ON_GPU
from seqfuse.torch.cuda import resources_for_call

Tensors = dict[str, Tensor | None]
Options = dict[str, Any]

ORDINARY_TENSORS = (Tensor, Parameter, FrozenWeight, *TRACED_TENSORS)

_SURVEYED = (Tensor, Parameter, FrozenWeight, torch.strided, FLOATS)
_TRACING = os.environ.get("SEQFUSE_TRACE") == "1"
_DTYPES = [getattr(torch, name, None) for name in DTYPE_NAMES]


def _allocate(shape: tuple[int, ...], dtype: int, model: Tensor | None, first: Tensor) -> Tensor:
    if model is not None and model.shape == shape:
        return torch.empty_like(model, dtype=_DTYPES[dtype])
    return first.new_empty(shape, dtype=_DTYPES[dtype])


ALLOCATOR = _native.Allocator(torch.empty_like, _allocate, resources_for_call)


def _dtype_number(tensor: Tensor) -> int:
    if tensor.dtype not in _DTYPES:
        raise _native.ArgumentError(f"the dtype {tensor.dtype} is not supported")
    return _DTYPES.index(tensor.dtype)


def _is_checkable(tensor: Tensor) -> bool:
    is_dense = tensor.dtype in _DTYPES and not tensor.is_nested
    return is_dense and all(type(extent) is int for extent in tensor.shape)


def why_no_kernel(data: Tensor, operator: str) -> str:
    """Why the operator has no kernel for such data, or nothing if it has one."""
    if type(data) not in ORDINARY_TENSORS:
        return f"the tensor is a {type(data).__name__}"
    if not data.is_cpu:
        if not data.is_cuda:
            return f"there is no back end for {data.device.type}"
        if operator not in ON_GPU:
            return "the back end for cuda is not built, or is untested and not forced"
        if data.dtype == torch.float64:
            return "there is no back end for float64 on cuda"
    if data.is_complex():
        return f"there is no back end for {data.dtype}"
    if data.is_nested or data.layout != torch.strided:
        return "the tensor is nested or sparse"
    return ""


def lacks_kernel(data: Tensor, operator: str) -> bool:
    """For a module that then calls its stock forward, which is stock's result by definition."""
    if not is_dynamo_compiling() and is_dense_on_cpu(data, _SURVEYED):
        return False
    reason = why_no_kernel(data, operator)
    if reason:
        _trace_stock(operator, reason)
    return bool(reason)


def _trace_stock(operator: str, reason: str) -> None:
    if _TRACING and not is_compiling():
        print(f"seqfuse: {operator} ran stock PyTorch: {reason}", file=sys.stderr)


def _is_exporting_onnx() -> bool:
    return torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export()


@dataclass(frozen=True)
class _Tape:
    """What a kind of call keeps for backward, as places in its inputs followed by its outputs."""

    inputs: tuple[str, ...]
    wanted: tuple[str, ...]
    saves: bool
    kept: tuple[int, ...]
    kept_names: tuple[str, ...]
    unread: tuple[str, ...]  # Those of them that only a second derivative needs.
    left_out: tuple[int, ...]  # The inputs that are not kept.
    incoming: tuple[str | None, ...]  # For each output, the name of its gradient if it has one.
    outgoing: tuple[str, ...]  # The same for each input.


class Operator:
    """A call takes one of three ways.

    1. Straight to ``run`` and ``backward``, if all tensors are ordinary and nothing is tracing.
    2. To the same two through ``torch.ops.seqfuse``, for a tracer to record.
    3. To the operator's decomposition into stock PyTorch, where there is no kernel for it.
    """

    def __init__(
        self, name: str, *, cheap_to_keep: tuple[str, ...] = (), linear_in: tuple[str, ...] = ()
    ) -> None:
        """``cheap_to_keep`` names optional outputs that make the backward pass faster.

        ``linear_in`` names inputs whose values enter no derivative, so that they need not be kept.
        """
        self.name = name
        self.native = _native.operators[name]
        self.cheap_to_keep = cheap_to_keep
        self.linear_in = linear_in
        self.option_names = tuple(option.name for option in self.native.options)
        self.slot_names = frozenset(slot.name for slot in self.native.slots)
        self.saved_names = tuple(slot.name for slot in self.native.slots if slot.role == "saved")
        self.packable = frozenset(slot.name for slot in self.native.slots if slot.packable)
        self.seeds = frozenset(slot.name for slot in self.native.slots if slot.is_seed)
        self.lengths = frozenset(slot.name for slot in self.native.slots if slot.is_lengths)
        self.caches = frozenset(slot.name for slot in self.native.slots if slot.is_cache)
        self.cache_outputs = self.caches & {s.name for s in self.native.slots if s.role == "output"}
        self.of_norms = frozenset(slot.name for slot in self.native.slots if slot.is_of_norm)
        self._packable_entries: set[str] = set()  # Those met so far.
        self.gradient = Operator(self.native.backward) if self.native.backward else None
        self.registered = self._register()
        self._tapes: dict[tuple[Any, ...], _Tape] = {}

    def __call__(
        self, tensors: Tensors, options: Options, wanted: tuple[str, ...] = ("y",)
    ) -> Sequence[Tensor]:
        """Returns the wanted outputs in order. Others may follow them."""
        verdict = None
        if not is_tracing():
            verdict = survey(tensors, _SURVEYED, self._packable_entries, is_grad_enabled())
            if verdict == PLAIN:
                return self.run(tensors, options, wanted, False)

        given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
        if verdict != NEEDS_GRADIENT:
            if reason := self.why_decomposed(given):
                _trace_stock(self.name, reason)
                return self.decomposed(given, options, wanted)
            needs_gradient = is_grad_enabled() and any(t.requires_grad for t in given.values())
            if verdict is None or any(t.is_neg() for t in given.values()):
                save = needs_gradient and self._can_save(given)
                return self._dispatch(given, options, wanted + self.cheap_to_keep * save, save)
            if not needs_gradient:
                return self.run(self._operands(given, True), options, wanted, False)

        save = self._can_save(given)
        tape = self._tape(tuple(given), wanted + self.cheap_to_keep * save, save)
        operands = given if save else self._operands(given, True)
        return _apply_eager((self, operands, options, tape, len(wanted)), *given.values())

    def run(
        self, tensors: Any, options: Options, wanted: tuple[str, ...], save: bool
    ) -> list[Tensor]:
        return self.native.call(tensors, options, wanted, save, ALLOCATOR, get_num_threads(), None)

    def why_decomposed(self, tensors: dict[str, Tensor]) -> str:
        for name, tensor in tensors.items():
            if not isinstance(tensor, Tensor):
                kind = type(tensor).__name__
                raise _native.ArgumentError(f"{self.name}: {name} must be a tensor, got {kind}")
            if type(tensor) not in ORDINARY_TENSORS:
                return f"{name} is a {type(tensor).__name__}"
        if is_transformed():
            return "torch.func or forward-mode differentiation is at work"
        if _is_exporting_onnx():
            return "it is being exported to ONNX"
        # Integers, such as indices, do not tell the dtype.
        data = [t for t in tensors.values() if t.is_floating_point() or t.is_complex()]
        return why_no_kernel(data[0], self.name) if data else ""

    def decomposed(
        self,
        tensors: dict[str, Tensor],
        options: Options,
        wanted: tuple[str, ...],
        elementary: bool = False,
    ) -> list[Tensor]:
        """With ``elementary`` it has every derivative, and the kernels' dropout masks."""
        # The checks take no symbolic sizes, and know only the kernels' dtypes.
        if not is_compiling() and all(_is_checkable(tensor) for tensor in tensors.values()):
            native_options = {name: value for name, value in options.items() if name != "sparse"}
            self.native.check(tensors, native_options, wanted, _dtype_number)
        elementary = elementary or is_transformed()
        needs_seed = elementary or options.get("ring_id") not in (None, -1)
        values = {
            name: values_of(t)
            for name, t in tensors.items()
            if needs_seed or name not in self.seeds
        }
        return decompose(self.name, values, options, wanted, elementary=elementary)

    def _operands(self, tensors: dict[str, Tensor], may_be_packed: bool) -> dict[str, Any]:
        """The tensors, with what a kernel can read in each frozen weight's place."""
        operands: dict[str, Any] = dict(tensors)
        for name, tensor in tensors.items():
            if type(tensor) is FrozenWeight:
                if name not in self._packable_entries and slot_of(name) in self.packable:
                    self._packable_entries.add(name)
                operands[name] = operand_of(
                    tensor, may_be_packed and name in self._packable_entries
                )
        return operands

    def _can_save(self, tensors: dict[str, Tensor]) -> bool:
        """A frozen model's backward pass is rare, so it runs the forward pass again."""
        return self.gradient is not None and FrozenWeight not in map(type, tensors.values())

    def _dispatch(
        self, tensors: dict[str, Tensor], options: Options, wanted: tuple[str, ...], save: bool
    ) -> list[Tensor]:
        values = [options.get(name) for name in self.option_names]
        with without_subclass_overrides():
            return self.registered(
                list(tensors.values()), " ".join(tensors), " ".join(wanted), save, *values
            )

    def _run_registered(
        self, tensors: dict[str, Tensor], options: Options, wanted: tuple[str, ...], save: bool
    ) -> list[Tensor]:
        may_be_packed = self.gradient is not None and not save
        operands = {
            name: behind_view(operand, may_be_packed and slot_of(name) in self.packable)
            if isinstance(operand, Tensor)
            else operand
            for name, operand in self._operands(tensors, may_be_packed).items()
        }
        return self.run(operands, options, wanted, save)

    def _tape(self, inputs: tuple[str, ...], wanted: tuple[str, ...], saves: bool) -> _Tape:
        key = inputs, wanted, saves
        tape = self._tapes.get(key)
        if tape is None:
            slots = self.gradient.slot_names if self.gradient else frozenset()
            outputs = wanted + self.saved_names if saves else wanted
            # A call that saves nothing keeps all its inputs, to run again.
            names = inputs + outputs if saves else inputs
            kept = {
                i: name
                for i, name in enumerate(names)
                if not saves
                or slot_of(name) in slots
                or (i < len(inputs) and name not in self.linear_in)
            }
            has_gradient = [self.gradient is None or "grad." + name in slots for name in outputs]
            incoming = tuple(
                "grad." + name if has else None
                for name, has in zip(outputs, has_gradient, strict=True)
            )
            outgoing = tuple("grad." + name for name in inputs)
            tape = self._tapes[key] = _Tape(
                inputs,
                wanted,
                saves,
                tuple(kept),
                tuple(kept.values()),
                tuple(name for name in kept.values() if slot_of(name) not in slots),
                tuple(i for i in range(len(inputs)) if i not in kept),
                incoming,
                outgoing,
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
        if tape.left_out:
            ctx.left_out = [(inputs[place].shape, inputs[place].dtype) for place in tape.left_out]

    def backward(
        self, ctx: Any, needed: Sequence[bool], gradients: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        if self.gradient is None:
            raise RuntimeError(f"seqfuse's {self.name} has no derivative of its own")
        _, tape, options, shape, dtype = ctx.call
        kept = ctx.saved_tensors
        if needs_more_than_kernels(gradients):
            inputs = dict(zip(tape.kept_names, kept, strict=True))
            for index, place in enumerate(tape.left_out):
                size, kind = ctx.left_out[index]
                inputs[tape.inputs[place]] = torch.zeros(
                    size, dtype=kind, device=kept[0].device, requires_grad=True
                )
            inputs = {name: inputs[name] for name in tape.inputs}
            return self.differentiate(inputs, options, tape.wanted, needed, gradients)

        if not tape.saves:
            tape, kept = self._run_again(dict(zip(tape.inputs, kept, strict=True)), options, tape)
        tensors = dict(zip(tape.kept_names, kept, strict=True))
        for name in tape.unread:
            del tensors[name]
        if gradients[0] is None:  # Only the optional outputs were used.
            gradients = [kept[0].new_zeros((), dtype=dtype).expand(shape), *gradients[1:]]
        for name, gradient in zip(tape.incoming, gradients, strict=False):
            if name:
                tensors[name] = gradient
        asked = tuple(compress(tape.outgoing, needed))
        found = iter(self.gradient(tensors, options, asked))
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
        self, inputs: dict[str, Tensor], options: Options, tape: _Tape
    ) -> tuple[_Tape, list[Tensor]]:
        tape = self._tape(tape.inputs, tape.wanted, True)
        everything = (*inputs.values(), *self._dispatch(inputs, options, tape.wanted, True))
        return tape, [everything[place] for place in tape.kept]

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

        torch.library.impl(
            qualified, "default", lambda *arguments: self._run_registered(*unpack(*arguments))
        )
        torch.library.register_fake(
            qualified,
            lambda *arguments: self.native.allocate(*unpack(*arguments), ALLOCATOR, _dtype_number),
        )
        torch.library.register_autograd(qualified, backward, setup_context=setup_context)
        return getattr(torch.ops.seqfuse, self.name).default


def needs_more_than_kernels(gradients: Sequence[Tensor | None]) -> bool:
    """Whether a backward pass is itself being differentiated or batched."""
    if is_grad_enabled() or is_transformed():
        return True
    for gradient in gradients:
        if gradient is not None and (
            type(gradient) not in ORDINARY_TENSORS or has_no_memory(gradient)
        ):
            return True
    return False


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
EMBEDDING = Operator("embedding", linear_in=("weight",))
ENCODER = Operator("encoder")
FEED_FORWARD = Operator("feed_forward")
LAYER_NORM = Operator("layer_norm", cheap_to_keep=("mean", "variance"))
LINEAR = Operator("linear", linear_in=("residual",))
LSTM = Operator("lstm")
MULTI_HEAD_ATTENTION = Operator("multi_head_attention")
SPARSE_EMBEDDING_BACKWARD = Operator("sparse_embedding_backward")
