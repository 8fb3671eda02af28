"""Whole models, end to end, in float32."""

import copy
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any

import torch
from harness.timing import Call, Times, race
from peers import encoders
from peers.comparison import check_against_pytorch, milliseconds
from peers.encoders import MINILM
from studies.lstm_models import Crnn, DualPathSeparator
from torch import Tensor, nn

import seqfuse.torch as sf

BATCHES = {
    "one query of 12 tokens": [12],
    "32 texts of 128 tokens": [128] * 32,
    "32 texts of 8 to 256 tokens": list(range(8, 257, 8)),
}
COLUMNS = ("seqfuse", "skip_padding", "PyTorch", "ONNX Runtime", "OpenVINO", "CTranslate2")


def _line(name: str, times: Times) -> str:
    fastest = min((who for who in times if who not in COLUMNS[:2]), key=times.__getitem__)
    ratios = " / ".join(str(times.ratio(fastest, who)) for who in COLUMNS[:2] if who in times)
    return f"| {name} | {' | '.join(milliseconds(times.get(who)) for who in COLUMNS)} | {ratios} |"


def _batch(lengths: list[int]) -> dict[str, Tensor]:
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    ids = torch.randint(1000, 20000, mask.shape) * mask
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": torch.zeros_like(ids)}


def _runtimes() -> dict[str, encoders.Encode]:
    return {
        "ONNX Runtime": encoders.onnx_runtime(MINILM, "float32"),
        "OpenVINO": encoders.openvino(MINILM, "float32"),
        "CTranslate2": encoders.ctranslate2(MINILM, "float32"),
    }


class _Runtime(nn.Module):
    """Puts another runtime in the place of a SentenceTransformer's model."""

    def __init__(self, function: Any, stock: Any) -> None:
        super().__init__()
        self.function, self.config = function, stock.config
        self.anchor = nn.Parameter(torch.empty(0))  # Tells the caller the device.

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor, **_: Any
    ) -> Any:
        from transformers.modeling_outputs import BaseModelOutput

        batch = {
            "input_ids": input_ids,
            "attention_mask": attention_mask,
            "token_type_ids": token_type_ids,
        }
        return BaseModelOutput(
            torch.as_tensor(self.function({name: t.numpy() for name, t in batch.items()}))
        )


@torch.no_grad()
def _minilm_inference(pattern: str) -> Iterator[str]:
    from sentence_transformers import SentenceTransformer

    pipeline = SentenceTransformer(MINILM, device="cpu")
    holder, name = next(
        (m, n)
        for m in pipeline.modules()
        for n, child in m.named_children()
        if hasattr(child, "embeddings")
    )
    stock = getattr(holder, name)
    models = {
        "seqfuse": sf.freeze(copy.deepcopy(stock)),
        "skip_padding": sf.freeze(copy.deepcopy(stock), skip_padding=True),
        "PyTorch": stock,
        **{who: _Runtime(function, stock) for who, function in _runtimes().items()},
    }
    for title, lengths in BATCHES.items():
        if pattern not in title:
            continue
        batch = _batch(lengths)
        calls = {
            who: lambda model=model, batch=batch: model(**batch)[0] for who, model in models.items()
        }
        check_against_pytorch(
            title, {who: call()[batch["attention_mask"] == 1] for who, call in calls.items()}
        )
        yield _line(f"MiniLM, {title}", race(calls))

    if pattern:
        return
    texts = [text for text in "\n\n".join(topics.values()).split("\n\n") if len(text) > 20][:128]

    def encode(model: nn.Module) -> Any:
        setattr(holder, name, model)
        return pipeline.encode(texts)

    calls = {who: lambda model=model: encode(model) for who, model in models.items()}
    check_against_pytorch("encode", {who: call() for who, call in calls.items()})
    yield _line("MiniLM, SentenceTransformer.encode on 128 paragraphs", race(calls))


def training_step(model: nn.Module, loss: Any) -> Call:
    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-5, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        loss(model).backward()
        optimizer.step()

    return step


def _lstm_models() -> Iterator[str]:
    for title, kind in (("OCR CRNN", Crnn), ("Dual-path separator", DualPathSeparator)):
        stock, x = kind().eval(), torch.randn(kind.input_shape)
        with torch.no_grad():
            models = {"seqfuse": sf.freeze(copy.deepcopy(stock)), "PyTorch": stock}
            calls = {who: lambda model=model, x=x: model(x) for who, model in models.items()}
            check_against_pytorch(title, {who: call() for who, call in calls.items()})
            times = race(calls)
        yield _line(f"{title}, inference", times)
        models["seqfuse"] = sf.accelerate(copy.deepcopy(stock))
        steps = {
            who: training_step(model, lambda m, x=x: m(x).square().mean())
            for who, model in models.items()
        }
        yield _line(f"{title}, a training step", race(steps))


def whole_models(pattern: str) -> Iterator[str]:
    """A pattern picks among MiniLM's batches, and leaves the other rows out."""
    yield "\n### Whole models, in ms\n"
    yield f"| Row | {' | '.join(COLUMNS)} | Ratio |\n{'|---' * (len(COLUMNS) + 2)}|"
    yield from _minilm_inference(pattern)
    if not pattern:
        yield from _lstm_models()
