"""A frozen text encoder as one operator, for inference.

On one short query the weights sweep the caches between any two lines of Python, and the stock code
around the layers would take half as long as the arithmetic does. For the same reason this uses as
few of PyTorch's own operators as it can: each takes 50 microseconds or more from a cold cache.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from seqfuse._arguments import flatten
from seqfuse._native import ArgumentError
from seqfuse.torch._internals import buffers_of, children_of, is_tracing, weight_of
from seqfuse.torch._thresholds import LEAST_SAVING
from seqfuse.torch._transformers import (
    implementation_of,
    masking_utils,
    modeling_outputs,
    records_outputs,
    tables_of,
)
from seqfuse.torch.convert.hugging_face import _layer, _loop
from seqfuse.torch.convert.hugging_face._families import Family, TextEncoder
from seqfuse.torch.convert.hugging_face._padding import (
    GLOBAL,
    LOCAL,
    RealTokens,
    is_asked_to_skip,
    is_worth_packing_keys,
    may_skip,
    window_of,
)
from seqfuse.torch.convert.hugging_face._parts import (
    Parameter,
    Parts,
    assemble,
    at,
    has_plain_modules,
    kinds_of,
    norm_of,
)
from seqfuse.torch.dispatch._operators import ENCODER, LINEAR, Options, Tensors
from seqfuse.torch.dispatch._routing import ORDINARY_TENSORS, is_slow_float64
from seqfuse.torch.modules._blocks import CODE, Examiner, examined, passes_trial, rate_of

_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


class Operands(NamedTuple):
    """The operator's parameters and options, and the modules that give it the rest."""

    parameters: Tensors
    options: Options
    encoder: TextEncoder
    embeddings: Any
    is_eager: bool
    layer_types: list[str]  # If positions are rotary. Each type has angles of its own.


def forward(model: Any, family: Family, /, *arguments: Any, **keywords: Any) -> Any:
    inputs = None if is_tracing() or torch.is_grad_enabled() else _plain_inputs(arguments, keywords)
    operands = inputs and operands_of(model, family)
    if inputs and operands:
        ids, real, token_types = inputs
        skips = real is not None and _skips(model, operands, real)
        if real is None or skips or _suits_mask(operands, real):
            # It refuses layers of several shapes or dtypes, which a change of `.data` can cause.
            with suppress(ArgumentError):
                return _encode(model, operands, ids, token_types, real, skips)
    if family.text_encoder and not family.text_encoder.stack:
        return _loop.forward(model, family, *arguments, **keywords)
    return type(model).forward(model, *arguments, **keywords)


def operands_of(model: nn.Module, family: Family) -> Operands | None:
    """None if the operator cannot stand for the model."""
    return examined(
        model,
        lambda _, examiner: _examine(model, family, examiner),
        records_outputs,
        with_parameters=True,
    )


def _stack_of(model: nn.Module, encoder: TextEncoder) -> Any:
    """It may be the model itself, which its operands must not hold."""
    return at(model, encoder.layers.rpartition(".")[0])


def _skips(model: nn.Module, operands: Operands, real: Tensor) -> bool:
    is_asked = is_asked_to_skip(_stack_of(model, operands.encoder))
    needs_distances = bool(operands.encoder.relative_bias) or "window_left" in operands.options
    return may_skip(model, real, is_asked, needs_distances)


def _suits_mask(operands: Operands, real: Tensor) -> bool:
    encoder, options = operands.encoder, operands.options
    # Under eager attention's finite mask, a query that sees no key attends to all of them.
    if operands.is_eager and ("window_left" in options or not real.any(1).all()):
        return False
    least_padding = LEAST_SAVING // (2 * options["d_model"] ** 2)
    packs_keys = encoder.stack is not None and not encoder.relative_bias
    return not (packs_keys and is_worth_packing_keys(real, least_padding))


