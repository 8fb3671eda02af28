"""The operators in PyTorch: registered with torch.library, with autograd and fake kernels.

All of it is derived from the operators' descriptions, so nothing here knows any one operator.
"""

from collections.abc import Sequence
from functools import cache
from threading import get_ident
from typing import Any, NamedTuple

import torch
from torch import Tensor, get_num_threads, is_grad_enabled
from torch.compiler import is_compiling, is_dynamo_compiling, is_exporting

from seqfuse import _native
from seqfuse._arguments import DTYPE_NAMES, slot_of
from seqfuse._native import NEEDS_GRADIENT, PLAIN, survey
from seqfuse.torch._internals import (
    is_tracing,
    is_transformed,
    saved_tensor_hooks,
    without_subclass_overrides,
)
from seqfuse.torch.cuda import resources_for_call
from seqfuse.torch.dispatch._autograd import Differentiable, apply_eager
from seqfuse.torch.dispatch._autograd import Options as Options
from seqfuse.torch.dispatch._routing import (
    ORDINARY_TENSORS,
    SURVEYED,
    is_exporting_onnx,
    trace_stock,
    why_no_kernel,
)
from seqfuse.torch.dispatch.decompositions import decompose
from seqfuse.torch.frozen._weight import (
    FrozenWeight,
    behind_view,
    is_view_of_rounded,
    operand_of,
    values_of,
)

Tensors = dict[str, Tensor | None]

_DTYPES = [getattr(torch, name, None) for name in DTYPE_NAMES]


@cache
def _words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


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


class Run(NamedTuple):
    operator: "Operator"
    tensors: dict[str, Any]
    options: Options
    wanted: tuple[str, ...]
    outputs: list[Tensor]


WATCHED: dict[int, list[Run]] = {}  # For each thread that is recording a call, what it has run.


