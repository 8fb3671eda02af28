"""A model with a task's head: classifying, reranking and tagging."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from seqfuse import _native
from seqfuse._models._entities import TaggedText
from seqfuse._models._ids import Batch, given_batch, ids_shape, packed_batch, sample_count
from seqfuse._models._inputs import Floats, checked_count, checked_text
from seqfuse._models._jobs import Job, checked_items
from seqfuse._models._source import LoadedModel, Source, SourceLike
from seqfuse._models._texts import TextReader
from seqfuse._native import ArgumentError

Texts = str | Iterable[str | Sequence[str]]  # A list may have pairs.


class ClassifierModel(LoadedModel):
    """A classifier, a reranker or a tagger, from ``load_classifier``. Any threads may call it.

    ``threads`` is the most to use, and by default OpenMP's maximum.
    """

    def __init__(self, source: Source, **options: Any) -> None:
        super().__init__(ClassifierModel, source, **options)
        self._native = native = _native.ClassifierModel(bytes(source), **options)
        self._reader = TextReader(native)
        self._labels = native.labels
        self.labels = native.labels
        self.labels_tokens = native.labels_tokens
        self.vocabulary_size = native.vocabulary_size
        self.max_tokens = native.max_tokens

    def __repr__(self) -> str:
        unit = "token" if self.labels_tokens else "sequence"
        return f"<seqfuse {unit} classifier with {len(self._labels)} labels>"

    def __call__(
        self,
        input_ids: ArrayLike,
        attention_mask: ArrayLike | None = None,
        token_type_ids: ArrayLike | None = None,
        *,
        token_offsets: ArrayLike | None = None,
        prompt_tokens: int | None = None,
        threads: int = 0,
    ) -> Floats:
        """The logits of a batch of ids, which is as an encoder's."""
        self._native.check_takes_ids()
        batch = given_batch(input_ids, attention_mask, token_type_ids, token_offsets)
        return self._score(batch, "logits", prompt_tokens, threads)

    def logits(self, texts: Texts, *, threads: int = 0) -> Any:
        """``[texts, labels]``, or from a tagger a list of ``[tokens, labels]``. An item is a text
        or a pair, and is truncated to ``max_tokens``. A lone string has no axis of texts."""
        scores = self._of_texts(texts, "logits", threads)
        return scores[0] if isinstance(texts, str) else scores

    def probabilities(self, texts: Texts, *, threads: int = 0) -> Any:
        """The same after the softmax or sigmoid that transformers' pipelines would apply."""
        scores = self._of_texts(texts, "probabilities", threads)
        return scores[0] if isinstance(texts, str) else scores

    def classify(self, texts: Texts, *, threads: int = 0) -> list[dict[str, Any]]:
        """Each item's likeliest ``label``, and its ``score``."""
        self._require(False, "classify", "tag")
        return [
            {"label": self._labels[row.argmax()], "score": float(row.max())}
            for row in self._of_texts(texts, "probabilities", threads)
        ]

    def rank(
        self,
        query: str,
        documents: Iterable[str],
        top_k: int | None = None,
        return_documents: bool = False,
        prompt_name: str | None = None,
        prompt: str | None = None,
        *,
        threads: int = 0,
    ) -> list[dict[str, Any]]:
        """Each document's ``corpus_id`` and ``score``, the best first, as ``CrossEncoder.rank``."""
        self._require(False, "rank", "tag")
        if len(self._labels) != 1:
            raise ArgumentError(
                f"rank needs a model with one score, and this has {len(self._labels)} labels; "
                "pass pairs to classify or probabilities"
            )
        query, top_k = checked_text("query", query), checked_count("top_k", top_k, 0)
        pairs: Any = [(query, document) for document in checked_items("documents", documents)]
        scores = self._of_texts(pairs, "relevance", threads, prompt_name, prompt)[:, 0]
        return [
            {"corpus_id": i, "score": float(scores[i])}
            | ({"text": pairs[i][1]} if return_documents else {})
            for i in np.argsort(-scores, kind="stable")[:top_k].tolist()
        ]

    def tag(self, text: str | Iterable[str], *, threads: int = 0) -> list[Any]:
        """A text's entities, however long it is: each one's ``entity_group``, ``score``, ``word``,
        ``start`` and ``end``. For a list of texts, a list of those."""
        self._require(True, "tag", "classify")
        self._reader.prompt(None, None)

        def compute(texts: list[Any], threads: int) -> list[Any]:
            tagged = [TaggedText(self._reader.tokenizer, text, self.max_tokens) for text in texts]
            batch = packed_batch([window for text in tagged for window in text.windows], None)
            windows = iter(_by_sample(batch, self._score(batch, "probabilities", 0, threads)))
            return [text.entities(windows, self._labels) for text in tagged]

        found = [entities for part in Job(text, threads).results(compute) for entities in part]
        return found[0] if isinstance(text, str) else found

    def _require(self, labels_tokens: bool, method: str, other: str) -> None:
        if self.labels_tokens != labels_tokens:
            unit = "each token" if self.labels_tokens else "whole texts"
            raise ArgumentError(f"this model labels {unit}, so it cannot {method}; call {other}")

    def _score(self, batch: Batch, scores: str, prompt_tokens: int | None, threads: int) -> Floats:
        rows = ids_shape(batch) if self.labels_tokens else (sample_count(batch),)
        y = np.empty((*rows, len(self._labels)), np.float32)
        self._native.score(batch | {"y": y}, scores, prompt_tokens, threads)
        return y

    def _of_texts(
        self,
        texts: Texts,
        scores: str,
        threads: int,
        prompt_name: str | None = None,
        prompt: str | None = None,
    ) -> Any:
        job = Job(texts, threads, takes_pairs=True)
        prefix = self._reader.prompt(prompt_name, prompt)
        prompt_tokens = self._reader.prompt_tokens(prefix)

        def compute(items: list[Any], threads: int) -> Any:
            batch = self._reader.batch(items, prefix, threads)
            y = self._score(batch, scores, prompt_tokens, threads)
            return _by_sample(batch, y) if self.labels_tokens else y

        if self.labels_tokens:
            return [rows for part in job.results(compute) for rows in part]
        return job.rows(compute)


def _by_sample(batch: Batch, rows: Floats) -> list[Floats]:
    return np.split(rows, batch["token_offsets"][1:])[:-1]


def load_classifier(
    source: SourceLike, precision: str | None = None, *, prepared_text: bool = False
) -> ClassifierModel:
    """Loads a model for sequence or token classification, or a CrossEncoder.

    source: a folder with config.json and safetensors, or a name on the Hugging Face Hub.
    precision: of its products, such as ``"bfloat16"`` or ``"int8"``. By default they are float32.
    prepared_text: as for ``load_encoder``. It matters only if you pass ids.
    """
    options = {"precision": precision or "exact", "prepared_text": bool(prepared_text)}
    return ClassifierModel(Source.of_folder(source), **options)
