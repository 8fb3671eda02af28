"""int8 and bfloat16: time and error beside other runtimes', and beside our own float32."""

import copy
import statistics
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from harness.timing import Call, Times, alternate, race
from peers import encoders
from peers.comparison import milliseconds
from peers.libraries import onnx_session
from studies import english
from studies.whole_models import training_step
from torch import Tensor, nn

import seqfuse.torch as sf

CHECKPOINTS = {"MiniLM": encoders.MINILM, "BERT-base": "google-bert/bert-base-uncased"}
BATCHES = {
    "query": [15],
    "full": [112] * 24,
    "mixed": [
        *(143, 21, 38, 12, 64, 29, 97, 17, 45, 33, 9, 76),
        *(26, 52, 19, 110, 41, 14, 58, 31, 23, 68, 35, 35),
    ],
}


class Measured(NamedTuple):
    who: str
    precision: str
    error: float
    races: dict[str, Times]  # For each batch, with every contender in it.

    @property
    def key(self) -> tuple[str, str]:
        return self.who, self.precision

    @property
    def seconds(self) -> dict[str, float]:
        return {batch: times[self.key] for batch, times in self.races.items()}

    @property
    def ours(self) -> bool:
        return self.who == "seqfuse"


def _contenders(checkpoint: str, stock: nn.Module, tokenizer: Any) -> dict[tuple[str, str], Any]:
    """For each runtime and precision, a function from a batch to the last hidden state."""
    models = {
        ("seqfuse", precision or "float32"): sf.freeze(
            copy.deepcopy(stock), skip_padding=True, precision=precision
        )
        for precision in (None, "bfloat16", "int8")
    }
    models["PyTorch", "float32"] = stock
    models["PyTorch", "bfloat16"] = copy.deepcopy(stock).bfloat16()
    calibration = [dict(tokenizer([t], return_tensors="np")) for t in english.paragraphs()[-300:]]
    runtimes = {
        ("OpenVINO", "float32"): encoders.openvino(checkpoint, "float32"),
        ("OpenVINO", "bfloat16"): encoders.openvino(checkpoint, "bfloat16"),
        ("OpenVINO, dynamic", "int8"): encoders.openvino(checkpoint, "int8"),
        ("OpenVINO, calibrated", "int8"): encoders.openvino(checkpoint, "int8", calibration),
        ("ONNX Runtime", "int8"): encoders.onnx_runtime(checkpoint, "int8"),
        ("CTranslate2", "int8"): encoders.ctranslate2(checkpoint, "int8"),
    }
    return {key: lambda batch, _, m=model: m(**batch)[0] for key, model in models.items()} | {
        key: lambda _, arrays, run=run: run(arrays) for key, run in runtimes.items()
    }


@torch.no_grad()
def _measure(checkpoint: str) -> list[Measured]:
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    stock = AutoModel.from_pretrained(checkpoint, add_pooling_layer=False)
    contenders = _contenders(checkpoint, stock, tokenizer)
    errors: dict[Any, list[Tensor]] = {key: [] for key in contenders}
    races = {}
    for title, lengths in BATCHES.items():
        batch = english.batch_of(tokenizer, lengths)
        given = batch, {name: tensor.numpy() for name, tensor in batch.items()}
        calls = {key: lambda run=run, given=given: run(*given) for key, run in contenders.items()}
        pooled = {key: english.pooled(f(), batch["attention_mask"]) for key, f in calls.items()}
        for key, embeddings in pooled.items():
            errors[key].append(english.error(embeddings, pooled["PyTorch", "float32"]))
        races[title] = race(calls, 10 if title == "query" else 3)
    return [Measured(*key, torch.cat(errors[key]).mean().item(), races) for key in contenders]


def _ratios(title: str, ours: Measured, peers: list[Measured]) -> str:
    ratios = [
        times.ratio(min((peer.key for peer in peers), key=times.__getitem__), ours.key)
        for times in ours.races.values()
    ]
    cells = (str(ratio) if ratio.median >= 1 else f"**{ratio}, lost**" for ratio in ratios)
    mean = statistics.geometric_mean(ratio.median for ratio in ratios)
    return f"| {title} | {' | '.join(cells)} | {mean:.2f}x |"


def _encoder_tables(name: str, results: list[Measured]) -> Iterator[str]:
    yield f"\n### {name}, in ms\n"
    yield f"| Runtime | Precision | Error | {' | '.join(BATCHES)} |\n|---|---|---|---|---|---|"
    for result in results:
        times = " | ".join(map(milliseconds, result.seconds.values()))
        yield f"| {result.who} | {result.precision} | {result.error:.0e} | {times} |"
    ours = {result.precision: result for result in results if result.ours}
    peers = [result for result in results if not result.ours]
    yield f"\n| Speed-up | {' | '.join(BATCHES)} | Geometric mean |\n|---|---|---|---|---|"
    for precision in ("int8", "bfloat16"):
        alike = [peer for peer in peers if peer.precision == precision]
        yield _ratios(f"{precision}, over the fastest {precision} peer", ours[precision], alike)
    accurate = [peer for peer in peers if peer.error <= 2 * ours["int8"].error]
    title = "int8, over the fastest peer with at most twice its error"
    yield _ratios(title, ours["int8"], accurate)


