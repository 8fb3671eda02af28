"""seqfuse against its peers on the rows of workloads.json."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from harness import timing
from harness.problems import Problem, Row, build, cpu_rows, modes_of
from peers.libraries import Peer, Way

MODES = {"infer": "Inference", "train": "Training"}
# Of the largest value. float32 stays 100 times inside it, and one bfloat16 product would not.
AGREEMENT = 5e-4


@dataclass(frozen=True)
class Result:
    operator: str
    name: str
    mode: str
    ours: float
    peers: dict[str, float]
    share: str

    @property
    def fastest(self) -> str:
        return min(self.peers, key=self.peers.__getitem__)

    @property
    def ratio(self) -> float:
        return self.peers[self.fastest] / self.ours


def _ways(problem: Problem, mode: str, peers: list[Peer]) -> dict[tuple[str, int], Way]:
    return {
        (peer.title, i): way for peer in peers for i, way in enumerate(peer.ways(problem, mode))
    }


def check_agreement(problem: Problem, mode: str, ways: dict[tuple[str, int], Way]) -> None:
    ours = problem.ours_for(mode)()
    for (title, _), way in ways.items():
        for expected, result in zip(ours, way.call(), strict=True):
            difference = (
                way.arrange(torch.tensor(result) if not torch.is_tensor(result) else result)
                - expected
            )
            # Rounding can move an input of ReLU across 0, which changes one row's gradient.
            worst = difference.detach().abs().flatten(0, -2).amax(1).quantile(0.99)
            if not worst <= AGREEMENT * expected.abs().max():
                raise SystemExit(
                    f"{problem.operator} {problem.row['name']}: {title} differs by {worst:.2g}"
                )


def check_against_pytorch(name: str, results: dict[str, Any]) -> None:
    expected = torch.as_tensor(results["PyTorch"])
    for who, result in results.items():
        if not (torch.as_tensor(result) - expected).abs().max() <= AGREEMENT * expected.abs().max():
            raise SystemExit(f"{name}: {who} does not agree with PyTorch")


def _share(problem: Problem, mode: str, seconds: float) -> str:
    training = mode == "train"
    if problem.flops:
        return f"{problem.flops[training] / seconds / timing.peak_flops():.0%} of peak"
    assert problem.bytes
    return f"{problem.bytes[training] / seconds / timing.copy_bandwidth():.0%} of copy"


def times_of(
    operator: str, row: Row, mode: str, peers: list[Peer]
) -> tuple[float, dict[str, float]]:
    """Ours, and each peer's best."""
    with torch.set_grad_enabled(mode == "train"):
        problem = build(operator, {name: value for name, value in row.items() if name != "dropout"})
        ways = _ways(problem, mode, peers)
        check_agreement(problem, mode, ways)
        if "dropout" in row and mode == "train":
            problem = build(operator, row)
            ways = _ways(problem, mode, peers)
        calls = {f"{title}/{i}": way.call for (title, i), way in ways.items()}
        times = timing.race({"": problem.ours_for(mode), **calls})
    best = {title: min(times[f"{t}/{i}"] for t, i in ways if t == title) for title, _ in ways}
    return times[""], best


def measure(operator: str, row: Row, mode: str, peers: list[Peer]) -> Result:
    ours, best = times_of(operator, row, mode, peers)
    return Result(operator, row["name"], mode, ours, best, _share(build(operator, row), mode, ours))


def header(title: str, *columns: str) -> str:
    return f"\n### {title}\n\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|"


def milliseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{float(f'{1000 * seconds:.3g}'):g}"


def tables(pattern: str, peers: list[Peer], results: list[Result]) -> Iterator[str]:
    """Yields lines of Markdown as they are measured, and collects their figures in `results`."""
    for mode, title in MODES.items():
        yield f"\n### {title}, in ms\n"
        yield f"| Row | seqfuse | {' | '.join(peer.title for peer in peers)} | Ratio | Share |"
        yield "|---" * (len(peers) + 4) + "|"
        for operator, row in cpu_rows(pattern):
            if mode not in modes_of(row):
                continue
            results.append(result := measure(operator, row, mode, peers))
            times = " | ".join(
                milliseconds(t) for t in (result.ours, *(result.peers.get(p.title) for p in peers))
            )
            ratio = (
                f"{result.ratio:.2f}x" if result.ratio >= 1 else f"**{result.ratio:.2f}x, lost**"
            )
            yield f"| {operator} {row['name']} | {times} | {ratio} | {result.share} |"

    yield "\n### Geometric means of the ratios\n"
    yield "| Operator | Inference | Training |\n|---|---|---|"
    for operator in dict.fromkeys(result.operator for result in results):
        ratios = (
            [r.ratio for r in results if (r.operator, r.mode) == (operator, mode)] for mode in MODES
        )
        means = (f"{statistics.geometric_mean(some):.2f}x" if some else "-" for some in ratios)
        yield f"| {operator} | {' | '.join(means)} |"


def draw(results: list[Result], path: str) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    names = list(dict.fromkeys(f"{r.operator} {r.name}" for r in results))
    figure = Figure(figsize=(9, 1.2 + 0.24 * len(names)), layout="constrained")
    ratios = [1, *(r.ratio for r in results)]
    for axes, (mode, title) in zip(figure.subplots(1, 2, sharey=True), MODES.items(), strict=True):
        some = [r for r in results if r.mode == mode]
        places = [names.index(f"{r.operator} {r.name}") for r in some]
        colours = ["#2a78b5" if r.ratio >= 1 else "#c8442c" for r in some]
        bars = axes.barh(places, [r.ratio - 1 for r in some], left=1, color=colours)
        axes.bar_label(bars, [f"{r.ratio:.2f}x" for r in some], padding=3, fontsize=8)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(title=title, xscale="log", xlim=(min(ratios) / 2.5, 2.5 * max(ratios)))
        axes.set(xlabel="the fastest peer's time over seqfuse's", ylim=(len(names) - 0.4, -0.6))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
        axes.set_yticks(range(len(names)), names)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
