"""The signature and docstring of each NumPy operator, from its description."""

from dataclasses import dataclass
from inspect import Parameter, Signature
from typing import Any, Literal

import numpy as np

from seqfuse import _native

_REQUIRED = Parameter.empty
_SCALARS = {"bool": bool, "int": int, "float": float}
_DTYPES = {
    "data": "floats",
    "data_or_float32": "floats like the data, or float32",
    "accumulator": "float32, or float64 with float64 data",
    "index": "int32 or int64",
    "int64": "int64",
    "bool": "bool",
    "flag": "bool, or 0 and 1",
}
_NO_PRACTICAL_LIMIT = 2**40
_INTRODUCTIONS = {
    "Inputs": "An axis in parentheses may be left out. Of `a | b`, the first that is known holds.",
    "Outputs": "Pass True to allocate one, an array to write to, or AddTo(array).",
}


@dataclass
class _Argument:
    name: str
    annotation: Any
    default: Any
    meaning: str

    def line(self) -> str:
        default = "" if self.default is _REQUIRED else f"={self.default!r}"
        return f"    {self.name}{default}" + (f": {self.meaning}" if self.meaning else "")


def _axis(word: str) -> str:
    text = "any" if word == "_" else word.rstrip("?:").replace("|", " | ")
    return f"({text})" if word.endswith("?") else text


def _tensor(slot: _native.Slot) -> _Argument:
    if slot.is_seed:
        return _Argument(slot.name, int | None, None, "an integer, needed when dropout is active")
    axes = slot.pattern.split()
    count = _axis(axes.pop(0)) if slot.is_list else ""
    notes = [f"[{', '.join(map(_axis, axes))}]", _DTYPES[slot.kind]]
    annotation: Any = np.ndarray
    if slot.packable:
        annotation |= _native.PackedWeight
    if slot.broadcasts:
        notes.append("any axis may be 1")
    if slot.is_list:
        annotation = list[annotation]
        notes[0] = f"a list of length {count}, each {notes[0]}"
    elif slot.role == "input" and slot.kind == "index":
        annotation |= list[int]

    if slot.role == "output":
        annotation |= _native.AddTo | bool
    default: Any = True if slot.role == "output" else _REQUIRED
    if slot.optional:
        annotation, default = annotation | None, None
    return _Argument(slot.name, annotation, default, "; ".join(notes))


def _option(option: _native.Option, default: Any) -> _Argument:
    annotation: Any = Literal.__getitem__(tuple(option.choices)) if option.choices else None
    annotation = annotation or _SCALARS[option.type]
    if option.choices:
        meaning = "one of " + ", ".join(map(repr, option.choices))
    elif option.type == "bool" or option.low <= -_NO_PRACTICAL_LIMIT:
        meaning = ""
    elif option.high >= _NO_PRACTICAL_LIMIT:
        meaning = f"at least {option.low:.10g}"
    else:
        meaning = f"from {option.low:.10g} to {option.high:.10g}"

    if default is None:
        annotation |= None
    elif not option.choices and not option.low <= default <= option.high:
        default = _REQUIRED
    return _Argument(option.name, annotation, default, meaning)


def describe(operator: _native.Operator, summary: str, returns: type) -> tuple[Signature, str]:
    """Leaves out the saved state, which ``save_for_backward`` looks after."""
    slots = [slot for slot in operator.slots if not slot.name.startswith("saved_")]
    defaults = operator.defaults
    sections = {
        "Inputs": [_tensor(slot) for slot in slots if slot.role == "input"],
        "Outputs": [_tensor(slot) for slot in slots if slot.role == "output"],
        "Options": [_option(option, defaults[option.name]) for option in operator.options],
        "Running": [
            _Argument("save_for_backward", bool, False, "keeps what Result.backward needs"),
            _Argument("threads", int, 0, "the most to use; 0 takes OpenMP's maximum"),
            _Argument("implementation_index", int | None, None, "forces one of implementations"),
        ],
    }
    parameters = [
        Parameter(one.name, Parameter.KEYWORD_ONLY, default=one.default, annotation=one.annotation)
        for arguments in sections.values()
        for one in arguments
        if one.name.isidentifier()  # A backward operator's "grad.x" is not.
    ]
    paragraphs = [summary, "Takes keyword arguments, and returns its tensors as attributes."]
    for title, arguments in sections.items():
        heading = f"{title}. {_INTRODUCTIONS.get(title, '')}".rstrip()
        paragraphs.append("\n".join([heading, *(one.line() for one in arguments)]))
    return Signature(parameters, return_annotation=returns), "\n\n".join(paragraphs).lstrip()
