from functools import reduce

import torch
from torch import Tensor

from seqfuse.torch.dispatch.decompositions._call import NO_ENTRIES, Call, Entries, Outputs
from seqfuse.torch.dispatch.decompositions._dense import feed_forward
from seqfuse.torch.dispatch.decompositions._embedding import embedding
from seqfuse.torch.dispatch.decompositions._layer_norm import BlockNorm
from seqfuse.torch.dispatch.decompositions._multi_head_attention import multi_head_attention


def encoder(
    call: Call,
    *,
    ids: Entries,
    tables: Entries,
    token_offsets: Tensor | None = None,
    hide_keys: Tensor | None = None,
    stack_norm_scale: Tensor | None = None,
    stack_norm_shift: Tensor | None = None,
    query_weight: Entries = NO_ENTRIES,
    key_weight: Entries = NO_ENTRIES,
    value_weight: Entries = NO_ENTRIES,
    output_weight: Entries,
    query_bias: Entries = NO_ENTRIES,
    key_bias: Entries = NO_ENTRIES,
    value_bias: Entries = NO_ENTRIES,
    output_bias: Entries = NO_ENTRIES,
    attention_norm_scale: Entries = NO_ENTRIES,
    attention_norm_shift: Entries = NO_ENTRIES,
    weight1: Entries,
    bias1: Entries = NO_ENTRIES,
    gate_weight: Entries = NO_ENTRIES,
    gate_bias: Entries = NO_ENTRIES,
    weight2: Entries,
    bias2: Entries = NO_ENTRIES,
    feed_forward_norm_scale: Entries = NO_ENTRIES,
    feed_forward_norm_shift: Entries = NO_ENTRIES,
    qkv_weight: Entries = NO_ENTRIES,
    qkv_bias: Entries = NO_ENTRIES,
    rotary_cos: Entries = NO_ENTRIES,
    rotary_sin: Entries = NO_ENTRIES,
    position_bias: Tensor | None = None,
    num_layers: int,
    d_model: int,
    n_heads: int,
    n_key_heads: int | None = None,
    causal: bool = False,
    window_left: int | None = None,
    window_right: int | None = None,
    activation: str = "gelu",
    norm: str = "layer",
    epsilon: float = 1e-5,
    normalize_before: bool = False,
    stack_norm: bool = True,
    dropout: float = 0.0,
    attention_dropout: float = 0.0,
    act_dropout: float = 0.0,
    stacked_gate: bool = False,
    global_every: int | None = None,
    embedding_norm: bool = False,
) -> Outputs:
    x = reduce(torch.add, [embedding(call, indices=ids[i], weight=tables[i])["y"] for i in ids])
    # A post-norm stack has its own norm first, and a pre-norm stack has it last.
    own_norm = BlockNorm(
        call,
        norm if stack_norm else "none",
        not normalize_before,
        stack_norm_scale,
        stack_norm_shift,
        epsilon,
    )
    x = own_norm.before(x)
    if embedding_norm:
        scale, shift = attention_norm_scale.get(0), attention_norm_shift.get(0)
        x = BlockNorm(call, norm, True, scale, shift, epsilon).before(x)
    for layer in range(num_layers):
        is_global = global_every is not None and layer % global_every == 0
        x = multi_head_attention(
            call.in_layer(layer),
            query=x,
            query_weight=query_weight.get(layer),
            key_weight=key_weight.get(layer),
            value_weight=value_weight.get(layer),
            qkv_weight=qkv_weight.get(layer),
            output_weight=output_weight[layer],
            query_bias=query_bias.get(layer),
            key_bias=key_bias.get(layer),
            value_bias=value_bias.get(layer),
            qkv_bias=qkv_bias.get(layer),
            output_bias=output_bias.get(layer),
            norm_scale=attention_norm_scale.get(layer),
            norm_shift=attention_norm_shift.get(layer),
            hide_keys=hide_keys if hide_keys is None or hide_keys.dim() == 2 else hide_keys[None],
            query_offsets=token_offsets,
            rotary_cos=rotary_cos.get(layer),
            rotary_sin=rotary_sin.get(layer),
            position_bias=position_bias,
            d_model=d_model,
            n_heads=n_heads,
            n_key_heads=n_key_heads,
            causal=causal,
            window_left=None if is_global else window_left,
            window_right=None if is_global else window_right,
            dropout=attention_dropout,
            output_dropout=dropout,
            add_residual=True,
            norm="none" if embedding_norm and layer == 0 else norm,
            epsilon=epsilon,
            normalize_before=normalize_before,
        )["y"]
        x = feed_forward(
            call.in_layer(layer),
            x=x,
            weight1=weight1[layer],
            bias1=bias1.get(layer),
            gate_weight=gate_weight.get(layer),
            gate_bias=gate_bias.get(layer),
            weight2=weight2[layer],
            bias2=bias2.get(layer),
            norm_scale=feed_forward_norm_scale.get(layer),
            norm_shift=feed_forward_norm_shift.get(layer),
            activation=activation,
            dropout_rate=dropout,
            act_dropout_rate=act_dropout,
            stacked_gate=stacked_gate,
            norm=norm,
            epsilon=epsilon,
            normalize_before=normalize_before,
        )["y"]
    return {"y": own_norm.after(x, None)}
