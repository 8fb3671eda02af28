"""Which sample each token belongs to, and its position there."""

import torch
from torch import Tensor

from seqfuse.torch.dispatch.decompositions._values import checked


class Sequences:
    """The tokens ``[batch, count]`` of a batch that is dense, padded or packed."""

    def __init__(
        self,
        prefix: str,
        batch: int,
        count: int,
        device: torch.device,
        lengths: Tensor | None,
        offsets: Tensor | None = None,
    ) -> None:
        self.batch, self.count, self.device = batch, count, device
        self.lengths, self.offsets = lengths, offsets  # Packed ones get lengths too.
        if offsets is not None:
            offsets = offsets.to(device)
            rises = offsets[1:] >= offsets[:-1]
            valid = torch.cat([offsets[:1] == 0, rises, offsets[-1:] == count])
            rule = f"{prefix}offsets must rise from 0 to the number of positions"
            self.offsets = checked(offsets, valid, rule)
            self.lengths = self.offsets[1:] - self.offsets[:-1]
        elif lengths is not None:
            lengths = lengths.to(device)
            rule = f"{prefix}lengths must be from 0 to the number of positions"
            self.lengths = checked(lengths, (lengths >= 0) & (lengths <= count), rule)

    def _up_to(self, end: int) -> Tensor:
        return torch.arange(end, device=self.device)

    def samples(self) -> Tensor:
        """Of each token: ``[batch, 1]``, or if packed ``[1, count]``."""
        if self.offsets is None:
            return self._up_to(self.batch)[:, None]
        return (self._up_to(self.count) >= self.offsets[1:, None]).sum(0, keepdim=True)

    def positions(self) -> Tensor:
        """Of each token, from its sample's start: ``[1, count]``."""
        places = self._up_to(self.count)[None]
        return places if self.offsets is None else places - self.offsets[self.samples()]

    def positions_from_end(self) -> Tensor:
        """A sample's last token is at -1."""
        if self.lengths is None:
            return self.positions() - self.count
        return self.positions() - self.lengths[self.samples()]

    def real(self) -> Tensor | None:
        """False on padding, ``[batch, count]``, if there may be any."""
        if self.lengths is None or self.offsets is not None:
            return None
        return self.positions() < self.lengths[:, None]

    def starts(self) -> Tensor:
        """Of each sample, in the flattened tokens: ``[samples]``."""
        return self._up_to(self.batch) * self.count if self.offsets is None else self.offsets[:-1]
