"""The forward that a converted instance is given. It steps aside whenever ours might differ."""

import sys
from functools import wraps
from typing import Any

from torch import is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from seqfuse._native import is_usual_call
from seqfuse.torch._attachment import ATTACHMENT, Method, Role, attach, attachment_of
from seqfuse.torch._internals import (
    count_function_modes,
    function_mode_at,
    function_modes,
    may_break_graph,
    pop_function_mode,
    push_function_mode,
    uncompiled,
)
from seqfuse.torch._known_code import KnownCode
from seqfuse.torch._replay import REPLAYED, call_and_record

_ANY_CODE = KnownCode(nn.Module, ())


class OurMode(TorchFunctionMode):
    """A converted module lifts it for its own call, where it would only cost time."""


def _without_our_mode(ours: Method, /, *arguments: Any, **keywords: Any) -> Any:
    mode = pop_function_mode()
    try:
        return ours(*arguments, **keywords)
    finally:
        push_function_mode(mode)


def has_foreign_mode() -> bool:
    """A user's TorchFunctionMode may change any stock function, as a patch would."""
    if is_dynamo_compiling():
        return False
    packages = (type(mode).__module__.partition(".")[0] for mode in function_modes())
    return any(package not in ("torch", "seqfuse") for package in packages)


def _called_module(bound: nn.Module, caller: Any) -> nn.Module:
    """A clone made by copying a module's dict has methods that are bound to the original.

    So the forward is handed the wrong module, and only the frame of Module.__call__ has the right
    one. That is then given methods of its own.
    """
    attachment = attachment_of(bound)
    if caller is bound or attachment is None or not isinstance(caller, nn.Module):
        return bound
    if attachment_of(caller) is not attachment:
        return bound
    attach(caller)
    return caller


def _is_quicker_uncompiled(module: nn.Module) -> bool:
    """A whole model that is one operator leaves a compiler nothing to do but add its guards."""
    attachment = attachment_of(module)
    is_whole = attachment is not None and attachment.role is Role.TRANSFORMERS_MODEL
    return is_whole and not is_grad_enabled() and may_break_graph()


def forward_through(
    ours: Method, code: KnownCode = _ANY_CODE, like: Method | None = None
) -> Method:
    """It calls ``ours`` while ``code`` is unchanged. Trainers and exporters read its signature."""
    extras = set() if like else set(ours.__kwdefaults__ or ())
    is_replayed = code.kind in REPLAYED

    @wraps(like or ours)
    def forward(self: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        if is_dynamo_compiling():
            if _is_quicker_uncompiled(self):
                return as_it_is(self, *arguments, **keywords)
            if code.why_changed(self):
                return type(self).forward(self, *arguments, **keywords)
        elif (modes := count_function_modes()) or not is_usual_call(self, ATTACHMENT, code.flat):
            is_intercepted = modes == 1 and isinstance(function_mode_at(0), OurMode)
            if is_intercepted and is_usual_call(self, ATTACHMENT, code.flat):
                return _without_our_mode(ours, self, *arguments, **keywords)
            self = _called_module(self, sys._getframe(1).f_locals.get("self"))
            if code.why_changed(self) or (has_foreign_mode() and extras.isdisjoint(keywords)):
                return type(self).forward(self, *arguments, **keywords)
        elif is_replayed and not (keywords or is_grad_enabled()):
            replay = self.__dict__[ATTACHMENT].replay
            result = replay and replay.run(self, arguments)
            return call_and_record(ours, self, arguments) if result is None else result
        if keywords or len(arguments) != 1:
            return ours(self, *arguments, **keywords)
        return ours(self, arguments[0])  # Unpacking takes 3% of a small norm's time.

    # torch.compile keeps a few graphs for each code object, so each class needs its own.
    forward.__code__ = forward.__code__.replace()  # type: ignore[attr-defined]
    as_it_is = uncompiled(forward)
    return forward
