"""When stock takes its "fast path", as nn.TransformerEncoderLayer and nn.MultiheadAttention do.

That is for inference, and computes something else than the slow one: it ignores ``is_causal``,
hides a key wherever a float mask is not zero, and passes over the layer's children. A converted
module does the same in the same calls.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function

from seqfuse.torch._internals import (
    children_of,
    has_one_projection,
    hooks_of,
    is_tracing,
    weight_of,
)
from seqfuse.torch.dispatch._routing import ORDINARY_TENSORS

ACTIVATIONS = {1: "relu", 2: "gelu"}  # By the layer's activation_relu_or_gelu.
_ORDINARY = frozenset(ORDINARY_TENSORS)
_CHILDREN = ("norm1", "norm2", "linear1", "linear2")


def _has_usual_heads(attention: Any) -> bool:
    return attention.batch_first and has_one_projection(attention) and attention.num_heads % 2 == 0


def suits_attention(attention: Any) -> bool:
    has_learned_keys = attention.bias_k is not None or attention.add_zero_attn
    return not (attention.training or has_learned_keys) and _has_usual_heads(attention)


def suits_layer(layer: Any) -> bool:
    """Not if a child has been replaced with one that lacks what stock reads."""
    try:
        if layer.training:
            return False
        weights_of(layer)
        return (
            layer.activation_relu_or_gelu in ACTIVATIONS
            and _has_usual_heads(layer.self_attn)
            and layer.norm1.eps == layer.norm2.eps
            and not any(any(hooks_of(module)[:2]) for module in layer.modules())
        )
    except (AttributeError, KeyError):
        return False


def weights_of(module: Any) -> list[Any]:
    """Those that stock looks at."""
    is_layer, children = isinstance(module, nn.TransformerEncoderLayer), children_of(module)
    attention = children["self_attn"] if is_layer else module
    owners = [children[name] for name in _CHILDREN] if is_layer else []
    owners.append(children_of(attention)["out_proj"])
    weights = [weight_of(attention, "in_proj_weight"), weight_of(attention, "in_proj_bias")]
    return weights + [weight_of(owner, name) for owner in owners for name in ("weight", "bias")]


def suits_call(x: Any, weights: Iterable[Any]) -> bool:
    is_batch = isinstance(x, Tensor) and x.dim() == 3
    return is_batch and not has_torch_function((x,)) and suits_weights((x, *weights))


def suits_weights(weights: Sequence[Any]) -> bool:
    if not torch.backends.mha.get_fastpath_enabled() or torch.is_autocast_enabled():
        return False
    if not _ORDINARY.issuperset(map(type, weights)):
        return False
    return not (torch.is_grad_enabled() and any(weight.requires_grad for weight in weights))


def is_float(mask: Tensor | None) -> bool:
    return isinstance(mask, Tensor) and mask.is_floating_point()


def hidden_by(mask: Any) -> Tensor | None:
    return mask.bool() if is_float(mask) else mask


def is_only_causal(mask: Any, padding: Tensor | None) -> bool:
    """Then both paths agree, and the kernel is quicker with no mask to read."""
    if padding is not None or not is_float(mask) or mask.dim() != 2 or is_tracing():
        return False
    return mask.is_cpu and torch.equal(mask, torch.full_like(mask, -torch.inf).triu_(1))


def hidden_by_sum(mask: Tensor, padding: Tensor) -> Tensor:
    """Stock adds two float masks before it looks for zeros. [batch, heads or 1, queries, keys]."""
    pairs = mask if mask.dim() == 2 else mask.unflatten(0, (len(padding), -1))
    return (pairs + padding[:, None, None]).bool()


def is_taken_by_attention(attention: Any, x: Tensor, *norm_weights: Tensor | None) -> bool:
    """For self attention with no float mask, over x or over its norm."""
    if not suits_attention(attention):
        return False
    weights = [*weights_of(attention), *(w for w in norm_weights if w is not None)]
    return suits_call(x, weights) and x.dtype == weights[0].dtype


def may_be_taken(module: Any, arguments: tuple[Any, ...]) -> bool:
    """By a subclass, whose own code decides what it hands to the stock forward."""
    if isinstance(module, nn.TransformerEncoderLayer):
        suits = suits_layer(module)
    else:
        is_cross = len(arguments) > 2 and arguments[0] is not arguments[1] is arguments[2]
        suits = isinstance(module, nn.MultiheadAttention) and not is_cross
        suits = suits and suits_attention(module)
    return suits and suits_weights(weights_of(module))
