"""A known family's layer as an operator for each of its blocks."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from seqfuse._native import ArgumentError
from seqfuse.torch._internals import is_autocast_on, is_tracing
from seqfuse.torch._transformers import checkpointer_of, collected, records_outputs
from seqfuse.torch.convert.hugging_face import _caches, _disentangled
from seqfuse.torch.convert.hugging_face._caches import Entry
from seqfuse.torch.convert.hugging_face._families import Family
from seqfuse.torch.convert.hugging_face._parts import Block, Parts, assemble, find_parts
from seqfuse.torch.dispatch._calls import draw_seed, run_with_products
from seqfuse.torch.dispatch._operators import FEED_FORWARD, MULTI_HEAD_ATTENTION, Options, Tensors
from seqfuse.torch.dispatch._routing import lacks_kernel
from seqfuse.torch.functional._attention import as_bias
from seqfuse.torch.guard._attachment import Role, role_of
from seqfuse.torch.guard._known_code import has_hooks
from seqfuse.torch.modules._blocks import (
    FAILED_TRIAL,
    Examiner,
    examined,
    passes_trial,
    random_values,
)

Inputs = dict[str, Any]  # A call's arguments, by the names of the stock forward.

Attending = Callable[[Parts, Inputs, Tensor], tuple[Tensors, Options]]


class UnknownCall(Exception):
    """A loop over the layers has to start again, with each layer called as stock calls it."""


# Keywords that reach a layer and change nothing in it. With any other, the stock code runs.
_IDLE_KEYWORDS = frozenset(
    {
        *("position_ids", "cache_position", "use_cache", "return_dict"),
        *("output_hidden_states", "num_items_in_batch", "token_type_ids"),
    }
)
_CROSS_BIAS = "encoder_decoder_position_bias"
_COMMON_INPUTS = _IDLE_KEYWORDS | {"hidden_states", "attention_mask"}


def parts_of(layer: nn.Module, family: Family) -> Parts | str:
    """The parts, or why the layer cannot be fused."""
    return examined(layer, lambda _, examiner: examine(layer, family, examiner), records_outputs)


def examine(layer: Any, family: Family, examiner: Examiner) -> Parts | str:
    parts = find_parts(layer, family, examiner)
    if isinstance(parts, str):
        return parts

    def both_ways(twin: Any, generator: torch.Generator) -> Iterator[tuple[Tensor, Tensor]]:
        twins = assemble(twin, parts.layout, parts.feed_forward.options["activation"])
        for ours, stock in _trial_inputs(twin, twins, generator):
            results = _fused(twins, ours), type(twin).forward(twin, **stock)
            if type(results[0]) is not type(results[1]):
                raise TypeError
            yield from zip(*(_tensors_in(result) for result in results), strict=True)
            caches = (inputs.get(twins.cache_name) or () for inputs in (ours, stock))
            yield from zip(*(_tensors_in(tuple(cache)) for cache in caches), strict=True)

    return parts if passes_trial(layer, both_ways) else FAILED_TRIAL


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, tuple):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [] if value is None else [value]


def _trial_inputs(
    layer: Any, parts: Parts, generator: torch.Generator
) -> Iterator[tuple[Inputs, Inputs]]:
    """Ours and stock's, which differ in their caches. The second call continues the first."""
    layout, options = parts.layout, parts.attention.options
    caches = [_caches.empty_cache(parts.cross_attention is not None) for _ in range(2)]
    # Chunking needs a multiple of its size.
    tokens = 3 * max(1, *(getattr(m, "chunk_size_feed_forward", 0) for m in layer.modules()))
    memory = random_values(generator, 2, 4, options["d_model"])

    def values(*shape: int) -> Tensor:
        return random_values(generator, *shape)

    for is_first in (True, False):
        keys = tokens if is_first or not layout.is_decoder else 2 * tokens
        inputs: Inputs = {
            "hidden_states": values(2, tokens, options["d_model"]),
            "attention_mask": None if is_first else values(2, 1, tokens, keys),
        }
        if layout.positions == "rotary":
            angles = values(1, tokens, options.get("rotary_dim") or options["head_dim"])
            inputs["position_embeddings"] = angles.cos(), angles.sin()
        if layout.positions == "relative" and is_first:
            inputs["position_bias"] = values(1, options["n_heads"], tokens, keys)
        if layout.positions == "disentangled":
            inputs |= _disentangled.trial_inputs(
                parts.attention.core, inputs["hidden_states"], generator
            )
        if layout.takes_is_causal:
            inputs["is_causal"] = not parts.is_causal
        if parts.cross_attention:
            inputs["encoder_hidden_states"] = memory
            inputs["encoder_attention_mask"] = None if is_first else values(2, 1, tokens, 4)
        ours, stock = (
            inputs | ({parts.cache_name: cache} if layout.is_decoder else {}) for cache in caches
        )
        yield ours, stock


