"""What a call on a GPU takes from PyTorch, and the checks of its indices, lengths and offsets."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import torch
from torch import Tensor

from seqfuse import _native
from seqfuse.torch._internals import current_cuda_stream

__all__ = ["OPERATORS", "check", "deferred_checks"]

_BUILT = Path(_native.__file__).with_name("libseqfuse_cuda.so").exists()

# Those that take CUDA tensors. The others compute through stock PyTorch there.
OPERATORS = frozenset(
    name for name in _native.operators if _BUILT and _native.runs_on_gpu_by_default(name)
)

# The devices that have a check outstanding, while checks are deferred.
_unchecked: ContextVar[set[int] | None] = ContextVar("unchecked", default=None)


def check(device: torch.device | int | None = None) -> None:
    """Waits for the device, then raises IndexError if a call there met bad data, and forgets it.

    Calls do this themselves, except under ``deferred_checks`` and in a CUDA graph.
    """
    with torch.cuda.device(device):
        torch.cuda.synchronize()
        _native.check_gpu(torch.cuda.current_device(), torch.cuda.current_stream().cuda_stream)


@contextmanager
def deferred_checks() -> Iterator[None]:
    """Checks once, at the end, so that no call inside waits for the GPU."""
    devices: set[int] = set()
    token = _unchecked.set(devices)
    try:
        yield
    finally:
        _unchecked.reset(token)
        for device in devices:
            check(device)


def resources_for_call(
    device: int, size: int, may_fault: bool
) -> tuple[int, Tensor | None, bool, bool]:
    """For one call. PyTorch reuses the workspace only for later work on the same stream."""
    if may_fault:
        with torch.cuda.device(device):
            may_fault = not torch.cuda.is_current_stream_capturing()
    if may_fault and (deferred := _unchecked.get()) is not None:
        deferred.add(device)
        may_fault = False
    return (
        current_cuda_stream(device),
        torch.empty(size, dtype=torch.bool, device=torch.device("cuda", device)) if size else None,
        torch.backends.cuda.matmul.fp32_precision == "tf32",
        may_fault,
    )
