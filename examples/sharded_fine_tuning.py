"""Fine-tunes a small language model that is split over ranks, from and to a one-rank checkpoint.

torchrun --standalone --nproc-per-node 2 examples/sharded_fine_tuning.py
"""

import argparse
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import Tensor, nn

import seqfuse.torch as sf

ALPHABET, WIDTH, CONTEXT, BATCH = 128, 128, 64, 16


class LanguageModel(nn.Module):
    def __init__(self, **sharding: int) -> None:
        super().__init__()
        self.characters = sf.Embedding(ALPHABET, WIDTH, **sharding)
        self.positions = sf.Embedding(CONTEXT, WIDTH)
        self.attention = sf.MultiheadAttention(WIDTH, 4, 0.1, batch_first=True, **sharding)
        self.feed_forward = sf.FusedFeedForward(WIDTH, 4 * WIDTH, activation="gelu", **sharding)
        self.head = sf.Linear(WIDTH, ALPHABET)

    def forward(self, text: Tensor) -> Tensor:
        x = self.characters(text) + self.positions(torch.arange(CONTEXT))
        x = x + self.attention(x, x, x, need_weights=False, is_causal=True)[0]
        return self.head(self.feed_forward(x))


def train(model: nn.Module, topic: str, steps: int, reports: bool) -> Tensor:
    """Every rank of a ring must see the same batches. Returns the last one."""
    text = torch.tensor(list(topics[topic].encode("ascii", "ignore")))
    batches = torch.Generator().manual_seed(0)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for step in range(steps):
        starts = torch.randint(len(text) - CONTEXT, (BATCH, 1), generator=batches)
        batch = text[starts + torch.arange(CONTEXT + 1)]
        loss = nn.functional.cross_entropy(
            model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten()
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if reports and (step % 50 == 0 or step == steps - 1):
            print(f"step {step:3}: loss {loss.item():.3f}", flush=True)
    return batch[:, :-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    steps = max(parser.parse_args().steps, 1)
    dist.init_process_group("gloo")
    sf.register_ring(0)
    first = dist.get_rank() == 0

    # Stands in for a downloaded checkpoint. With one seed, every rank makes the same one.
    torch.manual_seed(0)
    whole = LanguageModel()
    train(whole, "specialnames", steps // 3 + 1, reports=False)

    sharded = LanguageModel(nranks=dist.get_world_size(), ring_id=0)
    sharded.load_state_dict(sf.shard_state_dict(sharded, whole.state_dict()))
    batch = train(sharded, "formatstrings", steps, reports=first)

    whole.load_state_dict(sf.gather_state_dict(sharded))
    torch.testing.assert_close(whole.eval()(batch), sharded.eval()(batch), atol=1e-4, rtol=1e-4)
    if first:
        print("The joined checkpoint gives the same logits on one rank.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
