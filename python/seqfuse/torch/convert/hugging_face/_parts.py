"""Whether a layer is still its family's, and the parameters and settings that it has now."""

import inspect
import sys
from collections.abc import Iterator
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

from torch import nn

from seqfuse.torch._internals import children_of, weight_of
from seqfuse.torch._transformers import (
    REGISTRY,
    AttentionInterface,
    Conv1D,
    activations,
    hub_functions_of,
    implementation_of,
    sdpa_attention,
    tables_of,
)
from seqfuse.torch.convert.hugging_face._attention import unwrapped
from seqfuse.torch.convert.hugging_face._families import (
    ACTIVATIONS,
    BlockLayout,
    Family,
    Layout,
    TextEncoder,
)
from seqfuse.torch.dispatch._operators import Options, Tensors
from seqfuse.torch.dispatch._routing import ORDINARY_OR_NONE
from seqfuse.torch.frozen._weight import transpose_of
from seqfuse.torch.guard._known_code import KnownCode, library_code
from seqfuse.torch.modules._adapters import Adapters, base_of, why_not_plain
from seqfuse.torch.modules._blocks import (
    CODE,
    DROPOUTS,
    EMBEDDINGS,
    LINEARS,
    NORMS,
    Examiner,
    rate_of,
)
from seqfuse.torch.modules._products import conv1d_code

Parameter = tuple[str, nn.Module, str]  # An operator's slot, and the owner and name of its tensor.

_ATTENTION_CODE = KnownCode(
    AttentionInterface,
    (),
    [
        (sdpa_attention, "sdpa_attention_forward"),
        *(
            (nn.functional, name)
            for name in ("scaled_dot_product_attention", "softmax", "gelu", "silu", "dropout")
        ),
    ],
)
# The operators' own defaults would drop values where a layout has no dropout.
_ATTENTION: Options = {"dropout": 0.0, "output_dropout": 0.0}
_FEED_FORWARD: Options = {"act_dropout_rate": 0.0, "dropout_rate": 0.0}
_POSITIONAL_NAMES: dict[type, tuple[str, ...]] = {}


def learn_activations() -> None:
    for kind in filter(None, (getattr(activations, name, None) for name in ACTIVATIONS)):
        if kind not in CODE:
            CODE[kind] = library_code(kind)


def learn_code(family: Family) -> None:
    """Notes the methods and functions that the forward of each of the family's classes names."""
    classes = [k for k in vars(sys.modules[family.module]).values() if isinstance(k, type)]
    classes = [k for k in classes if k.__module__ == family.module and issubclass(k, nn.Module)]
    learn_activations()
    for kind in (kind for kind in classes if kind not in CODE):
        CODE[kind] = library_code(kind)
        if kind.__name__ in family.layers:
            _positional_names(kind)
    if code := conv1d_code(Conv1D):
        CODE[Conv1D] = code


def _positional_names(kind: type) -> tuple[str, ...]:
    """Of the shipped forward, once that has been seen."""
    if kind not in _POSITIONAL_NAMES and (forward := CODE[kind].methods["forward"]):
        parameters = inspect.signature(forward).parameters.values()
        names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        _POSITIONAL_NAMES[kind] = tuple(names[1:])
    return _POSITIONAL_NAMES.get(kind, ())


def kinds_of(module: Any, family: Family) -> tuple[type, ...]:
    """For ``why_not_plain``: the module's own type, if that is one of the family's."""
    kind = type(module)
    return (kind,) if kind.__module__ == family.module and kind in CODE else ()


def at(module: Any, path: str) -> Any:
    """The submodule or the attribute at a dotted path, or None."""
    for name in path.split(".") if path else ():
        is_child = isinstance(module, nn.Module) and name in children_of(module)
        module = children_of(module)[name] if is_child else getattr(module, name, None)
    return module


