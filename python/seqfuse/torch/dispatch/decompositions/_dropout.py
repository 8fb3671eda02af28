"""The kernels' dropout masks, as src/base/dropout.h defines them, in integer tensors."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from seqfuse.torch.dispatch.decompositions._call import Call

LINEAR, ATTENTION, HIDDEN, FEED_FORWARD_OUTPUT, BETWEEN_LAYERS, RECURRENT, ADAPTER = range(7)

_MAX_LAYERS, _MAX_HEADS = 1 << 12, 1 << 16
_DRAWS = 1 << 16
_WORD = (1 << 32) - 1


class Place(NamedTuple):
    """Where a tensor lies in its mask. The last three broadcast to its shape, less the columns."""

    columns: Tensor  # One for each entry of the last axis, and all below `extent`.
    extent: int
    row: Tensor
    sample: Tensor
    head: Tensor | int = 0


def _multiply(word: Tensor, multiplier: int) -> tuple[Tensor, Tensor]:
    """The product's high and low words. Less 2^32, Philox's multipliers cannot overflow int64."""
    product = word * (multiplier - (1 << 32))
    return (product >> 32) + word, product & _WORD


def _philox(counter: list[Tensor], seed: Tensor) -> list[Tensor]:
    # This also keeps Inductor from multiplying an arange as an index, which it does in 32 bits.
    counter = [word & _WORD for word in counter]
    for step in range(10):
        low_key = ((seed & _WORD) + step * 0x9E3779B9) & _WORD
        high_key = ((seed >> 32) + step * 0xBB67AE85) & _WORD
        high0, low0 = _multiply(counter[0], 0xD2511F53)
        high2, low2 = _multiply(counter[2], 0xCD9E8D57)
        counter = [high2 ^ counter[1] ^ low_key, low2, high0 ^ counter[3] ^ high_key, low0]
    return counter


def _kept(seed: Tensor, stream: int, threshold: int, place: Place) -> Tensor:
    """column = 32 * group + 8 * word + 2 * (call % 4) + half,   call = 4 * group + call % 4"""
    calls = torch.arange((place.extent + 31) // 32 * 4, device=place.columns.device)
    last = torch.zeros_like(place.sample) + place.head + stream
    words = _philox([calls, place.row[..., None], place.sample[..., None], last[..., None]], seed)
    halves = [half >= threshold for word in words for half in (word & 0xFFFF, word >> 16)]
    column = place.columns
    call, half = column // 32 * 4 + column // 2 % 4, column // 8 % 4 * 2 + column % 2
    return torch.stack(halves, -1).flatten(-2).index_select(-1, 8 * call + half)


def drop(
    call: Call,
    x: Tensor,
    site: int,
    rate: float,
    place: Callable[[], Place],
    downscale_in_infer: bool = False,
) -> Tensor:
    if rate == 0:
        return x
    if not call.training:
        return x * (1 - rate) if downscale_in_infer else x
    if call.seed is None:
        dropped = functional.dropout(x, rate)
        return dropped * (1 - rate) if downscale_in_infer else dropped
    threshold = _DRAWS if rate == 1 else min(math.floor(rate * _DRAWS + 0.5), _DRAWS - 1)
    stream = (site * _MAX_LAYERS + call.dropout_layer) * _MAX_HEADS
    dropped = x * _kept(call.seed, stream, threshold, place())
    if downscale_in_infer or rate == 1:
        return dropped
    return dropped * (_DRAWS / (_DRAWS - threshold))


def drop_in_rows(
    call: Call,
    x: Tensor,
    site: int,
    rate: float,
    downscale_in_infer: bool = False,
    shard: int = 0,
    head: int = 0,
) -> Tensor:
    """For masks whose rows are all the leading axes. ``x`` is that block of the mask's columns."""

    def place() -> Place:
        *leading, width = x.shape
        rows = torch.arange(math.prod(leading), device=x.device).reshape(leading)
        columns = torch.arange(width, device=x.device) + shard * width
        return Place(columns, (shard + 1) * width, rows, rows >> 32, head)

    return drop(call, x, site, rate, place, downscale_in_infer)
