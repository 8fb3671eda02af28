"""All that seqfuse takes from transformers, and from its private names and inner workings.

A release that lacks a name loses only what needs it. tests/python/test_internals.py tries that,
and fails if another file uses a private one.
"""

import sys
from collections.abc import Callable, Iterable
from inspect import signature
from types import SimpleNamespace
from typing import Any

import torch
import transformers

from seqfuse.torch._internals import find


class _Missing:
    """Stands for a class or a module that is not there. Nothing is of this type."""


def _public(name: str) -> Any:
    return find(f"transformers{name}", _Missing)


AttentionInterface = _public(":AttentionInterface")
AttentionMaskInterface = _public(":AttentionMaskInterface")
Conv1D = _public(".pytorch_utils:Conv1D")
Cache = _public(".cache_utils:Cache")
DynamicCache = _public(".cache_utils:DynamicCache")
DynamicLayer = _public(".cache_utils:DynamicLayer")
DynamicSlidingWindowLayer = _public(".cache_utils:DynamicSlidingWindowLayer")
EncoderDecoderCache = _public(".cache_utils:EncoderDecoderCache")
LinearAttentionLayer = _public(".cache_utils:LinearAttentionLayer")
PreTrainedModel = _public(":PreTrainedModel")
StaticCache = _public(".cache_utils:StaticCache")
StaticLayer = _public(".cache_utils:StaticLayer")
StaticSlidingWindowLayer = _public(".cache_utils:StaticSlidingWindowLayer")
activations = _public(".activations:")
loss_utils = _public(".loss.loss_utils:")
masking_utils = _public(".masking_utils:")
modeling_outputs = _public(".modeling_outputs:")
moe = _public(".integrations.moe:")
sdpa_attention = _public(".integrations.sdpa_attention:")
_Config = _public(":PreTrainedConfig")
_CheckpointingLayer = _public(".modeling_layers:GradientCheckpointingLayer")

HAS_REGISTRY = _Missing not in (AttentionInterface, AttentionMaskInterface)
# A model's Python module has these: the registered attention functions, and its own plain one.
REGISTRY, EAGER = "ALL_ATTENTION_FUNCTIONS", "eager_attention_forward"
LOSS_FUNCTION = "_loss_function"  # A model that has this attribute computes its loss with it.
_CAPTURING = "transformers.utils.output_capturing"

# In earlier releases, a cache is cropped to a length.
CROP_REMOVES = (
    hasattr(DynamicLayer, "crop") and "tokens_to_remove" in signature(DynamicLayer.crop).parameters
)
# Methods that generate() is made of.
GENERATION = SimpleNamespace(
    encode="_prepare_text_encoder_decoder_kwargs_for_generation",
    sample="_sample",
    beams="_beam_search",
    top_k="_get_top_k_continuations",
    may_improve="_check_early_stop_heuristic",
    reorder="_reorder_cache",  # Only if the model has its own.
)


def is_recognised() -> bool:
    """Whether its blocks can be fused."""
    return (
        transformers.__version__.partition(".")[0] == "5"
        and HAS_REGISTRY
        and _Missing not in (_CheckpointingLayer, sdpa_attention)
        and hasattr(_Config, "_attn_implementation")
        and hasattr(AttentionInterface, "_global_mapping")
        and hasattr(AttentionInterface(), "_local_mapping")
    )


def implementation_of(config: Any) -> str | None:
    return getattr(config, "_attn_implementation", None)


def set_implementation(config: Any, name: str) -> None:
    """Of this config alone, and not of those inside it."""
    config._attn_implementation_internal = name


def experts_implementation_of(experts: Any) -> str | None:
    return getattr(experts.config, "_experts_implementation", None)


def gate_of(experts: Any) -> Callable[[torch.Tensor], torch.Tensor] | None:
    """What takes their first product to their second, unless it is activation(gate) * up."""
    is_usual = type(experts)._apply_gate is getattr(moe, "_default_apply_gate", None)
    return None if is_usual and "_apply_gate" not in experts.__dict__ else experts._apply_gate


def output_norm_of(experts: Any) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None:
    has_one = getattr(experts, "has_post_expert_norm", False)
    return experts._apply_post_expert_norm if has_one else None


def tables_of(registry: Any) -> list[dict[str, Any]]:
    return [registry._global_mapping, registry._local_mapping]


def hub_functions_of(core: Any) -> dict[str, Any]:
    """Modules that stand for the functions it calls. A kernel from the hub replaces a forward."""
    return getattr(core, "_kernel_funcs", {})


def checkpointer_of(layer: Any, is_called: bool = True) -> Callable[..., Any] | None:
    """The function through which the layer's stock forward would run itself now, if any.

    Early releases of transformers 5 do that in ``__call__``, around whatever the forward is.
    """
    trains = layer.training and torch.is_grad_enabled()
    if not (trains and getattr(layer, "gradient_checkpointing", False)):
        return None
    is_around = is_called and "__call__" in vars(_CheckpointingLayer)
    return None if is_around else layer._gradient_checkpointing_func


def records_outputs(hook: Any) -> bool:
    """transformers leaves these hooks in place for good. They act only when a call asks."""
    return getattr(hook, "__name__", "") == "output_capturing_hook"


def collected() -> Iterable[str]:
    """The outputs that those hooks record in this call, which a model may not tell its layers."""
    collector = getattr(sys.modules.get(_CAPTURING), "_active_collector", None)
    return (collector and collector.get()) or ()