class Operator(Differentiable):
    """A call takes one of three ways.

    1. Straight to ``run`` and ``backward``, if all tensors are ordinary and nothing is tracing.
    2. To the same two through ``torch.ops.seqfuse``, for a tracer to record.
    3. To the operator's decomposition into stock PyTorch, where there is no kernel for it.
    """

    def __init__(
        self,
        name: str,
        *,
        cheap_to_keep: tuple[str, ...] = (),
        linear_in: tuple[str, ...] = (),
        product: tuple[str, ...] = (),
        borrowed: str | None = None,
    ) -> None:
        """``cheap_to_keep`` names optional outputs that make the backward pass faster.

        ``linear_in`` names inputs whose values enter no derivative, so that they need not be kept.

        ``product`` names a, b and c, if with no other input or option the operator is a · b + c.

        ``borrowed`` names an output that backward reads, or computes again if it has been edited.
        """
        super().__init__(name, linear_in, product, borrowed)
        self.cheap_to_keep = cheap_to_keep
        self.option_names = tuple(option.name for option in self.native.options)
        # A backward operator takes no packed weight.
        self.packable = frozenset(
            s.name for s in self.native.slots if s.packable and self.native.backward
        )
        self.seeds = frozenset(slot.name for slot in self.native.slots if slot.is_seed)
        self.lengths = frozenset(slot.name for slot in self.native.slots if slot.is_lengths)
        self.caches = frozenset(slot.name for slot in self.native.slots if slot.is_cache)
        self.cache_outputs = self.caches & {s.name for s in self.native.slots if s.role == "output"}
        self.of_norms = frozenset(slot.name for slot in self.native.slots if slot.is_of_norm)
        self._is_packable: dict[str, bool] = {}  # Of the entries met so far.
        self.cpu_only_slots = frozenset(slot.name for slot in self.native.slots if slot.cpu_only)
        self.cpu_only_options = tuple(
            (o.name, o.cpu_only) for o in self.native.options if o.cpu_only
        )
        self.gradient = Operator(self.native.backward) if self.native.backward else None
        self.registered = self._register(name, differentiable=True)
        # torch.library's autograd layer takes a third of a short call's time, even with it off.
        self.inference = self._register(f"{name}_inference") if self.gradient else self.registered

    def __call__(
        self, tensors: Tensors, options: Options, wanted: tuple[str, ...] = ("y",)
    ) -> Sequence[Tensor]:
        """Returns the wanted outputs in order. Others may follow them."""
        verdict = None
        if not is_tracing():
            verdict = survey(tensors, SURVEYED, self._is_packable, is_grad_enabled())
            if verdict == PLAIN:
                return self.run(tensors, options, wanted, False)

        given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
        if verdict != NEEDS_GRADIENT:
            if reason := self.why_decomposed(given) or self._why_off_gpu(given, options):
                trace_stock(self.name, reason)
                return self.decomposed(given, options, wanted)
            needs_gradient = is_grad_enabled() and any(t.requires_grad for t in given.values())
            if verdict is None or any(t.is_neg() for t in given.values()):
                save = needs_gradient and self._saves(given, options)
                return self.dispatch(given, options, wanted + self.cheap_to_keep * save, save)
            if not needs_gradient:
                return self.run(self._operands(given, True), options, wanted, False)

        operands, save, idle = given, self.gradient is not None, None
        if FrozenWeight in map(type, given.values()):
            operands, save = self._operands(given, True), self._saves(given, options)
        if saved_tensor_hooks():  # They get a weight as a plain view, as from stock's products.
            given = {name: t if type(t) is Tensor else t.view_as(t) for name, t in given.items()}
        if self.is_product(given, options):
            save, idle = False, self._idle_factor(given)
        tape = self.tape(tuple(given), wanted + self.cheap_to_keep * save, save, idle)
        return apply_eager((self, operands, options, tape, len(wanted)), *given.values())

    def run(
        self, tensors: Any, options: Options, wanted: tuple[str, ...], save: bool
    ) -> list[Tensor]:
        threads = get_num_threads()
        outputs = self.native.call(tensors, options, wanted, save, ALLOCATOR, threads, None)
        if WATCHED and (runs := WATCHED.get(get_ident())) is not None:
            runs.append(Run(self, tensors, options, wanted, outputs))
        return outputs

    def why_decomposed(self, tensors: dict[str, Tensor]) -> str:
        for name, tensor in tensors.items():
            if not isinstance(tensor, Tensor):
                kind = type(tensor).__name__
                raise _native.ArgumentError(f"{self.name}: {name} must be a tensor, got {kind}")
            if type(tensor) not in ORDINARY_TENSORS:
                return f"{name} is a {type(tensor).__name__}"
        if is_transformed():
            return "torch.func or forward-mode differentiation is at work"
        if is_exporting_onnx():
            return "it is being exported to ONNX"
        # Integers, such as indices, do not tell the dtype.
        data = [t for t in tensors.values() if t.is_floating_point() or t.is_complex()]
        return why_no_kernel(data[0], self.name) if data else ""

    def _why_off_gpu(self, tensors: dict[str, Tensor], options: Options) -> str:
        if not any(tensor.is_cuda for tensor in tensors.values()):
            return ""
        names = [name for name in tensors if slot_of(name) in self.cpu_only_slots]
        names += [name for name, values in self.cpu_only_options if options.get(name) in values]
        return f"only the cpu has kernels for this {names[0]}" if names else ""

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
                operands[name] = operand_of(tensor, self._takes_packed(name) and may_be_packed)
        return operands

    def _takes_packed(self, entry: str) -> bool:
        if entry not in self._is_packable:
            self._is_packable[entry] = slot_of(entry) in self.packable
        return self._is_packable[entry]

    def _saves(self, tensors: dict[str, Tensor], options: Options) -> bool:
        """A frozen weight seldom gets the gradient that it asks for. Its call then runs again."""
        infers = any(type(t) is FrozenWeight and t.requires_grad for t in tensors.values())
        return not (self.gradient is None or infers or self.is_product(tensors, options))

    def dispatch(
        self, tensors: dict[str, Tensor], options: Options, wanted: tuple[str, ...], save: bool
    ) -> list[Tensor]:
        values = [options.get(name) for name in self.option_names]
        # An exported program may yet be differentiated. A compiled one is made anew for that.
        infers = is_dynamo_compiling() and not (is_grad_enabled() or is_exporting())
        with without_subclass_overrides():
            return (self.inference if infers else self.registered)(
                list(tensors.values()), " ".join(tensors), " ".join(wanted), save, *values
            )

    def _run_registered(
        self, tensors: dict[str, Tensor], options: Options, wanted: tuple[str, ...], save: bool
    ) -> list[Tensor]:
        operands: dict[str, Any] = {}
        for name, tensor in tensors.items():
            read: Any = operand_of if type(tensor) is FrozenWeight else behind_view
            operands[name] = read(tensor, self._takes_packed(name) and not save)
        outputs = self.run(operands, options, wanted, save)
        # A compiler takes its view of a frozen weight for one that trains. State can be saved only
        # from the original values, and the results must come from the rounded ones.
        if save and any(map(is_view_of_rounded, tensors.values())):
            outputs[: len(wanted)] = self._run_registered(tensors, options, wanted, False)
        return outputs

    def _fake(
        self, tensors: dict[str, Tensor], options: Options, wanted: tuple[str, ...], save: bool
    ) -> list[Tensor]:
        return self.native.allocate(tensors, options, wanted, save, ALLOCATOR, _dtype_number)

    def _register(self, name: str, differentiable: bool = False) -> Any:
        qualified = f"seqfuse::{name}"
        # With defaults, a program that was exported before an option was added still runs.
        options = "".join(f", {option.type}? {option.name}=None" for option in self.native.options)
        torch.library.define(
            qualified, f"(Tensor[] tensors, str names, str wanted, bool save{options}) -> Tensor[]"
        )

        def unpack(
            tensors: list[Tensor], names: str, wanted: str, save: bool, *values: Any
        ) -> tuple[dict[str, Tensor], Options, tuple[str, ...], bool]:
            return (
                dict(zip(_words(names), tensors, strict=True)),
                dict(zip(self.option_names, values, strict=False)),  # Trailing Nones are left out.
                _words(wanted),
                save,
            )

        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
            tensors, options, wanted, save = unpack(*inputs)
            tape = self.tape(tuple(tensors), wanted, save)
            ctx.mark_non_differentiable(
                *(t for t, name in zip(output, tape.incoming, strict=True) if not name)
            )
            self.remember(ctx, tape, options, inputs[0], output)

        def backward(ctx: Any, gradients: list[Tensor | None]) -> tuple[Any, ...]:
            of_tensors = self.backward(ctx, ctx.needs_input_grad[0], gradients)
            return of_tensors, *[None] * (len(ctx.needs_input_grad) - 1)

        torch.library.impl(
            qualified, "default", lambda *arguments: self._run_registered(*unpack(*arguments))
        )
        torch.library.register_fake(qualified, lambda *arguments: self._fake(*unpack(*arguments)))
        if differentiable:
            torch.library.register_autograd(qualified, backward, setup_context=setup_context)
        return getattr(torch.ops.seqfuse, name).default


