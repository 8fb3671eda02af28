from collections.abc import Sequence
from typing import Any

from torch import Tensor

from seqfuse._arguments import flatten
from seqfuse._native import ArgumentError
from seqfuse.torch.dispatch._calls import (
    as_tensor,
    draw_seed,
    run_with_products,
    split_arguments,
)
from seqfuse.torch.dispatch._operators import (
    DROPOUT,
    ENCODER,
    EXPERTS,
    FEED_FORWARD,
    LINEAR,
    Tensors,
)
from seqfuse.torch.dispatch._rings import ring_size
from seqfuse.torch.frozen._weight import stacked_rows_of, transpose_of


def dropout(input: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    """``torch.nn.functional.dropout``. Its backward pass makes the mask again from the seed."""
    if not training or p == 0:
        return input
    tensors: Tensors = {
        "x": input if input.dim() else input[None],
        "seed": draw_seed(input, True, p),
    }
    y = DROPOUT(tensors, {"dropout": p, "training": True})[0]
    return y if input.dim() else y[0]


def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str = "none",
    dropout: float = 0.0,
    residual: Tensor | None = None,
    output_scale: Tensor | None = None,
) -> Tensor:
    """``residual + output_scale * dropout(activation(input · weight' + bias))``.

    A rate above 0 always drops.
    """
    tensors: Tensors = {
        "x": input,
        "weight": weight,
        "bias": bias,
        "residual": residual,
        "output_scale": output_scale,
        "seed": draw_seed(input, True, dropout),
    }
    options = {"activation": activation, "dropout": dropout, "training": True}
    return run_with_products(
        LINEAR, tensors, options, weight=weight, keeps_residual=residual is not None
    )[0]


def feed_forward(x: Tensor, weight1: Tensor, weight2: Tensor, **arguments: Any) -> Tensor:
    """The FeedForward operator, with ``[out, in]`` weights and the C++ names and defaults."""
    tensors, options = split_arguments(
        FEED_FORWARD, {"x": x, "weight1": weight1, "weight2": weight2} | arguments
    )
    tensors["seed"] = draw_seed(
        x,
        options.get("training"),
        options.get("dropout_rate"),
        options.get("act_dropout_rate") or 0,
        options.get("lora_dropout") or 0,
    )
    keeps_residual = options.get("add_residual", True)
    return run_with_products(
        FEED_FORWARD, tensors, options, weight=weight1, keeps_residual=keeps_residual
    )[0]


def experts(
    x: Tensor,
    chosen: Tensor,
    scores: Tensor,
    weight1: Tensor,
    weight2: Tensor,
    *,
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
    activation: str = "silu",
    gated: bool = True,
) -> Tensor:
    """The Experts operator. A weight is ``[experts, out, in]``, and a bias ``[experts, out]``."""
    if weight1.dim() != 3 or weight2.dim() != 3 or len(weight1) != len(weight2):
        raise ArgumentError("experts: each weight must have shape [experts, out, in]")
    tensors: Tensors = {
        "x": x,
        "chosen": chosen,
        "scores": scores,
        "weight1": stacked_rows_of(weight1),
        "bias1": None if bias1 is None else bias1.flatten(),
        "weight2": stacked_rows_of(weight2),
        "bias2": None if bias2 is None else bias2.flatten(),
    }
    options = {"num_experts": len(weight1), "activation": activation, "gated": gated}
    return run_with_products(EXPERTS, tensors, options, weight=weight1)[0]


def fused_feedforward(
    x: Tensor,
    linear1_weight: Tensor,
    linear2_weight: Tensor,
    linear1_bias: Tensor | None = None,
    linear2_bias: Tensor | None = None,
    ln1_scale: Tensor | None = None,
    ln1_bias: Tensor | None = None,
    ln2_scale: Tensor | None = None,
    ln2_bias: Tensor | None = None,
    dropout1_rate: float = 0.5,
    dropout2_rate: float = 0.5,
    activation: str = "relu",
    ln1_epsilon: float = 1e-5,
    ln2_epsilon: float = 1e-5,
    pre_layer_norm: bool = False,
    training: bool = True,
    mode: str = "upscale_in_train",
    ring_id: int = -1,
    add_residual: bool = True,
    name: str | None = None,
) -> Tensor:
    """Paddle's function, with its ``[in, out]`` weights and its defaults."""
    return feed_forward(
        x,
        transpose_of(linear1_weight),
        transpose_of(linear2_weight),
        bias1=linear1_bias,
        bias2=linear2_bias,
        norm_scale=ln1_scale if pre_layer_norm else ln2_scale,
        norm_shift=ln1_bias if pre_layer_norm else ln2_bias,
        activation=activation,
        dropout_rate=dropout2_rate,
        act_dropout_rate=dropout1_rate,
        mode=mode,
        epsilon=ln1_epsilon if pre_layer_norm else ln2_epsilon,
        normalize_before=pre_layer_norm,
        add_residual=add_residual,
        nranks=ring_size(ring_id),
        ring_id=ring_id,
        training=training,
    )


def encoder(
    ids: Sequence[Tensor],
    tables: Sequence[Tensor],
    *,
    token_offsets: Tensor | Sequence[int] | None = None,
    **arguments: Any,
) -> Tensor:
    """The Encoder operator: embeddings and layers in one call, with the C++ names and defaults.

    ``d_model`` and ``num_layers`` follow from the tensors.
    """
    if not tables:
        raise ArgumentError("encoder: tables is required")
    given = {"tables": tables, "ids": ids, "token_offsets": as_tensor(token_offsets)} | arguments
    tensors, options = split_arguments(ENCODER, flatten(given))
    options.setdefault("d_model", tables[0].shape[-1])
    options.setdefault("num_layers", len(arguments.get("output_weight", ())))
    rates = [options.get(name) or 0 for name in ("dropout", "attention_dropout", "act_dropout")]
    tensors["seed"] = draw_seed(tables[0], options.get("training"), *rates)
    return run_with_products(ENCODER, tensors, options, weight=tables[0], keeps_residual=True)[0]
