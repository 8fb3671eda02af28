"""One of two single-threaded ranks that time the feed_forward bert row. tables.py starts them."""

import time

import torch
import torch.distributed as dist
from harness.problems import build, cpu_rows
from harness.timing import Times
from peers.comparison import MODES, check_against_pytorch, milliseconds
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import seqfuse.torch as sf

TURNS = 25


def main() -> None:
    mesh = init_device_mesh("cpu", (2,))
    sf.register_ring(0)
    ((operator, row),) = cpu_rows("feed_forward bert")
    problem = build(operator, row)
    sharded = sf.FusedFeedForward(
        row["d_model"],
        row["hidden"],
        row["dropout"],
        activation=row["activation"],
        nranks=2,
        ring_id=0,
    )
    sharded.load_state_dict(sf.shard_state_dict(sharded, problem.ours.state_dict()))
    stock = parallelize_module(
        problem.stock, mesh, {"first": ColwiseParallel(), "second": RowwiseParallel()}
    )
    held = [sum(p.numel() for p in m.parameters() if p.dim() == 2) for m in (sharded, problem.ours)]

    for mode in reversed(MODES):  # Freezing comes last.
        with torch.set_grad_enabled(mode == "train"):
            calls = {
                "one": problem.ours_for(mode),
                "two": problem.call(sf.freeze(sharded) if mode == "infer" else sharded, mode),
                "PyTorch": problem.call(stock, mode),
            }
            if mode == "infer":
                check_against_pytorch("two ranks", {who: call()[0] for who, call in calls.items()})
            turns: dict[str, list[float]] = {name: [] for name in calls}
            for _ in range(TURNS):
                for name, call in calls.items():
                    dist.barrier()
                    start = time.perf_counter()
                    if name != "one" or dist.get_rank() == 0:
                        call()
                    turns[name].append(time.perf_counter() - start)
        times = Times(turns)
        if dist.get_rank() == 0:
            cells = [MODES[mode], *map(milliseconds, times.values())]
            cells += [str(times.ratio(other, "two")) for other in ("one", "PyTorch")]
            print(f"| {' | '.join(cells)} | {held[0] / held[1]:.0%} |")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