def _encode(
    model: Any,
    operands: Operands,
    ids: Tensor,
    token_types: Tensor | None = None,
    real: Tensor | None = None,
    skips: bool = False,
) -> Any:
    encoder, embeddings = operands.encoder, operands.embeddings
    lists = [ids]  # In the order in which stock sums them.
    if encoder.positions:
        lists.append(_positions(embeddings, encoder, ids))
    if encoder.token_types:
        if token_types is None:
            token_types = buffers_of(embeddings)["token_type_ids"].take(lists[1])
        lists.insert(1, token_types)

    tensors: dict[str, Any] = {}
    tokens = RealTokens.of(real) if real is not None and skips else None
    if tokens:
        lists = [indices.take(tokens.places) for indices in lists]
        tensors["token_offsets"] = tokens.offsets
    elif real is not None:
        tensors["hide_keys"] = ~real
    if encoder.relative_bias:
        tensors["position_bias"] = _stack_of(model, encoder).compute_position_bias(ids[:1])[0]
    if encoder.rotary:
        tensors |= _angles(at(model, encoder.rotary), operands, ids.shape[1], tokens)

    y = ENCODER(flatten({"ids": lists} | tensors) | operands.parameters, operands.options)[0]
    y = tokens.padded(y) if tokens else y
    output = getattr(modeling_outputs, encoder.output)
    pooler = children_of(model).get(encoder.pooler or "")
    return output(y) if pooler is None else output(y, _pool(pooler, y))


