"""What each mechanism of the PyTorch layer is worth: the same call with it and without it.

Run on a quiet machine: python benchmarks/mechanisms.py [seconds for each row, 2 by default]
"""

import contextlib
import copy
import operator
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import seqfuse.torch as sf
from seqfuse.torch.convert import _forward
from seqfuse.torch.frozen._weight import FrozenWeight, freeze_weight
from seqfuse.torch.guard._attachment import Role, attachment_of, detach, role_of
from seqfuse.torch.modules import _blocks

SECONDS = float(sys.argv[1]) if len(sys.argv) > 1 else 2.0
warnings.filterwarnings("ignore", "seqfuse found no")
torch.manual_seed(0)


def row(
    mechanism: str,
    case: str,
    ours: Callable[[], Any],
    other: Callable[[], Any] | None = None,
    disabled: Callable[[], Any] = contextlib.nullcontext,
) -> None:
    """Medians of alternating turns. `other`, inside `disabled()`, is the call without it."""
    sides = [(ours, contextlib.nullcontext, []), (other or ours, disabled, [])]
    for call, context, _ in sides:
        with context():
            for _ in range(2):
                start = time.perf_counter()
                call()
    calls = max(1, int(0.005 / (time.perf_counter() - start)))
    stop = time.perf_counter() + SECONDS
    while time.perf_counter() < stop or len(sides[0][2]) < 3:
        for call, context, times in sides:
            with context():
                if calls > 1:
                    call()
                start = time.perf_counter()
                for _ in range(calls):
                    call()
                times.append((time.perf_counter() - start) / calls * 1e6)
    on, off = (statistics.median(times) for *_, times in sides)
    print(f"| {mechanism} | {case} | {on:,.1f} | {off:,.1f} | {off / on:.2f}x |", flush=True)


def without_role(model: nn.Module, role: Role) -> nn.Module:
    """A twin in which the modules of that role are stock, and all others are converted."""
    twin = copy.deepcopy(model)
    modules = [module for module in twin.modules() if role_of(module) is role]
    assert modules, role
    for module in modules:
        detach(module)
    for weight in twin.parameters():  # A copy's weights would be packed only after a few calls.
        if type(weight) is FrozenWeight:
            freeze_weight(weight, *weight.packing)
    return twin


def replay() -> None:
    x, state = torch.randn(1, 1, 64), (torch.zeros(1, 1, 128), torch.zeros(1, 1, 128))
    for case, stock, arguments in (
        ("LayerNorm(64), 1 row", nn.LayerNorm(64), (x,)),
        ("frozen Linear(64, 64), 1 row", nn.Linear(64, 64), (x,)),
        ("frozen LSTM(64, 128), 1 step", nn.LSTM(64, 128), (x, state)),
    ):
        ours, twin = sf.freeze(copy.deepcopy(stock)), sf.freeze(stock)
        never = partial(mock.patch.object, _forward, "call_and_record", lambda f, m, a: f(m, *a))
        row("replay", case, partial(ours, *arguments), partial(twin, *arguments), never)
        assert attachment_of(ours).replay and not attachment_of(twin).replay


def holds_in_python(guard: Any, module: nn.Module) -> bool:
    kind, own = type(module), module.__dict__
    for place, (name, method) in enumerate(guard.methods):
        if getattr(kind, name) is not method or (place and name in own):
            return False
    if guard.contents:
        now = [kind, *map(type, guard.inner)]
        for table in (own, *guard.tables):
            for entry in dict.items(table):
                now += entry
            now.append(None)
        if len(now) != len(guard.contents) or not all(map(operator.is_, now, guard.contents)):
            return False
    return all(getattr(owner, name, None) is value for owner, name, value in guard.attributes)


@contextlib.contextmanager
def guard_in_python() -> Iterator[None]:
    with (
        mock.patch.object(_forward, "holds", holds_in_python),
        mock.patch.object(_blocks, "holds", holds_in_python),
    ):
        yield


def guard() -> None:
    x, ids = torch.randn(1, 8, 64), torch.ones(1, 8, dtype=torch.long)
    layer = sf.freeze(nn.TransformerEncoderLayer(64, 4, 128, batch_first=True))
    sizes = {"hidden_size": 384, "num_attention_heads": 12, "intermediate_size": 1536}
    config = transformers.BertConfig(vocab_size=100, num_hidden_layers=6, **sizes)
    bert = sf.freeze(transformers.BertModel(config), precision="int8")
    for case, call in (
        ("frozen encoder layer of 64, 8 tokens", lambda: layer(x)),
        ("MiniLM's shape in int8, 8 tokens", lambda: bert(ids)),
    ):
        row("native guard (without: the same check in Python)", case, call, None, guard_in_python)


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(256, 768), nn.Linear(256, 256)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, 64)).permute(2, 0, 3, 1, 4)
        y = nn.functional.scaled_dot_product_attention(q, k, v, dropout_p=0.1 * self.training)
        return self.out(y.transpose(1, 2).flatten(2))