def _draw(results: list[Measured], path: str) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 4.2), layout="constrained")
    runtimes = list(dict.fromkeys(result.who for result in results))
    markers = {"float32": "s", "bfloat16": "^", "int8": "o"}
    for axes, batch in zip(figure.subplots(1, 3, sharey=True), BATCHES, strict=True):
        for result in results:
            axes.scatter(
                1e3 * result.seconds[batch],
                max(result.error, 1e-7),
                s=90 if result.ours else 45,
                c=f"C{runtimes.index(result.who)}",
                marker=markers[result.precision],
                label=f"{result.who}: {result.precision}",
            )
        axes.set(title=batch, xlabel="ms", yscale="log", xlim=(0, None))
    figure.axes[0].set_ylabel("1 - cosine against float32 (1e-7 or less at the bottom)")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)


def _onnx_lstm_in_int8(stock: nn.LSTM, x: Tensor) -> Call:
    import onnx
    from harness.problems import Problem
    from onnxruntime.quantization import quantize_dynamic
    from peers.onnx_graphs import standard_graph

    row = {"steps": len(x), "batch": x.shape[1]}
    graph = standard_graph(Problem("lstm", row, stock, stock, (x,)))
    with tempfile.NamedTemporaryFile() as file:
        quantize_dynamic(graph.model(), file.name, per_channel=True)
        session = onnx_session(onnx.load(file.name))
    return lambda: session.run(None, graph.feeds)


@torch.no_grad()
def _lstms() -> Iterator[str]:
    yield "\n### LSTM inference, in ms\n"
    yield (
        "| Steps x batch x hidden | float32 | bfloat16 | int8 | ONNX Runtime int8 "
        "| int8 over float32 | int8 over ONNX Runtime |\n|---|---|---|---|---|---|---|"
    )
    for steps, batch, hidden in ((200, 1, 256), (100, 32, 256), (100, 8, 512), (35, 20, 1024)):
        stock, x = nn.LSTM(hidden, hidden).eval(), torch.randn(steps, batch, hidden)
        calls: dict[Any, Call] = {}
        for precision in (None, "bfloat16", "int8"):
            model = sf.freeze(copy.deepcopy(stock), precision=precision)
            calls[precision] = lambda model=model, x=x: model(x)
        times = race(calls | {"peer": _onnx_lstm_in_int8(stock, x)})
        yield (
            f"| {steps} x {batch} x {hidden} | {' | '.join(map(milliseconds, times.values()))} "
            f"| {times.ratio(None, 'int8')} | {times.ratio('peer', 'int8')} |"
        )


def _fine_tuning() -> Iterator[str]:
    from transformers import AutoTokenizer, BertForSequenceClassification

    stock = BertForSequenceClassification.from_pretrained(encoders.MINILM)
    batch = english.batch_of(AutoTokenizer.from_pretrained(encoders.MINILM), [128] * 16)
    batch["labels"] = torch.arange(16) % 2
    steps = {}
    for who, convert in (("seqfuse", sf.accelerate), ("PyTorch", lambda model: model)):
        for kind in ("float32", "autocast", "bfloat16"):
            model = copy.deepcopy(stock).to(torch.bfloat16 if kind == "bfloat16" else torch.float32)
            casting = torch.autocast("cpu", enabled=kind == "autocast")
            steps[who, kind] = training_step(convert(model), casting(lambda m: m(**batch).loss))
    times = alternate(steps, seconds=1)
    yield "\n### A fine-tuning step of MiniLM on 16 texts of 128 tokens, in ms\n"
    yield "| | seqfuse | PyTorch | Over seqfuse's float32 |\n|---|---|---|---|"
    for kind in ("float32", "autocast", "bfloat16"):
        both = " | ".join(milliseconds(times[who, kind]) for who in ("seqfuse", "PyTorch"))
        gain = times.ratio(("seqfuse", "float32"), ("seqfuse", kind))
        yield f"| {kind} | {both} | {'-' if kind == 'float32' else gain} |"


def precision_speed(pattern: str, chart: str | None = None) -> Iterator[str]:
    """A pattern picks among MiniLM, BERT-base, LSTM and fine-tuning. The chart is MiniLM's."""
    for name, checkpoint in CHECKPOINTS.items():
        if pattern in name:
            yield from _encoder_tables(name, results := _measure(checkpoint))
            if chart and name == "MiniLM":
                _draw(results, chart)
    if pattern in "LSTM":
        yield from _lstms()
    if pattern in "fine-tuning":
        yield from _fine_tuning()
