"""A text encoder: hidden states and embeddings."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from seqfuse import _native
from seqfuse._models._ids import Batch, given_batch, ids_shape, sample_count
from seqfuse._models._inputs import Floats, checked_count
from seqfuse._models._jobs import Job
from seqfuse._models._source import LoadedModel, Source, SourceLike
from seqfuse._models._texts import TextReader


class EncoderModel(LoadedModel):
    """A text encoder, from ``load_encoder``. Any threads may call it at once.

    ``encode`` takes texts, and the other calls a batch of ids. That is padded, as
    ``[samples, tokens]``; or a list of lists of any lengths; or packed, as ``[tokens]`` with
    ``token_offsets`` rising from 0 to ``tokens``; or a single sample, as ``[tokens]``. ``threads``
    is the most to use, and by default OpenMP's maximum.
    """

    def __init__(self, source: Source, **options: Any) -> None:
        super().__init__(EncoderModel, source, **options)
        self._native = native = _native.EncoderModel(bytes(source), **options)
        self._reader = TextReader(native)
        self.hidden_size = native.hidden_size
        self.embedding_size = native.embedding_size
        self.vocabulary_size = native.vocabulary_size
        self.max_tokens = native.max_tokens

    def __repr__(self) -> str:
        return f"<seqfuse encoder model of hidden size {self.hidden_size}>"

    def encode(
        self,
        texts: str | Iterable[str],
        prompt_name: str | None = None,
        prompt: str | None = None,
        *,
        truncate_dim: int | None = None,
        normalize_embeddings: bool = False,
        threads: int = 0,
    ) -> Floats:
        """What sentence-transformers' ``encode`` gives: ``[texts, features]``, or for a lone string
        ``[features]``. A text is truncated to ``max_tokens``.

        prompt_name, prompt: one of the folder's prompts, or your own, to go before each text.
        truncate_dim: keeps only so many features.
        normalize_embeddings: gives what is kept length 1.
        """
        size = checked_count("truncate_dim", truncate_dim, 1) or self.embedding_size
        size = min(size, self._native.untruncated_size())
        if _is_list_of_ids(texts) and prompt is None and prompt_name is None:
            self._native.check_takes_ids()
            y = self._embed(given_batch(texts, None, None, None), size, None, threads)
        else:
            y = self._encode(Job(texts, threads), self._reader.prompt(prompt_name, prompt), size)
        if normalize_embeddings:
            y /= np.sqrt(np.einsum("ij,ij->i", y, y)).clip(1e-12)[:, None]
        return y[0] if isinstance(texts, str) else y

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
        batch = given_batch(input_ids, attention_mask, token_type_ids, token_offsets)
        y = np.empty((*ids_shape(batch), self.hidden_size), np.float32)
        self._native.states(batch | {"y": y}, threads)
        return y

    def embed(
        self,
        input_ids: ArrayLike,
        attention_mask: ArrayLike | None = None,
        token_type_ids: ArrayLike | None = None,
        *,
        token_offsets: ArrayLike | None = None,
        prompt_tokens: int | None = None,
        threads: int = 0,
    ) -> Floats:
        """The pooled embeddings, as ``[samples, embedding_size]``.

        prompt_tokens: for a model that leaves its prompt out of the pooling, how many of each
            sample's first tokens that is.
        """
        self._native.check_takes_ids()
        batch = given_batch(input_ids, attention_mask, token_type_ids, token_offsets)
        return self._embed(batch, self.embedding_size, prompt_tokens, threads)

    def _embed(self, batch: Batch, size: int, prompt_tokens: int | None, threads: int) -> Floats:
        y = np.empty((sample_count(batch), size), np.float32)
        self._native.embed(batch | {"y": y}, prompt_tokens, threads)
        return y

    def _encode(self, job: Job, prompt: str, size: int) -> Floats:
        if self._native.has_default_pooling and self._reader.tokenizer.settings.get(
            "chat_template"
        ):
            raise NotImplementedError(
                "this is a chat model with no modules.json, so sentence-transformers would put "
                "each text in its chat template; to embed texts as they are, load it with a pooling"
            )
        prompt_tokens = self._reader.prompt_tokens(prompt)

        def compute(items: list[Any], threads: int) -> Floats:
            batch = self._reader.batch(items, prompt, threads)
            return self._embed(batch, size, prompt_tokens, threads)

        return job.rows(compute)


def _is_list_of_ids(texts: Any) -> bool:
    first = texts[0] if isinstance(texts, list | tuple) and texts else None
    return isinstance(first, list | tuple | np.ndarray) and np.asarray(first).dtype.kind in "iu"


def load_encoder(
    folder: SourceLike,
    precision: str | None = None,
    *,
    pooling: str | None = None,
    normalize: bool | None = None,
    prepared_text: bool = False,
) -> EncoderModel:
    """Loads a text encoder as transformers or sentence-transformers saved it.

    folder: one with config.json and safetensors, or a name on the Hugging Face Hub.
    precision: of its products, such as ``"bfloat16"`` or ``"int8"``. By default they are float32.
    pooling: in the place of all that the folder says about making an embedding:
        ``"cls"``, ``"max"``, ``"mean"``, ``"mean_sqrt_len_tokens"``, ``"weightedmean"``,
        ``"lasttoken"`` or ``"pooler"``.
    normalize: whether embeddings have length 1. By default, they are as the folder says.
    prepared_text: your ids are of texts that have the folder's default prompt, its lower-casing and
        its tokenizer's settings. If it has any of those, ``embed`` needs this. ``encode``
        applies them itself.
    """
    return EncoderModel(
        Source.of_folder(folder),
        precision=precision or "exact",
        pooling=pooling,
        normalize=normalize,
        prepared_text=bool(prepared_text),
    )
