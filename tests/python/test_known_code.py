"""We stand in only for code that we know. Any other code runs, and reaches our kernels itself."""

import contextlib
import copy
import functools
import types
from unittest import mock

import pytest
import torch
import transformers
from models import IDS, X, bert, encoder_layer
from support import assert_close, assert_same, first, leaf, our_calls, packed, randomized
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils.rnn import pack_sequence
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from transformers import activations, masking_utils
from transformers.models.bert import modeling_bert

import seqfuse.torch as sf
from seqfuse.torch import _transformers
from seqfuse.torch.convert import hugging_face
from seqfuse.torch.modules import _blocks

PADDING = torch.arange(5) >= torch.tensor([[5], [2]])


def doubling(stock):
    """A subclass whose forward does something of its own around the stock one."""

    class Doubling(stock):
        def forward(self, x, *arguments, **keywords):
            self.calls = getattr(self, "calls", 0) + 1
            result = super().forward(x, *arguments, **keywords)
            return 2 * result if isinstance(result, torch.Tensor) else result[::-1]

    return Doubling


SUBCLASSES = {
    "embedding": (nn.Embedding, (40, 8, 3), {}, lambda: (IDS,)),
    "layer_norm": (nn.LayerNorm, (8,), {}, lambda: (leaf(2, 5, 8),)),
    "layer_norm rms": (nn.RMSNorm, (8, 1e-3), {}, lambda: (leaf(2, 5, 8),)),
    "lstm": (nn.LSTM, (8, 6, 2), {"batch_first": True, "proj_size": 3}, lambda: (leaf(2, 5, 8),)),
    "lstm unbatched": (nn.LSTM, (8, 6), {"bias": False}, lambda: (leaf(5, 8), (leaf(1, 6),) * 2)),
    "lstm packed": (
        nn.LSTM,
        (8, 6, 2),
        {"bidirectional": True},
        lambda: (pack_sequence([X[0, :2], X[1], X[0, :3]], enforce_sorted=False),),
    ),
    "lstm cell": (nn.LSTMCell, (8, 6), {}, lambda: (leaf(2, 8),)),
    "multi_head_attention": (
        nn.MultiheadAttention,
        (8, 2),
        {"batch_first": True},
        lambda: (*[leaf(2, 5, 8)] * 3, PADDING),
    ),
    "multi_head_attention cross": (
        nn.MultiheadAttention,
        (8, 2),
        {"kdim": 3, "vdim": 4, "add_bias_kv": True},
        lambda: (leaf(5, 2, 8), leaf(7, 2, 3), leaf(7, 2, 4)),
    ),
    "multi_head_attention in a layer": (
        nn.TransformerEncoderLayer,
        (8, 2, 12, 0.0),
        {"batch_first": True},
        lambda: (leaf(2, 5, 8), None, PADDING),
    ),
}


@pytest.mark.parametrize("case", SUBCLASSES)
def test_a_subclass_gets_our_kernels_where_it_reaches_the_stock_code(case, convert):
    base, sizes, options, inputs = SUBCLASSES[case]
    stock = randomized(doubling(base)(*sizes, **options)).eval()
    ours, arguments = convert(copy.deepcopy(stock)), inputs()
    assert_same(ours, stock, *arguments)
    weights = packed(ours)
    # Without gradients these may take stock's fast path, where only a frozen weight comes to us.
    trains = convert is sf.accelerate and case.startswith("multi") and "cross" not in case
    with our_calls() as calls, torch.set_grad_enabled(trains):
        assert_close(ours(*arguments), stock(*arguments))
    assert case.split()[0] in calls and ours.calls == 1 and packed(ours) == weights
    assert bool(weights) == (convert is sf.freeze and case.startswith(("lstm", "multi")))
    assert all(entry.fused for entry in sf.report(ours))


def test_a_subclasss_attributes_are_not_taken_for_our_options(convert):
    class Custom(nn.LSTM):
        reverse, layer_norm, cell_clip = True, "each_product", (0.0, 0.1)

    stock = Custom(8, 4)
    assert_close(convert(copy.deepcopy(stock))(X), stock(X))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("part", ["stack", "layer", "attention", "block", "parent"])