class Convolution(Operator):
    """Its number of steps takes arithmetic, which the descriptions cannot do on symbols."""

    def _fake(
        self, tensors: dict[str, Tensor], options: Options, wanted: tuple[str, ...], save: bool
    ) -> list[Tensor]:
        outputs = super()._fake(tensors, options, wanted, save)
        (y,) = decompose(self.name, tensors, options, ("y",))
        outputs[0] = y.new_empty(y.shape)
        if save:
            saved, steps = outputs[len(wanted)], y.shape[2 if options.get("channels_first") else 1]
            outputs[len(wanted)] = saved.new_empty(saved.shape[0], steps, saved.shape[2])
        return outputs


ATTENTION = Operator("attention")
CONV1D = Convolution("conv1d")
DROPOUT = Operator("dropout", linear_in=("x",))
EMBEDDING = Operator("embedding", linear_in=("weight",))
ENCODER = Operator("encoder")
EXPERTS = Operator("experts")
FEED_FORWARD = Operator("feed_forward")
GATED_DELTA_RULE = Operator("gated_delta_rule")
GRU = Operator("gru")
LAYER_NORM = Operator("layer_norm", cheap_to_keep=("mean", "variance"))
LINEAR = Operator("linear", linear_in=("residual",), product=("x", "weight", "bias"))
LINEAR_CROSS_ENTROPY = Operator("linear_cross_entropy", borrowed="logits")
LSTM = Operator("lstm")
MULTI_HEAD_ATTENTION = Operator("multi_head_attention")
RNN = Operator("rnn")
SELECTIVE_SCAN = Operator("selective_scan")
SPARSE_EMBEDDING_BACKWARD = Operator("sparse_embedding_backward")