def asks_for(output: str, config: Any, inputs: Inputs) -> bool:
    asked = inputs.get("output_" + output)
    if asked is None:
        asked = getattr(config, "output_" + output, False)
    return asked not in (False, None) or any(name.endswith(output) for name in collected())


def _takes_input(parts: Parts, name: str) -> bool:
    layout = parts.layout
    if name == "is_causal":
        return layout.takes_is_causal
    if name == "position_embeddings":
        return layout.positions == "rotary"
    if name in _disentangled.INPUTS:
        return layout.positions == "disentangled"
    if name == "position_bias":
        return layout.positions == "relative"
    if name in ("encoder_hidden_states", "encoder_attention_mask"):
        return layout.cross_attention is not None
    if name == _CROSS_BIAS:
        return layout.cross_attention is not None and layout.positions == "relative"
    return name == parts.cache_name and layout.is_decoder


def takes(parts: Parts, inputs: Inputs) -> bool:
    """Whether the fused layer knows what to do with each of these."""
    for name, value in inputs.items():
        if value is None or name in _COMMON_INPUTS or _takes_input(parts, name):
            continue
        if value is not False or (name == "is_causal" and parts.is_causal):
            return False
    return not asks_for("attentions", parts.config, inputs)


def is_known_mask(mask: Any, parts: Parts) -> bool:
    """Eager attention adds a mask to the scores even if it is boolean."""
    if not (isinstance(mask, Tensor) and mask.dim() == 4):
        return mask is None
    return not parts.is_eager if mask.dtype == torch.bool else mask.is_floating_point()


def by_name(parts: Parts, arguments: tuple[Any, ...], keywords: Inputs) -> Inputs:
    """Empty if the stock forward would refuse them."""
    inputs = dict(zip(parts.positional_names, arguments, strict=False)) | keywords
    return inputs if len(inputs) == len(arguments) + len(keywords) else {}


def forward(layer: Any, family: Family, /, *arguments: Any, **keywords: Any) -> Any:
    """It runs the stock code whenever that might do anything else."""
    parts = parts_of(layer, family)
    if not isinstance(parts, str):
        try:
            result = run(parts, by_name(parts, arguments, keywords), checkpointer_of(layer))
        except ArgumentError:  # Stock takes more, such as mixed dtypes, and has its own errors.
            result = None
        if result is not None:
            return result
    return type(layer).forward(layer, *arguments, **keywords)


def run(parts: Parts, inputs: Inputs, checkpoint: Any, instead: Attending | None = None) -> Any:
    """What the stock forward returns, or None if that has to run."""
    if not takes(parts, inputs):
        return None
    if checkpoint is None:
        return _fused(parts, inputs, instead)
    names = [name for name, value in inputs.items() if isinstance(value, Tensor)]
    if inputs.get(parts.cache_name) is not None or _operands(parts, inputs) is None:
        return None
    return checkpoint(
        lambda *tensors: _fused(parts, inputs | dict(zip(names, tensors, strict=True)), instead),
        *[inputs[name] for name in names],
    )