def has_plain_modules(model: Any, family: Family, encoder: TextEncoder, examiner: Examiner) -> bool:
    """Of those outside the layers."""
    has_types = encoder.token_types and at(model, encoder.token_types) is not None
    tables = (encoder.words, encoder.token_types if has_types else None, encoder.positions)
    expected: dict[str | None, tuple[type, ...]] = {
        **dict.fromkeys((*tables, encoder.relative_bias), EMBEDDINGS),
        **dict.fromkeys((encoder.embedding_norm, encoder.final_norm), NORMS),
        encoder.embedding_dropout: DROPOUTS,
        encoder.layers: (nn.ModuleList,),
    }
    if encoder.embedding_projection and at(model, encoder.embedding_projection) is not None:
        expected[encoder.embedding_projection] = LINEARS
    if encoder.pooler and at(model, encoder.pooler) is not None:
        expected |= {f"{encoder.pooler}.dense": LINEARS, f"{encoder.pooler}.activation": (nn.Tanh,)}
    modules = dict(model.named_modules(remove_duplicate=False))
    for path in {*modules, *filter(None, expected)}:
        if path and not path.startswith(encoder.layers + "."):
            module = modules.get(path)
            if examiner.why_not_plain("", module, expected.get(path) or kinds_of(module, family)):
                return False
    return all(
        modules[path].max_norm is None and getattr(modules[path], "ring_id", -1) == -1
        for path in filter(None, tables)
    )


class Block(NamedTuple):
    """One operator of a layer. It reads its parameters at each call, since they may be replaced."""

    core: Any
    parameters: tuple[Parameter, ...]
    transposed: tuple[str, ...]  # The slots whose weights are [in, out].
    options: Options
    drops: bool
    adapters: Adapters

    def tensors(self) -> Tensors | None:
        """None if one is of a subclass, whose own module knows best what to do with it."""
        tensors = {slot: weight_of(owner, name) for slot, owner, name in self.parameters}
        tensors |= self.adapters.tensors()
        if not ORDINARY_OR_NONE.issuperset(map(type, tensors.values())):
            return None
        for slot in self.transposed:
            tensors[slot] = transpose_of(tensors[slot])
        return tensors


class Parts(NamedTuple):
    """The layer keeps this, so nothing in it may hold the layer."""

    attention_type: str | None  # Where a family has layers with and without a window.
    layout: Layout
    attention: Block
    cross_attention: Block | None
    feed_forward: Block
    config: Any
    is_eager: bool
    is_causal: bool
    positional_names: tuple[str, ...]
    cache_name: str


def find_parts(layer: Any, family: Family, examiner: Examiner) -> Parts | str:
    """The parts, or why the layer is not the known one."""
    kind = type(layer)
    if kind is not getattr(sys.modules[family.module], kind.__name__, None) or kind not in CODE:
        return "it has been replaced"
    if why := examiner.why_changed(layer, CODE[kind]):
        return why
    choices = family.layers[kind.__name__]
    layout = next((c for c in choices if _has_linears(layer, c.feed_forward)), choices[0])
    for path, kinds, may_be_own in sorted(_expected_children(layer, layout), key=_path_of):
        child = at(layer, path)
        kinds += kinds_of(child, family) if may_be_own else ()
        if why := why_not_plain(examiner, path, child, kinds):
            return why
    attentions = [layout.attention, *filter(None, [layout.cross_attention])]
    cores = [at(layer, attention.core) for attention in attentions]
    for core in cores:
        if why := _why_foreign_attention(core, family, layout, examiner):
            return why
    causal = [getattr(core, "is_causal", not layout.always_eager) for core in cores]
    if any(getattr(core, "has_relative_attention_bias", False) for core in cores[1:]):
        return "its cross attention has a position bias"
    is_decoder = getattr(layer, "is_decoder", layout.is_decoder)
    if is_decoder != layout.is_decoder or any(causal[layout.is_decoder :]):
        return "it is not the encoder's or decoder's layer that seqfuse knows"
    drop_path = at(layer, layout.drop_path) if layout.drop_path else None
    if getattr(drop_path, "drop_prob", 0) and drop_path.training:  # type: ignore[union-attr]
        return "it drops paths"
    activation = activation_name(at(layer, layout.feed_forward.activation), examiner)
    if activation is None:
        return "the activation is not one that seqfuse has"
    try:
        return assemble(layer, layout, activation)
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        return f"its settings are not the known ones: {error}"


