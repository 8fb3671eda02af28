"""int8 and bfloat16: how far real checkpoints' answers move from float32's."""

import copy
from collections.abc import Iterator
from importlib.metadata import distribution
from typing import Any

import torch
from peers.encoders import MINILM
from studies import english
from torch import Tensor, nn
from torch.nn import functional

import seqfuse.torch as sf

PRECISIONS = ("bfloat16", "int8")
# The scheme was chosen in a trial on the first five.
ENCODERS = (
    MINILM,
    "google-bert/bert-base-uncased",
    "sentence-transformers/all-mpnet-base-v2",
    "FacebookAI/roberta-base",
    "intfloat/e5-small-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "distilbert/distilbert-base-cased-distilled-squad",
    "dslim/bert-base-NER",
    "cross-encoder/nli-deberta-v3-xsmall",
)
LANGUAGE_MODELS = (
    "distilbert/distilgpt2",
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
)
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def _at_each_precision(stock: nn.Module, **options: Any) -> Iterator[nn.Module]:
    """float32 first."""
    for precision in (None, *PRECISIONS):
        yield sf.freeze(copy.deepcopy(stock), precision=precision, **options)


def _run(checkpoint: str, kind: Any, count: int, most_tokens: int, read: Any) -> list[Tensor]:
    """read(output, mask) of the first paragraphs, at each precision."""
    from transformers import AutoTokenizer

    tokenizer, texts = AutoTokenizer.from_pretrained(checkpoint), english.paragraphs()[:count]
    options = {"padding": True, "truncation": True, "max_length": most_tokens}
    batches = [
        tokenizer(texts[i : i + 32], return_tensors="pt", **options)
        for i in range(0, len(texts), 32)
    ]
    return [
        torch.cat([read(model(**batch)[0], batch["attention_mask"]) for batch in batches])
        for model in _at_each_precision(kind.from_pretrained(checkpoint), skip_padding=True)
    ]


def _embeddings(pattern: str) -> Iterator[str]:
    from transformers import AutoModel

    yield "\n### 1 - cosine of the mean-pooled embedding: mean and worst of 32 paragraphs\n"
    yield "| Checkpoint | bfloat16 | int8 |\n|---|---|---|"
    for checkpoint in (name for name in ENCODERS if pattern in name):
        exact, *rounded = _run(checkpoint, AutoModel, 32, 128, english.pooled)
        errors = (english.error(embeddings, exact) for embeddings in rounded)
        cells = " | ".join(f"{e.mean():.1e}, {e.max():.1e}" for e in errors)
        yield f"| {checkpoint.split('/')[1]} | {cells} |"


def _next_tokens(pattern: str) -> Iterator[str]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    yield "\n### KL from float32: the mean, that of a first token, and top tokens that change\n"
    yield "| Checkpoint | bfloat16 | int8 |\n|---|---|---|"
    manual = english.paragraphs()
    passages = [" ".join(manual[first : first + 12]) for first in range(450, 594, 12)]
    for checkpoint in (name for name in LANGUAGE_MODELS if pattern in name):
        tokenizer = AutoTokenizer.from_pretrained(checkpoint)
        ids = torch.tensor([tokenizer(passage).input_ids[:128] for passage in passages])
        stock = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
        exact, *rounded = (m(ids).logits.log_softmax(-1) for m in _at_each_precision(stock))
        cells = []
        for each in rounded:
            divergence = (exact.exp() * (exact - each)).sum(-1)
            changed = (exact.argmax(-1) != each.argmax(-1)).double().mean()
            cells.append(f"{divergence.mean():.1e}, {divergence[:, 0].mean():.1e}, {changed:.1%}")
        yield f"| {checkpoint.split('/')[1]} | {' | '.join(cells)} |"


def _neighbours() -> Iterator[str]:
    from transformers import AutoModel

    exact, *rounded = (
        (e @ e.T).fill_diagonal_(-1).topk(10).indices
        for e in _run(MINILM, AutoModel, 600, 128, english.pooled)
    )
    lost = [(exact[:, :, None] != ten[:, None]).all(2).double() for ten in rounded]
    yield _row(f"MiniLM, {len(exact)} texts: top-ten neighbours that are replaced", lost)
    yield _row("The same: texts that have any replaced", [each.amax(1) for each in lost])
    yield _row(
        "The same: nearest neighbours that change", [exact[:, 0] != t[:, 0] for t in rounded]
    )


