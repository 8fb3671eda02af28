"""Models that seqfuse loads itself: start-up, steady speed, peak memory and streaming."""

import copy
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from harness.timing import alternate
from peers import encoders
from peers.comparison import milliseconds
from studies import english
from studies.precision_speed import BATCHES, CHECKPOINTS

import seqfuse
import seqfuse.torch as sf

BUILD = Path(__file__).parents[2] / "build"
FILES = ["config.json", "model.safetensors", "modules.json", "1_Pooling/*"]
GENERATOR = "HuggingFaceTB/SmolLM2-135M"
PRECISIONS = (None, "bfloat16", "int8")

# Each runs in a fresh interpreter, with a path in sys.argv[1], and defines run(batch).
LOADERS = {
    "seqfuse": "import seqfuse\n"
    "model = seqfuse.load_encoder(sys.argv[1], 'int8')\n"
    "run = lambda batch: model(**batch)",
    "ONNX Runtime": "import onnxruntime\n"
    "session = onnxruntime.InferenceSession(sys.argv[1])\n"
    "run = lambda batch: session.run(None, batch)",
}
PEAKS = """
import sys, numpy
{loader}
for shape in ((1, 15), (24, 112)):
    run(dict.fromkeys({inputs}, numpy.ones(shape, numpy.int64)))
    print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def _folder(checkpoint: str) -> str:
    from huggingface_hub import snapshot_download

    return snapshot_download(checkpoint, allow_patterns=FILES)


def _start_up() -> Iterator[str]:
    command = [BUILD / "examples" / "embed_ids", _folder(encoders.MINILM)]
    command += map(str, range(1000, 1015))
    times = []
    for _ in range(11):
        start = time.perf_counter()
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        times.append(time.perf_counter() - start)
    yield (
        f"\nA C++ program loads MiniLM, embeds 15 tokens and exits in "
        f"{milliseconds(statistics.median(times))} ms, "
        f"from {milliseconds(min(times))} to {milliseconds(max(times))}.\n"
    )
    yield "| Loading, in ms | float32 | bfloat16 | int8 |\n|---|---|---|---|"
    for name, checkpoint in CHECKPOINTS.items():
        folder = _folder(checkpoint)
        loads = {p: lambda p=p, f=folder: seqfuse.load_encoder(f, p) for p in PRECISIONS}
        yield f"| {name} | {' | '.join(map(milliseconds, alternate(loads, 0.2).values()))} |"


def _generator_start() -> Iterator[str]:
    """A virtual machine may give free memory back to its host, and is then slow to get it again."""
    command = [BUILD / "benchmarks" / "seqfuse_generator_start", _folder(GENERATOR)]
    yield "\n| SmolLM2-135M int8, C++ | Loaded, ms | First token, ms | Peak MB | With drafts |"
    yield "|---|---|---|---|---|"
    for title, pause in (("Right after another run", 0), ("After 5 idle seconds", 5)):
        runs = []
        for _ in range(5):
            time.sleep(pause)
            runs.append(list(map(float, subprocess.check_output(command).split())))
        loaded, first, *peaks = map(statistics.median, zip(*runs, strict=True))
        cells = [title, milliseconds(loaded), milliseconds(first)]
        cells += [f"{peak * 1024 / 1e6:.0f}" for peak in peaks]
        yield f"| {' | '.join(cells)} |"


@torch.no_grad()
def _steady_speed() -> Iterator[str]:
    from transformers import AutoModel, AutoTokenizer

    tokenizer, folder = AutoTokenizer.from_pretrained(encoders.MINILM), _folder(encoders.MINILM)
    stock = AutoModel.from_pretrained(folder, add_pooling_layer=False)
    yield f"\n| MiniLM in ms, loaded / frozen | {' | '.join(BATCHES)} |\n|---|---|---|---|"
    for precision in PRECISIONS:
        loaded = seqfuse.load_encoder(folder, precision)
        frozen = sf.freeze(copy.deepcopy(stock), skip_padding=True, precision=precision)
        cells = []
        for lengths in BATCHES.values():
            batch = english.batch_of(tokenizer, lengths)
            arrays = {name: tensor.numpy() for name, tensor in batch.items()}
            calls = {
                "loaded": lambda model=loaded, given=arrays: model(**given),
                "frozen": lambda model=frozen, given=batch: model(**given)[0],
            }
            torch.testing.assert_close(torch.from_numpy(calls["loaded"]()), calls["frozen"]())
            cells.append(
                " / ".join(
                    map(milliseconds, alternate(calls, 1.5 if len(lengths) > 1 else 0.3).values())
                )
            )
        yield f"| {precision or 'float32'} | {' | '.join(cells)} |"


def _peak_memory() -> Iterator[str]:
    checkpoint = CHECKPOINTS["BERT-base"]
    paths = _folder(checkpoint), encoders.onnx_runtime_graph(checkpoint, "int8")
    yield "\n| Peak MB of Python with BERT-base in int8 | One query | Then 24 x 112 tokens |"
    yield "|---|---|---|"
    for (who, loader), path in zip(LOADERS.items(), paths, strict=True):
        script = PEAKS.format(loader=loader, inputs=encoders.INPUTS)
        peaks = subprocess.check_output([sys.executable, "-c", script, path], text=True).split()
        yield f"| {who} | {' | '.join(f'{int(peak) * 1024 / 1e6:.0f}' for peak in peaks)} |"


def _streams() -> Iterator[str]:
    from safetensors.torch import save_file

    lengths = (1, 8, 63, 256)
    yield f"\n| A stream's step in ns, in blocks of | {' | '.join(map(str, lengths))} |"
    yield "|---|---|---|---|---|"
    for kind, hidden in (("LSTM", 16), ("GRU", 16), ("RNN", 16), ("LSTM", 40)):
        with tempfile.NamedTemporaryFile() as file:
            save_file(getattr(torch.nn, kind)(hidden, hidden).state_dict(), file.name)
            command = [BUILD / "benchmarks" / "seqfuse_stream_steps", file.name, *map(str, lengths)]
            calls = subprocess.check_output(command, text=True).split()
        steps = (f"{float(call) / length:.0f}" for call, length in zip(calls, lengths, strict=True))
        yield f"| {kind}, {hidden} wide | {' | '.join(steps)} |"


def loaded_models(pattern: str) -> Iterator[str]:
    """A pattern picks among start-up, generator, steady, memory and streams."""
    parts = {
        "start-up": _start_up,
        "generator": _generator_start,
        "steady": _steady_speed,
        "memory": _peak_memory,
        "streams": _streams,
    }
    for name, part in parts.items():
        if pattern in name:
            yield from part()
