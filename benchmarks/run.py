"""Times seqfuse against its peers, after checking that they agree. Prints Markdown."""

import argparse
import os
import re
import sys
import warnings
from functools import partial
from pathlib import Path

import torch
from harness import timing
from peers import comparison
from peers.libraries import PEERS
from studies.tables import STUDIES

import seqfuse

# Left to itself, glibc returns freed memory at times that make a program differ from itself by 2x.
ALLOCATOR = {"MALLOC_TRIM_THRESHOLD_": "4000000000", "MALLOC_MMAP_THRESHOLD_": "33554432"}


def describe_machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    instructions = next(iter(seqfuse.linear.implementations.values()))
    return (
        f"{model[1] if model else os.uname().machine}, {torch.get_num_threads()} threads, "
        f"{instructions}. "
        f"Measured limits: {timing.peak_flops() / 1e9:.0f} GFLOP/s of multiply-adds, and "
        f"{timing.copy_bandwidth() / 1e9:.0f} GB/s read and written in a large copy."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "rows", nargs="?", default="", help='only rows whose "operator name" holds this'
    )
    parser.add_argument(
        "--peers", nargs="*", choices=PEERS, default=list(PEERS), help="none skips the comparison"
    )
    parser.add_argument("--studies", nargs="*", choices=STUDIES, default=[])
    parser.add_argument("--chart", metavar="FILE", help="also draws the ratios, as SVG or PNG")
    parser.add_argument("--precision-chart", metavar="FILE", help="and time against error")
    parser.add_argument("--int4-chart", metavar="FILE", help="and decoding against error")
    parser.add_argument("--rounds", type=int, default=timing.ROUNDS, help="the fewest in a race")
    parser.add_argument(
        "--patience", type=float, default=1.0, help="multiplies the time that a race may take"
    )
    arguments = parser.parse_args()
    timing.ROUNDS, timing.PATIENCE = arguments.rounds, arguments.patience
    if not ALLOCATOR.items() <= os.environ.items():
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | ALLOCATOR)
    warnings.simplefilter("ignore")

    peers = [PEERS[name] for name in arguments.peers]
    print(describe_machine())
    print(
        ", ".join([f"seqfuse {seqfuse.__version__}", *(f"{p.title} {p.version()}" for p in peers)])
        + "."
    )
    results: list[comparison.Result] = []
    reports = [comparison.tables(arguments.rows, peers, results)] if peers else []
    studies = STUDIES | {
        "precision_speed": partial(STUDIES["precision_speed"], chart=arguments.precision_chart),
        "int4": partial(STUDIES["int4"], chart=arguments.int4_chart),
    }
    for report in reports + [studies[name](arguments.rows) for name in arguments.studies]:
        for line in report:
            print(line, flush=True)
    if arguments.chart and results:
        comparison.draw(results, arguments.chart)


if __name__ == "__main__":
    main()
