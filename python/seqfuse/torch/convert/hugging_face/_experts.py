"""Experts of any model that uses transformers' common interface for them.

That interface fixes what they compute, since transformers picks among its own implementations.
"""

from functools import cache
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn

from seqfuse._native import ArgumentError
from seqfuse.torch import functional
from seqfuse.torch._internals import children_of, is_tracing, weight_of
from seqfuse.torch._transformers import (
    experts_implementation_of,
    gate_of,
    moe,
    output_norm_of,
    records_outputs,
    tables_of,
)
from seqfuse.torch.convert.hugging_face._parts import activation_name, learn_activations
from seqfuse.torch.dispatch._routing import ORDINARY_OR_NONE, is_exporting_onnx, lacks_kernel
from seqfuse.torch.frozen._weight import FLOATS
from seqfuse.torch.guard._known_code import KnownCode
from seqfuse.torch.modules._blocks import CODE, Examiner, examined
from seqfuse.torch.modules._products import linear_like_stock

_IMPLEMENTATIONS = (None, "eager", "auto", "batched_mm", "grouped_mm")
_SETTINGS = {"experts_class", "experts_interface", "is_concatenated", "is_transposed"}
_SETTINGS |= {"has_bias", "has_gate", "has_post_expert_norm"}


@cache
def _is_known_interface() -> bool:
    decorator = getattr(moe, "use_experts_implementation", None)
    return decorator is not None and signature(decorator).parameters.keys() <= _SETTINGS


def has_interface(module: nn.Module) -> bool:
    kind = type(module)
    is_theirs = kind.__module__.startswith("transformers.models.")
    return (
        is_theirs and {"has_gate", "is_transposed"} <= vars(module).keys() and _is_known_interface()
    )


def learn_code(kind: type) -> None:
    learn_activations()
    CODE.setdefault(kind, KnownCode(kind, ["forward"]))


def routers_in(module: nn.Module) -> list[nn.Module]:
    """The linear layers beside experts that have an output for each. Rounding would reroute."""
    children = [child for child in children_of(module).values() if child is not None]
    counts = [len(_weights(child)[1]) for child in children if has_interface(child)]
    inner = module.modules() if counts else ()
    return [one for one in inner if isinstance(one, nn.Linear) and one.out_features in counts]


def _names(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def _weights(experts: Any) -> list[Any]:
    """The two weights, and their biases."""
    names = _names(experts)
    biases = [weight_of(experts, name + "_bias") if experts.has_bias else None for name in names]
    return [weight_of(experts, name) for name in names] + biases


def stacked_weights(experts: Any) -> tuple[str, ...]:
    """The names of those that the operator takes."""
    return _names(experts) if _activation(experts, Examiner(records_outputs)) else ()


def _activation(experts: Any, examiner: Examiner) -> str | None:
    """None unless the operator has the experts' form."""
    if experts.is_transposed or output_norm_of(experts) or (experts.has_gate and gate_of(experts)):
        return None
    return activation_name(experts.act_fn, examiner)


def _examine(experts: Any, examiner: Examiner) -> tuple[str, str | None]:
    """Why they are left to stock, and the operator's activation."""
    name, registry = experts_implementation_of(experts), moe.ALL_EXPERTS_FUNCTIONS
    examiner.watch([], lambda: [vars(experts.config), *tables_of(registry)])
    if name not in _IMPLEMENTATIONS:
        return f"its experts implementation is {name}", None
    if name in registry and registry[name] is not getattr(moe, f"{name}_experts_forward", None):
        return f"another function is registered as {name}", None
    return examiner.why_changed(experts, CODE[type(experts)]), _activation(experts, examiner)


def why_stock(experts: Any) -> str:
    return examined(experts, _examine, records_outputs)[0]


def forward(experts: Any, /, *arguments: Any, **keywords: Any) -> Any:
    y = NotImplemented
    if len(arguments) == 3 and not keywords and not lacks_kernel(arguments[0], "experts"):
        why, activation = examined(experts, _examine, records_outputs)
        weights = _weights(experts)
        is_plain = ORDINARY_OR_NONE.issuperset(map(type, weights)) and weights[0].dtype in FLOATS
        if is_plain and not (why or is_exporting_onnx()):
            y = _run(experts, activation, *arguments, *weights)
    return type(experts).forward(experts, *arguments, **keywords) if y is NotImplemented else y


def _run(experts: Any, activation: str | None, x: Tensor, *others: Any) -> Any:
    # Their gate and their norm are the class's own methods, which anybody may patch.
    if activation is None or (experts.has_gate and gate_of(experts)):
        return NotImplemented if is_tracing() else _one_by_one(experts, x, *others)
    chosen, scores, weight1, weight2, bias1, bias2 = others
    options = {"bias1": bias1, "bias2": bias2, "activation": activation, "gated": experts.has_gate}
    try:
        return functional.experts(x, chosen, scores, weight1, weight2, **options).to(x.dtype)
    except ArgumentError:  # Stock takes more, such as mixed dtypes, and has its own errors.
        return NotImplemented


def _one_by_one(experts: Any, x: Tensor, chosen: Tensor, scores: Tensor, *stacked: Any) -> Any:
    """The operator's products, around the module's own steps."""
    count, top_k = len(stacked[0]), chosen.shape[-1]
    first, second, first_bias, second_bias = (
        [None] * count if t is None else t.unbind() for t in stacked
    )

    def products(rows: Tensor, weights: Any, biases: Any) -> Tensor:
        parts = []
        for index, part in zip(hit.tolist(), rows.split(sizes.tolist()), strict=True):
            weight = weights[index].t() if experts.is_transposed else weights[index]
            y = linear_like_stock(part, weight, biases[index])
            parts.append(
                nn.functional.linear(part, weight, biases[index]) if y is NotImplemented else y
            )
        return torch.cat(parts)

    ids, order = chosen.flatten().sort(stable=True)
    if x.dim() != 2 or not len(ids) or ids[0] < 0 or ids[-1] >= count:
        return NotImplemented
    hit, sizes = ids.unique_consecutive(return_counts=True)
    h = products(x[order // top_k], first, first_bias)
    if not experts.has_gate:
        h = experts.act_fn(h)
    elif gate := gate_of(experts):
        h = gate(h)
    else:
        h = experts.act_fn(h.chunk(2, -1)[0]) * h.chunk(2, -1)[1]
    y = products(h, second, second_bias)
    y = norm(y, ids) if (norm := output_norm_of(experts)) else y
    return (y[order.argsort()].view(len(x), top_k, -1) * scores[..., None]).sum(1).to(x.dtype)
