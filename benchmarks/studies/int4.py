"""4-bit weights: speed against error beside llama.cpp, and memory."""

import copy
import sys
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from harness.memory import in_new_process, resident_megabytes
from peers import generators
from peers.comparison import header
from peers.encoders import MINILM
from studies import english
from studies.families import pretrained
from studies.generation import LARGE, SMALL, Row, divergence, engines_at, race_row

import seqfuse
import seqfuse.torch as sf

LOADED = "seqfuse int4"
Point = tuple[str, float, float]  # An engine, the tokens that it decodes in a second, and its KL.


def _rows(checkpoint: str, points: list[Point]) -> Iterator[str]:
    engines = {
        f"seqfuse {precision}": engines_at(checkpoint, precision)["load_generator"]
        for precision in ("int4", "int8", "bfloat16")
    }
    engines["seqfuse int4, generate()"] = engines_at(checkpoint, "int4")["generate()"]
    for kind in ("Q4_0", "Q4_K_M", "Q8_0"):
        engines[f"llama.cpp {kind}"] = generators.llama_cpp(checkpoint, kind, 1, 768)
    prompt, steps = (
        race_row(Row(checkpoint, 1, *sizes), engines) for sizes in ((512, 0), (32, 64))
    )
    for name, engine in engines.items():
        points.append((name, 64 / steps[name], divergence(checkpoint, engine)))
        cells = [checkpoint.split("-")[1], name, f"{points[-1][2]:.4f}"]
        for times, tokens in ((steps, 64), (prompt, 512)):
            cells += [
                f"{tokens / times[name]:,.0f}",
                "-" if name == LOADED else str(times.ratio(name, LOADED)),
            ]
        yield f"| {' | '.join(cells)} |"


def _draw(points: dict[str, list[Point]], path: str) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    for axes, (title, some) in zip(
        figure.subplots(1, len(points), sharey=True, squeeze=False)[0], points.items(), strict=True
    ):
        for index, (name, speed, error) in enumerate(some):
            axes.scatter(
                speed, error, c=f"C{index}", marker="o" if "seqfuse" in name else "s", label=name
            )
        axes.set(title=title, xlabel="Tokens decoded in a second", yscale="log", xlim=(0, None))
    figure.axes[0].set_ylabel("KL divergence from float32")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)


@torch.no_grad()
def int4(pattern: str, chart: str | None = None) -> Iterator[str]:
    columns = "Decoding, tokens/s", "int4 over it", "A prompt of 512, tokens/s", "int4 over it"
    yield header("SmolLM2 at batch 1", "Size", "Engine", "KL", *columns)
    points: dict[str, list[Point]] = {
        name.split("/")[1]: [] for name in (SMALL, LARGE) if pattern in name
    }
    for checkpoint in (name for name in (SMALL, LARGE) if pattern in name):
        yield from _rows(checkpoint, points[checkpoint.split("/")[1]])
    if chart:
        _draw(points, chart)


def _whisper_errors(checkpoint: str) -> str:
    from transformers import AutoProcessor

    sound = english.speech(english.paragraphs()[100:110], 30, pause=0).numpy()
    processor = AutoProcessor.from_pretrained(checkpoint)
    features = processor(sound, sampling_rate=16_000, return_tensors="pt").input_features
    stock = pretrained(checkpoint, "AutoModelForSpeechSeq2Seq")
    exact, *rounded = (sf.freeze(copy.deepcopy(stock), precision=p) for p in (None, "int8", "int4"))
    ids = exact.generate(features, language="en", return_dict_in_generate=True).sequences
    expected, *found = (
        m(features, decoder_input_ids=ids).logits.log_softmax(-1) for m in (exact, *rounded)
    )
    return " | ".join(
        f"{(expected.exp() * (expected - each)).sum(-1).mean():.1e}" for each in found
    )


@torch.no_grad()
def int4_accuracy(_pattern: str) -> Iterator[str]:
    yield header("Models with no probe", "Model", "Error", "int8", "int4")
    texts = english.paragraphs()[:32]
    for name in (MINILM, "sentence-transformers/all-mpnet-base-v2", "intfloat/e5-small-v2"):
        exact, *rounded = (
            torch.from_numpy(seqfuse.load_encoder(name, precision=p).encode(texts))
            for p in (None, "int8", "int4")
        )
        errors = " | ".join(f"{english.error(each, exact).mean():.1e}" for each in rounded)
        yield f"| {name.split('/')[1]} | 1 - cosine | {errors} |"
    for name in ("openai/whisper-base", "openai/whisper-small"):
        yield f"| {name.split('/')[1]} | KL | {_whisper_errors(name)} |"


def int4_memory(pattern: str) -> Iterator[str]:
    columns = (
        "Packed, MB",
        "Resident after loading",
        "After keep_original=False",
        "Loading, s",
        "In int8",
    )
    yield header("SmolLM2 in int4", "Checkpoint", *columns)
    for checkpoint in (name for name in (SMALL, LARGE) if pattern in name):
        yield f"| {checkpoint.split('/')[1]} | {in_new_process(__name__, checkpoint)} |"


def _memory(checkpoint: str) -> str:
    """Each way runs twice, so that its code and its caches do not count."""

    def frozen() -> Any:
        return sf.freeze(
            pretrained(checkpoint, "AutoModelForCausalLM"), precision="int4", keep_original=False
        )

    held, sizes, seconds = [], [], []
    load = partial(seqfuse.load_generator, checkpoint)
    for make in (partial(load, "int8"), partial(load, "int4"), frozen):
        held.append(make())
        before, start = resident_megabytes(), time.perf_counter()
        held.append(make())
        seconds.append(time.perf_counter() - start)
        sizes.append(resident_megabytes() - before)
    packed = sum(p.packed.nbytes if p.dim() == 2 else p.nbytes for p in held[-1].parameters())
    cells = [f"{size:.0f}" for size in (packed / 2**20, *sizes[1:])]
    return " | ".join([*cells, f"{seconds[1]:.2f}", f"{seconds[0]:.2f}"])


if __name__ == "__main__":
    print(_memory(sys.argv[1]))