def _plain_inputs(
    arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[Tensor, Tensor | None, Tensor | None] | None:
    """The ids, which are real if not all are, and the token types. None if the call has more."""
    given = dict(zip(_INPUTS[:2], arguments, strict=False))
    if (
        len(arguments) > 2
        or not given.keys().isdisjoint(keywords)
        or torch.is_autocast_enabled("cpu")
    ):
        return None
    for name, value in keywords.items():
        if name in _INPUTS:
            given[name] = value
        elif not (value is None or value is (name == "return_dict")):  # Other flags must be off.
            return None
    ids, mask, token_types = map(given.get, _INPUTS)
    if type(ids) is not Tensor or ids.dim() != 2 or not ids.is_cpu or not ids.numel():
        return None
    if any(
        t is not None and (type(t) is not Tensor or t.shape != ids.shape)
        for t in (mask, token_types)
    ):
        return None
    is_full = mask is None or all(map(all, mask.tolist()))
    return ids, None if mask is None or is_full else mask.bool(), token_types


def _positions(embeddings: Any, encoder: TextEncoder, ids: Tensor) -> Tensor:
    if encoder.positions_skip_padding:
        counted = ids != embeddings.padding_idx
        return counted.cumsum(1).mul_(counted).add_(embeddings.padding_idx)
    return buffers_of(embeddings)["position_ids"][:, : ids.shape[1]].expand_as(ids)


def _angles(
    rotary: Any, operands: Operands, length: int, tokens: RealTokens | None
) -> dict[str, list[Tensor]]:
    positions = torch.arange(length, device="cpu")[None]
    like = operands.parameters["tables[0]"]
    found = {kind: rotary(like, positions, kind) for kind in set(operands.layer_types)}
    if tokens:
        places = tokens.places % length
        found = {kind: [t.index_select(1, places) for t in pair] for kind, pair in found.items()}
    return {
        name: [found[kind][index] for kind in operands.layer_types]
        for index, name in enumerate(("rotary_cos", "rotary_sin"))
    }


def _pool(pooler: Any, y: Tensor) -> Tensor:
    dense = children_of(pooler)["dense"]
    tensors: Tensors = {
        "x": y.select(1, 0),
        "weight": weight_of(dense),
        "bias": weight_of(dense, "bias"),
    }
    return LINEAR(tensors, {})[0].tanh_()


def _examine(model: Any, family: Family, examiner: Examiner) -> Operands | None:
    encoder, kinds = family.text_encoder, kinds_of(model, family)
    masks = getattr(masking_utils, "ALL_MASK_ATTENTION_FUNCTIONS", None)
    if masks is None:
        return None
    name = implementation_of(model.config)
    examiner.watch([], lambda: [vars(model.config), *tables_of(masks)])
    if masks.get(name) is not getattr(masking_utils, f"{name}_mask", None):
        return None
    if not (encoder and kinds) or examiner.why_changed(model, CODE[kinds[0]]):
        return None
    if model.config.return_dict is False or getattr(model.config, "is_causal", None):
        return None
    if model.config.output_attentions or model.config.output_hidden_states:
        return None
    if not has_plain_modules(model, family, encoder, examiner):
        return None
    if rate_of(at(model, encoder.embedding_dropout)):
        return None
    layers = _layer.plain_parts(at(model, encoder.layers), family, examiner)
    if not layers or not all(_layer.takes(parts, {}) for parts in layers):
        return None
    if not all(
        type(p) in ORDINARY_TENSORS and p.is_cpu and not is_slow_float64(p)
        for p in model.parameters()
    ):
        return None

    def both_ways(twin: Any, generator: torch.Generator) -> Iterator[tuple[Tensor, Tensor]]:
        # The layers have had trials of their own. Two show how one differs from the next.
        owner, _, name = encoder.layers.rpartition(".")
        few = children_of(at(twin, owner))[name] = at(twin, encoder.layers)[:2]
        activation = layers[0].feed_forward.options["activation"]
        operands: Any = _operands(
            twin, encoder, [assemble(x, layers[0].layout, activation) for x in few]
        )
        length = 4 + min(operands.options.get("window_left", 0), 128)
        vocabulary = min(8, model.config.vocab_size)
        ids = torch.randint(vocabulary, (2, length), generator=generator, device="cpu")
        yield from zip(_encode(twin, operands, ids).to_tuple(), twin(ids).to_tuple(), strict=True)

    operands = _operands(model, encoder, layers)
    return operands if operands and passes_trial(model, both_ways) else None


def _operands(model: Any, encoder: TextEncoder, layers: list[Parts]) -> Operands | None:
    """The operator has one set of options for all its layers and norms."""
    paths = filter(None, (encoder.words, encoder.token_types, encoder.positions))
    lists: dict[str, Any] = {"tables": [weight_of(at(model, path)) for path in paths]}
    is_pre_norm = layers[0].layout.normalize_before
    try:
        embedding_norm = norm_of(at(model, encoder.embedding_norm))
        stack_norm = (
            norm_of(at(model, encoder.final_norm)) if encoder.final_norm else embedding_norm
        )
    except ValueError:
        return None
    lists |= {"stack_" + slot: weight_of(owner, name) for slot, owner, name in stack_norm[0]}

    options: Options = {"training": False}
    blocks: list[tuple[str, list[Parameter], Options]] = [
        ("", [], stack_norm[1]),
        ("", [], embedding_norm[1]),
    ]
    for parts in layers:
        blocks.append(("attention_", list(parts.attention.parameters), parts.attention.options))
        blocks.append(
            ("feed_forward_", list(parts.feed_forward.parameters), parts.feed_forward.options)
        )
    if is_pre_norm:  # The embeddings' norm takes the place of the first block's.
        prefix, parameters, own = blocks[2]
        if own["norm"] != "none":
            return None
        blocks[2] = prefix, parameters + embedding_norm[0], own | embedding_norm[1]
    for prefix, parameters, own in blocks:
        if any(options.setdefault(name, value) != value for name, value in own.items()):
            return None
        for slot, owner, name in parameters:
            slot = prefix + slot if prefix + slot in ENCODER.slot_names else slot
            lists.setdefault(slot, []).append(weight_of(owner, name))
    head_dim = options["head_dim"]
    if options["n_heads"] * head_dim != options["d_model"]:
        return None
    if not math.isclose(options["scale"], head_dim**-0.5):
        return None

    options = {name: value for name, value in options.items() if name in ENCODER.option_names}
    options |= {"num_layers": len(layers), "embedding_norm": is_pre_norm}
    layer_types = [parts.attention_type or "" for parts in layers] if encoder.rotary else []
    if (windows := _windows(model.config, layer_types)) is None:
        return None
    tensors = {name: t for name, t in flatten(lists).items() if t is not None}
    embeddings = at(model, encoder.words.rpartition(".")[0])
    return Operands(
        tensors,
        options | windows,
        encoder,
        embeddings,
        layers[0].is_eager,
        layer_types,
    )


def _windows(config: Any, layer_types: list[str]) -> Options | None:
    """None unless the layers that have no window come at even steps from the first."""
    if LOCAL not in layer_types:
        return {}
    step = [*layer_types[1:], GLOBAL].index(GLOBAL) + 1
    if layer_types != [LOCAL if i % step else GLOBAL for i in range(len(layer_types))]:
        return None
    return window_of(config) | {"global_every": step}