def _has_linears(layer: Any, block: BlockLayout) -> bool:
    return all(at(layer, path) is not None for kind, path, *_ in block.parts if kind == "linear")


def _path_of(expected: tuple[str, tuple[type, ...], bool]) -> str:
    return expected[0]


def _expected_children(layer: Any, layout: Layout) -> Iterator[tuple[str, tuple[type, ...], bool]]:
    """Each submodule's path, its possible types, and whether it may have one of the family's."""
    leaves: dict[str, tuple[tuple[type, ...], bool]] = {}
    paths = []
    for block in (
        layout.attention,
        layout.cross_attention or layout.attention,
        layout.feed_forward,
    ):
        paths += [block.core, block.head_dim, block.activation]
        paths += [*block.settings.values(), *block.rates.values()]
        for kind, path, *_ in block.parts:
            paths.append(path)
            if kind == "linear":
                leaves[path] = (*LINEARS, Conv1D), False
            elif kind == "norm":
                leaves[path] = (*NORMS, nn.Identity), block.options["norm"] == "rms"
        for path in block.rates.values():
            if isinstance(at(layer, path), nn.Module):
                leaves[path] = (*DROPOUTS, nn.Identity), False
    if layout.drop_path:
        leaves[layout.drop_path] = (nn.Identity,), True
    for path in paths:
        if path.endswith(".p"):
            leaves[path.removesuffix(".p")] = DROPOUTS, False
        while path := path.rpartition(".")[0]:
            leaves.setdefault(path, ((nn.ModuleList,), True))
    for path, (kinds, may_be_own) in leaves.items():
        yield path, kinds, may_be_own


def _why_foreign_attention(core: Any, family: Family, layout: Layout, examiner: Examiner) -> str:
    if not layout.always_eager:
        source = sys.modules[family.module]
        registry, config = getattr(source, REGISTRY, None), getattr(core, "config", None)
        name = implementation_of(config)
        if registry is None or name not in ("sdpa", "eager"):
            return f"its attention implementation is {name}"
        examiner.watch([(source, REGISTRY, registry)], lambda: [vars(config), *tables_of(registry)])
        if unwrapped(registry.get(name)) is not (
            sdpa_attention.sdpa_attention_forward if name == "sdpa" else None
        ):
            return f"another attention function is registered as {name}"
    return why_from_hub(core, examiner) or examiner.why_changed(core, _ATTENTION_CODE)


def why_from_hub(module: Any, examiner: Examiner) -> str:
    hub_functions = hub_functions_of(module)
    examiner.watch([], lambda: [hub_functions, *(f.__dict__ for f in hub_functions.values())])
    for name, function in hub_functions.items():
        if "forward" in vars(function):
            return f"{name} has been replaced"
    return ""


def activation_name(activation: Any, examiner: Examiner) -> str | None:
    kind = type(activation)
    if kind.__module__ != activations.__name__ or kind not in CODE:
        return examiner.activation_name(activation)
    if examiner.why_not_plain("", activation, (kind,)):
        return None
    # The GELUs keep the function that they call in an attribute.
    function = getattr(activation, "act", nn.functional.gelu)
    is_stock = (function.func if isinstance(function, partial) else function) is nn.functional.gelu
    is_own = isinstance(function, MethodType) and function.__func__.__module__ == kind.__module__
    return ACTIVATIONS[kind.__name__] if is_stock or is_own else None


