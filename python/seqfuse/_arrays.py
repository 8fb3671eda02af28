"""The operators on NumPy arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqfuse import _native
from seqfuse._arguments import DTYPE_NAMES, flatten, slot_of


def _allocate(shape: tuple[int, ...], dtype: int, model: Any, _first: Any) -> NDArray[Any]:
    if isinstance(model, np.ndarray) and model.shape == shape and 0 not in model.strides:
        return np.empty_like(model, DTYPE_NAMES[dtype])
    return np.empty(shape, DTYPE_NAMES[dtype])


_ALLOCATOR = _native.Allocator(np.empty_like, _allocate)


class Result:
    """The tensors of a finished call, as attributes: ``result.y``."""

    def __init__(
        self, operator: "Operator", tensors: dict[str, Any], options: dict[str, Any]
    ) -> None:
        self._operator = operator
        self._options = options
        self.__dict__.update(tensors)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the call has no tensor named {name}")

    def __repr__(self) -> str:
        return f"Result({', '.join(name for name in vars(self) if not name.startswith('_'))})"

    def backward(self, **gradients: Any) -> "Result":
        """Runs the backward operator, and returns the gradients under their tensors' names.

        Give an output's gradient as an array. For an input's, give ``True`` to have it allocated,
        an array to write it to, or ``AddTo(array)``.
        """
        if self._operator.backward_name is None:
            raise _native.ArgumentError(f"{self._operator.name} has no backward pass")
        operator = Operator(self._operator.backward_name)
        tensors = {name: value for name, value in vars(self).items() if name in operator.slots}
        tensors = {name: getattr(value, "array", value) for name, value in tensors.items()}
        self._check_not_overwritten(tensors)
        for name, gradient in gradients.items():
            given = vars(self).get(name)
            many = gradient is True and isinstance(given, list | tuple)
            tensors["grad." + name] = [True] * len(given or ()) if many else gradient
        done = vars(operator(**tensors, **self._options))
        return Result(operator, {name: done["grad." + name] for name in gradients}, {})

    def _check_not_overwritten(self, needed: dict[str, Any]) -> None:
        """A norm saves nothing, so its forward call may not have known that this would follow."""
        arrays = {name: one for name, one in vars(self).items() if isinstance(one, np.ndarray)}
        for output in arrays.keys() - needed.keys():
            for name in arrays.keys() & needed.keys():
                both = self._operator.slots[output].role, self._operator.slots[name].role
                if both == ("output", "input") and np.shares_memory(arrays[output], arrays[name]):
                    raise _native.ArgumentError(
                        f"{self._operator.backward_name}: {output} overwrites {name}, which "
                        f"backward reads; to train, give {output} memory of its own"
                    )


class Operator:
    """An operator, called with its tensors and options by name.

    The names are those of the C++ API. Required outputs are allocated unless they are given; for
    an optional one, pass ``True``. Four more arguments are common to all operators:

    seed: an integer, needed when dropout is active.
    save_for_backward: keeps the state that ``Result.backward`` needs.
    threads: the most to use; by default, OpenMP's maximum.
    implementation_index: forces one of ``implementations``.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._native = _native.operators[name]
        self.slots = {slot.name: slot for slot in self._native.slots}
        self.backward_name = self._native.backward
        self.option_names = {option.name for option in self._native.options}

    @property
    def implementations(self) -> dict[int, str]:
        """Those that this machine can run, by index, in order of preference."""
        return self._native.implementations

    def __repr__(self) -> str:
        return f"<seqfuse operator {self.name}>"

    def __call__(
        self,
        *,
        save_for_backward: bool = False,
        threads: int = 0,
        implementation_index: int | None = None,
        **arguments: Any,
    ) -> Result:
        options = {name: arguments.pop(name) for name in self.option_names & arguments.keys()}
        if isinstance(arguments.get("seed"), int | np.integer):
            arguments["seed"] = np.array(int(arguments["seed"]) % 2**64, np.uint64).view(np.int64)
        for name, slot in self.slots.items():
            if slot.role == "output" and not slot.optional and arguments.get(name) is None:
                arguments[name] = True
        entries = {name: value for name, value in flatten(arguments).items() if value is not False}
        wanted = tuple(name for name, value in entries.items() if value is True)
        given = {name: value for name, value in entries.items() if value is not True}
        outputs = self._native.call(
            given, options, wanted, save_for_backward, _ALLOCATOR, threads, implementation_index
        )

        saved = [name for name, slot in self.slots.items() if slot.role == "saved"]
        names = [*wanted, *(name for name in saved if given.get(name) is None)]
        entries.update(zip(names, outputs, strict=False))
        tensors: dict[str, Any] = {}
        for name, value in entries.items():
            if name in self.slots:
                tensors[name] = value
            else:
                tensors.setdefault(slot_of(name), []).append(value)
        options.update(threads=threads, implementation_index=implementation_index)
        if self.name == "embedding":  # Its backward pass is not given the table.
            options["num_embeddings"] = len(tensors["weight"]) * options.get("nranks", 1)
        return Result(self, tensors, options)


def pack_weight(weight: NDArray[Any], precision: str = "exact") -> _native.PackedWeight:
    """A copy of an ``[out, in]`` weight in the order the matrix product reads it, for inference.

    A call that takes it multiplies at its ``precision``: ``"exact"``, ``"bfloat16"`` or ``"int8"``.
    The call's arrays keep their dtypes.
    """
    return _native.PackedWeight(weight, precision)
