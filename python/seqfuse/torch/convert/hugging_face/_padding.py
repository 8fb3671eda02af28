"""When a text encoder may leave out its padding, and where its real tokens are."""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from seqfuse.torch import functional
from seqfuse.torch._internals import is_tracing
from seqfuse.torch._thresholds import LEAST_FOR_FIRST_ROWS, LEAST_PADDING, LEAST_PADDING_SHARE
from seqfuse.torch._transformers import records_outputs
from seqfuse.torch.convert._forward import forward_through
from seqfuse.torch.convert.hugging_face._disentangled import real_tokens
from seqfuse.torch.convert.hugging_face._families import Family, family_of
from seqfuse.torch.convert.hugging_face._layer import Inputs, UnknownCall
from seqfuse.torch.convert.hugging_face._parts import Parts, at, kinds_of
from seqfuse.torch.dispatch._operators import Options, Tensors
from seqfuse.torch.guard._attachment import Method, attachment_of, has_foreign_forward, on_owner
from seqfuse.torch.guard._known_code import KnownCode, has_hooks
from seqfuse.torch.modules._blocks import CODE, NORMS, Examiner

GLOBAL, LOCAL = "full_attention", "sliding_attention"  # The types of layer.

# sentence-transformers' models, and the method of each that returns nothing of single tokens.
_POOLING_METHODS = {"SentenceTransformer": "encode", "CrossEncoder": "predict"}

# The model whose call is under way, if it reads only real tokens. The same encoder may be called
# by itself too, so this is a matter of the call and not of the module.
_POOLING: ContextVar[Any] = ContextVar("pooling", default=None)


