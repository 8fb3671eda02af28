"""Tensor parallelism over gloo, in real processes. Run as a script, this file is one rank."""

import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import assert_close
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import seqfuse
import seqfuse.torch as sf


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_over_gloo(ranks):
    from harness.launcher import torchrun  # Not on the path when this file runs as a script.

    assert torchrun(ranks, __file__).count("done") == ranks


def test_the_example_fine_tunes():
    from harness.launcher import torchrun

    report = torchrun(
        2, Path(__file__).parents[2] / "examples" / "sharded_fine_tuning.py", "--steps", "40"
    )
    losses = [float(line.split()[-1]) for line in report.splitlines() if "loss" in line]
    assert losses[-1] < losses[0] and "gives the same logits" in report


class Model(nn.Module):
    def __init__(self, dropout=0.0, **sharding):
        super().__init__()
        self.embedding = sf.Embedding(24, 24, padding_idx=13, **sharding)
        self.attention = sf.MultiheadAttention(24, 12, dropout, batch_first=True, **sharding)
        self.pre = sf.FusedFeedForward(
            24, 36, dropout, activation="gelu", normalize_before=True, **sharding
        )
        self.post = sf.FusedFeedForward(24, 60, dropout, activation="silu", gated=True, **sharding)

    def forward(self, tokens):
        x = self.embedding(tokens)
        return self.post(
            self.pre(x + self.attention(x, x, x, need_weights=False, is_causal=True)[0])
        )


TOKENS = torch.randint(24, (4, 9), generator=torch.Generator().manual_seed(0))


def train(model, tokens, seed=0):
    optimizer, outputs = torch.optim.SGD(model.parameters(), 0.5), []
    torch.manual_seed(seed)
    for _ in range(3):
        outputs.append(model(tokens))
        optimizer.zero_grad()
        outputs[-1].sin().mean().backward()
        optimizer.step()
    return outputs


def everyones(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def check_training_equals_one_rank(rank, sharding):
    torch.manual_seed(0)
    whole = Model(0.2)
    torch.manual_seed(rank)  # The ranks' generators disagree from here on.
    sharded = Model(0.2, **sharding)
    first, second = everyones(sharded.state_dict())[:2]
    assert not torch.equal(first["pre.linear1_weight"], second["pre.linear1_weight"])
    assert all(
        map(torch.equal, sf.gather_state_dict(sharded).values(), whole.state_dict().values())
    )

    assert_close(train(sharded, TOKENS, seed=rank), train(whole, TOKENS))
    shards = everyones(sharded.state_dict())
    assert_close(sf.join_state_dicts(sharded, shards), dict(whole.state_dict()))
    replicated = [
        key for key, value in whole.state_dict().items() if value.shape == shards[0][key].shape
    ]
    assert len(replicated) == 7 and all(
        torch.equal(s[key], shards[0][key]) for s in shards for key in replicated
    )


def check_a_checkpoint_moves_between_rank_counts(sharding):
    torch.manual_seed(7)
    whole, sharded = Model().eval(), sf.freeze(Model(**sharding))
    sharded.load_state_dict(sf.shard_state_dict(sharded, whole.state_dict()))
    assert_close(sharded(TOKENS), whole(TOKENS))
    assert all(
        map(torch.equal, sf.gather_state_dict(sharded).values(), whole.state_dict().values())
    )


def check_mistakes(ranks):
    for options, message in (
        ({"nranks": ranks, "ring_id": 9}, "ring_id 9 has not been registered"),
        ({"nranks": ranks + 1, "ring_id": 0}, "like the size of ring 0"),
        ({"nranks": ranks, "ring_id": 0}, "nranks must divide dim_feedforward 7"),
    ):
        with pytest.raises(seqfuse.ArgumentError, match=message):
            sf.FusedFeedForward(4, 7, **options)


def check_data_parallelism(rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    sf.register_ring(1, mesh.get_group("tensor"))
    torch.manual_seed(0)
    whole, half = Model(), TOKENS.chunk(2)[rank // 2]
    expected = [outputs.chunk(2)[rank // 2] for outputs in train(whole, TOKENS)]
    for wrap in (
        lambda model: DistributedDataParallel(model, process_group=mesh.get_group("data")),
        lambda model: fully_shard(model, mesh=mesh["data"]),
    ):
        torch.manual_seed(0)
        assert_close(train(wrap(Model(nranks=2, ring_id=1)), half), expected)

    torch.manual_seed(0)  # With equal generators and data, the two copies still drop differently.
    outputs = everyones(Model(0.5, nranks=2, ring_id=1)(TOKENS).detach())
    assert torch.equal(outputs[0], outputs[1]) and not torch.equal(outputs[0], outputs[2])


def check_a_failed_collective(rank, sharding):
    model = Model(**sharding)
    before = {key: value.clone() for key, value in model.state_dict().items()}
    if rank == 1:
        return  # Its process ends, and the other's all-reduce fails.
    with pytest.raises(RuntimeError):
        train(model, TOKENS)
    assert all(map(torch.equal, model.state_dict().values(), before.values()))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    sf.register_ring(0)
    sharding = {"nranks": ranks, "ring_id": 0}
    check_training_equals_one_rank(rank, sharding)
    check_a_checkpoint_moves_between_rank_counts(sharding)
    check_mistakes(ranks)
    if ranks == 4:
        check_data_parallelism(rank)
    dist.barrier()
    if ranks == 2:
        check_a_failed_collective(rank, sharding)
    print("done", flush=True)
    os._exit(0)
