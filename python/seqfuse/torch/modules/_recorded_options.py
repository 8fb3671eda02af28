"""Recording a recurrent module's options in its state_dict.

The record has those that change the answer and that no weight shows. It is a float32 tensor, so
that safetensors can hold it, and casting or averaging a whole state_dict keeps its meaning.
src/models/recurrent_network.cc reads it too.
"""

from typing import Any

import torch
from torch import Tensor, nn

from seqfuse._native import ArgumentError

_KEY = "_extra_state"  # PyTorch's name for it, which transformers and distributed checkpoints know.


class RecordsOptions(nn.Module):
    """With default options the state_dict is stock's, and one with no record suits any options."""

    def get_extra_state(self) -> Tensor:
        """reverse, reset_before, whether it clips, cell_clip_nan, and the clip's two ends."""
        flags = [bool(getattr(self, name, False)) for name in ("reverse", "reset_before")]
        clip = getattr(self, "cell_clip", None)
        clipping = (True, bool(self.cell_clip_nan), *clip) if clip else (0, 0, 0, 0)
        return torch.tensor([*flags, *clipping], dtype=torch.float32, device="cpu")

    def set_extra_state(self, state: Any) -> None:
        own, name = self.get_extra_state(), type(self).__name__
        if not (
            isinstance(state, Tensor) and state.is_floating_point() and state.shape == own.shape
        ):
            raise ArgumentError(f"{name}: {_KEY} must be a tensor of 6 floats, got {state!r}")
        rounding = max(torch.finfo(state.dtype).eps, 1e-6)
        if state.is_meta or torch.allclose(state.cpu(), own.to(state.dtype), rounding, atol=0):
            return
        raise ArgumentError(
            f"{name}: the weights were saved with {_described(state)}, and this module has "
            f"{_described(own)}; give it the same options, or delete {_KEY} to load them anyway"
        )

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._has_only_our_state() and not self._has_options_to_record():
            del destination[prefix + _KEY]

    def _load_from_state_dict(
        self, state: Any, prefix: str, metadata: Any, strict: bool, missing: list[str], *rest: Any
    ) -> None:
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, *rest)
        if self._has_only_our_state() and prefix + _KEY in missing:
            missing.remove(prefix + _KEY)

    def _has_options_to_record(self) -> bool:
        return any(getattr(self, name, None) for name in ("reverse", "reset_before", "cell_clip"))

    def _has_only_our_state(self) -> bool:
        """A subclass may have extra state of its own."""
        return type(self).get_extra_state is RecordsOptions.get_extra_state


def _described(record: Tensor) -> str:
    reverse, reset_before, clips, clips_nan, low, high = record.tolist()
    options = {
        "reverse=True": reverse,
        "reset_before=True": reset_before,
        f"cell_clip=({low:g}, {high:g})": clips,
        "cell_clip_nan=True": clips_nan,
    }
    return ", ".join(text for text, is_set in options.items() if is_set) or "the default options"
