"""The operators on NumPy arrays."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqfuse import _native
from seqfuse._arguments import DTYPE_NAMES, LISTS, flatten, slot_of
from seqfuse._help import describe


def _allocate(shape: tuple[int, ...], dtype: int, model: Any, _first: Any) -> NDArray[Any]:
    if isinstance(model, np.ndarray) and model.shape == shape and 0 not in model.strides:
        return np.empty_like(model, DTYPE_NAMES[dtype])
    return np.empty(shape, DTYPE_NAMES[dtype])


_ALLOCATOR = _native.Allocator(np.empty_like, _allocate)


# A call's options, threads and implementation, which its backward pass gets too.
_Settings = tuple[dict[str, Any], int, int | None]


class Result:
    """The tensors of a finished call, as attributes: ``result.y``."""

    __slots__ = ("__dict__", "__weakref__", "_operator", "_settings")

    def __init__(self, operator: "Operator", tensors: dict[str, Any], settings: _Settings) -> None:
        self.__dict__ = tensors
        self._operator = operator
        self._settings = settings

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the call has no tensor named {name}")

    def __repr__(self) -> str:
        return f"Result({', '.join(vars(self))})"

    def backward(self, **gradients: Any) -> "Result":
        """Runs the backward operator, and returns the gradients under their tensors' names.

        Give the gradient of one output or more as arrays; the others count as zero. For an input's,
        give ``True`` to have it allocated, an array to write it to, or ``AddTo(array)``.
        """
        forward, own = self._operator, vars(self)
        operator = forward._backward
        tensors = {name: value for name, value in own.items() if name in operator.slots}
        for name in forward._outputs:
            if name in tensors:
                tensors[name] = _array_of(own[name])
            elif isinstance(own.get(name), np.ndarray):
                self._check_overwrites_none(name, tensors)
        for name, gradient in gradients.items():
            many = gradient is True and isinstance(own.get(name), list)
            tensors["grad." + name] = [True] * len(own[name]) if many else gradient
        # The kernels always read y's gradient, even if the loss takes only a final state.
        for name in forward._required_outputs:
            if gradients.get(name) is None and any(
                gradients.get(other) is not None for other in forward._outputs
            ):
                tensors["grad." + name] = np.zeros_like(_array_of(own[name]))
        done = operator._run(tensors, False, *self._settings)
        found = {name: done.get("grad." + name) for name in gradients}
        return Result(operator, found, self._settings)

    def _check_overwrites_none(self, output: str, needed: dict[str, Any]) -> None:
        """A norm saves nothing, so its forward call may not have known that this would follow."""
        written, operator = vars(self)[output], self._operator
        for name, array in needed.items():
            is_input = isinstance(array, np.ndarray) and name in operator._inputs
            if is_input and np.shares_memory(written, array):
                raise _native.ArgumentError(
                    f"{operator.backward_name}: {output} overwrites {name}, which "
                    f"backward reads; to train, give {output} memory of its own"
                )


def _array_of(output: Any) -> Any:
    return output.array if isinstance(output, _native.AddTo) else output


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
        self._inputs = {slot.name for slot in slots if slot.role == "input"}
        self._outputs = [slot.name for slot in slots if slot.role == "output"]
        self._required_outputs = [name for name in self._outputs if not self.slots[name].optional]
        self._saved = [slot.name for slot in slots if slot.role == "saved"]
        self._has_lists = any(slot.is_list for slot in slots)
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
        options = {}
        for name in self.option_names.intersection(arguments):
            options[name] = arguments.pop(name)
        if "seed" in arguments and isinstance(seed := arguments["seed"], int | np.integer):
            arguments["seed"] = np.array(int(seed) % 2**64, np.uint64).view(np.int64)
        for name in self._indices:
            if isinstance(arguments.get(name), LISTS):
                arguments[name] = self._as_indices(name, arguments[name])
        tensors = self._run(arguments, save_for_backward, options, threads, implementation_index)
        if self.name == "embedding":  # Its backward pass is not given the table.
            options["num_embeddings"] = len(tensors["weight"]) * options.get("nranks", 1)
        return Result(self, tensors, (options, threads, implementation_index))

    def _run(
        self,
        tensors: dict[str, Any],
        save: bool,
        options: dict[str, Any],
        threads: int,
        implementation: int | None,
    ) -> dict[str, Any]:
        """Returns the tensors with the outputs among them. Each line shows in a small call."""
        for name in self._required_outputs:
            if tensors.get(name) is None:
                tensors[name] = True
        entries = flatten(tensors) if self._has_lists else tensors
        given, wanted = {}, []
        for name, value in entries.items():
            if value is True:
                wanted.append(name)
            elif value is not False:
                given[name] = value
        outputs = self._native.call(
            given, options, tuple(wanted), save, _ALLOCATOR, threads, implementation
        )
        if save:
            wanted += [name for name in self._saved if given.get(name) is None]
        entries.update(zip(wanted, outputs))  # noqa: B905 (strict is slow)
        tensors = {}
        for name, value in entries.items():
            if value is False:
                continue
            if name in self.slots:
                tensors[name] = value
            else:
                tensors.setdefault(slot_of(name), []).append(value)
        return tensors

    def _as_indices(self, name: str, values: Any) -> NDArray[Any]:
        """Converts no value, so that the operator refuses 2.5 and True."""
        try:
            array = np.array(values)
        except ValueError as error:
            raise _native.ArgumentError(
                f"{self.name}: {name} has rows of unequal length"
            ) from error
        return array if array.size else array.astype(np.int64)


def pack_weight(
    weight: NDArray[Any], precision: str = "exact", input_sizes: Sequence[float] = ()
) -> _native.PackedWeight:
    """A copy of an ``[out, in]`` weight in the order the matrix product reads it, for inference.

    A call that takes it multiplies at its ``precision``: ``"exact"``, ``"bfloat16"``, ``"int8"``
    or ``"int4"``. The last loses less if it is given each input's usual root mean square.
    The call's arrays keep their dtypes.
    """
    return _native.PackedWeight(weight, precision, input_sizes)
