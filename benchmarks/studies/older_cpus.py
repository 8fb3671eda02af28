"""Each precision with the instructions that an older CPU has, on a model of MiniLM's shape."""

import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from harness.timing import alternate

import seqfuse

WIDTH, LAYERS = 384, 6
TOKENS = {"query": (1, 15), "8 x 112": (8, 112)}


def _model(precision: str) -> dict[str, Any]:
    normal = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)

    def weights(outputs: int, inputs: int) -> list[seqfuse.PackedWeight]:
        values = normal((outputs, inputs)) / inputs**0.5
        return [seqfuse.pack_weight(values, precision) for _ in range(LAYERS)]

    square = ("query", "key", "value", "output")
    return {f"{name}_weight": weights(WIDTH, WIDTH) for name in square} | {
        "weight1": weights(4 * WIDTH, WIDTH),
        "weight2": weights(WIDTH, 4 * WIDTH),
        "tables": [normal((1000, WIDTH))],
        "num_layers": LAYERS,
        "d_model": WIDTH,
        "n_heads": 12,
    }


def _rows(dots: str) -> Iterator[str]:
    models = {precision: _model(precision) for precision in ("exact", "bfloat16", "int8")}
    for index, name in list(seqfuse.encoder.implementations.items())[:2]:
        cells = []
        for shape in TOKENS.values():
            ids = np.arange(shape[0] * shape[1]).reshape(shape)
            encode = partial(seqfuse.encoder, ids=[ids], implementation_index=index)
            times = alternate({p: partial(encode, **model) for p, model in models.items()}, 0.3)
            cells += [str(times.ratio("exact", p)) for p in ("bfloat16", "int8")]
        yield f"| {name}, {dots} dot products | {' | '.join(cells)} |"


def older_cpus(_: str) -> Iterator[str]:
    """Which dot products are used is fixed when a process starts, so each choice gets its own."""
    columns = [f"{p}, {batch}" for batch in TOKENS for p in ("bfloat16", "int8")]
    yield "\n### Speed over float32 with the same instructions\n"
    yield f"| Instructions | {' | '.join(columns)} |\n|---|---|---|---|---|"
    for dots, refused in (("with", "0"), ("without", "1")):
        yield subprocess.check_output(
            [sys.executable, "-m", "studies.older_cpus", dots],
            cwd=Path(__file__).parents[1],
            env=os.environ | {"SEQFUSE_NO_DOT_PRODUCTS": refused},
            text=True,
        ).strip()


if __name__ == "__main__":
    print("\n".join(_rows(sys.argv[1])))
