"""Tensor parallelism: sharded modules, and checkpoints that move between rank counts."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from seqfuse._native import ArgumentError
from seqfuse.torch.dispatch._rings import RINGS

# For a sharded parameter: the axis that is split, and how many equal bands of it are each split
# on their own, as the three of in_proj_weight are.
Split = tuple[int, int]


def _shard(whole: Tensor, split: Split, rank: int, nranks: int) -> Tensor:
    axis, bands = split
    return (
        whole.unflatten(axis, (bands, nranks, -1))
        .select(axis + 1, rank)
        .flatten(axis, axis + 1)
        .clone()
    )


def _join(shards: Sequence[Tensor], split: Split) -> Tensor:
    axis, bands = split
    return torch.cat([shard.unflatten(axis, (bands, -1)) for shard in shards], axis + 1).flatten(
        axis, axis + 1
    )


class Shardable(nn.Module):
    """A module whose parameters may be split over the ranks of a ring."""

    nranks = 1
    ring_id = -1
    rank = 0

    def _splits(self) -> dict[str, Split]:
        """The parameters that are split. Every rank holds the others whole."""
        raise NotImplementedError

    def _shard_parameters(self, nranks: int, ring_id: int, **widths: int) -> None:
        """Keeps this rank's part of rank 0's parameters, so any rank count starts the same."""
        if nranks == 1 and ring_id == -1:
            return
        if ring_id not in RINGS:
            raise ArgumentError(f"ring_id {ring_id} has not been registered; see register_ring")
        ring = RINGS[ring_id]
        if nranks != ring.size:
            raise ArgumentError(
                f"nranks must be {ring.size} like the size of ring {ring_id}, got {nranks}"
            )
        for name, width in widths.items():
            if width % nranks != 0:
                raise ArgumentError(f"nranks must divide {name} {width}, got {nranks}")
        self.nranks, self.ring_id, self.rank = nranks, ring_id, ring.rank
        splits = self._splits()
        for name, parameter in self.named_parameters():
            whole = parameter.detach().clone()
            if not whole.is_meta:
                ring.broadcast(whole)
            parameter.data = (
                _shard(whole, splits[name], ring.rank, nranks) if name in splits else whole
            )

    def _sharding(self) -> dict[str, Any]:
        return {} if self.ring_id == -1 else {"nranks": self.nranks, "ring_id": self.ring_id}


def _split_keys(model: nn.Module) -> dict[str, tuple[Split, Shardable]]:
    return {
        f"{prefix}.{name}".lstrip("."): (split, module)
        for prefix, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, Shardable) and module.nranks > 1
        for name, split in module._splits().items()
    }


def shard_state_dict(model: nn.Module, whole: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """This rank's part of a one-rank state_dict, for the sharded ``model`` to load."""
    shard = dict(whole)
    for key, (split, module) in _split_keys(model).items():
        if key not in whole:
            continue
        if (
            whole[key].dim() <= split[0]
            or whole[key].shape[split[0]] % (split[1] * module.nranks) != 0
        ):
            raise ArgumentError(
                f"{key} of shape {list(whole[key].shape)} does not split over {module.nranks} ranks"
            )
        shard[key] = _shard(whole[key], split, module.rank, module.nranks)
    return shard


def join_state_dicts(model: nn.Module, shards: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """The one-rank state_dict, from those of the sharded ``model``'s ranks, in rank order."""
    whole = dict(shards[0])
    for key, (split, module) in _split_keys(model).items():
        if len(shards) != module.nranks:
            raise ArgumentError(
                f"{key} is split over {module.nranks} ranks, got {len(shards)} state_dicts"
            )
        if key in whole:
            whole[key] = _join([shard[key] for shard in shards], split)
    return whole


def gather_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """The one-rank state_dict, on every rank. All the ranks of the model's rings must call it."""
    whole = model.state_dict()
    for key, (split, module) in _split_keys(model).items():
        if key in whole:
            shards = [torch.empty_like(whole[key]) for _ in range(module.nranks)]
            dist.all_gather(shards, whole[key].contiguous(), RINGS[module.ring_id].group)
            whole[key] = _join(shards, split)
    return whole
