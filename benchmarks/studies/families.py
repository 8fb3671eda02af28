"""One line of conversion on models of many families, against stock PyTorch in float32."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from harness.problems import FirstOutput
from harness.timing import Call, alternate, peak_flops, race
from peers.comparison import check_against_pytorch, header, milliseconds
from peers.encoders import MINILM
from peers.libraries import openvino_request
from studies.whole_models import training_step
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import seqfuse.torch as sf

PRECISIONS = {"float32": None, "bfloat16": "bfloat16", "int8": "int8"}
NEW_TOKENS = 16
PROMPT = "The history of the printing press begins in the fifteenth century, when"
# Over stock, in float32 and in int8.
KNOWN, DECODER, UNKNOWN = "2.2x, 6x", "1.5x, 3x", "1.7x, 3x"

Subject = tuple[nn.Module, dict[str, Tensor]]  # A model and its input.


def _transformers() -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def pretrained(name: str, kind: str = "AutoModel") -> Any:
    return getattr(_transformers(), kind).from_pretrained(name, dtype=torch.float32)


def _random(family: str, **sizes: Any) -> Any:
    config = _transformers().AutoConfig.for_model(family, **sizes)
    return _transformers().AutoModel.from_config(config)


def _texts(model: nn.Module, batch: int, tokens: int) -> Subject:
    return model, {"input_ids": torch.randint(1000, 20000, (batch, tokens))}


def _image(model: nn.Module, name: str = "pixel_values") -> Subject:
    return model, {name: torch.randn(1, 3, 224, 224)}


def _prompted(name: str, kind: str = "AutoModelForCausalLM", prefix: str = "") -> Subject:
    tokenizer = _transformers().AutoTokenizer.from_pretrained(name)
    return pretrained(name, kind), dict(tokenizer(prefix + PROMPT, return_tensors="pt"))


def _whisper() -> Subject:
    name = "openai/whisper-tiny"
    seconds = torch.arange(80_000) / 16_000
    chirp = (2000 * seconds + 300 * seconds.square()).sin().numpy()
    extractor = _transformers().AutoFeatureExtractor.from_pretrained(name)
    features = extractor(chirp, sampling_rate=16_000, return_tensors="pt")
    return pretrained(name, "AutoModelForSpeechSeq2Seq"), dict(features)


def _modernbert() -> Subject:
    sizes = {"hidden_size": 384, "intermediate_size": 576, "num_attention_heads": 6}
    return _texts(_random("modernbert", **sizes), 6, 96)


def _few_layers(family: str, layers: int, **sizes: Any) -> Subject:
    """At the width of a real checkpoint."""
    sizes |= {"num_hidden_layers": layers, "vocab_size": 20000, "pad_token_id": 0}
    return _texts(_random(family, **sizes, use_cache=False), 4, 72)


def _embedding_gemma() -> Subject:
    sizes = {"hidden_size": 768, "intermediate_size": 1152, "use_bidirectional_attention": True}
    return _few_layers("gemma3_text", 12, num_attention_heads=3, num_key_value_heads=1, **sizes)


def _qwen3_embedding() -> Subject:
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "num_key_value_heads": 8}
    return _few_layers("qwen3", 4, num_attention_heads=16, **sizes)


def _timm() -> Subject:
    import timm

    return _image(timm.create_model("vit_small_patch16_224"), "x")


def _transformer() -> Subject:
    inputs = {"src": torch.randn(4, 72, 512), "tgt": torch.randn(4, 72, 512)}
    causal = {"tgt_mask": nn.Transformer.generate_square_subsequent_mask(72)}
    return nn.Transformer(batch_first=True), inputs | causal


class Row(NamedTuple):
    make: Callable[[], Subject]
    targets: str
    generates: bool = False
    has_openvino: bool = False


# A star marks random weights.
ROWS = {
    "RoBERTa-base, 4 x 72": Row(
        lambda: _texts(pretrained("FacebookAI/roberta-base"), 4, 72), KNOWN
    ),
    "MPNet, 4 x 72": Row(
        lambda: _texts(pretrained("sentence-transformers/all-mpnet-base-v2"), 4, 72),
        KNOWN,
        has_openvino=True,
    ),
    "ModernBERT*, width 384, 6 x 96": Row(_modernbert, KNOWN),
    "DeBERTa-v3-xsmall, 4 x 72": Row(
        lambda: _texts(pretrained("cross-encoder/nli-deberta-v3-xsmall"), 4, 72), KNOWN
    ),
    "NomicBERT*, 6 layers, 4 x 72": Row(lambda: _few_layers("nomic_bert", 6), KNOWN),
    "GTE*, 6 layers, 4 x 72": Row(lambda: _few_layers("gte", 6), KNOWN),
    "EmbeddingGemma*, 12 layers, 4 x 72": Row(_embedding_gemma, KNOWN),
    "Qwen3-Embedding-0.6B*, 4 layers, 4 x 72": Row(_qwen3_embedding, KNOWN),
    "Phi-3-mini*, 1 layer, 4 x 72": Row(lambda: _few_layers("phi3", 1), KNOWN),
    "ViT-base": Row(
        lambda: _image(pretrained("google/vit-base-patch16-224")), KNOWN, has_openvino=True
    ),
    "DINOv2-small": Row(lambda: _image(pretrained("facebook/dinov2-small")), KNOWN),
    "CLIP's ViT-B/32*": Row(lambda: _image(_random("clip_vision_model")), KNOWN),
    "SigLIP's ViT-B/16*": Row(lambda: _image(_random("siglip_vision_model")), KNOWN),
    "nn.Transformer*, 4 x 72": Row(_transformer, "2.0x, -"),
    "Whisper-tiny, generating": Row(_whisper, "1.8x, 3x", generates=True),
    "DistilGPT-2, generating": Row(
        lambda: _prompted("distilbert/distilgpt2"), DECODER, generates=True
    ),
    "T5-small, generating": Row(
        lambda: _prompted(
            "google-t5/t5-small", "AutoModelForSeq2SeqLM", "translate English to German: "
        ),
        DECODER,
        generates=True,
    ),
    "SmolLM2-135M, generating": Row(
        lambda: _prompted("HuggingFaceTB/SmolLM2-135M-Instruct"), DECODER, generates=True
    ),
    "timm's ViT-S*": Row(_timm, UNKNOWN),
}


def call_of(row: Row, model: Any, inputs: dict[str, Tensor]) -> Call:
    """It gives the first output, or the greedy tokens."""
    if row.generates:
        greedy = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}
        return lambda: model.generate(**inputs, **greedy)[0, -NEW_TOKENS:]

    def call() -> Tensor:
        result = model(**inputs)
        return result if isinstance(result, Tensor) else result[0]

    return call


def _flops(call: Call) -> int:
    """The counter knows none of PyTorch's fused kernels, which these settings turn off."""
    with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as count:
        call()
    return count.get_total_flops()


