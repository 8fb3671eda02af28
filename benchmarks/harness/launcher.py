import os
import subprocess
import sys
from pathlib import Path


def torchrun(ranks: int, *arguments: str | Path, cwd: Path | None = None) -> str:
    """Runs a script on single-threaded ranks that talk over loopback. Returns what they print."""
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [sys.executable, *launcher, f"--nproc-per-node={ranks}", *arguments]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    return subprocess.check_output(command, cwd=cwd, env=environment, text=True, timeout=400)
