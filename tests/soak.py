"""Trains and serves every module on changing shapes, and fails if the process's memory grows."""

import argparse
import contextlib
import random
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import torch

import seqfuse
import seqfuse.torch as sf

WIDTH = 16
PERIODS = 10
# The first period fills the plan cache and the allocator's pools.
ALLOWED_MEGABYTES = 2


def resident_megabytes():
    fields = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields["RssAnon"].split()[0]) / 1024


def make_step():
    embedding = sf.Embedding(1000, WIDTH, max_norm=5.0)
    lstm = sf.LSTM(WIDTH, WIDTH // 2, 2, dropout=0.1, bidirectional=True, batch_first=True)
    layer = sf.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, batch_first=True)
    norm = sf.RMSNorm(WIDTH)
    frozen = sf.freeze(torch.nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, batch_first=True))

    def step():
        batch, length = random.randint(1, 8), random.randint(1, 100)
        tokens = torch.randint(1000, (batch, length))
        lengths = torch.randint(1, length + 1, (batch,))
        padding = torch.arange(length) >= lengths[:, None]
        x = lstm(embedding(tokens), lengths=lengths)[0]
        norm(layer(x, src_key_padding_mask=padding)).sum().backward()
        with torch.inference_mode():
            frozen(x.detach(), src_key_padding_mask=padding)
        # An option that never comes again, and an error.
        rows = np.ones((length, random.randint(1, 300)), np.float32)
        result = seqfuse.layer_norm(x=rows, epsilon=random.random(), save_for_backward=True)
        result.backward(y=rows, x=True)
        with contextlib.suppress(IndexError):
            embedding(tokens + 1000)

    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--duty", type=float, default=1, help="the share of the time spent working")
    arguments = parser.parse_args()

    step, steps, medians = make_step(), 0, []
    for period in range(1, PERIODS + 1):
        stop, samples = time.monotonic() + arguments.minutes * 60 / PERIODS, []
        while time.monotonic() < stop:
            start = time.process_time()
            for _ in range(20):
                step()
            steps += 20
            samples.append(resident_megabytes())
            time.sleep((time.process_time() - start) * (1 / arguments.duty - 1))
        medians.append(statistics.median(samples))
        print(f"period {period}: {steps} steps, {medians[-1]:.1f} MB", flush=True)
    growth = medians[-1] - medians[1]
    print(f"{growth:+.1f} MB since period 2, with {seqfuse.cached_plan_count()} plans cached")
    return growth > ALLOWED_MEGABYTES


if __name__ == "__main__":
    sys.exit(main())
