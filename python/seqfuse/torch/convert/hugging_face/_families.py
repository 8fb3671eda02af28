"""The families whose layers we fuse, as seqfuse/families.json specifies them.

These classes say what the file's fields mean. An entry with "like" is a JSON merge patch of the
entry that it names. A path is dotted, and goes from the layer, or from a text encoder's base model.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Attention:
    """Each dropout is the path of a dropout module, or of a rate."""

    core: str  # The module that attends. It holds the config and the layer's index.
    output: str
    norm: str
    head_dim: str  # The numbers of heads follow from it and the weights' shapes.
    query: str | None = None
    key: str | None = None
    value: str | None = None
    qkv: str | None = None  # Instead of those three.
    scale: str | None = None  # By default, 1 / sqrt(head_dim).
    query_norm: str | None = None
    key_norm: str | None = None
    dropout: str | None = None  # On the weights.
    output_dropout: str | None = None
    output_scale: str | None = None


@dataclass(frozen=True)
class FeedForward:
    first: str
    activation: str
    second: str
    norm: str
    gate: str | None = None  # The projection that is activated, if that is not the first.
    stacked_gate: bool = False  # The first holds the gate, and then itself.
    dropout: str | None = None  # After the activation.
    output_dropout: str | None = None
    output_scale: str | None = None


@dataclass(frozen=True)
class Layout:
    attention: Attention
    feed_forward: FeedForward  # The file lists each kind that a config can choose.
    cross_attention: Attention | None = None
    normalize_before: bool = False
    norm: str = "layer"  # Or "rms", by a class of the family's own.
    positions: str | None = None  # "rotary" or "relative", if the layer is given them.
    is_decoder: bool = False  # It may be causal, and takes a cache.
    drop_path: str | None = None  # Stochastic depth, which keeps a training layer unfused.

    # Ways of transformers' code, which a checkpoint does not need.
    always_eager: bool = False  # It does not look its attention function up.
    takes_is_causal: bool = False  # A call can override the core's setting.
    clamps_float16: bool = False
    returns: str = "states"  # Or "tuple" of them, or "biases" after them, which it may compute.


@dataclass(frozen=True)
class TextEncoder:
    """The rest of a model that goes from token ids to hidden states."""

    # Class names.
    model: str
    classifier: str  # It reads only the first token, or only real ones.
    output: str  # What the model returns, in transformers.modeling_outputs.

    layers: str
    words: str
    embedding_norm: str
    embedding_dropout: str
    # For src/models, which has no modules to ask: the field of config.json that has each setting,
    # or its value. A window is twice as wide as a query sees on either side. A bias that has no
    # setting is always there.
    config: dict[str, str | float]
    defaults: dict[str, str | float]  # Of the fields that a config.json may leave out.
    aliases: dict[str, str] | None = None  # A field's other name, which wins if it has both.
    stack: str | None = None  # The class that runs the layers, if that is not the model.
    head: str | None = None  # The classifier's child that is handed all the hidden states.
    token_types: str | None = None
    positions: str | None = None
    positions_skip_padding: bool = False  # They count the other tokens, from past the padding's id.
    embedding_projection: str | None = None  # After their norm, if they are narrower.
    relative_bias: str | None = None
    rotary: str | None = None
    final_norm: str | None = None
    pooler: str | None = None


@dataclass(frozen=True)
class Family:
    name: str  # Its package in transformers.models.
    layers: dict[str, tuple[Layout, ...]]  # By class name. The first that fits an instance holds.
    text_encoder: TextEncoder | None

    @property
    def module(self) -> str:
        return f"transformers.models.{self.name}.modeling_{self.name}"


def _patched(base: Any, patch: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(patch, dict)):
        return patch
    merged = base | {name: _patched(base.get(name), value) for name, value in patch.items()}
    return {name: value for name, value in merged.items() if value is not None}


def _resolved(entries: dict[str, Any], name: str) -> dict[str, Any]:
    entry = dict(entries[name])
    return _patched(_resolved(entries, entry.pop("like")), entry) if "like" in entry else entry


def _layouts(entry: dict[str, Any]) -> list[Layout]:
    fields: dict[str, Any] = entry | {
        n: Attention(**entry[n]) for n in entry if n.endswith("attention")
    }
    kinds = fields.pop("feed_forward")
    return [Layout(feed_forward=FeedForward(**kind), **fields) for kind in kinds]


def _read() -> dict[str, Family]:
    data = json.loads((Path(__file__).parents[3] / "families.json").read_text())
    layouts = {name: _layouts(_resolved(data["layouts"], name)) for name in data["layouts"]}
    encoders = {n: e["text_encoder"] for n, e in data["families"].items() if "text_encoder" in e}
    return {
        name: Family(
            name,
            {
                kind: tuple(layout for choice in choices for layout in layouts[choice])
                for kind, choices in entry["layers"].items()
            },
            TextEncoder(**_resolved(encoders, name)) if name in encoders else None,
        )
        for name, entry in data["families"].items()
    }


FAMILIES = _read()

# The classes in transformers.activations that the operators have.
ACTIVATIONS = {
    "GELUActivation": "gelu",
    "NewGELUActivation": "gelu_tanh",
    "GELUTanh": "gelu_tanh",
    "FastGELUActivation": "gelu_tanh",
    "AccurateGELUActivation": "gelu_tanh",
    "QuickGELUActivation": "quick_gelu",
    "SiLUActivation": "silu",
}

_BY_MODULE = {family.module: family for family in FAMILIES.values()}


def family_of(kind: type) -> Family | None:
    """The family that defines this very class."""
    return _BY_MODULE.get(kind.__module__)