def assemble(layer: Any, layout: Layout, activation: str) -> Parts:
    """For a layer whose code and children are the known ones."""
    attention = _attention(layer, layout.attention)
    config, names = getattr(attention.core, "config", None), _positional_names(type(layer))
    if layout.is_partly_rotary:
        share = attention.core.config.rope_parameters.get("partial_rotary_factor", 1)
        attention.options["rotary_dim"] = (int(attention.options["head_dim"] * share) + 1) // 2 * 2
    return Parts(
        getattr(layer, "attention_type", None),
        layout,
        attention,
        _attention(layer, layout.cross_attention) if layout.cross_attention else None,
        _block(layer, layout.feed_forward, _FEED_FORWARD | {"activation": activation}),
        config,
        layout.always_eager or implementation_of(config) == "eager",
        layout.is_decoder and attention.core.is_causal,
        names,
        "past_key_values" if "past_key_values" in names else "cache",
    )


def norm_of(norm: Any, prefix: str = "norm") -> tuple[list[Parameter], Options]:
    """One of PyTorch's norms, a family's RMS norm, or an identity."""
    if isinstance(norm, nn.Identity):
        return [], {"norm": "none"}
    parameters = [(prefix + "_scale", norm, "weight")]
    if isinstance(norm, nn.LayerNorm):
        parameters.append((prefix + "_shift", norm, "bias"))
    epsilon = norm.eps if hasattr(norm, "eps") else norm.variance_epsilon
    if epsilon is None:
        raise ValueError("a norm has no epsilon of its own")
    return parameters, {"norm": "layer" if len(parameters) == 2 else "rms", "epsilon": epsilon}


def _rate(layer: Any, path: str, core: str) -> float:
    """A bare rate applies while the layer trains, or the core if that holds it."""
    dropout = at(layer, path)
    if isinstance(dropout, nn.Module):
        return 0.0 if isinstance(dropout, nn.Identity) else rate_of(dropout)
    return (
        float(dropout) if at(layer, core if path.startswith(core + ".") else "").training else 0.0
    )


def _block(layer: Any, layout: BlockLayout, options: Options) -> Block:
    rates = {name: _rate(layer, path, layout.core) for name, path in layout.rates.items()}
    adapters = Adapters.of(
        {slot: at(layer, path) for kind, path, slot, _ in layout.parts if kind == "linear"}
    )
    drops = any(rate > 0 for rate in (*rates.values(), adapters.rate))
    options = layout.options | options | rates | adapters.options | {"training": drops}
    options |= {name: float(at(layer, path)) for name, path in layout.settings.items()}
    parameters: list[Parameter] = []
    transposed, inner_norms = [], []
    for kind, path, slot, second_slot in layout.parts:
        if kind == "tensor":
            owner, _, name = path.rpartition(".")
            parameters.append((slot, at(layer, owner), name))
        elif kind == "linear":
            linear = base_of(at(layer, path))
            parameters += [(slot, linear, "weight"), (second_slot, linear, "bias")]
            transposed += [slot] if type(linear) is Conv1D else []
        else:
            own, norm = norm_of(at(layer, path), slot.removesuffix("_scale"))
            parameters += own
            if slot == "norm_scale":
                options |= norm
            elif own:
                inner_norms.append((path, norm))
    for path, norm in inner_norms:
        if norm != {"norm": "rms", "epsilon": options.get("epsilon")}:
            raise ValueError(f"{path} is not an RMS norm with the block's epsilon")
    core = at(layer, layout.core) if layout.core else None
    return Block(core, tuple(parameters), tuple(transposed), options, drops, adapters)


def _attention(layer: Any, layout: BlockLayout) -> Block:
    """Stock code, too, counts the heads from the weights as they now are."""
    head_dim = at(layer, layout.head_dim)
    block = _block(layer, layout, _ATTENTION | {"head_dim": head_dim, "scale": head_dim**-0.5})
    shapes = {
        slot: tuple(weight_of(owner).shape)[:: -1 if slot in block.transposed else 1]
        for slot, owner, _ in block.parameters
        if slot.endswith("_weight")
    }
    d_model, width = shapes["output_weight"]
    keys = (
        shapes["key_weight"][0]
        if "key_weight" in shapes
        else (shapes["qkv_weight"][0] - width) // 2
    )
    block.options.update(d_model=d_model, n_heads=width // head_dim, n_key_heads=keys // head_dim)
    return block