@torch.no_grad()
def test_subclasses_in_an_encoder_that_strips_its_padding(part, convert):
    class Flipping(nn.TransformerEncoderLayer):
        def _ff_block(self, x):
            return -super()._ff_block(x)

    class Pooling(nn.Sequential):
        def forward(self, x, **masks):
            y = self[0](x, **masks)
            return F.scaled_dot_product_attention(y, y, y)

    kinds = {"layer": doubling(nn.TransformerEncoderLayer), "block": Flipping}
    layer = randomized(encoder_layer(kinds.get(part, nn.TransformerEncoderLayer)))
    if part == "attention":
        layer.self_attn.__class__ = type("Renamed", (nn.MultiheadAttention,), {})
    stack = doubling(nn.TransformerEncoder) if part == "stack" else nn.TransformerEncoder
    stock = (Pooling(stack(layer, 2)) if part == "parent" else stack(layer, 2)).eval()
    ours = convert(copy.deepcopy(stock))
    assert_close(ours(X, src_key_padding_mask=PADDING), stock(X, src_key_padding_mask=PADDING))


class Attending(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.reentrant = reentrant

    def attend(self, x):
        return nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5 * self.training)

    def forward(self, x):
        if self.reentrant is None:
            return self.attend(x)
        return checkpoint(self.attend, x, use_reentrant=self.reentrant)


def test_anybodys_module_gets_the_attention_core(convert):
    stock = Attending().eval()
    with our_calls() as calls:
        assert_same(convert(copy.deepcopy(stock)), stock, leaf(2, 2, 5, 4))
    assert calls == ["attention", "attention_backward"]


@pytest.mark.parametrize("reentrant", [False, True])
def test_code_that_checkpoints_itself_is_recomputed_with_the_same_dropout(reentrant):
    x, results = leaf(2, 2, 5, 4), []
    for model in (sf.accelerate(Attending(reentrant)), Attending()):
        torch.manual_seed(1)
        x.grad = None
        (y := model(x)).sum().backward()
        results.append((y, x.grad))
    assert_close(*results)


def negated(function):
    @functools.wraps(function)
    def patch(*arguments, **keywords):
        result = function(*arguments, **keywords)
        return -result if isinstance(result, torch.Tensor) else (-result[0], *result[1:])

    return patch


def negating(owner, name):
    return mock.patch.object(owner, name, negated(getattr(owner, name)))


def registering(registry, name, function):
    return mock.patch.dict(registry._global_mapping, {name: function})


def uniform(module, query, key, value, mask, **_):
    return value.mean(2, keepdim=True).expand_as(query).transpose(1, 2), None


def causal_mask(*, batch_size, q_length, **_):
    return torch.ones(batch_size, 1, q_length, q_length, dtype=torch.bool).tril()


def renamed(model):
    model.set_attn_implementation("uniform")


def clamp_large_values(model):
    block = model.encoder.layer[0].intermediate
    block.dense.weight.mul_(30)
    block.intermediate_act_fn.act = lambda x: F.gelu(x).clamp(max=9)


def replace_buffer(model):
    table = model.embeddings.position_embeddings
    values = table.weight.detach().clone()
    del table.weight
    table.register_buffer("weight", values)
    model(IDS)
    table.weight = 3 * values


