"""A text encoder: hidden states and embeddings."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from seqfuse import _native
from seqfuse._models._inputs import Floats, floats, integers
from seqfuse._models._source import LoadedModel, Source, SourceLike


class EncoderModel(LoadedModel):
    """A text encoder, from ``load_encoder``. Any threads may call it at once.

    A batch is padded, as ``[samples, tokens]``; or packed, as ``[tokens]`` with ``token_offsets``
    rising from 0 to ``tokens``; or a single sample, as ``[tokens]``. ``threads`` is the most to
    use, and by default OpenMP's maximum.
    """

    def __init__(self, source: Source, **options: Any) -> None:
        super().__init__(EncoderModel, source, **options)
        self._native = native = _native.EncoderModel(bytes(source), **options)
        self.hidden_size = native.hidden_size
        self.embedding_size = native.embedding_size
        self.vocabulary_size = native.vocabulary_size
        self.max_tokens = native.max_tokens

    def __repr__(self) -> str:
        return f"<seqfuse encoder model of hidden size {self.hidden_size}>"

    def __call__(
        self,
        input_ids: ArrayLike,
        attention_mask: ArrayLike | None = None,
        token_type_ids: ArrayLike | None = None,
        *,
        token_offsets: ArrayLike | None = None,
        threads: int = 0,
    ) -> Floats:
        """The last hidden state. Padding is not computed, and gets zeros."""
        return self._run(False, input_ids, attention_mask, token_type_ids, token_offsets, threads)

    def embed(
        self,
        input_ids: ArrayLike,
        attention_mask: ArrayLike | None = None,
        token_type_ids: ArrayLike | None = None,
        *,
        token_offsets: ArrayLike | None = None,
        threads: int = 0,
    ) -> Floats:
        """The pooled embeddings, as ``[samples, embedding_size]``."""
        return self._run(True, input_ids, attention_mask, token_type_ids, token_offsets, threads)

    def _run(
        self, pooled: bool, ids: Any, mask: Any, types: Any, offsets: Any, threads: int
    ) -> Floats:
        ids, offsets = integers("input_ids", ids), integers("token_offsets", offsets)
        rows = np.shape(ids)
        if pooled and offsets is not None:
            rows = (max(offsets.size - 1, 0),)
        elif pooled:
            rows = rows[:-1] or (min(np.size(ids), 1),)
        y = np.empty((*rows, self.embedding_size if pooled else self.hidden_size), np.float32)
        arrays = {
            "input_ids": ids,
            "attention_mask": None if mask is None else floats("attention_mask", mask),
            "token_type_ids": integers("token_type_ids", types),
            "token_offsets": offsets,
            "y": y,
        }
        self._native.run(arrays, pooled, threads)
        return y


def load_encoder(
    folder: SourceLike,
    precision: str | None = None,
    *,
    pooling: str | None = None,
    normalize: bool | None = None,
    prepared_text: bool = False,
) -> EncoderModel:
    """Loads a text encoder from a Hugging Face folder, with config.json and safetensors.

    precision: of its products, ``"bfloat16"`` or ``"int8"``. By default they are float32.
    pooling: for ``embed``, in the place of all that the folder says about making an embedding:
        ``"cls"``, ``"max"``, ``"mean"``, ``"mean_sqrt_len_tokens"``, ``"weightedmean"``,
        ``"lasttoken"`` or ``"pooler"``.
    normalize: whether embeddings have length 1. By default, they are as the folder says.
    prepared_text: your ids are of texts that have the folder's default prompt, its lower-casing and
        its tokenizer's settings. If it has any of those, ``embed`` needs this.
    """
    return EncoderModel(
        Source.of_folder(folder),
        precision=precision or "exact",
        pooling=pooling,
        normalize=normalize,
        prepared_text=bool(prepared_text),
    )