def _openvino(stock: nn.Module, inputs: dict[str, Tensor]) -> Call:
    import openvino

    program = torch.export.export(FirstOutput(stock), tuple(inputs.values()))
    request = openvino_request(openvino.convert_model(program))
    arrays = [tensor.numpy() for tensor in inputs.values()]
    return lambda: request.infer(arrays, share_inputs=True)[0]


def _error(row: Row, result: Tensor, expected: Tensor) -> str:
    if row.generates:
        return f"{int((result == expected).cumprod(0).sum())} tokens"
    cosine = torch.cosine_similarity(result.double(), expected.double(), dim=-1)
    return f"{1 - cosine.mean():.0e}"


@torch.no_grad()
def _measure(title: str, row: Row) -> str:
    torch.manual_seed(0)
    stock, inputs = row.make()
    models = {name: sf.freeze(copy.deepcopy(stock), precision=p) for name, p in PRECISIONS.items()}
    models["PyTorch"] = stock.eval()
    calls = {name: call_of(row, model, inputs) for name, model in models.items()}
    results = {name: call() for name, call in calls.items()}
    if row.generates and not torch.equal(results["float32"], results["PyTorch"]):
        raise SystemExit(f"{title}: the greedy tokens are not PyTorch's")
    check_against_pytorch(title, {name: results[name] for name in ("float32", "PyTorch")})
    if row.has_openvino:
        calls["OpenVINO"] = peer = _openvino(stock, inputs)
        check_against_pytorch(title, {"OpenVINO": peer(), "PyTorch": results["PyTorch"]})
    times = race(calls, 6, own_threads=calls.keys() & {"OpenVINO"})
    cells = [title, milliseconds(times["PyTorch"]), milliseconds(times["float32"])]
    cells += [*(str(times.ratio("PyTorch", name)) for name in PRECISIONS), row.targets]
    cells.append(
        "-"
        if row.generates
        else f"{_flops(calls['PyTorch']) / times['float32'] / peak_flops():.0%}"
    )
    cells.append(
        f"{milliseconds(times['OpenVINO'])} ms, {times.ratio('OpenVINO', 'float32')}"
        if row.has_openvino
        else "-"
    )
    for name in ("bfloat16", "int8"):  # Random weights say nothing of a trained model's error.
        cells.append("-" if "*" in title else _error(row, results[name], results["PyTorch"]))
    return f"| {' | '.join(cells)} |"


