"""Whole models, from their checkpoints, on NumPy arrays."""

import os
import threading
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from seqfuse import _native
from seqfuse._native import ArgumentError

Floats = NDArray[np.float32]
State = Floats | tuple[Floats, Floats]  # As in PyTorch: h, or an LSTM's (h, c).


def _integers(name: str, values: ArrayLike | None) -> NDArray[np.int64] | None:
    if values is None:
        return None
    array = np.asarray(values)
    if array.size and array.dtype.kind not in "iu":
        raise ArgumentError(f"{name} must be integers, got {array.dtype}")
    return array.astype(np.int64, copy=False)


def _floats(name: str, values: ArrayLike) -> Floats:
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise ArgumentError(f"{name} must be real numbers, got {array.dtype}")
    return array.astype(np.float32, copy=False)


class EncoderModel:
    """A text encoder, from ``load_encoder``. Any threads may call it at once.

    A batch is padded, as ``[samples, tokens]``; or packed, as ``[tokens]`` with ``token_offsets``
    rising from 0 to ``tokens``; or a single sample, as ``[tokens]``. ``threads`` is the most to
    use, and by default OpenMP's maximum.
    """

    def __init__(self, native: _native.EncoderModel) -> None:
        self._native = native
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
        ids, offsets = _integers("input_ids", ids), _integers("token_offsets", offsets)
        rows = np.shape(ids)
        if pooled and offsets is not None:
            rows = (max(offsets.size - 1, 0),)
        elif pooled:
            rows = rows[:-1] or (min(np.size(ids), 1),)
        y = np.empty((*rows, self.embedding_size if pooled else self.hidden_size), np.float32)
        arrays = {
            "input_ids": ids,
            "attention_mask": None if mask is None else _floats("attention_mask", mask),
            "token_type_ids": _integers("token_type_ids", types),
            "token_offsets": offsets,
            "y": y,
        }
        self._native.run(arrays, pooled, threads)
        return y


