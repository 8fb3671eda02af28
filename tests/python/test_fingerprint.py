"""The hash that tells whether a rounded weight has changed, over more than one of its blocks."""

import torch

from seqfuse._native import fingerprint

BLOCK = 4096  # In int32 values.


def test_every_block_counts_and_so_does_its_place():
    values = torch.randint(2**31, (5 * BLOCK + 3,), dtype=torch.int32)
    whole, rest = values[:-3].view(5, BLOCK), values[-3:]
    variants = [values, values[:-1], values[:-3], values[:0]]
    variants += [torch.cat([whole.roll(shift, 0).flatten(), rest]) for shift in range(1, 5)]
    places = [block * BLOCK + step for block in range(1, 6) for step in (-1, 0, 2)]
    variants += [values ^ (torch.arange(len(values)) == place).int() for place in places]
    assert len({fingerprint(variant, 1) for variant in variants}) == len(variants)


def test_threads_change_nothing():
    values = torch.randn(3_000_001)
    assert len({fingerprint(values, threads) for threads in (1, 2, 3)}) == 1
