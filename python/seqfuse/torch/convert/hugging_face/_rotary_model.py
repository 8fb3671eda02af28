"""Skipping padding, layer by layer, in a text encoder with rotary positions and no stack.

Such a model takes each token's position as an input, so its own code can run a packed batch.
"""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from seqfuse.torch._internals import is_tracing
from seqfuse.torch._transformers import records_outputs
from seqfuse.torch.convert.hugging_face._families import Family
from seqfuse.torch.convert.hugging_face._layer import SHORTCUT, ShortcutError, plain_parts
from seqfuse.torch.convert.hugging_face._padding import RealTokens, is_asked_to_skip, may_skip
from seqfuse.torch.convert.hugging_face._parts import at, has_plain_modules
from seqfuse.torch.dispatch._operators import Options, Tensors
from seqfuse.torch.dispatch._routing import why_no_kernel
from seqfuse.torch.modules._blocks import CODE, Examiner

GLOBAL, LOCAL = "full_attention", "sliding_attention"  # The types of layer.

_INPUTS = ("input_ids", "attention_mask")


def window_of(config: Any) -> Options:
    return {"window_left": config.sliding_window, "window_right": config.sliding_window}


def forward(model: Any, family: Family, /, *arguments: Any, **keywords: Any) -> Any:
    stock, others = type(model).forward, dict(zip(_INPUTS, arguments, strict=False)) | keywords
    is_usual = len(others) == len(arguments) + len(keywords) and not is_tracing()
    ids, mask = (others.pop(name, None) for name in _INPUTS)
    if not (is_usual and _may_pack(model, family, ids, mask, others)):
        return stock(model, *arguments, **keywords)
    tokens, window = RealTokens.of(mask.bool()), window_of(model.config)

    def shortcut(parts: Any, _: Tensor) -> tuple[Tensors, Options]:
        return {"query_offsets": tokens.offsets}, window if parts.attention_type == LOCAL else {}

    others |= {"position_ids": tokens.places[None] % ids.shape[1], SHORTCUT: shortcut}
    packed, no_masks = ids.take(tokens.places)[None], dict.fromkeys((GLOBAL, LOCAL))
    with suppress(ShortcutError):
        return tokens.padded_in(stock(model, packed, no_masks, **others))
    return stock(model, *arguments, **keywords)


def _may_pack(model: Any, family: Family, ids: Any, mask: Any, others: dict[str, Any]) -> bool:
    encoder = family.text_encoder
    if not (encoder and type(ids) is Tensor and type(mask) is Tensor):
        return False
    if ids.dim() != 2 or mask.shape != ids.shape or others.get("position_ids") is not None:
        return False
    is_asked = is_asked_to_skip(model)
    # On a GPU, looking at the mask would wait for the device.
    if not (is_asked or mask.is_cpu) or mask.all() or not mask.any():
        return False
    if not may_skip(model, mask.bool(), is_asked, needs_distances=True):
        return False
    examiner, table = Examiner(records_outputs), getattr(at(model, encoder.words), "weight", None)
    return (
        not examiner.why_changed(model, CODE[type(model)])
        and has_plain_modules(model, family, encoder, examiner)
        and isinstance(table, Tensor)
        and table.dtype != torch.float64  # Whether a layer fuses then depends on the sizes.
        and not why_no_kernel(table, "multi_head_attention")
        # Some kinds of angles depend on the last position, which may be padding.
        and set(at(model, encoder.rotary or "").rope_type.values()) == {"default"}
        and bool(plain_parts(at(model, encoder.layers), family, others))
    )
