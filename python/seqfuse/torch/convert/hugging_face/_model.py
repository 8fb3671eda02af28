"""A frozen text encoder as one native call from its ids, for inference.

On one short query the weights sweep the caches between any two lines of Python, and the stock code
around the layers would take half as long as the arithmetic does. For the same reason this uses as
few of PyTorch's own operators as it can: each takes 50 microseconds or more from a cold cache.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from seqfuse._native import ArgumentError
from seqfuse.torch._internals import buffers_of, children_of, is_tracing, parameters_of, weight_of
from seqfuse.torch._transformers import (
    implementation_of,
    masking_utils,
    modeling_outputs,
    records_outputs,
    tables_of,
)
from seqfuse.torch.convert.hugging_face import _layer, _loop, _padding
from seqfuse.torch.convert.hugging_face._families import Family, TextEncoder
from seqfuse.torch.convert.hugging_face._parts import (
    Parts,
    assemble,
    at,
    has_plain_modules,
    kinds_of,
    norm_of,
)
from seqfuse.torch.dispatch._operators import LINEAR
from seqfuse.torch.dispatch._routing import ORDINARY_TENSORS, is_slow_float64
from seqfuse.torch.dispatch._transformer import Transformer
from seqfuse.torch.modules._adapters import is_lora
from seqfuse.torch.modules._blocks import CODE, LINEARS, Examiner, examined, passes_trial, rate_of

_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
# Stock takes more than the native model does, such as mixed dtypes, and has its own errors.
_REFUSALS = (ArgumentError, IndexError, NotImplementedError)


class Whole(NamedTuple):
    """The model keeps this, so nothing in it may hold the model."""

    transformer: Transformer
    encoder: TextEncoder
    is_eager: bool
    layer_types: set[str | None]
    buffers: list[tuple[Tensor, list[list[int]]]]  # Default ids, and what they are taken to be.


def forward(model: Any, family: Family, /, *arguments: Any, **keywords: Any) -> Any:
    inputs = None if is_tracing() or torch.is_grad_enabled() else _plain_inputs(arguments, keywords)
    whole = inputs and whole_of(model, family)
    if inputs and whole and all(ids.tolist() == usual for ids, usual in whole.buffers):
        ids, real, token_types = inputs
        has_windows = _padding.LOCAL in whole.layer_types
        needs_distances = has_windows or bool(whole.encoder.relative_bias)
        stack = at(model, whole.encoder.loop)
        skips, first_only = _padding.savings(stack, real, ids.numel(), needs_distances)
        # Under eager attention's finite mask, a query that sees no key attends to all of them.
        if real is None or skips or not whole.is_eager or (not has_windows and real.any(1).all()):
            with suppress(*_REFUSALS):
                return _encode(model, whole, ids, real, token_types, skips, first_only)
    if family.text_encoder and not family.text_encoder.stack:
        return _loop.forward(model, family, *arguments, **keywords)
    return type(model).forward(model, *arguments, **keywords)


def whole_of(model: nn.Module, family: Family) -> Whole | None:
    """None if the native model cannot stand for this one."""
    return examined(
        model,
        lambda _, examiner: _examine(model, family, examiner),
        records_outputs,
        with_parameters=True,
    )


def _encode(
    model: Any,
    whole: Whole,
    ids: Tensor,
    real: Tensor | None = None,
    token_types: Tensor | None = None,
    skips: bool = False,
    first_only: bool = False,
) -> Any:
    encoder, angles = whole.encoder, {}
    words = whole.transformer.weights[encoder.words + ".weight"]
    if encoder.rotary:
        positions = torch.arange(ids.shape[1], device="cpu")[None]
        for kind in whole.layer_types:
            tables = at(model, encoder.rotary)(words, positions, *filter(None, [kind]))
            angles[kind or _padding.GLOBAL] = [table[0] for table in tables]
    y = words.new_empty(*ids.shape, model.config.hidden_size)
    whole.transformer.run(ids, real, token_types, y, angles, skips, first_only)
    output = getattr(modeling_outputs, encoder.returns)
    if (pooler := children_of(model).get(encoder.pooler or "")) is None:
        return output(y)
    dense = children_of(pooler)["dense"]
    tensors = {"x": y.select(1, 0), "weight": weight_of(dense), "bias": weight_of(dense, "bias")}
    return output(y, LINEAR(tensors, {})[0].tanh_())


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


def _examine(model: Any, family: Family, examiner: Examiner) -> Whole | None:
    encoder, kinds, config = family.text_encoder, kinds_of(model, family), model.config
    masks = getattr(masking_utils, "ALL_MASK_ATTENTION_FUNCTIONS", None)
    if masks is None:
        return None
    name = implementation_of(config)
    examiner.watch([], lambda: [vars(config), *tables_of(masks)])
    if masks.get(name) is not getattr(masking_utils, f"{name}_mask", None):
        return None
    if not (encoder and kinds) or examiner.why_changed(model, CODE[kinds[0]]):
        return None
    if config.return_dict is False or config.output_attentions or config.output_hidden_states:
        return None
    if not has_plain_modules(model, family, encoder, examiner):
        return None
    if rate_of(at(model, encoder.embedding_dropout)):
        return None
    layers = _layer.plain_parts(at(model, encoder.layers), family, examiner)
    if not layers or not all(_layer.takes(parts, {}) for parts in layers):
        return None
    if layers[0].layout.positions == "disentangled":  # The tables that it derives would go stale.
        return None

    def both_ways(twin: Any, generator: torch.Generator) -> Iterator[tuple[Tensor, Tensor]]:
        # The layers have had trials of their own. Two show how one differs from the next.
        owner, _, name = encoder.layers.rpartition(".")
        few = children_of(at(twin, owner))[name] = at(twin, encoder.layers)[:2]
        activations = (parts.feed_forward.options["activation"] for parts in layers)
        twins = [assemble(x, layers[0].layout, next(activations)) for x in few]
        whole = _read(twin, family.name, encoder, twins)
        length = 4 + (min(config.sliding_window, 128) if _padding.LOCAL in whole.layer_types else 0)
        ids = torch.randint(
            min(8, config.vocab_size), (2, length), generator=generator, device="cpu"
        )
        yield from zip(_encode(twin, whole, ids).to_tuple(), twin(ids).to_tuple(), strict=True)

    with suppress(*_REFUSALS, TypeError, ValueError):
        whole = _read(model, family.name, encoder, layers)
        return whole if passes_trial(model, both_ways) else None
    return None


def _read(model: Any, model_type: str, encoder: TextEncoder, layers: list[Parts]) -> Whole:
    """Hands the reader the weights, and each setting that a module holds a copy of."""
    options = {
        f"{encoder.layers}.{index}.{name}": getattr(parts, name).options
        for index, parts in enumerate(layers)
        for name in ("attention", "feed_forward")
    }
    for path in filter(None, (encoder.embedding_norm, encoder.final_norm)):
        norm = norm_of(at(model, path))[1]
        options[path] = {"rms": norm["norm"] == "rms", "epsilon": norm["epsilon"]}
    embeddings = at(model, encoder.words.rpartition(".")[0])
    layer_types = [parts.attention_type for parts in layers]
    settings = {
        "num_layers": len(layers),
        "padding_id": getattr(embeddings, "padding_idx", None),
        "layer_types": layer_types if all(layer_types) else None,
    }

    weights, is_packable = {}, {}
    for path, module in model.named_modules(remove_duplicate=False):
        if is_lora(module):
            raise NotImplementedError
        for name in {"weight", "bias", *parameters_of(module)}:
            weight = getattr(module, name, None)
            if weight is not None and not path.startswith(f"{encoder.pooler}."):
                weights[f"{path}.{name}"] = weight
                is_packable[f"{path}.{name}"] = type(module) in LINEARS and name == "weight"
    if any(b.drops or b.transposed for p in layers for b in (p.attention, p.feed_forward)) or any(
        type(t) not in ORDINARY_TENSORS or not t.is_cpu or is_slow_float64(t)
        for t in (*weights.values(), *model.parameters())
    ):
        raise NotImplementedError
    live = {"options": options, "settings": settings}
    # Its classes say what the model is, whatever code the config names.
    config = model.config.to_dict() | {"model_type": model_type, "auto_map": None}
    transformer = Transformer(config, live, weights, is_packable)
    buffers = [
        (ids, [[i * (name == "position_ids") for i in range(ids.shape[-1])]])
        for name, ids in buffers_of(embeddings).items()
        if name in ("position_ids", "token_type_ids")
    ]
    return Whole(transformer, encoder, layers[0].is_eager, set(layer_types), buffers)
