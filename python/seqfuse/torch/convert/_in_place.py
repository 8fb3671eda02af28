"""Converting a model in place: accelerate, freeze and restore.

A module is converted by attaching our methods to the instance. Its type, its config, its
Parameter objects and its state_dict stay as they are.
"""

import warnings
from collections import defaultdict
from typing import Any, TypeVar

from torch import nn

from seqfuse._native import ArgumentError, return_freed_memory
from seqfuse.torch._internals import CAN_FREEZE, allocator_owns, parameters_of
from seqfuse.torch.convert._roles import (
    LAYERS,
    hugging_face,
    module_of,
    packable_weights,
    role_for,
)
from seqfuse.torch.frozen._rounding import EXACT, check_precision, precision_for
from seqfuse.torch.frozen._weight import (
    NO_ORIGINAL,
    can_freeze,
    freeze_weight,
    is_only_rounded,
    repair,
    unfreeze_weight,
)
from seqfuse.torch.guard._attachment import Role, attach, detach, has_foreign_forward
from seqfuse.torch.modules._adapters import factors_in
from seqfuse.torch.modules._sublayers import TRANSFORMER_LAYERS, blocks_of, has_extra_attention

Model = TypeVar("Model")  # A module, or a transformers pipeline.

_STOCK = {layer.ours: layer.code.kind for layer in LAYERS}


def accelerate(model: Model, *, skip_padding: bool = False) -> Model:
    """Makes the model and its submodules compute with seqfuse, in place, and returns it.

    With ``skip_padding``, a Hugging Face encoder computes only its real tokens, and its last hidden
    state is zero at the masked ones.
    """
    _accelerate(module_of(model), skip_padding)
    return model


def _accelerate(model: nn.Module, skip_padding: bool) -> None:
    for parameter in model.parameters():
        repair(parameter)
    theirs, found = hugging_face(), False
    for module in model.modules():
        role = Role.NONE if has_foreign_forward(module) else role_for(module)
        if role is not Role.NONE:
            attach(module, role=role).skips_padding |= skip_padding
        found |= any(packable_weights(module)) or isinstance(module, nn.Linear)
        found |= role not in (Role.NONE, Role.LAYER, Role.RMS_NORM, Role.DROPOUT)
    for module in model.modules():  # The trials run now, so that no call has to wait for one.
        if isinstance(module, TRANSFORMER_LAYERS):
            blocks_of(module)
        elif theirs:
            theirs.examine(module)
    if not found:
        warnings.warn(
            "seqfuse found no linear, recurrent or attention layer to convert. It cannot see into "
            "TorchScript or quantised modules; print seqfuse.torch.report(model) for the rest.",
            stacklevel=3,
        )


def freeze(
    model: Model,
    *,
    precision: str | None = None,
    skip_padding: bool = False,
    keep_original: bool = True,
) -> Model:
    """Accelerates the model, puts it in eval mode and packs its weights, in place. Returns it.

    With ``precision="int8"``, ``"int4"`` or ``"bfloat16"``, the products round their operands to
    that. Inputs and results keep their dtypes, and the Parameters keep their values. With
    ``keep_original=False`` they keep only the rounded ones, and the model cannot be saved.
    """
    root, precision = module_of(model), EXACT if precision is None else precision
    check_precision(precision)
    modules, theirs, rounds = list(root.modules()), hugging_face(), precision != EXACT
    if rounds and not CAN_FREEZE:
        raise NotImplementedError(f"freeze: this release of PyTorch lacks what {precision} needs")
    if any(is_only_rounded(p) for p in root.parameters()):
        raise RuntimeError(f"freeze: {NO_ORIGINAL}")
    for weight, _ in (found for module in modules for found in packable_weights(module, rounds)):
        if weight is not None and precision_for(weight.dtype, precision) != precision:
            raise ArgumentError(
                f"freeze: a float64 weight is always exact; for {precision}, call .float() first"
            )
    root.eval()
    _accelerate(root, skip_padding)
    weights = _weights_to_freeze(modules, rounds)
    drops = rounds and not keep_original
    heads, input_sizes = _for_int4(modules) if precision == "int4" else (set(), {})
    # The methods come first, so that the model is right wherever this is interrupted.
    for module in modules:
        if any(id(p) in weights for p in module.parameters()):
            attach(module, frozen=True)
            if drops:
                module.register_state_dict_pre_hook(_refuse_to_save)
            if theirs and theirs.is_base_model(module) and not has_foreign_forward(module):
                attach(module, role=Role.TRANSFORMERS_MODEL)
    for weight, fold, is_tied in weights.values():
        own = "int8" if precision == "int4" and (is_tied or id(weight) in heads) else precision
        sizes = input_sizes.get(id(weight), ())
        freeze_weight(weight, fold, is_tied, own, sizes, drops_original=drops)
    if drops:
        _let_go_of_the_originals(root)
    for module in modules if theirs else ():
        theirs.examine(module)
    return model


