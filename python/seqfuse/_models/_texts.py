"""From texts and pairs to batches of ids: prompts, tokenising and truncation."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from seqfuse import _native
from seqfuse._models._ids import Batch, packed_batch
from seqfuse._models._inputs import checked_text
from seqfuse._models._tokenizer import Tokenizer
from seqfuse._native import ArgumentError

Item = str | tuple[str, str]


class TextReader:
    """Follows a folder's recipe. If that has a fault, its error waits for the first text."""

    def __init__(self, model: _native.EncoderModel | _native.ClassifierModel) -> None:
        self._model = model
        self._limit = model.max_tokens
        try:
            recipe = model.text_recipe()
        except (ArgumentError, NotImplementedError):
            return
        folder = Path(os.fsdecode(recipe.tokenizer_folder))
        overrides = json.loads(recipe.tokenizer_settings)
        self.tokenizer = Tokenizer(folder, overrides, recipe.lower_cases)

    def prompt(self, prompt_name: str | None, prompt: str | None) -> str:
        """Call it first, since it raises that error."""
        recipe = self._model.text_recipe()
        if prompt is not None:
            return checked_text("prompt", prompt)
        if prompt_name not in (None, *recipe.prompts):
            raise ArgumentError(
                f"prompt_name must be one of {list(recipe.prompts)}, got {prompt_name!r}"
            )
        return recipe.default_prompt if prompt_name is None else recipe.prompts[prompt_name]

    def prompt_tokens(self, prompt: str) -> int:
        """As sentence-transformers counts them: alone, but for a special token at their end."""
        ids = self.batch([prompt], "", 1)["input_ids"] if prompt else []
        if len(ids) == 0:
            return 0
        last = self.tokenizer.backend.get_added_tokens_decoder().get(int(ids[-1]))
        return len(ids) - (last is not None and last.special)

    def batch(self, items: Sequence[Item], prompt: str, threads: int) -> Batch:
        items = [
            self._shortened(prompt + item)
            if isinstance(item, str)
            else self._shortened_pair(prompt + item[0], item[1])
            for item in items
        ]
        encode = self.tokenizer.backend.encode_batch_fast
        # The package has threads of its own, but keeps a batch of one on the caller's.
        encodings = encode(items) if threads > 1 else [encode([item])[0] for item in items]
        ids = [encoding.ids for encoding in encodings]
        types = [encoding.type_ids for encoding in encodings]
        for i, encoding in enumerate(encodings):
            if len(encoding) > self._limit:
                for cut in reversed(self._cuts(encoding.sequence_ids)):
                    del ids[i][cut], types[i][cut]
        return packed_batch(ids, types if self.tokenizer.gives_token_types else None)

    def _cuts(self, owners: list[int | None]) -> list[slice]:
        """The longer text of a pair loses tokens first, as in the tokenizers package. That would
        also build every pairing of the pieces that it cuts off, which is quadratic."""
        room = self._limit - owners.count(None)
        if room < 0:
            raise ArgumentError(f"{self._limit} tokens cannot hold the special ones of a text")
        sizes = owners.count(0), owners.count(1)
        shorter = min(*sizes, room // 2)
        kept = (shorter, room - shorter) if sizes[0] <= sizes[1] else (room - shorter, shorter)
        cuts = []
        for owner, (size, count) in enumerate(zip(sizes, kept, strict=True)):
            if size > count:
                start = owners.index(owner) + (0 if self.tokenizer.truncates_left else count)
                cuts.append(slice(start, start + size - count))
        return cuts

    def _shortened(self, text: str) -> str:
        """A start of a long text that has all the tokens that are kept, and as much again."""
        size = 16 * max(self._limit, 64)
        while 2 * size < len(text) and not self.tokenizer.truncates_left:
            spans = self.tokenizer.backend.encode(text[:size], add_special_tokens=False).offsets
            if len(spans) > self._limit and spans[self._limit][1] < size // 2:
                return text[:size]
            size *= 4
        return text

    def _shortened_pair(self, first: str, second: str) -> tuple[str, str]:
        """The one that has more tokens must stay so."""
        pair: Any = self._shortened(first), self._shortened(second)
        if pair == (first, second):
            return pair
        whole = [text for text, given in zip(pair, (first, second), strict=True) if text == given]
        is_short = whole and len(self.tokenizer.encode(whole[0], False)) <= self._limit
        return pair if is_short else (first, second)