def has_kernels(parts: Parts, inputs: Inputs) -> bool:
    x, memory = inputs.get("hidden_states"), inputs.get("encoder_hidden_states")
    if not isinstance(x, Tensor) or lacks_kernel(x, "multi_head_attention") or x.dim() != 3:
        return False
    if parts.layout.clamps_float16 and x.dtype == torch.float16:
        return False
    if parts.layout.positions == "disentangled":
        return _disentangled.is_known(parts.attention.core, inputs)
    if parts.layout.positions == "rotary":
        angles = inputs.get("position_embeddings")
        if not isinstance(angles, tuple) or angles[0].requires_grad or angles[1].requires_grad:
            return False
    if memory is not None and (
        not is_known_mask(inputs.get("encoder_attention_mask"), parts) or memory.dim() != 3
    ):
        return False
    return is_known_mask(inputs.get("attention_mask"), parts)


def _operands(parts: Parts, inputs: Inputs) -> list[Any] | None:
    """Each block's parameters, or None if the kernels are not for these tensors."""
    if not has_kernels(parts, inputs):
        return None
    blocks = [parts.attention, parts.feed_forward]
    if parts.cross_attention and inputs.get("encoder_hidden_states") is not None:
        blocks.append(parts.cross_attention)
    operands = [block.tensors() for block in blocks]
    return None if any(tensors is None for tensors in operands) else operands


def _fused(parts: Parts, inputs: Inputs, instead: Attending | None = None) -> Any:
    operands = _operands(parts, inputs)
    entries = operands and _entries(parts, inputs, crosses=len(operands) == 3)
    if not (operands and entries):
        return None
    (own, cross), x = entries, inputs["hidden_states"]
    inputs = inputs | biases(parts, inputs, own.length if own else 0)
    tensors, options = attending(parts, inputs, x, instead)
    if parts.layout.positions == "disentangled":
        x = _attend_disentangled(parts.attention, inputs, operands[0], tensors)
    else:
        x = _attend(parts.attention, x, operands[0] | tensors, own, options)
    if parts.cross_attention and len(operands) == 3:
        tensors = cross_masks(inputs, x) | {"key": inputs["encoder_hidden_states"]}
        x = _attend(parts.cross_attention, x, operands[2] | tensors, cross, {})
    tensors, options = (
        _with_data("x", x, parts.feed_forward, operands[1]),
        parts.feed_forward.options,
    )
    weight = tensors["weight1"]
    x = run_with_products(FEED_FORWARD, tensors, options, weight=weight, keeps_residual=True)[0]
    for entry in entries:  # Only now is it certain that the stock code will not run instead.
        if entry:
            entry.commit()
    cross_bias = inputs.get(_CROSS_BIAS) if len(operands) == 3 else None
    return returned(parts, x, inputs.get("position_bias"), cross_bias)


def returned(parts: Parts, x: Any, bias: Any = None, cross_bias: Any = None) -> Any:
    if parts.layout.returns == "biases":
        return x, bias, cross_bias
    if parts.layout.returns == "weights":
        return x, None
    return (x,) if parts.layout.returns == "tuple" else x


def is_causal(parts: Parts, inputs: Inputs) -> bool:
    """Eager attention is causal only by its mask, and sdpa only without one."""
    if parts.is_eager or inputs.get("attention_mask") is not None:
        return False
    asked = inputs.get("is_causal")
    return (
        bool(parts.is_causal if asked is None else asked) and inputs["hidden_states"].shape[1] > 1
    )


def _entries(
    parts: Parts, inputs: Inputs, crosses: bool
) -> tuple[Entry | None, Entry | None] | None:
    """Those of self attention and of cross attention, or None if the cache is left to stock."""
    x, cache = inputs["hidden_states"], inputs.get(parts.cache_name)
    if cache is None:
        return None, None
    if is_tracing() or not x.is_cpu or not x.numel():
        return None
    own = _caches.own_entry(cache, parts.attention.core, parts.cross_attention is not None)
    # After cached keys, sdpa's own causal mask is not the one that ends on the last key.
    # Under autocast, those keys would have to be widened at each step.
    if own is None or (own.length and (is_causal(parts, inputs) or is_autocast_on())):
        return None
    if not (parts.cross_attention and crosses):
        return own, None
    cross = _caches.cross_entry(cache, parts.cross_attention.core)
    return None if cross is None else (own, cross)


