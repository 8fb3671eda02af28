"""Linear recurrences, convolutions and experts: in whole models, and alone."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from harness.timing import Call, alternate
from peers.comparison import header, milliseconds
from torch import Tensor, nn

import seqfuse.torch as sf

WORDS = {"vocab_size": 8192, "tie_word_embeddings": True}
ATTENTION = {"num_attention_heads": 8, "num_key_value_heads": 2}
QWEN3_5 = ATTENTION | {"hidden_size": 1024, "intermediate_size": 3584, "head_dim": 256}
QWEN3_5 |= {"linear_num_key_heads": 16, "linear_num_value_heads": 16}
EXPERTS = ATTENTION | {"hidden_size": 768, "moe_intermediate_size": 384, "num_experts": 24}
# Random weights, a few layers, and the widths of the smallest published models.
LANGUAGE_MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "Mamba": ("mamba", {"hidden_size": 768}),
    "Mamba-2": ("mamba2", {"hidden_size": 768, "num_heads": 24, "n_groups": 1}),
    "Qwen3.5": ("qwen3_5_text", QWEN3_5),
    "Qwen3 with 24 experts": ("qwen3_moe", EXPERTS | {"num_experts_per_tok": 4}),
}
WAV2VEC2 = "facebook/wav2vec2-base-960h"


def _language_model(name: str) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    kind, sizes = LANGUAGE_MODELS[name]
    config = AutoConfig.for_model(kind, **sizes, **WORDS, num_hidden_layers=4)
    return AutoModelForCausalLM.from_config(config).eval()


def _models(pattern: str) -> Iterator[tuple[str, Any, Tensor]]:
    from transformers import AutoModelForCTC

    for name in LANGUAGE_MODELS:
        if pattern in f"hybrids {name}":
            yield f"{name}, 300 tokens", _language_model(name), torch.randint(8192, (1, 300))
    if pattern in "hybrids wav2vec2":
        model = AutoModelForCTC.from_pretrained(WAV2VEC2).eval()
        yield "wav2vec2-base, 4 s", model, torch.randn(1, 64000)


def _training(function: Callable[..., Tensor], leaves: list[Tensor], *arguments: Any) -> Call:
    return lambda: torch.autograd.grad(function(*arguments).sum(), leaves, allow_unused=True)


def _frozen(stock: Any) -> dict[str, Any]:
    return {name: sf.freeze(copy.deepcopy(stock), precision=name) for name in ("exact", "int8")}


def _whole_model(stock: Any, x: Tensor) -> str:
    models = _frozen(stock) | {"stock": stock}
    with torch.no_grad():
        logits = {name: model(x).logits for name, model in models.items()}
        times = alternate({name: lambda m=model: m(x) for name, model in models.items()})
    torch.testing.assert_close(logits["exact"], logits["stock"], rtol=0, atol=2e-3)
    error = (logits["int8"] - logits["stock"]).norm() / logits["stock"].norm()
    trained = {"ours": sf.accelerate(copy.deepcopy(stock)), "stock": stock}
    steps = alternate(
        {
            name: _training(lambda m: m(x).logits, [*m.parameters()], m)
            for name, m in trained.items()
        }
    )
    ratios = (
        times.ratio("stock", "exact"),
        times.ratio("stock", "int8"),
        steps.ratio("stock", "ours"),
    )
    return " | ".join([milliseconds(times["stock"]), *map(str, ratios), f"{error:.1%}"])


@torch.no_grad()
def _decoding(stock: Any) -> str:
    from transformers import DynamicCache

    def stepping(model: Any) -> Call:
        cache = DynamicCache(config=model.config)
        model(torch.ones(1, 64, dtype=torch.int64), cache=cache, use_cache=True)
        return lambda: model(torch.tensor([[5]]), cache=cache, use_cache=True)

    times = alternate({n: stepping(m) for n, m in (_frozen(stock) | {"stock": stock}).items()})
    ratios = times.ratio("stock", "exact"), times.ratio("stock", "int8")
    return " | ".join([milliseconds(times["stock"]), *map(str, ratios), "-", "-"])


def hybrids(pattern: str) -> Iterator[str]:
    columns = "Model", "Stock, ms", "Exact", "int8", "Training", "Error of int8's logits"
    yield header("Speed-ups over stock float32", *columns)
    for name, stock, x in _models(pattern):
        yield f"| {name} | {_whole_model(stock, x)} |"
        if not x.is_floating_point():
            yield f"| A step of decoding | {_decoding(stock)} |"


Pair = tuple[Callable[..., Tensor], Callable[..., Tensor], list[Tensor]]  # Ours, stock, arguments.


def _mamba(steps: int) -> Pair:
    from transformers.models.mamba.modeling_mamba import mamba_selective_scan

    def stock(x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
        b, c = b[:, :, 0].mT, c[:, :, 0].mT
        return mamba_selective_scan(
            x.mT, dt.mT, a, b, c, delta_softplus=True, use_associative_scan=True
        ).mT

    arguments = [
        *torch.randn(2, 1, steps, 1536),
        -torch.rand(1536, 16),
        *torch.randn(2, 1, steps, 1, 16),
    ]
    return lambda *given: sf.functional.selective_scan(*given)[0], stock, arguments


def _mamba2(steps: int) -> Pair:
    from transformers.models.mamba2.modeling_mamba2 import mamba2_chunk_scan

    def stock(x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
        heads = x.unflatten(2, (24, 64))
        return mamba2_chunk_scan(heads, dt, a[:, 0], b, c, chunk_size=64, dt_softplus=True).flatten(
            2
        )

    arguments = [torch.randn(1, steps, 1536), torch.randn(1, steps, 24), -torch.rand(24, 1)]
    arguments += torch.randn(2, 1, steps, 1, 128)
    return lambda *given: sf.functional.selective_scan(*given)[0], stock, arguments


def _delta_rule(steps: int) -> Pair:
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    return (
        lambda *given: sf.functional.gated_delta_rule(*given, normalize=True)[0],
        lambda *given: torch_chunk_gated_delta_rule(*given, use_qk_l2norm_in_kernel=True)[0],
        [*torch.randn(3, 1, steps, 16, 128), -torch.rand(1, steps, 16), torch.rand(1, steps, 16)],
    )


def _experts(tokens: int) -> Pair:
    module = _language_model("Qwen3 with 24 experts").model.layers[0].mlp.experts
    scores, chosen = torch.rand(tokens, 24).topk(4)

    def stock(x: Tensor, *weights: Tensor) -> Tensor:
        named = dict(zip(("gate_up_proj", "down_proj"), weights, strict=True))
        return torch.func.functional_call(module, named, (x, chosen, scores))

    arguments = [torch.randn(tokens, 768), module.gate_up_proj, module.down_proj]
    return lambda x, *weights: sf.functional.experts(x, chosen, scores, *weights), stock, arguments


OPERATORS = {
    "Mamba": _mamba,
    "Mamba-2": _mamba2,
    "Gated delta rule": _delta_rule,
    "Experts": _experts,
}


def _alone(ours: Callable[..., Tensor], peers: dict[str, Any], arguments: list[Tensor]) -> str:
    leaves, cells = [t.detach().clone().requires_grad_() for t in arguments], []
    functions = {"ours": ours} | peers
    with torch.no_grad():
        y = ours(*leaves)
        for peer in peers.values():
            assert (y - peer(*leaves)).norm() < 1e-4 * y.norm()
        inference = alternate({name: lambda f=f: f(*leaves) for name, f in functions.items()})
    training = alternate({name: _training(f, leaves, *leaves) for name, f in functions.items()})
    for times in (inference, training):
        cells += [milliseconds(times["ours"]), *(str(times.ratio(name, "ours")) for name in peers)]
    return " | ".join(cells)


def hybrid_operators(pattern: str) -> Iterator[str]:
    """Compiling takes about a minute for each row."""
    columns = "Over transformers' code", "Over that, compiled"
    yield header(
        "Operators on 512 tokens",
        "Operator",
        "Forward, ms",
        *columns,
        "With backward, ms",
        *columns,
    )
    for name, make in OPERATORS.items():
        if pattern in f"hybrid_operators {name}":
            ours, stock, arguments = make(512)
            peers = {"stock": stock, "compiled": torch.compile(stock)}
            yield f"| {name} | {_alone(ours, peers, arguments)} |"


# The batch, the steps, the inputs, the outputs, the kernel's size, and other arguments.
CONVOLUTIONS: dict[str, tuple[int, int, int, int, int, dict[str, int]]] = {
    "wav2vec2's first": (1, 64000, 1, 512, 10, {"stride": 5}),
    "wav2vec2's third": (1, 6399, 512, 512, 3, {"stride": 2}),
    "wav2vec2's positions": (1, 199, 768, 768, 128, {"padding": 64, "groups": 16}),
    "Whisper's first": (1, 3000, 80, 512, 3, {"padding": 1}),
    "A vocoder's, dilated": (1, 8000, 64, 64, 7, {"padding": 9, "dilation": 3}),
    "Pointwise": (8, 250, 256, 512, 1, {}),
    "A Conformer's, depthwise": (8, 250, 256, 256, 31, {"padding": 15, "groups": 256}),
    "Mamba's, depthwise": (1, 512, 1536, 1536, 4, {"padding": 3, "groups": 1536}),
    "Few channels": (32, 500, 8, 16, 5, {}),
    "One output": (4, 8000, 32, 1, 7, {"padding": 3}),
    "A step of a stream": (1, 3, 128, 128, 3, {}),
}


def convolutions(pattern: str) -> Iterator[str]:
    """PyTorch's is oneDNN's, but for the smallest."""
    columns = "Forward, ms", "Over PyTorch", "With backward, ms", "Over PyTorch"
    yield header("conv1d, channels first", "Layer", *columns)
    for name, (batch, steps, inputs, outputs, size, options) in CONVOLUTIONS.items():
        if pattern in f"convolutions {name}":
            layer = nn.Conv1d(inputs, outputs, size, **options)  # type: ignore[arg-type]
            ours, stock = (
                lambda *given, f=f, options=options: f(*given, **options)
                for f in (sf.functional.conv1d, nn.functional.conv1d)
            )
            arguments = [torch.randn(batch, inputs, steps), *layer.parameters()]
            yield f"| {name} | {_alone(ours, {'stock': stock}, arguments)} |"


HYBRID_STUDIES = hybrids, hybrid_operators, convolutions