def _for_int4(modules: list[nn.Module]) -> tuple[set[int], dict[int, tuple[float, ...]]]:
    """By the weights' ids: those that keep 8 bits, and how large the others' inputs are."""
    heads, input_sizes, theirs = set[int](), dict[int, tuple[float, ...]](), hugging_face()
    for module in modules if theirs else ():
        heads |= set(map(id, theirs.outside_layers(module)))
        input_sizes |= theirs.probe(module)
    return heads, input_sizes


def _refuse_to_save(*_: Any) -> None:
    raise RuntimeError(f"state_dict: {NO_ORIGINAL}")


def _let_go_of_the_originals(model: nn.Module) -> None:
    """The other parameters may keep a whole checkpoint mapped, and malloc keeps what is freed."""
    for weight in model.parameters():
        if type(weight) is nn.Parameter and weight.is_cpu and not allocator_owns(weight.data):
            weight.data = weight.data.clone()
    return_freed_memory()


def _weights_to_freeze(modules: list[nn.Module], rounds: bool) -> dict[int, tuple[Any, int, bool]]:
    """By id: each weight, how it folds into a matrix, and whether it is tied to a table."""
    uses: dict[int, set[int | None]] = defaultdict(set)
    plain = {factor for module in modules for factor in factors_in(module)}
    if theirs := hugging_face():
        plain |= {router for module in modules for router in theirs.routers_in(module)}
    for module in modules:
        packable = () if module in plain else packable_weights(module, rounds)
        folds = {id(weight): fold for weight, fold in packable}
        for weight in parameters_of(module).values():
            uses[id(weight)].add(folds.get(id(weight)))
    return {
        id(weight): (weight, next(fold for fold in use if fold is not None), None in use)
        for module in modules
        for weight in parameters_of(module).values()
        if len((use := uses[id(weight)]) - {None}) == 1 and can_freeze(weight)
    }


def restore(model: Model) -> Model:
    """Unpacks the weights and returns to stock PyTorch, in place. Returns the model.

    One of seqfuse's own modules becomes its stock twin, unless it uses options that PyTorch lacks.
    """
    root = module_of(model)
    if any(is_only_rounded(p) for p in root.parameters()):
        raise RuntimeError(f"restore: {NO_ORIGINAL}")
    for weight in root.parameters():
        unfreeze_weight(weight)
        repair(weight)
    theirs = hugging_face()
    for module in root.modules():
        if theirs:
            theirs.migrate_config(module)
        if type(module) in _STOCK and not _has_extras(module):
            module.__class__ = _STOCK[type(module)]
        detach(module)
    return model


def _has_extras(module: nn.Module) -> bool:
    if isinstance(module, TRANSFORMER_LAYERS):
        return has_extra_attention(module)
    return hasattr(module, "_has_extras") and module._has_extras()  # type: ignore[operator]
