"""The groups of processes over which an operator can be sharded, by their ``ring_id``."""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from seqfuse import _native
from seqfuse._native import ArgumentError


class _Ring:
    def __init__(self, group: Any) -> None:
        self.group = group
        self.rank = dist.get_rank(group)
        self.size = dist.get_world_size(group)
        if self.rank < 0:
            raise ArgumentError("register_ring: this process is not in the group")
        self.first_global_rank = dist.get_global_rank(group, 0)

    def all_reduce(self, values: Tensor) -> None:
        dist.all_reduce(values, group=self.group)

    def broadcast(self, values: Tensor) -> None:
        dist.broadcast(values, self.first_global_rank, self.group)


RINGS: dict[int, _Ring] = {}


def register_ring(ring_id: int, group: Any = None) -> None:
    """Names a ``torch.distributed`` group, by default the world, for the modules' ``ring_id``."""
    ring = _Ring(dist.group.WORLD if group is None else group)
    _native.register_ring(ring_id, ring)
    RINGS[ring_id] = ring


def ring_size(ring_id: int) -> int:
    """1 for an unknown ring, which the operator then refuses."""
    return RINGS[ring_id].size if ring_id in RINGS else 1
