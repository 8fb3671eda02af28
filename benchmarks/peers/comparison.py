"""seqfuse against its peers on the rows of workloads.json."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from harness import timing
from harness.interfaces import from_cpp_and_c
from harness.problems import Problem, Row, build, cpu_rows, modes_of
from harness.timing import Ratio
from peers.libraries import Peer, Way

MODES = {"infer": "Inference", "train": "Training"}
# Of the largest value. float32 stays 100 times inside it, and one bfloat16 product would not.
AGREEMENT = 5e-4
LEAST_RATIO = 0.95
# A row that arithmetic bounds must also reach this ratio, or else this share of the peak.
CLEAR_RATIO = 1.1
CLEAR_SHARE = {"infer": 0.85, "train": 0.8}


@dataclass(frozen=True)
class Result:
    operator: str
    name: str
    mode: str
    caller: str
    ours: float
    peers: dict[str, float]
    ratio: Ratio  # The fastest peer's time over ours.
    share: float  # Of the limit.
    limit: str
    compute_bound: bool

    @property
    def verdict(self) -> str:
        if self.ratio.median < LEAST_RATIO:
            return "lost"
        clear = self.ratio.median >= CLEAR_RATIO or self.share >= CLEAR_SHARE[self.mode]
        return "short" if self.compute_bound and not clear else "met"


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


def _against_limits(problem: Problem, mode: str, seconds: float) -> tuple[float, str, bool]:
    """A row is compute-bound if its arithmetic takes longer than reading its operands once."""
    training = mode == "train"
    if problem.flops:
        arithmetic = problem.flops[training] / timing.peak_flops()
        reading = problem.operand_bytes() / timing.copy_bandwidth()
        return arithmetic / seconds, "peak", arithmetic > reading
    assert problem.bytes
    return problem.bytes[training] / timing.copy_bandwidth() / seconds, "copy", False


def _able(peers: list[Peer], mode: str) -> list[Peer]:
    return [peer for peer in peers if peer.trains or mode == "infer"]


def measure(
    operator: str, row: Row, mode: str, peers: list[Peer], seconds: float = 2.5
) -> Result | None:
    """Our call is from the language that all of the peers' are from. None if none has the row."""
    peers = _able(peers, mode)
    (caller,) = {peer.caller for peer in peers}
    with torch.set_grad_enabled(mode == "train"):
        problem = build(operator, {name: value for name, value in row.items() if name != "dropout"})
        if not (ways := _ways(problem, mode, peers)):
            return None
        check_agreement(problem, mode, ways)
        if "dropout" in row and mode == "train":
            problem = build(operator, row)
            ways = _ways(problem, mode, peers)
        if caller == "Python":
            ours = problem.ours_for(mode)
        else:
            ours, _ = from_cpp_and_c(problem, mode)
            check_agreement(problem, mode, {("our C++ call", 0): Way(ours)})
        calls = {"ours": ours} | {key: way.call for key, way in ways.items()}
        apart = [key for key in ways for peer in peers if peer.own_threads and peer.title in key]
        times = timing.race(calls, seconds, own_threads=apart, only_fastest=True)
    best = {title: min(times[key] for key in ways if title in key) for title, _ in ways}
    ratio = times.ratio(times.fastest_rival(), "ours")
    limits = _against_limits(problem, mode, times["ours"])
    return Result(operator, row["name"], mode, caller, times["ours"], best, ratio, *limits)


def header(title: str, *columns: str) -> str:
    return f"\n### {title}\n\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|"


def milliseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{float(f'{1000 * seconds:.3g}'):g}"


def microseconds(seconds: float) -> str:
    return milliseconds(1000 * seconds)


def _line(result: Result, peers: list[Peer]) -> str:
    times = (result.ours, *(result.peers.get(peer.title) for peer in peers))
    cells = [f"{result.operator} {result.name}", *map(milliseconds, times), str(result.ratio)]
    cells.append(f"{result.share:.0%} of {result.limit}")
    cells.append("met" if result.verdict == "met" else f"**{result.verdict}**")
    return f"| {' | '.join(cells)} |"


def tables(pattern: str, peers: list[Peer], results: list[Result]) -> Iterator[str]:
    """Yields lines of Markdown as they are measured, and collects their figures in `results`."""
    for caller in dict.fromkeys(peer.caller for peer in peers):
        for mode, title in MODES.items():
            if not (rivals := [peer for peer in _able(peers, mode) if peer.caller == caller]):
                continue
            yield header(
                f"{title} from {caller}, in ms",
                *("Row", "seqfuse", *(peer.title for peer in rivals), "Ratio", "Share", "Target"),
            )
            for operator, row in cpu_rows(pattern):
                if mode in modes_of(row) and (result := measure(operator, row, mode, rivals)):
                    results.append(result)
                    yield _line(result, rivals)
    yield from summary(results)


def summary(results: list[Result]) -> Iterator[str]:
    """Gives the range of the ratios, since a mean lets one large win hide a loss."""
    groups = list(dict.fromkeys((result.mode, result.caller) for result in results))
    yield header(
        "The worst and the best ratio of each operator",
        *("Operator", *(f"{MODES[mode]} from {caller}" for mode, caller in groups)),
    )
    for operator in dict.fromkeys(result.operator for result in results):
        cells = []
        for group in groups:
            some = [r for r in results if (r.operator, r.mode, r.caller) == (operator, *group)]
            ratios = [result.ratio.median for result in some]
            cells.append(f"{min(ratios):.2f}x to {max(ratios):.2f}x" if ratios else "-")
        yield f"| {operator} | {' | '.join(cells)} |"


def draw(results: list[Result], path: str) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    colours = {"met": "#2a78b5", "short": "#d99a2b", "lost": "#c8442c"}
    measured = {(r.operator, r.name) for r in results}
    names = [f"{op} {row['name']}" for op, row in cpu_rows() if (op, row["name"]) in measured]
    groups = list(dict.fromkeys((r.mode, r.caller) for r in results))
    figure = Figure(figsize=(2 + 2.4 * len(groups), 1.2 + 0.24 * len(names)), layout="constrained")
    panels = figure.subplots(1, len(groups), sharey=True, squeeze=False)[0]
    ends = [1, *(end for r in results for end in r.ratio)]
    for axes, (mode, caller) in zip(panels, groups, strict=True):
        for result in (r for r in results if (r.mode, r.caller) == (mode, caller)):
            place, ratio = names.index(f"{result.operator} {result.name}"), result.ratio
            axes.barh(place, ratio.median - 1, left=1, color=colours[result.verdict])
            axes.plot([ratio.low, ratio.high], [place, place], color="black", linewidth=1)
            label = f" {ratio.median:.2f}x"
            axes.text(max(ratio.high, 1), place, label, va="center", fontsize=8)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(title=f"{MODES[mode]} from {caller}", xscale="log")
        axes.set(xlim=(min(ends) / 1.2, 3 * max(ends)), ylim=(len(names) - 0.4, -0.6))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
        axes.set_yticks(range(len(names)), names)
    figure.supxlabel("The fastest peer's time over seqfuse's, with its 90% interval", fontsize=10)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
