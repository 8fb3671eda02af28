"""The forward that a converted instance is given. It steps aside whenever ours might differ."""

from functools import wraps
from itertools import count
from typing import Any

from torch import is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from seqfuse._native import holds
from seqfuse.torch._internals import (
    count_function_modes,
    function_modes,
    may_break_graph,
    may_trace_rnns,
    uncompiled,
    without_mode,
)
from seqfuse.torch.convert._replay import REPLAYED, call_and_record
from seqfuse.torch.guard._attachment import Attachment, Method, Role, attachment_of
from seqfuse.torch.guard._known_code import KnownCode

_ANY_CODE = KnownCode(nn.Module, ())
# What each forward would have in its closure. PyTorch 2.10 cannot trace the objects there, in a
# method that is not bound to its module.
_CLOSURES: dict[int, tuple[Method, KnownCode, Method]] = {}
_KEYS = count()


class OurMode(TorchFunctionMode):
    """A converted module lifts it for its own call, where it would only cost time."""


def has_foreign_mode() -> bool:
    """A user's TorchFunctionMode may change any stock function, as a patch would."""
    if is_dynamo_compiling():
        return False
    packages = (type(mode).__module__.partition(".")[0] for mode in function_modes())
    return any(package not in ("torch", "seqfuse") for package in packages)


def _is_quicker_uncompiled(module: nn.Module) -> bool:
    """A whole model that is one operator leaves a compiler nothing to do but add its guards."""
    attachment = attachment_of(module)
    is_whole = attachment is not None and attachment.role is Role.TRANSFORMERS_MODEL
    return is_whole and not is_grad_enabled() and may_break_graph()


def forward_through(
    ours: Method, code: KnownCode = _ANY_CODE, like: Method | None = None
) -> Method:
    """It calls ``ours`` while ``code`` is unchanged. Trainers and exporters read its signature."""
    key, extras = next(_KEYS), () if like else tuple(ours.__kwdefaults__ or ())
    is_replayed, is_recurrent = code.kind in REPLAYED, issubclass(code.kind, nn.RNNBase)

    @wraps(like or ours)
    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        ours, code, as_it_is = _CLOSURES[key]
        # Tools that wrap a forward may bind its function to the module itself.
        module = self.module() if type(self) is Attachment else self
        if module is None:
            module = self.owner()
        if is_dynamo_compiling():
            if (is_recurrent and not may_trace_rnns()) or _is_quicker_uncompiled(module):
                return as_it_is(module, *arguments, **keywords)
            if code.why_changed(module):
                return type(module).forward(module, *arguments, **keywords)
        elif count_function_modes() or not holds(code.guard, module):
            if code.why_changed(module):
                return type(module).forward(module, *arguments, **keywords)
            modes = function_modes()
            if len(modes) == 1 and isinstance(modes[0], OurMode):
                return without_mode(modes[0], ours, module, *arguments, **keywords)
            if has_foreign_mode() and keywords.keys().isdisjoint(extras):
                return type(module).forward(module, *arguments, **keywords)
        elif is_replayed and not (keywords or is_grad_enabled()) and module is not self:
            replay = self.replay
            result = replay and replay.run(module, arguments)
            return call_and_record(ours, module, arguments) if result is None else result
        if keywords or len(arguments) != 1:
            return ours(module, *arguments, **keywords)
        return ours(module, arguments[0])  # Unpacking takes 3% of a small norm's time.

    # torch.compile keeps a few graphs for each code object, so each class needs its own.
    forward.__code__ = forward.__code__.replace()  # type: ignore[attr-defined]
    _CLOSURES[key] = ours, code, uncompiled(forward)
    return forward
