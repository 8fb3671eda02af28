"""A frozen base model as one operator, for inference on batches with no padding.

On one short query the weights sweep the caches between any two lines of Python, and the stock code
around the layers would take half as long as the arithmetic does. For the same reason this uses as
few of PyTorch's own operators as it can: each takes 50 microseconds or more from a cold cache.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from transformers import masking_utils, modeling_outputs

from seqfuse._arguments import flatten
from seqfuse._native import ArgumentError
from seqfuse.torch._attachment import Role, role_of
from seqfuse.torch._blocks import (
    CODE,
    DROPOUTS,
    EMBEDDINGS,
    LINEARS,
    NORMS,
    Examiner,
    examined,
    norm_arguments,
    passes_trial,
    rate_of,
)
from seqfuse.torch._hugging_face import _layer
from seqfuse.torch._hugging_face._families import Family
from seqfuse.torch._hugging_face._internals import implementation_of, records_outputs, tables_of
from seqfuse.torch._hugging_face._layer import Parts, kinds_of
from seqfuse.torch._internals import buffers_of, children_of, is_tracing, weight_of
from seqfuse.torch._operators import ENCODER, LINEAR, Options, Tensors
from seqfuse.torch._routing import ORDINARY_TENSORS

Operands = tuple[Tensors, Options]

_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
# In the order in which they are summed. DistilBERT has no token types.
_TABLES = ("word_embeddings", "token_type_embeddings", "position_embeddings")


def forward(model: Any, family: Family, *arguments: Any, **keywords: Any) -> Any:
    inputs = None if is_tracing() or torch.is_grad_enabled() else _plain_inputs(arguments, keywords)
    operands = inputs and operands_of(model, family)
    if inputs and operands:
        # It refuses layers of several shapes or dtypes, which a change of `.data` can bring about.
        with suppress(ArgumentError):
            return _encode(model, family, operands, *inputs)
    return type(model).forward(model, *arguments, **keywords)


def operands_of(model: nn.Module, family: Family) -> Operands | None:
    """The operator's arguments, or None if it cannot stand for the model."""
    return examined(
        model,
        lambda _, examiner: _examine(model, family, examiner),
        records_outputs,
        with_parameters=True,
    )


def _encode(
    model: Any, family: Family, operands: Operands, ids: Tensor, token_types: Tensor | None
) -> Any:
    parameters, options = operands
    children = children_of(model)
    embeddings, pooler = children["embeddings"], children.get("pooler")
    lists = [ids, _positions(embeddings, ids)]
    if "tables[2]" in parameters:
        if token_types is None:
            token_types = buffers_of(embeddings)["token_type_ids"].take(lists[1])
        lists.insert(1, token_types)
    y = ENCODER(flatten({"ids": lists}) | parameters, options)[0]
    output = getattr(modeling_outputs, family.output)
    return output(y) if pooler is None else output(y, _pool(pooler, y))


