"""Running a layer's usual call again, natively. In Python it would take longer than its kernel.

Now and then a call without gradients is watched. If it came to one operator, which read the
arguments and parameters where they lie and wrote the results, that is recorded. A later call goes
straight to the same plan if all that the Python code could have asked is still the same:

    the module's class and attributes, and which of its weights are packed
    the type, dtype, device, shape and strides of each argument and parameter
    that there is no autocast, mode, tracer or transform

Every address is read anew, so no value is ever stale. replay.cc makes the comparison.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from threading import get_ident
from types import MethodType, NoneType
from typing import Any, NamedTuple

from torch import Tensor, get_num_threads, nn
from torch.compiler import is_dynamo_compiling

from seqfuse._native import Replay
from seqfuse.torch import _internals
from seqfuse.torch._thresholds import MOST_CALLS_BETWEEN_RECORDINGS
from seqfuse.torch.dispatch._operators import WATCHED, Operator, Options, Run
from seqfuse.torch.frozen._weight import FrozenWeight
from seqfuse.torch.guard._attachment import ATTACHMENT, Method
from seqfuse.torch.guard._guard import Guard, contents_of

# The forwards of these ask nothing but the above.
REPLAYED = (
    *(nn.Embedding, nn.LayerNorm, nn.Linear, nn.RMSNorm),
    *(nn.LSTM, nn.LSTMCell, nn.GRU, nn.GRUCell, nn.RNN, nn.RNNCell),
)


class _Library(NamedTuple):
    """What a replay takes from PyTorch."""

    parameters_name: str = _internals.PARAMETERS
    allocate: Callable[..., Tensor] = _internals.empty_strided_on_cpu
    count_threads: Callable[[], int] = get_num_threads
    # Each of these must return false.
    obstacles: tuple[Callable[[], Any], ...] = (_internals.is_autocast_on, *_internals.TRACERS)


_LIBRARY = _Library()
_ATTRIBUTES = (_internals.NO_FORWARD_MODE, (Operator, "run", Operator.run))


class _Recording(NamedTuple):
    guard: Guard
    # Each one's name and type, and for a frozen weight, the attribute that the kernel reads.
    parameters: tuple[tuple[str, type, str | None], ...]
    mirror_name: str  # Of a list that, if the module has it, must hold the same parameters.
    arguments: Any  # Their types.
    result: Any  # The [shape, strides, dtype] of each tensor in it.
    inputs: list[Any]  # What the arguments and then the parameters were.
    # The operator's: a name, a value, and which of the inputs and then the results it lies in.
    entries: list[tuple[str, Any, int]]
    options: Options


def call_and_record(forward: Method, module: nn.Module, arguments: tuple[Any, ...]) -> Any:
    """For a call without gradients, that the module's replay did not take."""
    if is_dynamo_compiling() or not (attachment := module.__dict__.get(ATTACHMENT)):
        return forward(module, *arguments)
    count = attachment.calls_not_replayed = attachment.calls_not_replayed + 1
    if count & (count - 1) and count % MOST_CALLS_BETWEEN_RECORDINGS:
        return forward(module, *arguments)
    if not _is_bare(module) or _internals.is_tracing() or _internals.is_autocast_on():
        return forward(module, *arguments)

    attributes, parameters = dict(dict.items(vars(module))), dict(_internals.parameters_of(module))
    runs: list[Run] = []
    try:
        WATCHED[get_ident()] = runs
        result = forward(module, *arguments)
    finally:
        WATCHED.pop(get_ident(), None)
    if len(runs) == 1:
        with suppress(_NotReplayable):
            recording = _record(type(module), attributes, parameters, arguments, runs[0], result)
            attributes[ATTACHMENT].replay = Replay(runs[0].operator.native, recording, _LIBRARY)
    return result


def _is_bare(module: nn.Module) -> bool:
    """A subclass's property or a buffer may stand for a weight, and a replay looks at neither."""
    return type(module) in REPLAYED and not _internals.buffers_of(module)


class _NotReplayable(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _NotReplayable


def _record(
    kind: type,
    attributes: dict[str, Any],
    parameters: dict[str, Any],
    arguments: tuple[Any, ...],
    run: Run,
    result: Any,
) -> _Recording:
    _require("max_norm" not in run.options)  # It writes to the table, and tells autograd so.
    if (mirror := attributes.get(_internals.RECURRENT_WEIGHTS)) is not None:
        _require(list(map(id, mirror)) == list(map(id, parameters.values())))
    operands = {name: tensor for name, tensor in run.tensors.items() if tensor is not None}
    forms = {name: _form_read(weight, operands) for name, weight in parameters.items()}
    inputs = list(_leaves(arguments))
    _require(all(type(tensor) in (Tensor, nn.Parameter) for tensor in inputs))
    for name, weight in parameters.items():
        if weight is not None:
            inputs.append(getattr(weight, form) if (form := forms[name]) else weight)

    # Each operand must be the whole of just one input or result, and the other way round.
    operands.update(zip(run.wanted, run.outputs, strict=False))
    _require(len(operands) == len(values := [*inputs, *_leaves(result)]))
    sources, places = list(map(_memory_of, values)), list(map(_memory_of, operands.values()))
    _require(len(sources) == len(set(sources)) and set(sources) == set(places))
    settings = {name: _setting(name, value) for name, value in attributes.items()}
    return _Recording(
        Guard(attributes=_ATTRIBUTES, contents=contents_of([kind], [settings])),
        tuple((name, type(weight), forms[name]) for name, weight in parameters.items()),
        _internals.RECURRENT_WEIGHTS,
        _each_leaf(type, arguments),
        _each_leaf(lambda tensor: [tuple(tensor.shape), tensor.stride(), tensor.dtype], result),
        inputs,
        [(*entry, sources.index(at)) for entry, at in zip(operands.items(), places, strict=True)],
        run.options,
    )


def _form_read(weight: Any, operands: dict[str, Any]) -> str | None:
    if type(weight) is not FrozenWeight:
        _require(type(weight) in (Tensor, nn.Parameter, NoneType))
        return None
    for form in ("packed", "kept"):
        if any(operand is getattr(weight, form) for operand in operands.values()):
            return form
    raise _NotReplayable


def _memory_of(value: Any) -> object:
    if not isinstance(value, Tensor):
        return id(value)  # A packed weight.
    _require(value.is_cpu and value.numel() > 0)
    return value.data_ptr(), value.numel(), value.dtype


def _setting(name: str, value: Any) -> Any:
    """What can change without being replaced must be nothing that a forward takes for an option."""
    if all(type(leaf) in (bool, int, float, str) for leaf in _leaves(value)):
        return value
    _require(name.startswith("_") or isinstance(value, MethodType))
    return ...


def _leaves(value: Any) -> Iterator[Any]:
    if type(value) is tuple:
        for item in value:
            yield from _leaves(item)
    elif value is not None:
        yield value


def _each_leaf(change: Callable[[Any], Any], value: Any) -> Any:
    if type(value) is tuple:
        return tuple(_each_leaf(change, item) for item in value)
    return change(value)
