"""Hugging Face models. This package is imported only once transformers has been."""

from functools import wraps
from typing import Any

import torch
from torch import nn

from seqfuse.torch._bytecode import names_used
from seqfuse.torch._transformers import REGISTRY, implementation_of, is_recognised
from seqfuse.torch.convert._forward import forward_through
from seqfuse.torch.convert.hugging_face import (
    _decoder,
    _experts,
    _generate,
    _layer,
    _loop,
    _loss,
    _mixers,
    _model,
    _padding,
)
from seqfuse.torch.convert.hugging_face._attention import is_wrapped, wrap_sdpa
from seqfuse.torch.convert.hugging_face._experts import routers_in, stacked_weights
from seqfuse.torch.convert.hugging_face._families import HEADS, family_of
from seqfuse.torch.convert.hugging_face._int4 import outside_layers, probe
from seqfuse.torch.convert.hugging_face._parts import learn_code
from seqfuse.torch.guard._attachment import Method, Role, on_owner, role_of
from seqfuse.torch.stored._format1_transformers import migrate_config

__all__ = [
    "examine",
    "is_base_model",
    "is_mlp",
    "methods_for",
    "migrate_config",
    "outside_layers",
    "probe",
    "role_for",
    "routers_in",
    "stacked_weights",
    "why_stock",
]


def _generator_forward(model: Any, family: Any, /, *arguments: Any, **keywords: Any) -> Any:
    ours = _decoder.forward if keywords.get("labels") is None else _loss.forward
    return ours(model, family, *arguments, **keywords)


_FORWARDS: dict[Role, Method] = {
    Role.TRANSFORMERS_LAYER: _layer.forward,
    Role.TRANSFORMERS_STACK: _loop.forward,
    Role.TRANSFORMERS_MODEL: _model.forward,
    Role.TRANSFORMERS_GENERATOR: _generator_forward,
    Role.TRANSFORMERS_HEAD: _loss.forward,
    Role.TRANSFORMERS_MIXER: _mixers.forward,
    Role.POOLING: _padding.classifier_forward,
}


def role_for(module: nn.Module) -> Role:
    kind: type = type(module)
    family = family_of(kind)
    if _experts.has_interface(module):
        return Role.TRANSFORMERS_EXPERTS
    if family and is_recognised():
        if kind.__name__ in family.mixers:
            return Role.TRANSFORMERS_MIXER
        if kind.__name__ in family.layers:
            return Role.TRANSFORMERS_LAYER
        if _loop.list_of_layers(module, family):
            return Role.TRANSFORMERS_STACK
        if kind.__name__ in HEADS:
            return Role.TRANSFORMERS_GENERATOR
        if _loss.predicts_tokens(kind):
            return Role.TRANSFORMERS_HEAD
    if _padding.pools(kind) and is_recognised():
        return Role.POOLING
    return Role.TRANSFORMERS_ATTENTION if REGISTRY in names_used(kind) else Role.NONE


def is_base_model(module: nn.Module) -> bool:
    family = family_of(type(module))
    encoder = family.text_encoder if family else None
    return encoder is not None and type(module).__name__ == encoder.model and is_recognised()


def is_mlp(module: nn.Module) -> bool:
    """Of a module with the role of a mixer."""
    family = family_of(type(module))
    return family is not None and _mixers.is_mlp(module, family)


def methods_for(role: Role, kind: Any) -> dict[str, Method]:
    if role is Role.TRANSFORMERS_ATTENTION:
        wrap_sdpa()
        return {}
    if role is Role.TRANSFORMERS_EXPERTS:
        _experts.learn_code(kind)
        return {"forward": forward_through(_experts.forward, like=kind.forward)}
    family, ours = family_of(kind), _FORWARDS[role]
    if not is_recognised():
        return {}
    if family is None:
        return _padding.sentence_methods(kind) if role is Role.POOLING else {}
    learn_code(family)

    def forward(self: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        return ours(self, family, *arguments, **keywords)

    def generate(self: nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
        return _generate.generate(self, family, *arguments, **keywords)

    methods = {"forward": forward_through(forward, like=kind.forward)}
    if role is Role.TRANSFORMERS_GENERATOR:
        methods["generate"] = on_owner(wraps(kind.generate)(generate))
    return methods


def why_stock(module: nn.Module) -> str:
    family = family_of(type(module))
    if family and role_of(module) is Role.TRANSFORMERS_LAYER:
        parts = _layer.parts_of(module, family)
        if isinstance(parts, str):
            return parts
        is_half = any(weight.dtype == torch.float16 for weight in module.parameters())
        return "it clamps float16 values" if is_half and parts.layout.clamps_float16 else ""
    if family and role_of(module) is Role.TRANSFORMERS_MIXER:
        return found if isinstance(found := _mixers.parts_of(module, family), str) else ""
    if role_of(module) is Role.TRANSFORMERS_EXPERTS:
        return _experts.why_stock(module)
    name = implementation_of(getattr(module, "config", None))
    if name not in (None, "sdpa"):
        return f"its attention implementation is {name}"
    return "" if is_wrapped() else "another attention function is registered as sdpa"


def examine(module: nn.Module) -> None:
    migrate_config(module)
    if role_of(module) is Role.TRANSFORMERS_ATTENTION:
        wrap_sdpa()  # Again, if another function has been registered since.
    family = family_of(type(module))
    if family and role_of(module) is Role.TRANSFORMERS_LAYER:
        _layer.parts_of(module, family)
    elif family and role_of(module) is Role.TRANSFORMERS_MIXER:
        _mixers.parts_of(module, family)
    elif family and role_of(module) is Role.TRANSFORMERS_STACK:
        _loop.layers_of(module, family)
    elif family and role_of(module) is Role.TRANSFORMERS_MODEL:
        _model.whole_of(module, family)
    elif family and role_of(module) is Role.TRANSFORMERS_GENERATOR:
        _decoder.decoder_of(module, family)