def biases(parts: Parts, inputs: Inputs, past: int) -> Inputs:
    """The position biases that T5's layer makes if it is given none."""
    if parts.layout.returns != "biases":
        return {}
    x, memory = inputs["hidden_states"], inputs.get("encoder_hidden_states")
    core, heads, queries = parts.attention.core, parts.attention.options["n_heads"], x.shape[1]
    made = {}
    if inputs.get("position_bias") is None:
        made["position_bias"] = (
            core.compute_bias(queries, past + queries, device=x.device, past_seen_tokens=past)
            if core.has_relative_attention_bias
            else x.new_zeros(1, heads, queries, past + queries)
        )
    if memory is not None and inputs.get(_CROSS_BIAS) is None:
        made[_CROSS_BIAS] = x.new_zeros(1, heads, queries, memory.shape[1])
    return made


def attending(
    parts: Parts, inputs: Inputs, x: Tensor, instead: Attending | None
) -> tuple[Tensors, Options]:
    """The masks, angles and options of self attention over x."""
    if instead:
        return instead(parts, inputs, x)
    if parts.layout.positions == "disentangled":
        return _disentangled.masks(inputs["attention_mask"], x), {}
    tensors = _masks(inputs.get("attention_mask"), inputs.get("position_bias"), x)
    if parts.layout.positions == "rotary":
        tensors["rotary_cos"], tensors["rotary_sin"] = inputs["position_embeddings"]
    return tensors, {"causal": True} if is_causal(parts, inputs) else {}


def cross_masks(inputs: Inputs, x: Tensor) -> Tensors:
    return _masks(inputs.get("encoder_attention_mask"), inputs.get(_CROSS_BIAS), x)


def _with_data(slot: str, x: Tensor, block: Block, tensors: Tensors) -> Tensors:
    """An operator takes its data first."""
    seed = {"seed": draw_seed(x, True, None)} if block.drops else {}
    return {slot: x, **tensors, **seed}


def _attend(
    block: Block, x: Tensor, tensors: Tensors, entry: Entry | None, options: Options
) -> Tensor:
    tensors = _with_data("query", x, block, tensors)
    options = block.options | options if options else block.options
    if entry:
        return entry.attend(tensors, options)
    weight = tensors["output_weight"]
    return run_with_products(
        MULTI_HEAD_ATTENTION, tensors, options, weight=weight, keeps_residual=True
    )[0]


def _attend_disentangled(block: Block, inputs: Inputs, weights: Tensors, masks: Tensors) -> Tensor:
    x, (tables, options) = inputs["hidden_states"], _disentangled.tables(block.core, inputs)
    y = _attend(block, x, weights | masks | tables, None, options)
    # The scores of a query that sees no key are constants in stock, so no gradient passes them.
    # Dropout counts too, since a checkpoint draws its seeds once without gradients and once with.
    if "score_bias" not in masks or not (torch.is_grad_enabled() or block.drops):
        return y
    sees = _disentangled.sees_a_key(inputs["attention_mask"])
    return (
        y if sees.all() else torch.where(sees, y, _attend(block, x, weights, None, {"scale": 0.0}))
    )


def _masks(mask: Tensor | None, bias: Tensor | None, x: Tensor) -> Tensors:
    if mask is None:
        return {} if bias is None else {"score_bias": bias}
    if mask.dtype != torch.bool:
        return {"score_bias": as_bias(mask if bias is None else bias + mask, x)}
    if bias is None:
        return {"keep_pairs": mask}
    # Stock hides by a finite bias here, so a query that sees no key attends to all of them.
    if is_tracing() or not mask.is_cpu or not mask.any(3).all():
        return {"score_bias": torch.where(mask, bias, torch.finfo(bias.dtype).min)}
    return {"keep_pairs": mask, "score_bias": bias}


def plain_parts(layers: Any, family: Family, examiner: Examiner) -> list[Parts]:
    """Each layer's parts, if all will run fused and nothing will look between them.

    Each is examined afresh, so that the examiner knows what to watch.
    """
    found = []
    for layer in layers:
        if role_of(layer) is not Role.TRANSFORMERS_LAYER or has_hooks(layer, records_outputs):
            return []
        if isinstance(parts := examine(layer, family, examiner), str):
            return []
        found.append(parts)
    return found
