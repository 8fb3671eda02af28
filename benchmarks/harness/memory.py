"""Peak memory. It is measured in a new process, whose allocator keeps no large block."""

import ctypes
import gc
import os
import subprocess
import sys
from pathlib import Path

from harness.timing import Call

import seqfuse


def _status(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field))


def resident_megabytes() -> float:
    """With no scratch, and nothing that only waits for the garbage collector."""
    gc.collect()
    seqfuse.clear_cache()
    return _status("VmRSS") / 1024


def megabytes_for(step: Call) -> float:
    """How far one step raises this process's resident memory."""
    step()  # Loads the code that it needs.
    seqfuse.clear_cache()  # So that the workspace counts.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _status("VmRSS")
    step()
    return (_status("VmHWM") - before) / 1024


def in_new_process(module: str, *arguments: str) -> str:
    """What the module prints."""
    thresholds = dict.fromkeys(("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"), "65536")
    return subprocess.check_output(
        [sys.executable, "-m", module, *arguments],
        cwd=Path(__file__).parents[1],
        env=os.environ | thresholds | {"PYTHONWARNINGS": "ignore"},
        text=True,
    ).strip()
