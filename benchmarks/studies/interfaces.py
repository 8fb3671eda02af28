"""What each interface adds to a call: every operator, small and large, through all four."""

from collections.abc import Iterator

import torch
from harness.interfaces import from_cpp_and_c, from_numpy
from harness.problems import RECURRENT, Row, build
from harness.timing import alternate
from peers.comparison import MODES, check_agreement, header, microseconds
from peers.libraries import Way

_STEP = {"steps": 1, "batch": 1, "input": 128, "hidden": 128, "layers": 1}
_HEADS = {"heads": 12, "head_dim": 32}
_BLOCK = {"d_model": 384, "hidden": 1536, "activation": "gelu"}
_TEXT = {"batch": 1, "tokens": 16, "d_model": 384, "heads": 12}
_TEXTS = {"batch": 8, "tokens": 128}

# For each operator, the small row and what the large one changes: 16 tokens or 1,024.
SIZES: dict[str, tuple[Row, Row]] = {
    **dict.fromkeys(RECURRENT, (_STEP, {"steps": 64, "batch": 16})),
    "attention": (
        _HEADS | {"batch": 1, "queries": 16, "keys": 16},
        {"batch": 8, "queries": 128, "keys": 128},
    ),
    "multi_head_attention": (_TEXT, _TEXTS),
    "feed_forward": (_BLOCK | {"rows": 16}, {"rows": 1024}),
    "encoder": (_TEXT | {"hidden": 1536, "layers": 1, "vocab": 1000}, _TEXTS),
    "linear": ({"rows": 16, "width": 384}, {"rows": 1024}),
    "layer_norm": ({"rows": 16, "width": 384}, {"rows": 1024}),
    "embedding": ({"indices": 16, "vocab": 1000, "width": 384}, {"indices": 1024}),
    "dropout": ({"rows": 16, "width": 384}, {"rows": 1024}),
}


def _line(operator: str, row: Row, mode: str) -> str:
    problem = build(operator, row)
    calls = dict(zip(("C++", "C"), from_cpp_and_c(problem, mode), strict=True))
    calls["NumPy"] = from_numpy(problem, mode)
    if operator != "dropout":  # PyTorch draws a new seed for each call.
        check_agreement(problem, mode, {(name, 0): Way(call) for name, call in calls.items()})
    times = alternate(calls | {"PyTorch": problem.ours_for(mode)}, 0.15)
    slowest = max(list(times)[1:], key=times.__getitem__)
    cells = " | ".join(map(microseconds, times.values()))
    return f"| {operator}, {row['name']} | {cells} | {times.ratio(slowest, 'C++')} |"


def interfaces(pattern: str) -> Iterator[str]:
    for mode, title in MODES.items():
        yield header(
            f"{title} through each interface, in microseconds",
            *("Row", "C++", "C", "NumPy", "PyTorch", "The slowest over C++"),
        )
        for operator, (small, large) in SIZES.items():
            for row in (small | {"name": "small"}, small | large | {"name": "large"}):
                if pattern in f"{operator} {row['name']}":
                    with torch.set_grad_enabled(mode == "train"):
                        line = _line(operator, row, mode)
                    yield line
