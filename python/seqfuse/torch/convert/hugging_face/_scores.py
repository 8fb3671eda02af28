"""What generate() does to each step's scores, with the same results in fewer passes over them."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessorList

from seqfuse.torch._internals import without_subclass_overrides
from seqfuse.torch.guard._known_code import KnownCode

# The processors that only forbid some tokens: which those are, after so many tokens.
_FORBIDDEN: dict[str, Callable[[Any, int], Any]] = {
    "SuppressTokensLogitsProcessor": lambda p, _: p.suppress_tokens,
    "SuppressTokensAtBeginLogitsProcessor": lambda p, length: (
        p.begin_suppress_tokens if length == p.begin_index else None
    ),
    "MinLengthLogitsProcessor": lambda p, length: p.eos_token_id if length < p.min_length else None,
    "MinNewTokensLengthLogitsProcessor": lambda p, length: (
        p.eos_token_id if length - p.prompt_length_to_skip < p.min_new_tokens else None
    ),
}
# These cut tokens by their scores alone, so after a top-k they need see only the k.
_CUTS = ("TopPLogitsWarper", "MinPLogitsWarper")


@cache
def _code_of(kind: type) -> KnownCode:
    return KnownCode(kind, [n for n in ("__call__", "put", "end") if n in dir(kind)])


def is_shipped(callback: Any) -> bool:
    """Whether it is a processor, a criterion or a streamer that runs only transformers' code."""
    kind: Any = type(callback)
    if not kind.__module__.startswith("transformers.generation.") or "Prefix" in kind.__name__:
        return False
    return not _code_of(kind).why_changed(callback)


class Processors(LogitsProcessorList):
    """Stock compares each of the vocabulary's ids with those that it forbids, at every step."""

    forbidden: list[Any]
    top_k: Any = None  # If only cuts follow it.
    may_overwrite = False
    chooses_alone = False  # Nothing but the choice of a token reads what they give.

    @staticmethod
    def of(stock: Any, config: Any) -> Any:
        if type(stock) is not LogitsProcessorList or not is_shipped(stock):
            return stock
        ours, has_beams = Processors(stock), (config.num_beams or 1) > 1
        ours.forbidden = [is_shipped(p) and _FORBIDDEN.get(type(p).__name__) for p in stock]
        for processor in reversed(stock):
            name = type(processor).__name__
            if not (is_shipped(processor) and getattr(processor, "filter_value", 0) == -math.inf):
                break
            if name not in _CUTS:
                ours.top_k = processor if name == "TopKLogitsWarper" else None
                break
        ours.may_overwrite = has_beams or not config.output_logits
        ours.chooses_alone = not (has_beams or config.output_scores)
        return ours

    def forbidden_after(self, length: int) -> list[int] | None:
        """None if one of them does anything but forbid tokens."""
        if not all(self.forbidden):
            return None
        each = (forbidden(p, length) for p, forbidden in zip(self, self.forbidden, strict=True))
        return [t for tokens in each if tokens is not None for t in tokens.view(-1).tolist()]

    def __call__(self, input_ids: Any, scores: Any, **keywords: Any) -> Any:
        is_ours = self.may_overwrite
        for processor, forbidden in zip(self, self.forbidden, strict=True):
            if processor is self.top_k and (cut := self._cut(input_ids, scores)) is not None:
                scores = cut
                break
            if not (forbidden and scores.is_cpu):
                scores = LogitsProcessorList([processor])(input_ids, scores, **keywords)
                is_ours = False
            elif (tokens := forbidden(processor, input_ids.shape[-1])) is not None:
                scores, is_ours = scores if is_ours else scores.clone(), True
                within = [t for t in tokens.view(-1).tolist() if 0 <= t < scores.shape[-1]]
                scores[:, within] = -math.inf
        is_plain = type(scores) is Tensor and scores.is_cpu and scores.dtype == torch.float32
        return scores.as_subclass(Scores) if self.chooses_alone and is_plain else scores

    def _cut(self, input_ids: Any, scores: Any) -> Any:
        """The top-k and what follows it. None if some are tied, as stock has its own way."""
        best, tokens = scores.topk(min(self.top_k.top_k + 1, scores.shape[-1]))
        if best.shape[-1] <= self.top_k.top_k or not (best[:, :-1] > best[:, 1:]).all():
            return None
        best = best[:, :-1]
        for processor in self[self.index(self.top_k) + 1 :]:
            best = processor(input_ids, best)
        return torch.full_like(scores, -math.inf).scatter_(1, tokens[:, :-1], best)


class Scores(Tensor):
    """[samples, candidates], of which stock is about to ask for the best, or for a random one."""

    find_top_k: Callable[[int], Any]  # If it is a beam search that asks.

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        with without_subclass_overrides():
            if function is torch.topk:
                return arguments[0].find_top_k(*arguments[1:], **keywords)
            if function is torch.argmax and keywords == {"dim": -1}:
                # NumPy's is vectorised, and it too takes the first of equals, or of NaNs.
                return torch.from_numpy(arguments[0].numpy().argmax(-1))
            if function is torch.multinomial and keywords == {"num_samples": 1} and _draws_alike():
                return _draw(arguments[0].as_subclass(Tensor))
            result = function(*arguments, **keywords)
            return result.as_subclass(cls) if function is torch.nn.functional.softmax else result


def _draw(probabilities: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """``multinomial`` takes the largest probability over an exponential draw, of which it makes
    one for each token. This takes the same uniform numbers, but no logarithm for a cut token."""
    weights = probabilities.numpy()
    if not np.isfinite(weights.sum()):
        return torch.multinomial(probabilities, 1)  # Which has its own error.
    uniform = torch.rand(weights.shape, generator=generator, dtype=torch.float64, device="cpu")
    places, race = np.flatnonzero(weights > 0), np.zeros_like(weights, order="C")
    race.put(places, weights.take(places) / -np.log1p(-uniform.numpy().take(places)).astype("f"))
    return torch.from_numpy(race.argmax(-1)[:, None])


@cache
def _draws_alike() -> bool:
    ours, stock = (torch.Generator().manual_seed(0) for _ in range(2))
    weights = torch.arange(64 * 37, dtype=torch.float32, device="cpu").view(64, 37) % 5
    is_same = torch.equal(_draw(weights, ours), torch.multinomial(weights, 1, generator=stock))
    return is_same and torch.equal(ours.get_state(), stock.get_state())