def _labels() -> Iterator[str]:
    from transformers import AutoModelForSequenceClassification as Classifier

    exact, *rounded = _run(SENTIMENT, Classifier, 600, 48, lambda logits, _: logits.argmax(1))
    changed = [labels != exact for labels in rounded]
    yield _row(f"SST-2 DistilBERT, {len(exact)} texts: labels that change", changed)


def _voice_activity() -> Iterator[str]:
    """Silero's trained LSTM, which carries its state through ten minutes of 32 ms steps."""
    from safetensors.torch import load_file

    path = distribution("silero-vad").locate_file("silero_vad/data/silero_vad_16k.safetensors")
    weights = load_file(str(path))

    def layer(name: str, x: Tensor, **options: int) -> Tensor:
        weight, bias = weights[f"{name}.weight"], weights.get(f"{name}.bias")
        return functional.conv1d(x, weight, bias, **options)

    sound = english.speech(english.paragraphs()[:60], 600, pause=2)
    windows = functional.pad(sound, (64, 0)).unfold(0, 576, 512)[:, None]
    x = layer("stft_conv", functional.pad(windows, (0, 64), "reflect"), stride=128)
    x = x.unflatten(1, (2, -1)).norm(dim=1)
    for number, stride in enumerate((1, 2, 2, 1), start=1):
        x = layer(f"conv{number}", x, stride=stride, padding=1).relu()
    stock = nn.LSTM(128, 128)
    stock.load_state_dict({name: weights[f"lstm_cell.{name[:-3]}"] for name in stock.state_dict()})
    exact, *rounded = (
        layer("final_conv", model(x.mT)[0].mT.relu()).sigmoid().flatten()
        for model in _at_each_precision(stock)
    )
    minute = len(exact) // 10
    for title, steps in (("first", slice(minute)), ("last", slice(-minute, None))):
        errors = [(p - exact)[steps].abs() for p in rounded]
        cells = " | ".join(f"{e.mean():.1e}, {e.max():.1e}" for e in errors)
        yield f"| Silero: mean and worst change of the probability, {title} minute | {cells} |"
    title = f"The same: decisions that change, in {len(exact):,} steps"
    yield _row(title, [(p > 0.5) != (exact > 0.5) for p in rounded])


def _raw_features() -> Iterator[str]:
    """A layer's error on 128 features, as a share of how its outputs vary."""
    torch.manual_seed(0)
    standard, units = torch.randn(200, 128), torch.logspace(-3, 3, 128)
    one, zero = torch.ones(128), torch.zeros(128)
    yield "\n### Inputs of mixed units\n\n| 128 features | bfloat16 | int8 |\n|---|---|---|"
    for title, spread, centre in (
        ("Standardised", one, zero),
        ("In units from 0.001 to 1,000", units, zero),
        ("One has a mean of 100 times its deviation", one, 100 * torch.eye(128)[0]),
        ("All have such a mean", one, 100 * one),
    ):
        stock = nn.Linear(128, 256)
        stock.weight /= spread
        stock.bias -= stock.weight @ centre
        exact, *rounded = (m(standard * spread + centre) for m in _at_each_precision(stock))
        yield _row(title, [(y - exact).norm() / (exact - exact.mean(0)).norm() for y in rounded])


def _row(title: str, changes: list[Tensor]) -> str:
    return f"| {title} | {' | '.join(f'{changed.double().mean():.2%}' for changed in changes)} |"


@torch.no_grad()
def precision_accuracy(pattern: str) -> Iterator[str]:
    """A pattern picks among the checkpoints, or is "decisions"."""
    if pattern != "decisions":
        yield from _embeddings(pattern)
        yield from _next_tokens(pattern)
    if pattern in ("", "decisions"):
        yield "\n### Decisions that differ from float32's\n\n| | bfloat16 | int8 |\n|---|---|---|"
        yield from _neighbours()
        yield from _labels()
        yield from _voice_activity()
        yield from _raw_features()
