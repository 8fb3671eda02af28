"""From each token's label to the entities of a text."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from seqfuse._models._inputs import Floats
from seqfuse._models._tokenizer import Tokenizer
from seqfuse._native import ArgumentError


class TaggedText:
    """A text that is too long for the model is read in windows. Each starts with the last quarter
    of the one before, for context, and labels the tokens after that."""

    def __init__(self, tokenizer: Tokenizer, text: str, max_tokens: int) -> None:
        self._tokenizer = tokenizer
        self._text = text
        self._encoding = encoding = tokenizer.backend.encode(text)
        ids, owners = encoding.ids, encoding.sequence_ids
        count = owners.count(0)
        self._first = first = owners.index(0) if count else 0
        room = max_tokens - (len(ids) - count)
        if room < 1:
            raise ArgumentError(f"{max_tokens} tokens cannot hold a text and its special ones")
        self.windows: list[list[int]] = []
        self._labelled: list[slice] = []  # Within each window.
        done = 0
        while done < count:
            start = max(done - room // 4, 0)
            end = min(start + room, count)
            self.windows.append(
                ids[:first] + ids[first + start : first + end] + ids[first + count :]
            )
            self._labelled.append(slice(first + done - start, first + end - start))
            done = end

    def entities(self, windows: Iterator[Floats], labels: list[str]) -> list[dict[str, Any]]:
        """Takes the probabilities of each of its windows. It joins tokens as the "simple" strategy
        of transformers' pipeline does."""
        if not self.windows:
            return []
        scores = np.concatenate([next(windows)[labelled] for labelled in self._labelled])
        chosen, best = [labels[i] for i in scores.argmax(1)], scores.max(1)
        tags = [label[2:] if label[:2] in ("B-", "I-") else label for label in chosen]
        starts = [
            i for i, tag in enumerate(tags) if i == 0 or tag != tags[i - 1] or chosen[i][:2] == "B-"
        ]
        backend = self._tokenizer.backend
        ids, spans = self._encoding.ids[self._first :], self._encoding.offsets[self._first :]
        unknown = self._tokenizer.special_tokens.get("unk_token")
        found = []
        for start, end in itertools.pairwise([*starts, len(tags)]):
            group = chosen[start].split("-", 1)[-1]
            if group == "O":
                continue
            pieces = [backend.id_to_token(id) for id in ids[start:end]]
            pieces = [
                self._text[slice(*span)] if piece == unknown else piece
                for piece, span in zip(pieces, spans[start:end], strict=True)
            ]
            found.append(
                {
                    "entity_group": group,
                    "score": float(best[start:end].mean()),
                    "word": backend.decoder.decode(pieces) if backend.decoder else " ".join(pieces),
                    "start": spans[start][0],
                    "end": spans[end - 1][1],
                }
            )
        return found
