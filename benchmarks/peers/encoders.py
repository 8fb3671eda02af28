"""A Hugging Face text encoder in other runtimes, at each precision that they offer.

Each is a function from a batch of NumPy arrays to the last hidden state. Exporting and calibrating
take minutes, so their results are kept in the build folder.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peers.libraries import onnx_session, openvino_request

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
PUBLISHED_GRAPHS = {MINILM: "Xenova/all-MiniLM-L6-v2"}
INPUTS = ("input_ids", "attention_mask", "token_type_ids")

Batch = dict[str, Any]
Encode = Callable[[Batch], Any]

os.environ |= {"CI": "true", "NNCF_CI": "1"}  # So that OpenVINO and NNCF send no telemetry.


def kept(checkpoint: str, name: str, make: Callable[[str], Any]) -> str:
    path = Path(__file__).parents[2] / "build" / "peers" / checkpoint / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        make(str(path))
    return str(path)


def _graph(checkpoint: str) -> str:
    from huggingface_hub import hf_hub_download
    from transformers import AutoModel

    def export(path: str) -> None:
        model = AutoModel.from_pretrained(checkpoint, add_pooling_layer=False)
        example = {name: torch.ones(2, 9, dtype=torch.int64) for name in INPUTS}
        axes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("tokens", max=512)}
        torch.onnx.export(
            model,
            kwargs=example,
            f=path,
            dynamic_shapes=dict.fromkeys(INPUTS, axes),
            external_data=False,
            verbose=False,
        )

    if checkpoint in PUBLISHED_GRAPHS:
        return hf_hub_download(PUBLISHED_GRAPHS[checkpoint], "onnx/model.onnx")
    return kept(checkpoint, "model.onnx", export)


def onnx_runtime_graph(checkpoint: str, precision: str) -> str:
    """With its transformer optimisations. int8 is ``quantize_dynamic``, per channel."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    def optimize(path: str) -> None:
        optimize_model(_graph(checkpoint), "bert").save_model_to_file(path)

    def quantize(path: str) -> None:
        options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        quantize_dynamic(optimized, path, per_channel=True, extra_options=options)

    optimized = kept(checkpoint, "optimized.onnx", optimize)
    return kept(checkpoint, "int8.onnx", quantize) if precision == "int8" else optimized


def onnx_runtime(checkpoint: str, precision: str) -> Encode:
    import onnx

    session = onnx_session(onnx.load(onnx_runtime_graph(checkpoint, precision)))
    return lambda batch: session.run(None, batch)[0]


def openvino(checkpoint: str, precision: str, calibration: list[Batch] | None = None) -> Encode:
    """int8 is NNCF's, if there are batches to calibrate on; else it has compressed weights."""

    def quantize(path: str) -> None:
        import nncf
        from openvino import convert_model, save_model

        model = convert_model(graph)
        if calibration:
            samples, kind = nncf.Dataset(calibration), nncf.ModelType.TRANSFORMER
            model = nncf.quantize(model, samples, model_type=kind)
        else:
            model = nncf.compress_weights(model)
        save_model(model, path, compress_to_fp16=False)

    graph = _graph(checkpoint)
    if precision == "int8":
        graph = kept(checkpoint, "calibrated.xml" if calibration else "compressed.xml", quantize)
    # It quantises activations at run time only in float32. A calibrated model is faster without.
    narrow = precision == "bfloat16" or bool(calibration)
    request = openvino_request(graph, "bf16" if narrow else "f32")
    return lambda batch: request.infer(batch, share_inputs=True)[0]


def ctranslate2(checkpoint: str, precision: str) -> Encode:
    from ctranslate2 import Encoder
    from ctranslate2.converters import TransformersConverter

    folder = kept(checkpoint, "ctranslate2", TransformersConverter(checkpoint).convert)
    encoder = Encoder(folder, compute_type=precision, intra_threads=torch.get_num_threads())

    def encode(batch: Batch) -> Any:
        pairs = zip(batch["input_ids"], batch["attention_mask"], strict=True)
        texts = [ids[: mask.sum()].tolist() for ids, mask in pairs]
        return np.array(encoder.forward_batch(texts).last_hidden_state)

    return encode