@dataclass(frozen=True)
class Padding:
    """How a loop over a text encoder's layers saves work on padding, in place of their mask."""

    real: Tensor  # [batch, tokens]
    places: Tensor  # Of the real tokens, in the flattened batch.
    offsets: Tensor  # Where each sample starts among them.
    skips: bool  # Only they are computed. Or else all tokens are, but only they need keys.
    first_only: bool  # Of the last layer's result, only each sample's first token is read.
    has_final_norm: bool
    # By a mask's id, for all its layers. It holds the masks, to keep the ids.
    _windows: dict[int, tuple[Any, Options]] = field(default_factory=dict)

    @staticmethod
    def of(owner: nn.Module, parts: Parts, inputs: Inputs) -> "Padding | None":
        """From the inputs of the first layer."""
        x, mask = inputs["hidden_states"], inputs.get("attention_mask")
        positions = parts.layout.positions
        find_real = real_tokens if positions == "disentangled" else _keys_seen
        if parts.layout.is_decoder:  # It skips padding only as an embedder, which keeps no cache.
            if (
                positions != "rotary"
                or inputs.get(parts.cache_name) is not None
                or not _pooling_of(owner)
            ):
                return None
            find_real = _tokens_that_see_themselves
        # On a GPU, counting the tokens would wait for the device.
        real = find_real(mask, x) if x.numel() and (x.is_cpu or _is_asked(owner)) else None
        if real is None and not (mask is None and x.is_cpu and _may_cross(parts)):
            return None
        skips, first_only = savings(owner, real, x.shape[0] * x.shape[1], positions is not None)
        if real is None:
            if not first_only:
                return None
            real, skips = x.new_ones(x.shape[:2], dtype=torch.bool), True
        if not skips:
            gains = positions == "relative" or (_may_cross(parts) and _has_much_padding(real))
            # Under a finite additive mask, a sample that is all padding attends to all of it.
            if not (gains and real.any(1).all()):
                return None
        places = real.flatten().nonzero().squeeze(1)
        offsets = nn.functional.pad(real.sum(1).cumsum(0), (1, 0))
        has_final_norm = parts.attention.options["normalize_before"]
        return Padding(real, places, offsets, skips, first_only, has_final_norm)

    def packed(self, x: Tensor) -> Tensor:
        return _rows_of(x, self.places) if self.skips else x

    def padded(self, x: Tensor) -> Tensor:
        """From all the real tokens, or from the first ones. The other rows are zeros."""
        if not self.skips:
            return x
        rows = x.flatten(0, -2)
        places = self.places if len(rows) == len(self.places) else self.places[self.offsets[:-1]]
        zeros = rows.new_zeros(self.real.numel(), rows.shape[1])
        return zeros.index_copy_(0, places, rows).unflatten(0, self.real.shape)

    def zeroed_in(self, result: Any) -> Any:
        """A norm after the layers gives the padding its shift."""
        if not (self.skips and self.has_final_norm):
            return result
        states = result[0].masked_fill(~self.real[..., None], 0)
        if isinstance(result, tuple):
            return states, *result[1:]
        result.last_hidden_state = states
        return result

    def of_step(self) -> Tensors:
        """What a stack's step gets, so that it saves the work itself."""
        if not self.skips:
            return {"key_rows": self.places}
        firsts = self.offsets[:-1] if self.first_only else None
        return {"token_offsets": self.offsets, "rows": firsts}

    def in_stack(self, parts: Parts, inputs: Inputs, _: Tensor) -> tuple[Tensors, Options]:
        """What a layer's self attention then gets."""
        bias = inputs.get("position_bias")
        tensors: Tensors = {} if bias is None else {"position_bias": bias[0]}
        if not self.skips:
            return tensors, {}
        angles = inputs.get("position_embeddings") or ()
        for name, table in zip(("rotary_cos", "rotary_sin"), angles, strict=False):
            tensors[name] = table.expand(*self.real.shape, -1)[self.real][None]
        return tensors, self._window(parts, inputs)

    def by_itself(self, parts: Parts, inputs: Inputs, x: Tensor) -> tuple[Tensors, Options]:
        """What it gets outside a stack, as in training."""
        tensors, options = self.in_stack(parts, inputs, x)
        if self.skips:
            return tensors | {"query_offsets": self.offsets}, options
        if _may_cross(parts):
            return {"key": _rows_of(x, self.places), "key_offsets": self.offsets}, {}
        return tensors | {"hide_keys": ~self.real}, {}

    def as_last(self, parts: Parts, inputs: Inputs, x: Tensor) -> tuple[Tensors, Options]:
        if not (self.first_only and _may_cross(parts)):
            return self.by_itself(parts, inputs, x)
        singly = torch.arange(len(self.offsets), device=x.device)
        queries = {"query": _rows_of(x, self.offsets[:-1]), "query_offsets": singly}
        return {**queries, "key": x, "key_offsets": self.offsets}, {}

    def _window(self, parts: Parts, inputs: Inputs) -> Options:
        if parts.attention_type != LOCAL and not parts.layout.is_decoder:
            return {}
        mask = inputs.get("attention_mask")
        if id(mask) not in self._windows:
            self._windows[id(mask)] = mask, _window_in(_seen(mask), self.real)
        return self._windows[id(mask)][1]


def _rows_of(x: Tensor, places: Tensor) -> Tensor:
    """[batch, tokens, width] as [1, places, width]."""
    return functional.embedding(places, x.flatten(0, 1))[None]


def _may_cross(parts: Parts) -> bool:
    """Whether its self attention is the same as cross attention from some tokens to others."""
    layout = parts.layout
    return not (
        layout.positions or layout.is_decoder or parts.attention.options["normalize_before"]
    )


def _window_in(seen: Tensor | None, real: Tensor) -> Options:
    """The options that hide from the real tokens what a mask does."""
    if seen is None or seen.shape != (len(real), 1, real.shape[1], real.shape[1]):
        raise UnknownCall
    longest = real.sum(1).argmax()
    rows = seen[longest, 0][real[longest]]
    left, right = (int(row.sum()) - 1 for row in (rows[-1], rows[0])) if len(rows) else (0, 0)
    is_near = torch.ones_like(seen[0, 0]).triu(-left).tril(right)
    if not torch.equal(seen[:, 0][real], (is_near & real[:, None])[real]):
        raise UnknownCall  # The caller has made a mask of their own.
    sides = {"window_left": left, "window_right": right}
    window: Options = {name: reach for name, reach in sides.items() if reach < len(rows) - 1}
    return window | {"causal": True} if right == 0 else window


