"""Our attention core for any model that computes its attention through "sdpa".

Intercepting the whole of an attention module would cost a microsecond for each of its dozens of
small operations. So we wrap the registered function instead, under its own name. The wrapper adds
interception for a converted module, and nothing for any other.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling

from seqfuse.torch._internals import with_mode
from seqfuse.torch._thresholds import LEAST_DECODING
from seqfuse.torch._transformers import HAS_REGISTRY, AttentionInterface
from seqfuse.torch.convert._forward import has_foreign_mode
from seqfuse.torch.convert._interception import Interception
from seqfuse.torch.dispatch._routing import why_left_to_stock
from seqfuse.torch.guard._attachment import attachment_of

_WRAPPED: dict[Callable[..., Any], Callable[..., Any]] = {}


def unwrapped(function: Any) -> Any:
    return _WRAPPED.get(function, function)


def is_wrapped() -> bool:
    """False once somebody else has registered a function in its place."""
    return HAS_REGISTRY and AttentionInterface()["sdpa"] in _WRAPPED


def _repays(query: Tensor, key: Tensor) -> bool:
    if why_left_to_stock(query, "attention") or has_foreign_mode():
        return False
    return is_compiling() or query.shape[-2] > 1 or query.numel() * key.shape[-2] >= LEAST_DECODING


def wrap_sdpa() -> None:
    if is_wrapped() or not HAS_REGISTRY:
        return
    registered = AttentionInterface()["sdpa"]

    @wraps(registered)
    def attend(module: nn.Module, query: Tensor, key: Tensor, *rest: Any, **keywords: Any) -> Any:
        if not (isinstance(module, nn.Module) and attachment_of(module) and _repays(query, key)):
            return registered(module, query, key, *rest, **keywords)
        return with_mode(Interception(), registered, module, query, key, *rest, **keywords)

    _WRAPPED[attend] = registered
    AttentionInterface.register("sdpa", attend)
