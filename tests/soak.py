"""Trains and serves every module on changing shapes, and fails if the process's memory grows."""

import argparse
import contextlib
import ctypes
import random
import sys
import time
from pathlib import Path

import numpy as np
import torch

import seqfuse
import seqfuse.torch as sf

WIDTH = 16
PERIODS = 10
# After the first period, which fills the plan cache. Resident memory swings by 3 MB with no change
# in what is allocated, as the allocator takes pages and gives them back.
ALLOWED_MEGABYTES = {"allocated": 0.5, "resident": 6}


class Mallinfo(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


mallinfo = ctypes.CDLL(None).mallinfo2
mallinfo.restype = Mallinfo


def allocated_megabytes():
    counts = mallinfo().counts
    mapped, on_the_heap = counts[4], counts[7]
    return (mapped + on_the_heap) / 2**20


def resident_megabytes():
    fields = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields["RssAnon"].split()[0]) / 1024


def make_step():
    embedding = sf.Embedding(1000, WIDTH, max_norm=5.0)
    lstm = sf.LSTM(WIDTH, WIDTH // 2, 2, dropout=0.1, bidirectional=True, batch_first=True)
    layer = sf.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, batch_first=True)
    norm = sf.RMSNorm(WIDTH)
    frozen = sf.freeze(torch.nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, batch_first=True))
    rounded = sf.freeze(torch.nn.GRU(WIDTH, WIDTH, batch_first=True), precision="int8")

    def step():
        batch, length = random.randint(1, 8), random.randint(1, 100)
        tokens = torch.randint(1000, (batch, length))
        lengths = torch.randint(1, length + 1, (batch,))
        padding = torch.arange(length) >= lengths[:, None]
        x = lstm(embedding(tokens), lengths=lengths)[0]
        norm(layer(x, src_key_padding_mask=padding)).sum().backward()
        with torch.inference_mode():
            y = frozen(x.detach(), src_key_padding_mask=padding)
            for _ in range(2):  # The second call may be replayed.
                rounded(y)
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
            samples.append((allocated_megabytes(), resident_megabytes()))
            time.sleep((time.process_time() - start) * (1 / arguments.duty - 1))
        allocated, resident = np.median(samples, axis=0)
        medians.append({"allocated": allocated, "resident": resident})
        print(
            f"{period}: {steps} steps, {allocated:.2f} MB allocated, {resident:.1f} resident",
            flush=True,
        )
    growth = {kind: medians[-1][kind] - medians[1][kind] for kind in ALLOWED_MEGABYTES}
    print("Since period 2:", ", ".join(f"{mb:+.2f} MB {kind}" for kind, mb in growth.items()))
    return any(growth[kind] > allowed for kind, allowed in ALLOWED_MEGABYTES.items())


if __name__ == "__main__":
    sys.exit(main())
