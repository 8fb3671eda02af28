"""A frozen base model as one operator, for inference on batches with no padding.

On one short query the weights sweep the caches between any two lines of Python, and the stock code
around the layers would take half as long as the arithmetic does. For the same reason this uses as
few of PyTorch's own operators as it can: each takes 50 microseconds or more from a cold cache.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import modeling_outputs

from seqfuse._arguments import flatten
from seqfuse.torch._children import (
    DROPOUTS,
    LINEARS,
    NORMS,
    is_watched,
    norm_arguments,
    rate_of,
    why_not_plain,
)
from seqfuse.torch._hugging_face._layer import Converted, plain_parts
from seqfuse.torch._layers import Embedding
from seqfuse.torch._operators import ENCODER, LINEAR, Options, Tensors, is_tracing
from seqfuse.torch._packing import weight_of
from seqfuse.torch._snapshot import Snapshot
from seqfuse.torch._support import why_stock

RECIPE = "_seqfuse_recipe"

_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
# In the order in which they are summed. DistilBERT has no token types.
_TABLES = ("word_embeddings", "token_type_embeddings", "position_embeddings")


@dataclass(frozen=True)
class _Recipe:
    """The operator's arguments, or None if it cannot stand for the model; while nothing changes."""

    children: dict[str, Any]
    config: Any
    snapshot: Snapshot
    operands: tuple[Tensors, Options] | None


class WholeModel(Converted):
    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        inputs = (
            None if is_tracing() or torch.is_grad_enabled() else _plain_inputs(arguments, keywords)
        )
        operands = inputs and self._recipe().operands
        if not inputs or not operands:
            return self.stock_forward(*arguments, **keywords)

        (ids, token_types), (parameters, options) = inputs, operands
        lists = [ids, _positions(self._modules["embeddings"], ids)]
        if "tables[2]" in parameters:
            lists.insert(1, torch.zeros_like(ids) if token_types is None else token_types)
        y = ENCODER(flatten({"ids": lists}) | parameters, options)[0]
        pooler = self._modules.get("pooler")
        output = getattr(modeling_outputs, self.family.output)
        return output(y) if pooler is None else output(y, _pool(pooler, y))

    def _recipe(self) -> _Recipe:
        known: _Recipe | None = vars(self).get(RECIPE)
        children: dict[str, Any] = self._modules
        config = self.config
        if (
            known
            and known.children is children
            and known.config is config
            and known.snapshot.holds()
        ):
            return known
        inner = (module for module in self.modules() if module is not self)
        recipe = _Recipe(children, config, Snapshot(inner, children, vars(config)), _operands(self))
        vars(self)[RECIPE] = recipe
        return recipe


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
    if type(ids) is not Tensor or ids.dim() != 2 or why_stock(ids):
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
    return embeddings._buffers["position_ids"][:, : ids.shape[1]].expand_as(ids)


def _pool(pooler: Any, y: Tensor) -> Tensor:
    dense = pooler._modules["dense"]
    tensors: Tensors = {
        "x": y.select(1, 0),
        "weight": weight_of(dense),
        "bias": weight_of(dense, "bias"),
    }
    return LINEAR(tensors, {})[0].tanh_()


def _is_plain_pooler(pooler: Any) -> bool:
    return not (
        why_not_plain("", getattr(pooler, "dense", None), LINEARS)
        or why_not_plain("", getattr(pooler, "activation", None), (nn.Tanh,))
    )


def _plain_tables(embeddings: Any) -> list[Tensor]:
    children = dict(embeddings.named_children())
    tables = [children.pop(name) for name in _TABLES if name in children]
    plain = (
        not why_not_plain("", children.pop("LayerNorm", None), NORMS)
        and not why_not_plain("", dropout := children.pop("dropout", None), DROPOUTS)
        and not rate_of(dropout)
        and not children
        and not any(why_not_plain("", table, (Embedding, nn.Embedding)) for table in tables)
        and all(table.max_norm is None and getattr(table, "ring_id", -1) == -1 for table in tables)
    )
    return [weight_of(table) for table in tables] if plain else []


def _operands(model: Any) -> tuple[Tensors, Options] | None:
    containers = dict(model.named_children())
    if model.config.return_dict is False:
        return None
    if any(
        type(child).__module__ != model.family.module or is_watched(child)
        for child in containers.values()
    ):
        return None
    pooler = containers.pop("pooler", None)
    if len(containers) != 2 or not (pooler is None or _is_plain_pooler(pooler)):
        return None
    embeddings, stack = containers.values()
    tables, layers = _plain_tables(embeddings), plain_parts(stack, {})
    if not tables or not layers or why_stock(tables[0]):
        return None

    # The operator has one set of options for all its layers and norms.
    norm, width = norm_arguments(embeddings.LayerNorm, tables[0]), tables[0].shape[1]
    lists: dict[str, Any] = {"tables": tables}
    lists |= {"stack_" + name: norm.pop(name) for name in ("norm_scale", "norm_shift")}
    options = norm | {"dropout": 0, "output_dropout": 0, "dropout_rate": 0}
    for parts in layers:
        blocks = parts[""].operands(parts, tables[0])
        for block, operands in zip(("attention_", "feed_forward_"), blocks, strict=True):
            for name, value in operands.items():
                if isinstance(value, Tensor):
                    lists.setdefault(block + name if name.startswith("norm_") else name, []).append(
                        value
                    )
                elif value is None or options.setdefault(name, value) != value:
                    return None
    head_dim, scale = options.pop("head_dim"), options.pop("scale")
    if options["n_heads"] * head_dim != width or not math.isclose(scale, head_dim**-0.5):
        return None
    del options["output_dropout"], options["dropout_rate"]
    return flatten(lists), options | {"d_model": width, "num_layers": len(layers)}