def load_encoder(
    folder: str | os.PathLike[str],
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
    options = precision or "exact", pooling, normalize, bool(prepared_text)
    return EncoderModel(_native.EncoderModel(os.fsencode(folder), *options))


class RecurrentModel:
    """An LSTM, a GRU or an RNN, from ``load_recurrent``. Any threads may call it at once."""

    def __init__(self, native: _native.RecurrentModel, batch_first: bool) -> None:
        self._native = native
        self.batch_first = batch_first
        self.kind = native.kind
        self.input_size = native.input_size
        self.hidden_size = native.hidden_size
        self.output_size = native.directions * native.h_size
        self.num_layers = native.num_layers
        self.bidirectional = native.directions == 2

    def __repr__(self) -> str:
        return f"<seqfuse {self.kind} model from {self.input_size} to {self.output_size} features>"

    def __call__(
        self,
        x: ArrayLike,
        state: State | None = None,
        *,
        lengths: ArrayLike | None = None,
        threads: int = 0,
    ) -> Floats:
        """The last layer's output, with the shapes of the PyTorch module. Zero past ``lengths``."""
        return self.run(x, state, lengths=lengths, threads=threads)[0]

    def run(
        self,
        x: ArrayLike,
        state: State | None = None,
        *,
        lengths: ArrayLike | None = None,
        threads: int = 0,
    ) -> tuple[Floats, State]:
        """The same, and the final state."""
        x = self._input(x)
        y = np.empty((*x.shape[:-1], self.output_size), np.float32)
        x = self._swapped(x)
        arrays = {"x": x, "lengths": _integers("lengths", lengths), "y": self._swapped(y)}
        final = self._new_state(x.shape[1:-1])
        initial = {} if state is None else _initial(state, final)
        self._native.run(arrays | initial | final, threads)
        return y, _as_state(final)

    def stream(self, max_steps: int, batch: int = 1) -> "RecurrentStream":
        """A stream that takes ``batch`` sequences in blocks of at most ``max_steps``."""
        return RecurrentStream(self, max_steps, batch)

    def _input(self, x: ArrayLike) -> Floats:
        x = _floats("x", x)
        if x.ndim not in (2, 3) or x.shape[-1] != self.input_size:
            raise ArgumentError(
                f"x must have 2 or 3 axes, and {self.input_size} features on the last, "
                f"got shape {x.shape}"
            )
        return x

    def _swapped(self, array: Floats) -> Floats:
        """From the caller's order of steps and batch to the library's, or back."""
        return array.swapaxes(0, 1) if self.batch_first and array.ndim == 3 else array

    def _new_state(self, batch: tuple[int, ...]) -> dict[str, Floats]:
        native = self._native
        widths = {"hy": native.h_size} | ({"cy": self.hidden_size} if self.kind == "lstm" else {})
        units = native.num_layers * native.directions
        return {name: np.empty((units, *batch, size), np.float32) for name, size in widths.items()}


def _as_state(arrays: dict[str, Floats]) -> State:
    return (arrays["hy"], arrays["cy"]) if "cy" in arrays else arrays["hy"]


def _initial(state: State, like: dict[str, Floats]) -> dict[str, Floats]:
    parts = [_floats("state", part) for part in (state if isinstance(state, tuple) else [state])]
    expected, given = ([array.shape for array in arrays] for arrays in (like.values(), parts))
    if given != expected:
        raise ArgumentError(f"state must be arrays of shapes {expected}, got {given}")
    return dict(zip(("hx", "cx"), parts, strict=False))


class RecurrentStream:
    """Takes sequences through a model a block at a time, and carries their state."""

    def __init__(self, model: RecurrentModel, max_steps: int, batch: int) -> None:
        self._native = _native.RecurrentStream(model._native, max_steps, batch)
        self._lock = threading.Lock()  # A call releases the GIL.
        self.model = model
        self.max_steps = max_steps
        self.batch = batch

    def __call__(self, x: ArrayLike) -> Floats:
        """The output for the next block. With a batch of 1, x may leave that axis out."""
        x = np.ascontiguousarray(self.model._swapped(self.model._input(x)))
        batch = x.shape[1] if x.ndim == 3 else 1
        if batch != self.batch:
            raise ArgumentError(f"x must have the stream's batch of {self.batch}, got {batch}")
        y = np.empty((*x.shape[:-1], self.model.output_size), np.float32)
        with self._lock:
            self._native.run(x, y)
        return self.model._swapped(y)

    def reset(self) -> None:
        """Zeroes the state."""
        with self._lock:
            self._native.reset()

    @property
    def state(self) -> State:
        """A copy, as ``[num_layers, batch, features]``. Assign to it to go on from another."""
        arrays = self.model._new_state((self.batch,))
        with self._lock:
            self._native.copy_state(arrays)
        return _as_state(arrays)

    @state.setter
    def state(self, state: State) -> None:
        arrays = _initial(state, self.model._new_state((self.batch,)))
        with self._lock:
            self._native.copy_state(arrays)


def load_recurrent(
    file: str | os.PathLike[str],
    prefix: str | None = None,
    precision: str | None = None,
    *,
    nonlinearity: str | None = None,
    batch_first: bool = False,
) -> RecurrentModel:
    """Loads a ``torch.nn`` LSTM, GRU or RNN, or its cell, from a state_dict in a safetensors file.

    prefix: the module's path in the state_dict. It may be left out if there is only one.
    precision: of its products, ``"bfloat16"`` or ``"int8"``. By default they are float32.
    nonlinearity: ``"tanh"`` or ``"relu"``. An RNN needs it, since its file does not say.
    batch_first: your inputs and outputs have the batch before the steps.
    """
    native = _native.RecurrentModel(os.fsencode(file), prefix, precision or "exact", nonlinearity)
    return RecurrentModel(native, batch_first)
