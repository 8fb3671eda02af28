"""The operators on NumPy arrays."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqfuse import _native
from seqfuse._arguments import DTYPE_NAMES, flatten, slot_of
from seqfuse._help import describe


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

        Give the gradient of one output or more as arrays; the others count as zero. For an input's,
        give ``True`` to have it allocated, an array to write it to, or ``AddTo(array)``.
        """
        operator = self._operator._backward
        tensors = {name: value for name, value in vars(self).items() if name in operator.slots}
        tensors = {name: getattr(value, "array", value) for name, value in tensors.items()}
        self._check_not_overwritten(tensors)
        for name, gradient in gradients.items():
            given = vars(self).get(name)
            many = gradient is True and isinstance(given, list | tuple)
            tensors["grad." + name] = [True] * len(given or ()) if many else gradient
        self._fill_in_zero_gradients(tensors)
        done = vars(operator(**tensors, **self._options))
        return Result(operator, {name: done.get("grad." + name) for name in gradients}, {})

    def _fill_in_zero_gradients(self, tensors: dict[str, Any]) -> None:
        """The kernels always read y's gradient, even if the loss takes only a final state."""
        operator = self._operator
        if all(tensors.get("grad." + name) is None for name in operator._outputs):
            return
        for name in operator._required_outputs:
            if tensors.get("grad." + name) is None:
                output = vars(self)[name]
                tensors["grad." + name] = np.zeros_like(getattr(output, "array", output))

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

    ``help`` and ``inspect.signature`` give each operator's own.
    """

    def __init__(self, name: str, summary: str = "") -> None:
        self.name = name
        self._native = _native.operators[name]
        self.slots = {slot.name: slot for slot in self._native.slots}
        self.backward_name = self._native.backward
        self.option_names = {option.name for option in self._native.options}
        self.__signature__, self.__doc__ = describe(self._native, summary, Result)

        slots = self.slots.values()
        self._outputs = [slot.name for slot in slots if slot.role == "output"]
        self._required_outputs = [name for name in self._outputs if not self.slots[name].optional]
        self._saved = [slot.name for slot in slots if slot.role == "saved"]
        self._indices = [
            slot.name
            for slot in slots
            if (slot.role, slot.kind, slot.is_list) == ("input", "index", False)
        ]

    @cached_property
    def _backward(self) -> "Operator":
        if self.backward_name is None:
            raise _native.ArgumentError(f"{self.name} has no backward pass")
        return Operator(self.backward_name)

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
        for name in self._indices:
            if isinstance(arguments.get(name), (list, tuple)):
                arguments[name] = self._as_indices(name, arguments[name])
        for name in self._required_outputs:
            if arguments.get(name) is None:
                arguments[name] = True
        entries = {name: value for name, value in flatten(arguments).items() if value is not False}
        wanted = tuple(name for name, value in entries.items() if value is True)
        given = {name: value for name, value in entries.items() if value is not True}
        outputs = self._native.call(
            given, options, wanted, save_for_backward, _ALLOCATOR, threads, implementation_index
        )

        names = [*wanted, *(name for name in self._saved if given.get(name) is None)]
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

    def _as_indices(self, name: str, values: Any) -> NDArray[Any]:
        """Converts no value, so that the operator refuses 2.5 and True."""
        try:
            array = np.array(values)
        except ValueError as error:
            raise _native.ArgumentError(
                f"{self.name}: {name} has rows of unequal length"
            ) from error
        return array if array.size else array.astype(np.int64)


def pack_weight(weight: NDArray[Any], precision: str = "exact") -> _native.PackedWeight:
    """A copy of an ``[out, in]`` weight in the order the matrix product reads it, for inference.

    A call that takes it multiplies at its ``precision``: ``"exact"``, ``"bfloat16"`` or ``"int8"``.
    The call's arrays keep their dtypes.
    """
    return _native.PackedWeight(weight, precision)
