"""An LSTM, a GRU or an RNN from a state_dict, on NumPy arrays."""

import threading
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from seqfuse import _native
from seqfuse._models._inputs import Floats, floats, integers
from seqfuse._models._source import LoadedModel, Source, SourceLike
from seqfuse._native import ArgumentError

State = Floats | tuple[Floats, Floats]  # As in PyTorch: h, or an LSTM's (h, c).


class RecurrentModel(LoadedModel):
    """An LSTM, a GRU or an RNN, from ``load_recurrent``. Any threads may call it at once."""

    def __init__(self, source: Source, batch_first: bool, **options: Any) -> None:
        super().__init__(RecurrentModel, source, batch_first=batch_first, **options)
        self._native = native = _native.RecurrentModel(bytes(source), **options)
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
        arrays = {"x": x, "lengths": integers("lengths", lengths), "y": self._swapped(y)}
        final = self._new_state(x.shape[1:-1])
        initial = {} if state is None else _initial(state, final)
        self._native.run(arrays | initial | final, threads)
        return y, _as_state(final)

    def stream(self, max_steps: int, batch: int = 1) -> "RecurrentStream":
        """A stream that takes ``batch`` sequences in blocks of at most ``max_steps``."""
        return RecurrentStream(self, max_steps, batch)

    def _input(self, x: ArrayLike) -> Floats:
        x = floats("x", x)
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
    parts = [floats("state", part) for part in (state if isinstance(state, tuple) else [state])]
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
    file: SourceLike,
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
    options = {"prefix": prefix, "precision": precision or "exact", "nonlinearity": nonlinearity}
    return RecurrentModel(Source.of_file(file), batch_first, **options)