class Negating(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        return (
            -result if function in (F.gelu, F.embedding, F.scaled_dot_product_attention) else result
        )


F = nn.functional
ATTENTION = transformers.AttentionInterface
MODELS = {
    "lstm": (lambda: nn.LSTM(8, 4), X),
    "layer": (lambda: randomized(encoder_layer(batch_first=False, activation=nn.GELU())), X),
    "cell": (lambda: nn.LSTMCell(8, 4, bias=False), X[0]),
    "bert": (bert, IDS),
    "eager bert": (lambda: bert(attn_implementation="eager"), IDS),
}
# For each, the model, and a function that patches it and may return a context that undoes that.
PATCHES = {
    "LSTM.forward": ("lstm", lambda _: negating(nn.LSTM, "forward")),
    "an LSTM's forward": ("lstm", lambda m: setattr(m, "forward", negated(m.forward))),
    "_sa_block": ("layer", lambda m: setattr(m, "_sa_block", lambda x, *_, **__: x.flip(1))),
    "_ff_block": ("layer", lambda _: negating(nn.TransformerEncoderLayer, "_ff_block")),
    "a child's forward": ("layer", lambda m: negating(m.linear2, "forward")),
    "Linear.forward": ("layer", lambda _: negating(nn.Linear, "forward")),
    "GELU.forward": ("layer", lambda _: negating(nn.GELU, "forward")),
    "MultiheadAttention.forward": ("layer", lambda _: negating(nn.MultiheadAttention, "forward")),
    "F.layer_norm": ("layer", lambda _: negating(F, "layer_norm")),
    "F.dropout": ("bert", lambda _: negating(F, "dropout")),
    "F.embedding": ("bert", lambda _: negating(F, "embedding")),
    "F.scaled_dot_product_attention": (
        "bert",
        lambda _: negating(F, "scaled_dot_product_attention"),
    ),
    "BertOutput.forward": ("bert", lambda _: negating(modeling_bert.BertOutput, "forward")),
    "BertLayer.forward": ("bert", lambda _: negating(modeling_bert.BertLayer, "forward")),
    "BertEmbeddings.forward": ("bert", lambda _: negating(modeling_bert.BertEmbeddings, "forward")),
    "GELUActivation.forward": ("bert", lambda _: negating(activations.GELUActivation, "forward")),
    "feed_forward_chunk": ("bert", lambda m: negating(m.encoder.layer[1], "feed_forward_chunk")),
    "chunking": ("bert", lambda _: negating(modeling_bert, "apply_chunking_to_forward")),
    "the activation's function": (
        "bert",
        lambda m: setattr(m.encoder.layer[0].intermediate.intermediate_act_fn, "act", torch.sin),
    ),
    "an activation that differs only for large values": ("bert", clamp_large_values),
    "a table that is a buffer": ("bert", replace_buffer),
    "the list of weights": (
        "lstm",
        lambda m: setattr(m, "_flat_weights", [-w for w in m._flat_weights]),
    ),
    "a weight in the dict": ("layer", lambda m: vars(m.linear1).update(weight=-m.linear1.weight)),
    "a cell's late bias": ("cell", lambda m: setattr(m, "bias_ih", nn.Parameter(torch.ones(16)))),
    "a function mode": ("bert", lambda _: Negating()),
    "eager attention": ("eager bert", lambda _: negating(modeling_bert, "eager_attention_forward")),
    "registered as eager": ("eager bert", lambda _: registering(ATTENTION, "eager", uniform)),
    "registered as sdpa": ("bert", lambda _: registering(ATTENTION, "sdpa", uniform)),
    "another implementation": ("bert", renamed),
    "a registered mask": (
        "bert",
        lambda _: registering(transformers.AttentionMaskInterface, "sdpa", causal_mask),
    ),
    "is_causal": ("bert", lambda m: setattr(m.config, "is_causal", True)),
    "token types": ("bert", lambda m: m.embeddings.token_type_ids.fill_(1).tolist()),
}
ATTENTION.register("uniform", uniform)
transformers.AttentionMaskInterface.register("uniform", masking_utils.sdpa_mask)


@pytest.mark.parametrize("patch", PATCHES)
@pytest.mark.parametrize("converted_first", [False, True])
@torch.no_grad()
def test_a_patch_is_obeyed(patch, converted_first, convert):
    kind, apply = PATCHES[patch]
    make, x = MODELS[kind]
    stock, results = make().eval(), []
    unpatched = first(stock(x))
    for change in (convert, lambda model: model):
        model = copy.deepcopy(stock)
        if converted_first:
            change(model)(x)
        context = apply(model)
        with context if hasattr(context, "__enter__") else contextlib.nullcontext():
            results.append(first((model if converted_first else change(model))(x)))
    assert not torch.allclose(results[1], unpatched, atol=1e-3)
    assert_close(*results)
    assert all(entry.fused for entry in sf.report(convert(make())))  # Patches leave no trace.


def narrow_one_block(model):
    layer = model.encoder.layer[1]
    layer.intermediate.dense, layer.output.dense = nn.Linear(8, 5), nn.Linear(5, 8)


def wrap_one_layer(model):
    model.encoder.layer[0] = checkpoint_wrapper(model.encoder.layer[0])


@pytest.mark.parametrize(
    "change", [narrow_one_block, wrap_one_layer, lambda m: m.embeddings.word_embeddings.half()]
)
@pytest.mark.parametrize("frozen_first", [False, True])
@torch.no_grad()
def test_a_frozen_model_whose_parts_are_not_alike(change, frozen_first):
    def result(freeze):
        torch.manual_seed(0)
        model = freeze(bert()) if frozen_first else bert()
        change(model)
        return (model if frozen_first else freeze(model))(IDS)[0]

    assert_close(result(sf.freeze), result(lambda model: model))


def why_stock(model):
    return {entry.detail for entry in sf.report(model) if not entry.fused}


def test_report_names_what_keeps_a_block_unfused():
    model = sf.accelerate(bert())
    with negating(modeling_bert.BertOutput, "forward"):
        assert why_stock(model) == {"output: forward has been replaced"}
    renamed(model)
    assert why_stock(model) == {"its attention implementation is uniform"}


@pytest.mark.parametrize("kind", ["bert", "layer"])
@torch.no_grad()
def test_a_block_that_fails_its_trial_runs_its_stock_code(kind, convert):
    """As if a new release had changed what the block computes."""
    make, x = MODELS[kind]
    stock = make().eval()
    activations = hugging_face._families.ACTIVATIONS, _blocks._ACTIVATIONS
    with (
        mock.patch.dict(_blocks._TRIALS, clear=True),
        mock.patch.dict(activations[0], GELUActivation="relu"),
        mock.patch.dict(activations[1], {nn.GELU: "relu"}),
    ):
        ours = convert(copy.deepcopy(stock))
        assert_close(first(ours(x)), first(stock(x)))
        assert "differed from the stock code" in str(sf.report(ours))


@torch.no_grad()
def test_an_unknown_transformers_gets_the_general_tier(convert):
    stock = bert()
    with mock.patch.object(
        _transformers, "transformers", types.SimpleNamespace(__version__="6.0.0")
    ):
        ours = convert(copy.deepcopy(stock))
    with our_calls() as calls:
        assert_close(ours(IDS)[0], stock(IDS)[0])
    assert set(calls) == {"embedding", "layer_norm", "linear", "attention"}


@pytest.mark.parametrize("kind", ["bert", "eager bert"])
def test_a_layer_passes_over_no_argument(kind, convert):
    stock = MODELS[kind][0]()
    ours, pairs = convert(copy.deepcopy(stock)), torch.rand(2, 1, 5, 5) < 0.7
    for keywords in (
        {"attention_mask": pairs | torch.eye(5, dtype=torch.bool)},
        {"is_causal": True},
        {"position_bias": torch.randn(1, 2, 5, 5)},
    ):
        assert_close(*(model.encoder.layer[0](X, **keywords) for model in (ours, stock)))


def test_a_forward_that_a_tool_has_put_back_keeps_the_block_fused(convert):
    stock = bert(intermediate_size=20)  # No other test has had its trial.
    for module in stock.modules():
        module.forward = module.forward
    assert {entry.tier for entry in sf.report(convert(stock)) if ".layer." in entry.name} == {
        "block"
    }


@torch.no_grad()
def test_a_block_follows_the_settings_of_a_child_that_was_restored():
    stock = bert()
    ours = sf.accelerate(copy.deepcopy(stock))
    ours(IDS)
    sf.restore(ours.encoder.layer[0].output.LayerNorm)
    for model in (ours, stock):
        model.encoder.layer[0].output.LayerNorm.eps = 1.0
    assert_close(ours(IDS)[0], stock(IDS)[0])
