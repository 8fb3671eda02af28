"""fastembed on quantised graphs: from texts to embeddings, and to a reranker's scores.

The graphs do not go through ONNX Runtime's optimiser for transformers, which made both slower.
"""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peers import encoders

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")

# From texts and a batch size to a row for each text.
Pipeline = Callable[[list[str], int], Any]


def _folder(checkpoint: str, graph: Callable[[], str], max_tokens: int) -> str:
    """A graph with its tokenizer, which truncates where the checkpoint's folder says."""
    from huggingface_hub import hf_hub_download

    def make(path: str) -> None:
        model = graph()
        Path(path).mkdir()
        shutil.copy(model, Path(path, "model.onnx"))
        Path(path, "onnx").symlink_to(".")  # Where it looks for a reranker.
        for file in ("config.json", *TOKENIZER_FILES):
            shutil.copy(hf_hub_download(checkpoint, file), path)
        settings = Path(path, "tokenizer_config.json")
        limited = json.loads(settings.read_text()) | {"model_max_length": max_tokens}
        settings.write_text(json.dumps(limited))

    return encoders.kept(checkpoint, "fastembed", make)


def _sorted_for_it(run: Pipeline) -> Pipeline:
    """It pads each batch to its longest text, and leaves the sorting to its caller."""

    def in_order(texts: list[str], batch_size: int) -> Any:
        order = np.argsort([len(text) for text in texts])
        return np.array(list(run([texts[i] for i in order], batch_size)))[np.argsort(order)]

    return in_order


def embedder(max_tokens: int) -> Pipeline:
    """MiniLM's quantised graph, as it is published."""
    from fastembed import TextEmbedding
    from huggingface_hub import hf_hub_download

    def graph() -> str:
        repository = encoders.PUBLISHED_GRAPHS[encoders.MINILM]
        return hf_hub_download(repository, "onnx/model_quantized.onnx")

    folder = _folder(encoders.MINILM, graph, max_tokens)
    model = TextEmbedding(
        encoders.MINILM, specific_model_path=folder, threads=torch.get_num_threads()
    )
    return _sorted_for_it(model.embed)


def _reranker_graph() -> str:
    import onnx
    from onnxruntime.quantization import quantize_dynamic
    from transformers import AutoModelForSequenceClassification

    def export(path: str) -> None:
        model = AutoModelForSequenceClassification.from_pretrained(
            RERANKER, attn_implementation="eager"
        )
        example = {name: torch.ones(2, 9, dtype=torch.int64) for name in encoders.INPUTS}
        axes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("tokens", max=512)}
        shapes = dict.fromkeys(encoders.INPUTS, axes)
        torch.onnx.export(
            model, kwargs=example, f=path, dynamic_shapes=shapes, external_data=False, verbose=False
        )

    def quantize(path: str) -> None:
        model = onnx.load(encoders.kept(RERANKER, "model.onnx", export))
        del model.graph.value_info[:]  # The quantiser infers other shapes than the exporter noted.
        quantize_dynamic(model, path, per_channel=True)

    return encoders.kept(RERANKER, "int8.onnx", quantize)


def reranker(query: str, max_tokens: int) -> Pipeline:
    """The checkpoint, exported and quantised here."""
    from fastembed.rerank.cross_encoder import TextCrossEncoder

    folder = _folder(RERANKER, _reranker_graph, max_tokens)
    model = TextCrossEncoder(
        "Xenova/ms-marco-MiniLM-L-6-v2", specific_model_path=folder, threads=torch.get_num_threads()
    )
    return _sorted_for_it(lambda texts, batch_size: model.rerank(query, texts, batch_size))
