"""TransformerEncoderLayer, as two fused blocks."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as hooks

from seqfuse.torch import functional
from seqfuse.torch._attention import MultiheadAttention
from seqfuse.torch._layers import LayerNorm, Linear, RMSNorm
from seqfuse.torch._packing import weight_of
from seqfuse.torch._support import needs_stock
from seqfuse.torch.functional._attention import Integers, KeyValueCache
from seqfuse.torch.functional._norms import default_rms_epsilon

_NORMS = (LayerNorm, RMSNorm, nn.LayerNorm, nn.RMSNorm)
_LINEARS = (Linear, nn.Linear)

# The children of each block, and the exact types that it can absorb. A subclass or a wrapper may
# compute anything, even if it has the same attributes.
_BLOCKS: dict[str, dict[str, tuple[type, ...]]] = {
    "attention": {"self_attn": (MultiheadAttention,), "dropout1": (nn.Dropout,), "norm1": _NORMS},
    "feed-forward": {
        "linear1": _LINEARS,
        "dropout": (nn.Dropout,),
        "linear2": _LINEARS,
        "dropout2": (nn.Dropout,),
        "norm2": _NORMS,
    },
}


def _is_watched(module: nn.Module) -> bool:
    """Whether calling the module does more than its class's forward."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or hooks._global_forward_hooks
        or hooks._global_forward_pre_hooks
        or hooks._global_backward_hooks
        or hooks._global_backward_pre_hooks
        or "forward" in module.__dict__
    )


def _activation_name(activation: Any) -> str | None:
    if isinstance(activation, nn.Module):
        if _is_watched(activation):
            return None
        if type(activation) is nn.GELU:
            return "gelu_tanh" if activation.approximate == "tanh" else "gelu"
        return (
            "relu"
            if type(activation) is nn.ReLU
            else "silu"
            if type(activation) is nn.SiLU
            else None
        )
    if activation is nn.functional.relu or activation is torch.relu:
        return "relu"
    return (
        "gelu"
        if activation is nn.functional.gelu
        else "silu"
        if activation is nn.functional.silu
        else None
    )


def _rate(dropout: nn.Dropout) -> float:
    return dropout.p if dropout.training else 0.0


class TransformerEncoderLayer(nn.TransformerEncoderLayer):
    """``torch.nn.TransformerEncoderLayer``.

    Each of its two blocks is one operator, with the norm, residual and dropouts inside. A block
    reads its children at every call, and calls them one by one if any is replaced or has hooks.
    """

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.self_attn.__class__ = MultiheadAttention
        self.norm1.__class__ = self.norm2.__class__ = LayerNorm

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
        *,
        lengths: Integers = None,
        offsets: Integers = None,
        cache: KeyValueCache | None = None,
    ) -> Tensor:
        """The extras are those of ``MultiheadAttention``. Rows past ``lengths`` hold nothing of use."""
        if src.is_nested and src.is_cpu and src.layout == torch.strided:
            return self._forward_nested(src, is_causal)
        extras = {"lengths": lengths, "offsets": offsets, "cache": cache}
        extras = {name: extra for name, extra in extras.items() if extra is not None}
        attention: Any = self.self_attn
        has_extras = isinstance(attention, MultiheadAttention) and attention._has_extras()
        if needs_stock("encoder_layer", src, has_extras or bool(extras)):
            return super().forward(src, src_mask, src_key_padding_mask, is_causal)

        if self.why_unfused("attention"):
            masks = {
                "attn_mask": src_mask,
                "key_padding_mask": src_key_padding_mask,
                "is_causal": is_causal,
            }
            u = self.norm1(src) if self.norm_first else src
            x = src + self.dropout1(
                self.self_attn(u, u, u, need_weights=False, **masks, **extras)[0]
            )
            x = x if self.norm_first else self.norm1(x)
        else:
            x, _ = attention._attend(
                *(src, src, src, src_key_padding_mask, src_mask, is_causal, None, cache),
                query_lengths=lengths,
                query_offsets=offsets,
                dropout=attention.dropout if attention.training else 0.0,
                output_dropout=_rate(self.dropout1),
                training=True,
                add_residual=True,
                **self._norm_arguments(self.norm1, src),
            )

        if self.why_unfused("feed-forward"):
            return (
                x + self._ff_block(self.norm2(x))
                if self.norm_first
                else self.norm2(x + self._ff_block(x))
            )
        return functional.feed_forward(
            x,
            weight_of(self.linear1),
            weight_of(self.linear2),
            bias1=self.linear1.bias,
            bias2=self.linear2.bias,
            activation=_activation_name(self.activation),
            act_dropout_rate=_rate(self.dropout),
            dropout_rate=_rate(self.dropout2),
            training=True,
            **self._norm_arguments(self.norm2, x),
        )

    def why_unfused(self, block: str) -> str:
        """Why the "attention" or "feed-forward" block cannot be one operator, or nothing if it can."""
        for name, types in _BLOCKS[block].items():
            child: Any = self._modules.get(name)
            if type(child) not in types:
                return f"{name} is a {type(child).__name__}"
            if _is_watched(child):
                return f"{name} has hooks"
            if types is _NORMS and len(child.normalized_shape) != 1:
                return f"{name} normalises several axes"
        if block == "feed-forward" and _activation_name(self.activation) is None:
            return "the activation is not a plain relu, gelu or silu"
        return ""

    def _norm_arguments(self, norm: Any, x: Tensor) -> dict[str, Any]:
        rms = isinstance(norm, nn.RMSNorm)
        return {
            "norm": "rms" if rms else "layer",
            "norm_scale": norm.weight,
            "norm_shift": None if rms else norm.bias,
            "epsilon": default_rms_epsilon(x.dtype) if norm.eps is None else norm.eps,
            "normalize_before": self.norm_first,
        }

    def _forward_nested(self, src: Tensor, is_causal: bool) -> Tensor:
        """nn.TransformerEncoder strips the padding in eval mode, which leaves a packed batch."""
        if type(self.self_attn) is not MultiheadAttention:
            return torch.nested.as_nested_tensor(
                [self.forward(x, is_causal=is_causal) for x in src.unbind()]
            )
        src = src.contiguous()
        sizes = src._nested_tensor_size()
        offsets = nn.functional.pad(sizes[:, 0].cumsum(0), (1, 0))
        packed = self.forward(
            src.values().view(-1, src.size(-1)), is_causal=is_causal, offsets=offsets
        )
        return torch._nested_view_from_buffer(
            packed.flatten(),
            sizes,
            src._nested_tensor_strides(),
            src._nested_tensor_storage_offsets(),
        )
