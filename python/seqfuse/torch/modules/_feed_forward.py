"""FusedFeedForward, Paddle's layer."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from seqfuse._native import ArgumentError
from seqfuse.torch import functional
from seqfuse.torch._internals import weight_of
from seqfuse.torch.frozen._weight import transpose_of
from seqfuse.torch.modules._param_attr import (
    Attr,
    Attributed,
    Initializer,
    ParamAttr,
    as_param_attr,
)
from seqfuse.torch.modules._sharding import Shardable, Split
from seqfuse.torch.stored._format1 import Stored

_ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu", "quick_gelu")


def _from_paddle(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    values = torch.from_numpy(np.array(value))
    # NumPy has no bfloat16, so Paddle stores its bits.
    return values.view(torch.bfloat16) if values.dtype == torch.uint16 else values


class FusedFeedForward(Stored, Shardable, Attributed):
    """A Transformer's feed-forward block with its residual, norm and dropouts, as one operator.

    The arguments and the ``[in, out]`` parameters are Paddle's, and ``load_state_dict`` takes what
    Paddle's layer saved. The keyword-only arguments are ours:

    gated: adds ``gate_weight`` and ``gate_bias``, made like ``linear1``'s. That is SwiGLU with
        the activation "silu", and GeGLU with "gelu".
    norm: "layer" or "rms". An RMS norm has no bias, unless its attr asks for one.
    """

    linear1_weight: Tensor
    linear2_weight: Tensor

    def __init__(
        self,
        d_model: int,
        dim_feedforward: int,
        dropout_rate: float = 0.1,
        epsilon: float = 1e-5,
        activation: str = "relu",
        act_dropout_rate: float | None = None,
        normalize_before: bool = False,
        linear1_weight_attr: Attr = None,
        linear1_bias_attr: Attr = None,
        linear2_weight_attr: Attr = None,
        linear2_bias_attr: Attr = None,
        ln1_scale_attr: Attr = None,
        ln1_bias_attr: Attr = None,
        ln2_scale_attr: Attr = None,
        ln2_bias_attr: Attr = None,
        nranks: int = 1,
        ring_id: int = -1,
        name: str | None = None,
        *,
        gated: bool = False,
        norm: str = "layer",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.d_model = d_model
        self.dim_feedforward = dim_feedforward
        self.dropout_rate = dropout_rate
        self.epsilon = epsilon
        self.activation = activation
        self.act_dropout_rate = dropout_rate if act_dropout_rate is None else act_dropout_rate
        self.normalize_before = normalize_before
        self.name = name
        self.gated = gated
        self.norm = norm
        self._check_options()
        attrs: dict[str, ParamAttr] = {}
        self.param_attrs = attrs

        def add(name: str, attr: Attr, default: Initializer, *shape: int) -> None:
            if attr is False and len(shape) == 2:
                raise ArgumentError(f"feed_forward: {name}_attr cannot be False")
            if attr is False:
                self.register_parameter(name, None)
                return
            attr = as_param_attr(attr, f"feed_forward: {name}_attr")
            attrs[name] = replace(attr, initializer=None)  # A lambda would not pickle.
            values = torch.empty(shape, device=device, dtype=dtype)
            (attr.initializer or default)(values)
            self.register_parameter(name, nn.Parameter(values, attr.trainable))

        for first in ("linear1", "gate") if gated else ("linear1",):
            add(
                f"{first}_weight",
                linear1_weight_attr,
                nn.init.xavier_uniform_,
                d_model,
                dim_feedforward,
            )
            add(f"{first}_bias", linear1_bias_attr, nn.init.zeros_, dim_feedforward)
        add(
            "linear2_weight", linear2_weight_attr, nn.init.xavier_uniform_, dim_feedforward, d_model
        )
        add("linear2_bias", linear2_bias_attr, nn.init.zeros_, d_model)
        norms = {"ln1": (ln1_scale_attr, ln1_bias_attr), "ln2": (ln2_scale_attr, ln2_bias_attr)}
        for prefix, (scale, bias) in norms.items():
            if prefix != self._norm_prefix():
                scale = bias = False
            add(f"{prefix}_scale", scale, nn.init.ones_, d_model)
            add(
                f"{prefix}_bias",
                False if bias is None and norm == "rms" else bias,
                nn.init.zeros_,
                d_model,
            )
        self._shard_parameters(nranks, ring_id, dim_feedforward=dim_feedforward)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Paddle's keys start with an underscore. ``state_dict`` is PyTorch's copy."""
        state_dict.pop(prefix + "StructuredToParameterName@@", None)
        if f"{prefix}_ln1_scale" in state_dict and f"{prefix}_ln2_scale" in state_dict:
            unused = "ln2" if self.normalize_before else "ln1"  # Early versions saved both norms.
            for part in ("scale", "bias"):
                state_dict.pop(f"{prefix}_{unused}_{part}", None)
        for name, _ in self.named_parameters(recurse=False, remove_duplicate=False):
            if f"{prefix}_{name}" in state_dict and prefix + name not in state_dict:
                state_dict[prefix + name] = _from_paddle(state_dict.pop(f"{prefix}_{name}"))
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _splits(self) -> dict[str, Split]:
        axes = {
            "linear1_weight": 1,
            "linear1_bias": 0,
            "gate_weight": 1,
            "gate_bias": 0,
            "linear2_weight": 0,
        }
        return {name: (axis, 1) for name, axis in axes.items()}

    def _check_options(self) -> None:
        for name, valid, expected in (
            ("d_model", self.d_model > 0, "positive"),
            ("dim_feedforward", self.dim_feedforward > 0, "positive"),
            ("dropout_rate", 0 <= self.dropout_rate <= 1, "from 0 to 1"),
            ("act_dropout_rate", 0 <= self.act_dropout_rate <= 1, "from 0 to 1"),
            (
                "activation",
                self.activation in _ACTIVATIONS,
                f"one of {list(_ACTIVATIONS)}",
            ),
            ("norm", self.norm in ("layer", "rms"), "'layer' or 'rms'"),
        ):
            if not valid:
                raise ArgumentError(
                    f"feed_forward: {name} must be {expected}, got {getattr(self, name)!r}"
                )

    def _norm_prefix(self) -> str:
        return "ln1" if self.normalize_before else "ln2"

    def _out_in(self, name: str) -> Tensor:
        return transpose_of(weight_of(self, name))

    def forward(self, src: Tensor, cache: Any = None) -> Tensor:
        """``cache`` is unused, as in Paddle."""
        scale, shift = (weight_of(self, self._norm_prefix() + part) for part in ("_scale", "_bias"))
        return functional.feed_forward(
            src,
            self._out_in("linear1_weight"),
            self._out_in("linear2_weight"),
            bias1=weight_of(self, "linear1_bias"),
            bias2=weight_of(self, "linear2_bias"),
            gate_weight=self._out_in("gate_weight") if self.gated else None,
            gate_bias=weight_of(self, "gate_bias") if self.gated else None,
            norm_scale=scale,
            norm_shift=shift,
            activation=self.activation,
            dropout_rate=self.dropout_rate,
            act_dropout_rate=self.act_dropout_rate,
            norm=self.norm,
            epsilon=self.epsilon,
            normalize_before=self.normalize_before,
            training=self.training,
            **self._sharding(),
        )

    def extra_repr(self) -> str:
        names = "d_model dim_feedforward dropout_rate epsilon activation act_dropout_rate"
        fields = {name: getattr(self, name) for name in (*names.split(), "normalize_before")}
        fields["dtype"] = str(self.linear1_weight.dtype).removeprefix("torch.")
        extras = {
            "name": self.name,
            "gated": self.gated,
            "norm": self.norm != "layer" and self.norm,
        }
        fields.update({name: value for name, value in extras.items() if value})
        return ", ".join(f"{name}={value}" for name, value in fields.items())