def _seen(mask: Any) -> Tensor | None:
    """The mask as booleans, if it does nothing but hide."""
    if not isinstance(mask, Tensor) or mask.requires_grad:
        return None
    if not mask.is_floating_point():
        return mask if mask.dtype == torch.bool else None
    seen = mask == 0
    return seen if (seen | (mask <= torch.finfo(mask.dtype).min)).all() else None


def _keys_seen(mask: Any, x: Tensor) -> Tensor | None:
    """[batch, tokens], if the mask does nothing but hide some keys from all queries."""
    if not isinstance(mask, Tensor) or mask.dim() != 4 or mask.numel() == 0:
        return None
    if mask.shape[0] not in (1, x.shape[0]) or mask.shape[3] != x.shape[1]:
        return None
    seen = _seen(row := mask[:, :1, :1])
    if seen is None or not torch.equal(mask, row.expand_as(mask)):
        return None
    return seen[:, 0, 0].expand(x.shape[:2])


def _tokens_that_see_themselves(mask: Any, x: Tensor) -> Tensor | None:
    """[batch, tokens], if some do not. Each layer's mask is checked against them later."""
    if not isinstance(mask, Tensor) or mask.shape != (len(x), 1, x.shape[1], x.shape[1]):
        return None
    real = _seen(mask[:, 0].diagonal(dim1=1, dim2=2))
    return None if real is None or real.all() else real


def _has_much_padding(real: Tensor) -> bool:
    padding = real.numel() - int(real.sum())
    return padding >= max(LEAST_PADDING, LEAST_PADDING_SHARE * real.numel())


def _is_asked(stack: nn.Module) -> bool:
    attachment = attachment_of(stack)
    return attachment is not None and attachment.skips_padding


def savings(
    stack: nn.Module, real: Tensor | None, tokens: int, needs_distances: bool
) -> tuple[bool, bool]:
    """Whether to skip the padding, and whether only each sample's first token needs a result."""
    if real is None:
        return False, tokens >= LEAST_FOR_FIRST_ROWS and _pooling_of(stack) == "cls"
    # A pooler reads the first token, whatever the mask says.
    pooling = _pooling_of(stack) if real.is_cpu else None
    pooling = pooling if pooling and (pooling == "unpadded" or real[:, 0].all()) else None
    skips = bool(pooling) or _is_asked(stack)
    if skips and needs_distances:  # Packing would close up the holes in a sample.
        skips = bool((real[:, 0] + (real[:, 1:] > real[:, :-1]).sum(1) <= 1).all())
    return skips, skips and pooling == "cls"


def is_pooled() -> bool:
    """Whether a model that may skip its padding is being called."""
    return _POOLING.get() is not None


