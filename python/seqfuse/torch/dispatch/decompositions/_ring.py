"""The collectives of a sharded operator, with derivatives of every order."""

from typing import Any

import torch
from torch import Tensor

from seqfuse._native import ArgumentError
from seqfuse.torch.dispatch._rings import RINGS
from seqfuse.torch.dispatch.decompositions._values import widened

_GOLDEN_RATIO = 0x9E3779B97F4A7C15  # As in src/plan/ring.cc.


class _Crossing(torch.autograd.Function):
    """Between values that every rank has whole, and values of which each has a part.

    Parts are summed into a whole, and a whole is used as it is. Each is the other's gradient.
    """

    @staticmethod
    def forward(x: Tensor, ring_id: int, sums: bool) -> Tensor:
        if not sums or x.is_meta:
            return x.clone()
        total = (widened(x) if x.is_floating_point() else x).contiguous().clone()
        RINGS[ring_id].all_reduce(total)
        return total.to(x.dtype)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, int, bool], output: Tensor) -> None:
        _, ctx.ring_id, ctx.sums = inputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _cross(gradient, ctx.ring_id, not ctx.sums), None, None


class _TransformableCrossing(_Crossing):
    """With the rules that torch.func needs and torch.compile refuses."""

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        return _cross(tangent, ctx.ring_id, ctx.sums)

    @staticmethod
    def vmap(
        _: Any, axes: tuple[int, None, None], x: Tensor, ring_id: int, sums: bool
    ) -> tuple[Tensor, int]:
        return _cross(x.movedim(axes[0], 0), ring_id, sums), 0


def _cross(x: Tensor, ring_id: int, sums: bool) -> Tensor:
    crossing = _Crossing if torch.compiler.is_compiling() else _TransformableCrossing
    return crossing.apply(x, ring_id, sums)


class Ring:
    """The ranks that share one call. With ``ring_id`` -1, this one alone."""

    def __init__(self, nranks: int, ring_id: int) -> None:
        self.ring_id, self.sharded = ring_id, ring_id != -1
        if self.sharded and ring_id not in RINGS:
            raise ArgumentError(f"ring_id {ring_id} has not been registered")
        self.rank = RINGS[ring_id].rank if self.sharded else 0
        self.size = RINGS[ring_id].size if self.sharded else 1
        if nranks != self.size:
            raise ArgumentError(
                f"nranks must be {self.size} like the size of ring {ring_id}, got {nranks}"
            )

    def sum(self, part: Tensor) -> Tensor:
        return _cross(part, self.ring_id, True) if self.sharded else part

    def share(self, whole: Tensor) -> Tensor:
        """For use with this rank's shard of the weights, which gives a part of its gradient."""
        return _cross(whole, self.ring_id, False) if self.sharded else whole

    def agree_on_seed(self, seed: Tensor | None, device: torch.device) -> Tensor:
        """Rank 0's seed, made particular to this ring.

        It draws one if need be, since PyTorch's own dropout would differ between the ranks.
        """
        if seed is None:
            seed = torch.randint(2**63 - 1, (), device=device)
        offset = (_GOLDEN_RATIO * RINGS[self.ring_id].first_global_rank + 2**63) % 2**64 - 2**63
        return self.sum(seed + offset if self.rank == 0 else torch.zeros_like(seed))