def families(pattern: str) -> Iterator[str]:
    yield header(
        "Frozen models against stock float32",
        *("Row", "PyTorch, ms", "float32, ms", *PRECISIONS, "Targets", "Share of peak"),
        *("OpenVINO, and our ratio to it", "bfloat16's error", "int8's error"),
    )
    yield from (_measure(title, row) for title, row in ROWS.items() if pattern in title)


def adapters(_pattern: str) -> Iterator[str]:
    import peft

    stock = pretrained(MINILM, "AutoModelForSequenceClassification")
    batch = _texts(stock, 16, 128)[1] | {"labels": torch.arange(16) % 2}
    lora = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["query", "value"], lora_dropout=0.1)
    models = {
        "All weights": stock,
        "LoRA of rank 8 on the queries and values": peft.get_peft_model(copy.deepcopy(stock), lora),
    }
    yield header(
        "A fine-tuning step of MiniLM on 16 texts of 128 tokens, in ms",
        *("Trains", "Autocast", "seqfuse", "PyTorch", "Ratio"),
    )
    for title, model in models.items():
        for narrows in (False, True):
            loss = torch.autocast("cpu", enabled=narrows)(lambda m: m(**batch).loss)
            both = {"seqfuse": sf.accelerate(copy.deepcopy(model)), "PyTorch": model}
            times = alternate({who: training_step(m, loss) for who, m in both.items()}, 2)
            cells = ["bfloat16" if narrows else "-", *map(milliseconds, times.values())]
            yield f"| {title} | {' | '.join(cells)} | {times.ratio('PyTorch', 'seqfuse')} |"


COMPILED = {
    "MiniLM, one query of 12 tokens": Row(lambda: _texts(pretrained(MINILM), 1, 12), ""),
    "MiniLM, 8 x 128": Row(lambda: _texts(pretrained(MINILM), 8, 128), ""),
    **{title: ROWS[title] for title in ("DINOv2-small", "timm's ViT-S*")},
}


@torch.no_grad()
def compiled(pattern: str) -> Iterator[str]:
    yield header(
        "The speed of a frozen model under torch.compile, over its speed without",
        *("Row", "Frozen, ms", "Compiled", "With fullgraph=True"),
    )
    for title, row in COMPILED.items():
        if pattern not in title:
            continue
        model, inputs = row.make()
        frozen, shares = call_of(row, sf.freeze(model), inputs), []
        for fullgraph in (False, True):
            torch.compiler.reset()
            call = call_of(row, torch.compile(model, fullgraph=fullgraph), inputs)
            check_against_pytorch(title, {"PyTorch": frozen(), "compiled": call()})
            times = alternate({"frozen": frozen, "compiled": call}, 0.6)
            shares.append(str(times.ratio("frozen", "compiled")))
        yield f"| {title} | {milliseconds(times['frozen'])} | {' | '.join(shares)} |"