def _pooling_of(stack: nn.Module) -> str | None:
    """How the code between the stack and the caller pools. None if it might read the padding."""
    pooling = _POOLING.get()
    if pooling is None:
        return None
    is_classifier, examiner = family_of(type(pooling)) is not None, Examiner(records_outputs)
    kind = type(pooling)
    if kind not in CODE:
        CODE[kind] = KnownCode(kind, ["forward"])
    if has_hooks(pooling, records_outputs) or CODE[kind].why_changed(pooling):
        return None
    # Trainers wrap a forward, and then see only what ours returns. But encode() may never reach it.
    if has_foreign_forward(pooling) and not (is_classifier or pooling.training):
        return None
    model = pooling.base_model if is_classifier else _pooled_model(pooling, examiner)
    family = family_of(type(model))
    encoder = family and family.text_encoder
    if family and not (encoder or is_classifier) and model is stack:  # A decoder, as an embedder.
        is_plain = not examiner.why_not_plain("", model, kinds_of(model, family))
        reads_first = "cls" in getattr(pooling[1], "pooling_mode", "cls")
        return "unpadded" if is_plain and not reads_first else None
    if not (family and encoder and type(model).__name__ == encoder.model):
        return None
    readers = [model, stack, encoder.pooler and at(model, encoder.pooler)]
    readers += [encoder.head and at(pooling, encoder.head)] if is_classifier else []
    if stack is not at(model, encoder.loop) or any(
        examiner.why_not_plain("", reader, kinds_of(reader, family) + NORMS)
        for reader in readers
        if reader is not None
    ):
        return None
    if is_classifier:
        mode = getattr(pooling.config, name) if (name := encoder.classifier_pooling) else "cls"
        return mode if mode in ("cls", "mean") else None
    # With the prompt left out, the first token that it reads is a later one. In training, its
    # forward also returns every real token's state.
    is_first = getattr(pooling[1], "pooling_mode", "") == "cls" and pooling[1].include_prompt
    return "cls" if is_first and not pooling.training else "real"


def _is_of_sentence_transformers(kind: type) -> bool:
    return kind.__module__.startswith("sentence_transformers.")


def _pooled_model(pooling: Any, examiner: Examiner) -> Any:
    """The transformers model of a sentence-transformers one, if pooling is all that reads it."""
    children = list(pooling.children())
    names = [type(child).__name__ for child in children]
    if names[:2] != ["Transformer", "Pooling"] or not {"Dense", "Normalize"}.issuperset(names[2:]):
        return None
    for module in children:
        kind = type(module)
        if not _is_of_sentence_transformers(kind):
            return None
        if kind not in CODE:
            CODE[kind] = KnownCode(kind, ["forward"])
        reads_tokens = getattr(module, "module_input_name", "") == "token_embeddings"
        if examiner.why_not_plain("", module, (kind,)) or reads_tokens:
            return None
    return children[0].auto_model


def pools(kind: type) -> bool:
    if _is_of_sentence_transformers(kind):
        return kind.__name__ in _POOLING_METHODS
    family = family_of(kind)
    return bool(family and family.text_encoder and kind.__name__ == family.text_encoder.classifier)


def _while_pooling(
    model: Any, method: Callable[..., Any], /, *arguments: Any, **keywords: Any
) -> Any:
    outer = _POOLING.get()
    try:  # Ctrl-C may come just after any call.
        _POOLING.set(model)
        return method(model, *arguments, **keywords)
    finally:
        _POOLING.set(outer)


def classifier_forward(model: Any, _: Family, /, *arguments: Any, **keywords: Any) -> Any:
    if is_tracing():
        return type(model).forward(model, *arguments, **keywords)
    return _while_pooling(model, type(model).forward, *arguments, **keywords)


def sentence_methods(kind: Any) -> dict[str, Method]:
    name = _POOLING_METHODS[kind.__name__]
    signature = inspect.signature(getattr(kind, name))

    @wraps(getattr(kind, name))
    def method(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        stock = getattr(type(self), name)
        given = dict(zip(signature.parameters, (self, *arguments), strict=False)) | keywords
        if given.get("output_value", "sentence_embedding") != "sentence_embedding":
            return stock(self, *arguments, **keywords)
        return _while_pooling(self, stock, *arguments, **keywords)

    def forward(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        """A loss reads the sentence embeddings. In eval mode, a caller may want every token's."""
        if is_tracing() or not self.training:
            return type(self).forward(self, *arguments, **keywords)
        return _while_pooling(self, type(self).forward, *arguments, **keywords)

    methods = {name: on_owner(method)}
    if name == "encode":  # A CrossEncoder trains through its classifier, which knows by itself.
        methods["forward"] = forward_through(forward, like=kind.forward)
    return methods