def _plain_inputs(
    arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[Tensor, Tensor | None] | None:
    """The ids and the token types, unless there is padding or the call asks for anything more."""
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
    if type(ids) is not Tensor or ids.dim() != 2 or not ids.is_cpu:
        return None
    if any(
        t is not None and (type(t) is not Tensor or t.shape != ids.shape)
        for t in (mask, token_types)
    ):
        return None
    return (ids, token_types) if mask is None or all(map(all, mask.tolist())) else None


def _positions(embeddings: Any, ids: Tensor) -> Tensor:
    if hasattr(type(embeddings), "create_position_ids_from_input_ids"):  # RoBERTa's way.
        return embeddings.create_position_ids_from_input_ids(ids, embeddings.padding_idx)
    return buffers_of(embeddings)["position_ids"][:, : ids.shape[1]].expand_as(ids)


def _pool(pooler: Any, y: Tensor) -> Tensor:
    dense = children_of(pooler)["dense"]
    tensors: Tensors = {
        "x": y.select(1, 0),
        "weight": weight_of(dense),
        "bias": weight_of(dense, "bias"),
    }
    return LINEAR(tensors, {})[0].tanh_()


def _examine(model: Any, family: Family, examiner: Examiner) -> Operands | None:
    masks, name = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS, implementation_of(model.config)
    examiner.watch([], lambda: [vars(model.config), *tables_of(masks)])
    if masks.get(name) is not getattr(masking_utils, f"{name}_mask", None):
        return None
    kinds = kinds_of(model, family)
    if (
        not kinds
        or examiner.why_changed(model, CODE[kinds[0]])
        or model.config.return_dict is False
    ):
        return None
    containers = dict(model.named_children())
    if any(examiner.why_not_plain("", c, kinds_of(c, family)) for c in containers.values()):
        return None
    pooler = containers.pop("pooler", None)
    if len(containers) != 2 or not (pooler is None or _is_plain_pooler(pooler, examiner)):
        return None
    (_, embeddings), (stack_name, stack) = containers.items()
    # Each layer is examined afresh, so that the examiner knows what to watch.
    layers = [
        _layer.examine(layer, family, examiner)
        for layer in stack.layer
        if role_of(layer) is Role.TRANSFORMERS_LAYER
    ]
    if not (_layer.plain_parts(stack, family, (), {}) and _has_plain_tables(embeddings, examiner)):
        return None
    if not all(type(p) in ORDINARY_TENSORS and p.is_cpu for p in model.parameters()):
        return None

    def both_ways(twin: Any, generator: torch.Generator) -> Iterator[tuple[Tensor, Tensor]]:
        twin_stack = children_of(twin)[stack_name]
        twin_stack.layer = twin_stack.layer[:1]  # The layers have had trials of their own.
        modules = dict(twin_stack.layer[0].named_modules(remove_duplicate=False))
        operands: Any = _operands(twin.embeddings, [layers[0]._replace(modules=modules)], family)
        ids = torch.randint(
            min(8, model.config.vocab_size), (2, 4), generator=generator, device="cpu"
        )
        ours, stock = _encode(twin, family, operands, ids, None), twin(ids)
        yield from zip(ours.to_tuple(), stock.to_tuple(), strict=True)

    operands = _operands(embeddings, layers, family)
    return operands if operands and passes_trial(model, both_ways) else None


def _is_plain_pooler(pooler: Any, examiner: Examiner) -> bool:
    return not (
        examiner.why_not_plain("", getattr(pooler, "dense", None), LINEARS)
        or examiner.why_not_plain("", getattr(pooler, "activation", None), (nn.Tanh,))
    )


def _has_plain_tables(embeddings: Any, examiner: Examiner) -> bool:
    children = dict(embeddings.named_children())
    tables = [children.pop(name) for name in _TABLES if name in children]
    return (
        not examiner.why_not_plain("", children.pop("LayerNorm", None), NORMS)
        and not examiner.why_not_plain("", dropout := children.pop("dropout", None), DROPOUTS)
        and not rate_of(dropout)
        and not children
        and len(tables) >= 2
        and not any(examiner.why_not_plain("", table, EMBEDDINGS) for table in tables)
        and all(table.max_norm is None and getattr(table, "ring_id", -1) == -1 for table in tables)
    )


def _operands(embeddings: Any, layers: list[Parts], family: Family) -> Operands | None:
    children = children_of(embeddings)
    tables = [weight_of(children[name]) for name in _TABLES if name in children]
    # The operator has one set of options for all its layers and norms.
    norm, width = norm_arguments(embeddings.LayerNorm, tables[0]), tables[0].shape[1]
    lists: dict[str, Any] = {"tables": tables}
    lists |= {"stack_" + name: norm.pop(name) for name in ("norm_scale", "norm_shift")}
    options = norm | {"dropout": 0, "output_dropout": 0, "dropout_rate": 0}
    for parts in layers:
        blocks = _layer.operands(parts, family.layout, tables[0])
        for block, operands in zip(("attention_", "feed_forward_"), blocks, strict=True):
            for name, value in operands.items():
                if isinstance(value, Tensor):
                    slot = block + name if block + name in ENCODER.slot_names else name
                    lists.setdefault(slot, []).append(value)
                elif value is None or options.setdefault(name, value) != value:
                    return None
    head_dim, scale = options.pop("head_dim"), options.pop("scale")
    if options["n_heads"] * head_dim != width or not math.isclose(scale, head_dim**-0.5):
        return None
    del options["output_dropout"], options["dropout_rate"]
    return flatten(lists), options | {"num_layers": len(layers)}