class OwnGRU(nn.GRU):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x)[0]


def interception() -> None:
    x, ours = torch.randn(4, 256, 256), sf.accelerate(Attention())
    twin = without_role(ours, Role.ATTENTION)
    with torch.enable_grad():
        steps = [lambda m=m: m(x).sum().backward() for m in (ours, twin)]
        row("interception", "own attention with dropout, 4 x 256 tokens, training", *steps)
    ours.eval(), twin.eval()
    row("interception", "the same, inference", lambda: ours(x), lambda: twin(x))
    y, gru = torch.randn(64, 8, 128), sf.accelerate(OwnGRU(128, 128))
    stock = without_role(gru, Role.LAYER)
    row("interception", "a subclass of GRU(128), 8 x 64 steps", lambda: gru(y), lambda: stock(y))


def small_model(model_type: str, **settings: Any) -> nn.Module:
    sizes = {"hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 1024}
    sizes |= {"vocab_size": 100, "num_hidden_layers": 2, "pad_token_id": 0, "eos_token_id": 1}
    config = transformers.AutoConfig.for_model(model_type, **sizes | settings)
    return sf.accelerate(transformers.AutoModel.from_config(config, attn_implementation="sdpa"))


def sdpa_wrapper() -> None:
    ids, ours = torch.randint(1, 100, (2, 512)), small_model("gpt_neox", attention_dropout=0.1)
    twin = without_role(ours, Role.TRANSFORMERS_ATTENTION)  # The wrapper passes these through.
    with torch.enable_grad():
        steps = [lambda m=m: m.train()(ids)[0].sum().backward() for m in (ours, twin)]
        row("sdpa wrapper", "GPT-NeoX of 256 with dropout, 2 x 512 tokens, training", *steps)
    ours.eval(), twin.eval()
    row("sdpa wrapper", "the same, inference", lambda: ours(ids), lambda: twin(ids))


def rms_symbols() -> None:
    ours = sf.accelerate(LlamaRMSNorm(2048))
    stock = without_role(ours, Role.RMS_NORM)
    for rows in (1, 512):
        x = torch.randn(rows, 2048)
        case = f"LlamaRMSNorm(2048), {rows} rows"
        row("RMS norm's symbols", case, partial(ours, x), partial(stock, x))
    model = sf.freeze(small_model("olmo2", num_key_value_heads=4))
    twin, ids = without_role(model, Role.RMS_NORM), torch.randint(1, 100, (1, 128))
    case = "frozen OLMo 2 of 256, 128 tokens"
    row("RMS norm's symbols", case, lambda: model(ids), lambda: twin(ids))


def packing() -> None:
    stock = nn.Linear(768, 3072)
    ours, twin = sf.freeze(copy.deepcopy(stock)), sf.accelerate(stock).eval()
    for rows in (16, 512):
        x = torch.randn(rows, 768)
        row("packing", f"Linear(768, 3072), {rows} rows", partial(ours, x), partial(twin, x))
    stock, x = nn.LSTM(256, 256), torch.randn(8, 1, 256)
    ours, twin = sf.freeze(copy.deepcopy(stock)), sf.accelerate(stock).eval()
    row("packing", "LSTM(256), 8 steps", lambda: ours(x), lambda: twin(x))


def generating() -> None:
    """With the shapes of SmolLM2-135M."""
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49152}
    stock = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **heads))
    ours = sf.freeze(stock, precision="int8")
    models = ours, without_role(ours, Role.TRANSFORMERS_GENERATOR)
    for samples, beams in ((1, 1), (4, 4)):
        ids = torch.randint(3, 100, (samples, 8))
        settings = {"num_beams": beams, "min_new_tokens": 16, "max_new_tokens": 16}
        calls = [partial(model.generate, ids, **settings, pad_token_id=0) for model in models]
        row("generating", f"Llama of 135M, int8, 16 tokens, {samples} x {beams} beams", *calls)


def whole_models() -> None:
    llama = sf.freeze(small_model("llama", num_hidden_layers=12), precision="int8")
    twin, ids = without_role(llama, Role.TRANSFORMERS_STACK), torch.randint(1, 100, (1, 1))
    steps = [partial(m, ids, use_cache=False) for m in (llama, twin)]
    row("the loop", "Llama of 12 x 256, int8, 1 token", *steps)
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
    bert = sf.freeze(small_model("bert", **sizes), precision="int8")
    twin, ids = without_role(bert, Role.TRANSFORMERS_MODEL), torch.randint(1, 100, (1, 16))
    row("one call", "BERT of 6 x 384, int8, 16 tokens", partial(bert, ids), partial(twin, ids))


print(f"{torch.get_num_threads()} threads\n")
print("| Mechanism | Call | With, µs | Without, µs | Gain |\n|---|---|---|---|---|")
with torch.no_grad():
    for measure in (replay, guard, interception, sdpa_wrapper, rms_symbols, packing, whole_models):
        measure()
    generating()
