"""The families whose layers we fuse: the library's facts about them, with quirks.json.

The native reader merges the two, and says which module fills which slot. docs/families.md says
what each field means. A path is dotted, and goes from the layer, or from a base model.
"""

from dataclasses import dataclass, field, fields
from itertools import product
from pathlib import Path
from typing import Any

from seqfuse._native import facts_of, read_families


@dataclass(frozen=True, eq=False)
class BlockLayout:
    parts: tuple[
        tuple[str, str, str, str], ...
    ]  # Kind, path, and the slots of a weight and a bias.
    options: dict[str, Any]
    settings: dict[str, str] = field(default_factory=dict)  # The path of each live option,
    rates: dict[str, str] = field(default_factory=dict)  # and of each dropout, or of its rate.
    core: str = ""
    head_dim: str = ""
    activation: str = ""


@dataclass(frozen=True, eq=False)
class Layout:
    attention: BlockLayout
    feed_forward: BlockLayout
    cross_attention: BlockLayout | None = None
    positions: str | None = None
    is_decoder: bool = False
    drop_path: str | None = None
    always_eager: bool = False
    takes_is_causal: bool = False
    clamps_float16: bool = False
    is_partly_rotary: bool = False
    returns: str = "states"


@dataclass(frozen=True, eq=False)
class TextEncoder:
    model: str
    classifier: str
    returns: str
    layers: str
    words: str
    embedding_norm: str
    embedding_dropout: str
    stack: str | None = None
    head: str | None = None
    classifier_pooling: str | None = None
    token_types: str | None = None
    positions: str | None = None
    embedding_projection: str | None = None
    relative_bias: str | None = None
    rotary: str | None = None
    final_norm: str | None = None
    pooler: str | None = None

    @property
    def loop(self) -> str:
        """The path of the module that we take to loop over the layers."""
        return self.layers.rpartition(".")[0] if self.stack else ""


@dataclass(frozen=True, eq=False)
class Head:
    """What lies around the layers of a model that generates."""

    decoder: str
    words: str
    output: str
    returns: str = "CausalLMOutputWithPast"
    words_scale: str | None = None
    positions: str | None = None
    embedding_norm: str | None = None
    rotary: str | None = None
    rotary_by_type: bool = False
    sliding: str | None = None
    masks_memory: bool = True
    final_norm: str | None = None
    scaled_if: str | None = None
    logits_bias: str | None = None
    unless: tuple[str, ...] = ()

    @property
    def projection(self) -> str:
        return self.output.removeprefix("/")


@dataclass(frozen=True, eq=False)
class Family:
    name: str  # Its package in transformers.models.
    layers: dict[str, tuple[Layout, ...]]  # By class name. The first that fits an instance holds.
    text_encoder: TextEncoder | None
    mixers: dict[str, str] = field(default_factory=dict)  # By class name, each one's form.

    @property
    def module(self) -> str:
        return f"transformers.models.{self.name}.modeling_{self.name}"


def _made(kind: Any, entry: dict[str, Any]) -> Any:
    return kind(**{f.name: entry[f.name] for f in fields(kind) if f.name in entry})


def _layouts(entry: dict[str, Any]) -> list[Layout]:
    """One for each way to choose among its blocks' forms."""
    blocks = entry["blocks"]
    forms = product(*([_made(BlockLayout, form) for form in each] for each in blocks.values()))
    return [_made(Layout, entry | dict(zip(blocks, chosen, strict=True))) for chosen in forms]


def families_in(data: dict[str, Any]) -> dict[str, Family]:
    layouts = {name: _layouts(entry) for name, entry in data["layouts"].items()}
    encoders = {name: _made(TextEncoder, entry) for name, entry in data["models"].items()}
    return {
        name: Family(
            name,
            {kind: tuple(x for n in names for x in layouts[n]) for kind, names in layers.items()},
            encoders.get(name),
        )
        for name, layers in data["layers"].items()
    }


def _generator(name: str) -> dict[str, Any]:
    entry = _DATA["generators"][name]
    if "like" in entry:
        return _generator(entry["like"]) | entry
    return facts_of(entry["facts"]) | entry if "facts" in entry else entry


_DATA = read_families(Path(__file__).with_name("quirks.json").read_text())
FAMILIES = families_in(_DATA)
HEADS: dict[str, Head] = {name: _made(Head, _generator(name)) for name in _DATA["generators"]}
ACTIVATIONS: dict[str, str] = _DATA["activation_classes"]  # Of transformers.activations.
HYBRIDS = {name: Family(name, {}, None, forms) for name, forms in _DATA["mixers"].items()}
BY_MODULE = {family.module: family for family in (FAMILIES | HYBRIDS).values()}


def family_of(kind: type) -> Family | None:
    """The family that defines this very class."""
    return BY_MODULE.get(kind.__module__)
