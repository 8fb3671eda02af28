"""From texts to answers, tokenising included: loaded models in int8 against fastembed."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from harness.timing import race
from peers import encoders, text_pipelines
from peers.comparison import milliseconds
from studies import english

import seqfuse

QUERY = "How does a class decide which method to call?"
BATCH_SIZES = (4, 8, 16, 32, 64, 256)


def _row(
    task: str,
    texts: list[str],
    ours: Callable[[], Any],
    peer: text_pipelines.Pipeline,
    error: Callable[[Any], float],
) -> str:
    """The peer gets the batch size that is fastest on texts of like lengths."""
    sample = sorted(texts, key=len)[max(len(texts) // 2 - 128, 0) :][:256]
    trials = race({size: partial(peer, sample, size) for size in BATCH_SIZES}, own_threads=())
    size = min(trials, key=trials.__getitem__)
    calls = {"seqfuse": ours, "fastembed": partial(peer, texts, size)}
    times = race(calls)
    cells = [*map(milliseconds, times.values()), size, times.ratio("fastembed", "seqfuse")]
    cells += [f"{error(call()):.2g}" for call in calls.values()]
    return f"| {task} | {' | '.join(map(str, cells))} |"


def _embedding() -> str:
    texts = list(itertools.islice(itertools.cycle(english.paragraphs()), 3000))
    model = seqfuse.load_encoder(encoders.MINILM, "int8")
    exact = seqfuse.load_encoder(encoders.MINILM).encode(texts[:200])
    peer = text_pipelines.embedder(model.max_tokens)

    def error(vectors: Any) -> float:
        return np.square(vectors[: len(exact)] - exact).sum(1).mean() / 2  # 1 - cosine

    return _row("Embedding 3,000", texts, partial(model.encode, texts), peer, error)


def _reranking() -> str:
    texts = english.paragraphs()[:100]

    def scores(model: seqfuse.ClassifierModel) -> Any:
        ranked = sorted(model.rank(QUERY, texts), key=lambda hit: hit["corpus_id"])
        return np.array([hit["score"] for hit in ranked])

    model = seqfuse.load_classifier(text_pipelines.RERANKER, "int8")
    exact = scores(seqfuse.load_classifier(text_pipelines.RERANKER))
    peer = text_pipelines.reranker(QUERY, model.max_tokens)

    def error(found: Any) -> float:
        return np.abs(found - exact).mean()

    return _row("Reranking 100", texts, partial(scores, model), peer, error)


def texts(pattern: str) -> Iterator[str]:
    """A pattern picks among embedding and reranking."""
    yield (
        "| Paragraphs | seqfuse, ms | fastembed, ms | Its batch size | Speed-up "
        "| seqfuse's error | fastembed's error |\n|---|---|---|---|---|---|---|"
    )
    for name, part in {"embedding": _embedding, "reranking": _reranking}.items():
        if pattern in name:
            yield part()
