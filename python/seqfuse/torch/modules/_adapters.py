"""PEFT's LoRA layers, as the adapters of an operator's weights."""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from seqfuse.torch._internals import weight_of
from seqfuse.torch.dispatch._operators import Options, Tensors
from seqfuse.torch.guard._known_code import KnownCode
from seqfuse.torch.modules._blocks import CODE, DROPOUTS, LINEARS, Examiner, rate_of


def is_lora(module: Any) -> bool:
    """Exactly that class. A subclass, or another kind of adapter, may compute anything."""
    return type(module) is getattr(sys.modules.get("peft.tuners.lora.layer"), "Linear", None)


def base_of(linear: Any) -> Any:
    return linear.base_layer if is_lora(linear) else linear


def _in_use(linear: Any) -> list[str]:
    if not is_lora(linear) or linear.disable_adapters or linear.merged:
        return []
    return [name for name in linear.active_adapters if name in linear.lora_A]


def why_not_plain(examiner: Examiner, path: str, child: Any, kinds: tuple[type, ...]) -> str:
    """As the examiner's own, but a linear layer may have LoRA around it."""
    if nn.Linear not in kinds or not is_lora(child):
        return examiner.why_not_plain(path, child, kinds)
    if (kind := type(child)) not in CODE:
        CODE[kind] = KnownCode(kind, ["forward"])
    variants = getattr(child, "lora_variant", None)
    if variants is None:
        return f"{path} is from a release of PEFT that seqfuse does not know"
    # PEFT changes these in place.
    examiner.watch(
        [],
        lambda: [child.scaling, variants, child.merged_adapters, *_lists_in(child.active_adapter)],
    )
    parts = [(path, child, (kind,)), (f"{path}.base_layer", child.base_layer, kinds)]
    for name in _in_use(child):
        if name in variants or getattr(child.lora_B[name], "bias", None) is not None:
            return f"{path} has a variant of LoRA"
        if isinstance(child.scaling[name], Tensor):
            return f"{path} has a tensor as its scaling"
        parts += [
            (f"{path}.lora_A", child.lora_A[name], LINEARS),
            (f"{path}.lora_B", child.lora_B[name], LINEARS),
            (f"{path}.lora_dropout", child.lora_dropout[name], (*DROPOUTS, nn.Identity)),
        ]
    if child.disable_adapters and child.merged:
        return f"{path} has yet to unmerge its adapters"
    return next(filter(None, (examiner.why_not_plain(*part) for part in parts)), "")


def _lists_in(*values: Any) -> list[Any]:
    return [value for value in values if isinstance(value, list)]


class _Term(NamedTuple):
    a: nn.Module
    b: nn.Module
    factor: float  # Beyond the operator's scale.

    def scaled_b(self) -> Tensor:
        return weight_of(self.b) if self.factor == 1 else weight_of(self.b) * self.factor


class Adapters(NamedTuple):
    """Those in use on one operator's weights. Several on one weight make one of a higher rank."""

    terms: tuple[tuple[str, str, tuple[_Term, ...]], ...] = ()  # With the slots of a and b.
    scale: float = 1
    rate: float = 0

    @staticmethod
    def of(linears: dict[str, Any]) -> "Adapters":
        """From the layer in each weight's slot. It raises unless the operator drops as they do."""
        used = [(linear, name) for linear in linears.values() for name in _in_use(linear)]
        if not used:
            return Adapters()
        scale = next(filter(None, (linear.scaling[name] for linear, name in used)), 1)
        dropouts = [linear.lora_dropout[name] for linear, name in used]
        rates = {0.0 if type(one) is nn.Identity else rate_of(one) for one in dropouts}
        terms = tuple(
            (
                slot.replace("weight", "lora_a"),
                slot.replace("weight", "lora_b"),
                tuple(_Term(x.lora_A[n], x.lora_B[n], x.scaling[n] / scale) for n in _in_use(x)),
            )
            for slot, x in linears.items()
            if _in_use(x)
        )
        if len(rates) > 1 or (max(rates) > 0 and len(used) > len(terms)):
            raise ValueError("its adapters drop at different rates, or several on one weight do")
        return Adapters(terms, float(scale), max(rates))

    @property
    def options(self) -> Options:
        return {"lora_scale": self.scale, "lora_dropout": self.rate} if self.terms else {}

    @property
    def slots(self) -> list[str]:
        return [slot for a, b, _ in self.terms for slot in (a, b)]

    def tensors(self) -> Tensors:
        found: Tensors = {}
        for a, b, terms in self.terms:
            if len(terms) == 1:
                found[a], found[b] = weight_of(terms[0].a), terms[0].scaled_b()
            else:
                found[a] = torch.cat([weight_of(term.a) for term in terms])
                found[b] = torch.cat([term.scaled_b() for term in terms], 1)
        return found


def factors_in(module: Any) -> list[nn.Module]:
    """The layers that hold a LoRA layer's own weights."""
    return [*module.lora_A.values(), *module.lora_B.values()] if is_lora(module) else []
