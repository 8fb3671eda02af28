"""What DeBERTa's layer is given, as the tensors of an attention block."""

import math
from typing import Any

import torch
from torch import Tensor

from seqfuse.torch._internals import is_tracing
from seqfuse.torch.dispatch._operators import Options, Tensors
from seqfuse.torch.modules._blocks import random_values

INPUTS = ("relative_pos", "rel_embeddings")


def _by_distance(relative_pos: Tensor) -> Tensor:
    """Its first row has the buckets of the later keys. Those of the earlier are their negatives."""
    row = relative_pos[0, 0]
    return torch.cat([-row[1:].flip(0), row])


def is_known(core: Any, inputs: dict[str, Any]) -> bool:
    """A caller may give any position to each pair, and a tracer cannot tell whether they have."""
    x, mask = inputs["hidden_states"], inputs.get("attention_mask")
    if is_tracing() or not (x.is_cpu and x.numel() and isinstance(mask, Tensor) and mask.dim()):
        return False
    tokens = mask.shape[-1]
    if mask.shape[1:] != (1, tokens, tokens):
        return False
    if x.shape[:2] != (len(mask), tokens) and x.shape[:2] != (1, sees_a_key(mask).sum()):
        return False  # The hidden states are neither padded nor packed.
    if not core.relative_attention:
        return True
    pairs, table = map(inputs.get, INPUTS)
    if not (isinstance(pairs, Tensor) and isinstance(table, Tensor)):
        return False
    if table.dim() != 2 or len(table) < 2 * core.pos_ebd_size:
        return False
    if (pairs.dtype, pairs.shape) != (torch.int64, (1, tokens, tokens)):
        return False
    return torch.equal(pairs[0], _by_distance(pairs).unfold(0, tokens, 1).flip(0))


def real_tokens(mask: Any, _: Tensor) -> Tensor | None:
    """[batch, tokens], if the mask hides just the pairs in which either token is padding."""
    seen = mask[:, 0].bool()
    real = seen.diagonal(dim1=1, dim2=2)
    return real if torch.equal(seen, real[:, :, None] & real[:, None]) else None


def sees_a_key(mask: Tensor) -> Tensor:
    """[batch, tokens, 1]. Stock gives the other queries the same score for every key."""
    return mask[:, 0].bool().any(2, keepdim=True)


def masks(mask: Tensor, x: Tensor) -> Tensors:
    if mask.all():
        return {}
    dtype = torch.promote_types(x.dtype, torch.float32)
    lowest = x.new_full((), torch.finfo(dtype).min, dtype=dtype)  # No score changes it.
    hiding = torch.where(sees_a_key(mask), -math.inf, lowest)
    return {"score_bias": torch.where(mask.bool(), 0, hiding[:, None])}


def tables(core: Any, inputs: dict[str, Any]) -> tuple[Tensors, Options]:
    """Each layer projects the embeddings for itself. A short batch needs only a few of them."""
    terms = [term for term in ("c2p", "p2c") if term in core.pos_att_type]
    options = {"scale": (core.attention_head_size * (1 + len(terms))) ** -0.5}
    if not (core.relative_attention and terms):
        return {}, options
    span = core.pos_ebd_size
    buckets = (_by_distance(inputs["relative_pos"]) + span).clamp_(0, 2 * span - 1)
    first, last = map(int, buckets.aminmax())
    rows = core.pos_dropout(inputs["rel_embeddings"][first : last + 1])
    tensors: Tensors = {"relative_buckets": buckets - first}
    prefix = "" if core.share_att_key else "pos_"
    if "c2p" in terms:
        tensors["relative_keys"] = getattr(core, prefix + "key_proj")(rows)
    if "p2c" in terms:
        tensors["relative_queries"] = getattr(core, prefix + "query_proj")(rows)
    return tensors, options


def trial_inputs(core: Any, x: Tensor, generator: torch.Generator) -> dict[str, Tensor]:
    """The second sample's last token is padding."""
    places = torch.arange(x.shape[1], device="cpu")
    real = torch.stack([places >= 0, places < places[-1]])
    rows = 2 * getattr(core, "pos_ebd_size", 1)
    return {
        "attention_mask": (real[:, None, :, None] & real[:, None, None]).long(),
        "relative_pos": (places[:, None] - places)[None],
        "rel_embeddings": random_values(generator, rows, x.shape[2]),
    }
