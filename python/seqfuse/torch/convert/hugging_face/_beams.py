"""transformers' beam search, where nothing but its sequences can be seen.

Stock's loop still keeps the beams, but is spared the vocabulary: it gets one logit for each beam,
whose log_softmax is 0. So what it brings to its top-k is the beams' running scores, and there we
add the real ones. A source that is done leaves the model's batch.
"""

from typing import Any

import torch
from torch import Tensor

from seqfuse._native import best_tokens
from seqfuse.torch.convert.hugging_face._layer import Inputs
from seqfuse.torch.convert.hugging_face._scores import Processors

_OUT = -1e9  # Stock's score for a beam that is out of the race.
_LEAST_DONE = 1 / 8  # The share of the batch that repays a new plan, and a copy of the memory.


def _best_of(logits: Tensor, forbidden: list[int], count: int) -> tuple[Tensor, Tensor] | None:
    """Each row's likeliest tokens, after their log-probabilities."""
    scores = logits.new_empty(len(logits), count)
    tokens = torch.empty_like(scores, dtype=torch.int64)
    is_found = best_tokens(logits, forbidden, scores, tokens, torch.get_num_threads())
    return (scores, tokens) if is_found else None


class Search:
    def __init__(self, cache: Any, processors: Processors, sources: int, beams: int) -> None:
        self.cache, self.processors, self.sources, self.beams = cache, processors, sources, beams
        self.live = torch.arange(sources, device="cpu")  # The sources in the model's batch.
        self.rows = torch.arange(sources * beams, device="cpu")  # Their beams.
        self.logits = self.input_ids = self.rows
        self._selected: dict[str, tuple[Any, Any]] = {}

    @property
    def is_whole(self) -> bool:
        return len(self.live) == self.sources

    def step(self, model: Any, inputs: Inputs) -> Any:
        outputs = model(
            **inputs if self.is_whole else {n: self._of_live(n, v) for n, v in inputs.items()}
        )
        self.logits = outputs.logits[:, -1].float()
        outputs.logits = self.logits.new_zeros(self.sources * self.beams, 1, 1)
        return outputs

    def _of_live(self, name: str, value: Any) -> Any:
        if name in self._selected and self._selected[name][0] is value:
            return self._selected[name][1]
        selected = value
        if name == "encoder_outputs":
            selected = type(value)(last_hidden_state=value["last_hidden_state"][self.rows])
        elif isinstance(value, Tensor) and value.shape[:1] == (self.sources * self.beams,):
            selected = value[self.rows]
        self._selected[name] = value, selected
        return selected

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """In the place of the logits processors, which run with the top-k."""
        self.input_ids = input_ids
        return scores

    def top_k(self, running: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Of [sources, beams × vocabulary]. A done source gets any tokens, out of the race."""
        forbidden = self.processors.forbidden_after(self.input_ids.shape[1])
        best = None if forbidden is None else _best_of(self.logits, forbidden, k + 1)
        if best and (found := self._merged(*best, running)):
            return found
        scores = self._for_all(self.logits.log_softmax(-1), self.rows, 0)
        scores = self.processors(self.input_ids, scores)
        live = scores if self.is_whole else scores[self.rows]
        best = _best_of(live.clamp(min=_OUT), [], k + 1) if forbidden is None else None
        if best and (found := self._merged(live.gather(1, best[1]), best[1], running)):
            return found
        return torch.topk((scores.view(*running.shape, -1) + running[:, :, None]).flatten(1), k)

    def _merged(self, scores: Tensor, tokens: Tensor, running: Tensor) -> Any:
        """From each beam's best, and one more. None if some are tied, as stock has its own way."""
        each, sources = scores.shape[1], len(self.live)
        scores = scores.view(sources, self.beams, each) + running[self.live, :, None]
        scores, places = scores.flatten(1).topk(each)
        if not (scores[:, :-1] > scores[:, 1:].clamp(min=_OUT / 10)).all():
            return None
        places = places // each * self.logits.shape[1] + tokens.view(sources, -1).gather(1, places)
        pairs = (scores, _OUT), (places, 0)
        return tuple(self._for_all(values[:, :-1], self.live, others) for values, others in pairs)

    def _for_all(self, values: Tensor, places: Tensor, others: float) -> Tensor:
        if self.is_whole:
            return values
        count = self.sources * len(places) // len(self.live)
        return values.new_full((count, values.shape[1]), others).index_copy_(0, places, values)

    def reorder(self, cache: Any, parents: Tensor) -> Any:
        """A beam's parent is of its own source."""
        if not self.is_whole:
            parents = parents[self.rows] - self.rows + torch.arange(len(self.rows), device="cpu")
        cache.reorder_cache(parents)
        return cache

    def note_done(self, may_improve: Tensor, is_finished: Tensor, scores: Tensor) -> None:
        """Of each source, and of its best sequences so far. Nothing displaces a done one's."""
        if self.sources == 1 or may_improve.all() or self.cache.is_compileable:
            return
        is_done = ~may_improve[:, 0] & (is_finished & (scores > _OUT / 10)).all(1)
        stays = (~is_done[self.live]).tolist()
        if 0 < (count := sum(stays)) <= (1 - _LEAST_DONE) * len(stays):
            # The last ones fill the gaps, so that the others need not move.
            last = (place for place in range(count, len(stays)) if stays[place])
            order = [place if stays[place] else next(last) for place in range(count)]
            rows = torch.arange(len(self.rows), device="cpu").view(-1, self.beams)[order].flatten()
            self.cache.batch_select_indices(rows)
            self.live, self.rows, self._selected = self.live[order], self.rows[rows], {}
