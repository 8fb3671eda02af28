"""The operators in PyTorch: registered with torch.library, with autograd and fake kernels.

All of it is derived from the operators' descriptions, so nothing here knows any one operator.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from seqfuse import _native
from seqfuse._arguments import DTYPE_NAMES, slot_of

Tensors = dict[str, Tensor | None]
Options = dict[str, Any]

_DTYPES = [getattr(torch, name, None) for name in DTYPE_NAMES]
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def _allocate(shape: tuple[int, ...], dtype: int, model: Tensor | None, first: Tensor) -> Tensor:
    if model is not None and model.shape == shape:
        return torch.empty_like(model, dtype=_DTYPES[dtype])
    return first.new_empty(shape, dtype=_DTYPES[dtype])


def _dtype_number(tensor: Tensor) -> int:
    if tensor.dtype not in _DTYPES:
        raise _native.ArgumentError(f"the dtype {tensor.dtype} is not supported")
    return _DTYPES.index(tensor.dtype)


def is_tracing() -> bool:
    """Whether anything is recording or transforming the operators that run."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def _is_plain(tensor: Tensor) -> bool:
    """Whether its memory holds its values. DLPack would drop a pending negation."""
    return type(tensor) in _PLAIN_TYPES and not tensor.is_neg()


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

    def __call__(
        self, tensors: Tensors, options: Options, wanted: tuple[str, ...] = ("y",)
    ) -> Sequence[Tensor]:
        """Returns the wanted outputs in order. Others may follow them."""
        plain = not is_tracing()
        needs_grad = False
        for name, tensor in tensors.items():
            if tensor is None:
                continue
            if not isinstance(tensor, Tensor):
                kind = type(tensor).__name__
                raise _native.ArgumentError(f"{self.name}: {name} must be a tensor, got {kind}")
            plain = plain and _is_plain(tensor)
            needs_grad = needs_grad or tensor.requires_grad
        needs_grad = needs_grad and torch.is_grad_enabled()
        if forward_ad._current_level >= 0:
            raise NotImplementedError(f"seqfuse's {self.name} has no forward-mode derivative")
        if plain and not needs_grad:
            return self.run(tensors, options, wanted, False)

        given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
        save = needs_grad and self.gradient is not None and not self._has_packed(given)
        if save:
            wanted += self.cheap_to_keep
        if plain:
            return _Eager.apply(self, tuple(given), options, wanted, save, *given.values())
        values = [options.get(name) for name in self.option_names]
        return self.registered(
            list(given.values()), " ".join(given), " ".join(wanted), save, *values
        )

    def run(
        self, tensors: Any, options: Options, wanted: tuple[str, ...], save: bool
    ) -> list[Tensor]:
        return self.native.call(
            tensors, options, wanted, save, _allocate, torch.get_num_threads(), None
        )

    def _has_packed(self, tensors: dict[str, Tensor]) -> bool:
        return any(t.dim() == 4 and slot_of(name) in self.packable for name, t in tensors.items())

    def remember(
        self,
        ctx: Any,
        inputs: dict[str, Tensor],
        options: Options,
        wanted: tuple[str, ...],
        save: bool,
        outputs: Sequence[Tensor],
    ) -> None:
        """Keeps in ``ctx`` what the backward operator reads."""
        names = wanted + self.saved_names if save else wanted
        kept = inputs | dict(zip(names, outputs, strict=True))
        differentiable = self.gradient.slot_names if self.gradient else None
        if differentiable is not None:
            ctx.mark_non_differentiable(
                *(
                    t
                    for name, t in zip(names, outputs, strict=True)
                    if "grad." + name not in differentiable
                )
            )
            # A program that was exported without gradients saves nothing, so it keeps all inputs.
            kept = (
                {name: t for name, t in kept.items() if slot_of(name) in differentiable}
                if save
                else inputs
            )
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*kept.values())
        ctx.call = (
            tuple(inputs),
            options,
            wanted,
            save,
            tuple(kept),
            outputs[0].shape,
            outputs[0].dtype,
        )

    def backward(
        self, ctx: Any, needed: Sequence[bool], gradients: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        if self.gradient is None:
            raise RuntimeError(f"seqfuse has no second derivatives: {self.name} was differentiated")
        inputs, options, wanted, save, kept, shape, dtype = ctx.call
        tensors = dict(zip(kept, ctx.saved_tensors, strict=True))
        if not save:
            tensors = self._run_again(tensors, options, wanted)
        for name, gradient in zip(wanted, gradients, strict=False):
            if "grad." + name in self.gradient.slot_names:
                tensors["grad." + name] = gradient
        if gradients[0] is None:  # Only the optional outputs were used.
            tensors["grad." + wanted[0]] = tensors[kept[0]].new_zeros((), dtype=dtype).expand(shape)
        asked = tuple("grad." + name for name, needs in zip(inputs, needed, strict=True) if needs)
        found = iter(self.gradient(tensors, options, asked))
        return [next(found) if needs else None for needs in needed]

    def _run_again(
        self, inputs: dict[str, Tensor], options: Options, wanted: tuple[str, ...]
    ) -> dict[str, Tensor]:
        assert self.gradient is not None
        if self._has_packed(inputs):
            raise RuntimeError(
                f"{self.name}: a frozen model has no backward pass; call seqfuse.torch.restore first"
            )
        values = [options.get(name) for name in self.option_names]
        outputs = self.registered(
            list(inputs.values()), " ".join(inputs), " ".join(wanted), True, *values
        )
        tensors = inputs | dict(zip(wanted + self.saved_names, outputs, strict=True))
        return {name: t for name, t in tensors.items() if slot_of(name) in self.gradient.slot_names}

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

        def backward(ctx: Any, gradients: list[Tensor | None]) -> tuple[Any, ...]:
            of_tensors = self.backward(ctx, ctx.needs_input_grad[0], gradients)
            return of_tensors, *[None] * (3 + len(self.option_names))

        torch.library.impl(qualified, "default", lambda *arguments: self.run(*unpack(*arguments)))
        torch.library.register_fake(
            qualified,
            lambda *arguments: self.native.allocate(*unpack(*arguments), _allocate, _dtype_number),
        )
        torch.library.register_autograd(
            qualified,
            backward,
            setup_context=lambda ctx, inputs, output: self.remember(ctx, *unpack(*inputs), output),
        )
        return getattr(torch.ops.seqfuse, self.name).default


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        operator: Operator,
        names: tuple[str, ...],
        options: Options,
        wanted: tuple[str, ...],
        save: bool,
        *tensors: Tensor,
    ) -> tuple[Tensor, ...]:
        inputs = dict(zip(names, tensors, strict=True))
        outputs = operator.run(inputs, options, wanted, save)
        ctx.operator = operator
        operator.remember(ctx, inputs, options, wanted, save, outputs)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return *[None] * 5, *ctx.operator.backward(ctx, ctx.needs_input_grad[5:], gradients)


ATTENTION = Operator("attention")
EMBEDDING = Operator("embedding")
ENCODER = Operator("encoder")
FEED_FORWARD = Operator("feed_forward")
LAYER_NORM = Operator("layer_norm", cheap_to_keep=("mean", "variance"))
LINEAR = Operator("linear")
LSTM = Operator("lstm")
MULTI_HEAD_ATTENTION = Operator("multi_head_attention")
SPARSE_EMBEDDING_BACKWARD = Operator("sparse_embedding_backward")
