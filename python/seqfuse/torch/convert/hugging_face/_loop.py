"""A model's loop over its layers, as one call of the stack, or without its padding.

The model's own code still makes the masks, angles and caches, and does all that follows the loop.
It runs on a twin whose layers only note what they are given. The last of those then runs them all.
"""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from seqfuse._native import ArgumentError
from seqfuse.torch._internals import children_of, is_tracing
from seqfuse.torch._transformers import checkpointer_of, records_outputs
from seqfuse.torch.convert.hugging_face import _layer
from seqfuse.torch.convert.hugging_face._families import Family
from seqfuse.torch.convert.hugging_face._layer import Inputs, UnknownCall, asks_for
from seqfuse.torch.convert.hugging_face._padding import Padding, is_pooled
from seqfuse.torch.convert.hugging_face._parts import at, kinds_of
from seqfuse.torch.convert.hugging_face._stack import Layers, Step
from seqfuse.torch.modules._blocks import CODE, Examiner, examined


def list_of_layers(module: nn.Module, family: Family) -> str | None:
    """The path of the list that holds them, if this is the module that loops over them."""
    if (encoder := family.text_encoder) and not encoder.stack:
        is_model = type(module).__name__ == encoder.model
        return encoder.layers if is_model and at(module, encoder.layers) is not None else None
    for name, child in children_of(module).items():
        if type(child) is nn.ModuleList and any(type(m).__name__ in family.layers for m in child):
            return name
    return None


def layers_of(owner: nn.Module, family: Family) -> Layers | None:
    return examined(owner, lambda _, e: examine(owner, family, e), records_outputs, topic="loop")


def examine(owner: nn.Module, family: Family, examiner: Examiner) -> Layers | None:
    """None unless all run fused and alike, and nothing looks between them."""
    name = list_of_layers(owner, family)
    if not name or type(owner) not in CODE or examiner.why_changed(owner, CODE[type(owner)]):
        return None
    layers, holder = at(owner, name), at(owner, name.rpartition(".")[0])
    if examiner.why_not_plain("", layers, (nn.ModuleList,)):
        return None
    if holder is not owner and examiner.why_not_plain("", holder, kinds_of(holder, family)):
        return None
    parts = _layer.plain_parts(layers, family, examiner)
    kinds = {(p.layout, p.is_eager, p.is_causal, p.positional_names) for p in parts}
    return Layers(name, list(layers), parts) if len(kinds) == 1 else None


def forward(owner: Any, family: Family, /, *arguments: Any, **keywords: Any) -> Any:
    stock = type(owner).forward
    may_gain = not is_tracing() and (
        family.text_encoder or is_pooled() or not torch.is_grad_enabled()
    )
    layers = layers_of(owner, family) if may_gain else None
    if layers is None or _asks_for_more(
        layers.parts[0].config or getattr(owner, "config", None), arguments, keywords
    ):
        return stock(owner, *arguments, **keywords)
    loop = _Loop(owner, family, layers)
    twin = _twin(owner, layers.name, [_NotingLayer(loop, layer) for layer in layers.modules])
    if family.text_encoder and family.text_encoder.relative_bias:  # One serves all the samples.
        vars(twin)["compute_position_bias"] = lambda x: owner.compute_position_bias(x[:1])
    with suppress(UnknownCall):
        result = stock(twin, *arguments, **keywords)
        if not loop.waiting:
            return loop.padding.zeroed_in(result) if loop.padding else result
    return stock(owner, *arguments, **keywords)  # No layer has run, and no cache has changed.


def _twin(module: nn.Module, path: str, value: Any) -> Any:
    """One that has ``value`` at the path, and shares all else."""
    twin, (name, _, rest) = object.__new__(type(module)), path.partition(".")
    vars(twin).update(dict.items(vars(module)))
    vars(twin)[name] = _twin(children_of(module)[name], rest, value) if rest else value
    return twin


def _asks_for_more(config: Any, arguments: tuple[Any, ...], keywords: Inputs) -> bool:
    return (
        any(argument is True for argument in arguments)
        or any(value for name, value in keywords.items() if name.startswith("output_"))
        or asks_for("hidden_states", config, keywords)
        or asks_for("attentions", config, keywords)
    )


class _NotingLayer:
    def __init__(self, loop: "_Loop", layer: nn.Module) -> None:
        self.loop, self.layer = loop, layer

    def __getattr__(self, name: str) -> Any:
        return getattr(self.layer, name)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.loop.note(self.layer, arguments, keywords)


class _Loop:
    """One run of it. What the first layer is given decides how the layers run."""

    def __init__(self, owner: nn.Module, family: Family, layers: Layers) -> None:
        self.owner, self.family, self.layers = owner, family, layers
        self.waiting: list[Inputs] = []
        self.is_left_to_stock = False
        self.padding: Padding | None = None
        self.step: Step | None = None

    def note(self, layer: nn.Module, arguments: tuple[Any, ...], keywords: Inputs) -> Any:
        if self.is_left_to_stock:
            return layer(*arguments, **keywords)
        parts, waiting = self.layers.parts[0], self.waiting
        inputs = _layer.by_name(parts, arguments, keywords)
        if not waiting and not (inputs and self._choose(inputs)):
            self.is_left_to_stock = True
            return layer(*arguments, **keywords)
        x = (waiting[0] if waiting else inputs).get("hidden_states")
        if inputs.get("hidden_states") is not x or layer is not self.layers.modules[len(waiting)]:
            raise UnknownCall  # The loop does more than to hand each result to the next layer.
        waiting.append(inputs)
        if len(waiting) == len(self.layers.modules):
            x, self.waiting = self._run(waiting), []
        return _layer.returned(parts, x)

    def _choose(self, inputs: Inputs) -> bool:
        parts = self.layers.parts[0]
        if not (_layer.takes(parts, inputs) and _layer.has_kernels(parts, inputs)):
            return False
        if self.family.text_encoder or (parts.layout.is_decoder and is_pooled()):
            self.padding = Padding.of(self.owner, parts, inputs)
        self.step = Step.of(self.layers, inputs)
        return bool(self.padding or self.step)

    def _run(self, calls: list[Inputs]) -> Tensor:
        x, padding = calls[0]["hidden_states"], self.padding
        x = padding.packed(x) if padding else x
        try:
            x = self.step.run(x, calls, padding) if self.step else self._in_turn(x, calls)
        except ArgumentError:  # Stock takes more, such as mixed dtypes, and has its own errors.
            raise UnknownCall from None
        return padding.padded(x) if padding else x

    def _in_turn(self, x: Tensor, calls: list[Inputs]) -> Tensor:
        padding: Any = self.padding
        for layer, parts, inputs in zip(self.layers.modules, self.layers.parts, calls, strict=True):
            instead = padding.as_last if inputs is calls[-1] else padding.by_itself
            checkpoint = checkpointer_of(layer, is_called=False)
            y = _layer.run(parts, inputs | {"hidden_states": x}, checkpoint, instead)
            if y is None:
                raise UnknownCall
            x = y if isinstance(y, Tensor) else y[0]
        return x
