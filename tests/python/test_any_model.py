"""The layers of any model run in seqfuse, whatever its code does around them."""

import copy
import functools
import pickle
from unittest import mock

import pytest
import torch
import transformers
from models import Tied, X
from support import (
    accelerated,
    assert_close,
    assert_same,
    assert_same_state,
    leaf,
    our_calls,
    packed,
    randomized,
)
from torch import nn
from torch.nn import functional as F
from torch.nn.functional import scaled_dot_product_attention as aliased
from torch.utils.checkpoint import checkpoint
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm
from transformers.pytorch_utils import Conv1D

import seqfuse.torch as sf


class Scaled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


# Each, with the shape of its input.
PRODUCTS = {
    "Linear": (lambda: nn.Linear(8, 5), (2, 3, 8)),
    "Linear with no bias": (lambda: nn.Linear(8, 5, bias=False), (2, 8)),
    "a subclass": (lambda: Scaled(8, 5), (3, 8)),
    "Conv1D": (lambda: Conv1D(5, 8), (2, 3, 8)),
    "1-D patches": (lambda: nn.Conv1d(3, 5, 8, 8, bias=False), (2, 3, 27)),
    "2-D patches": (lambda: nn.Conv2d(3, 5, (2, 8), (2, 8)), (2, 3, 7, 17)),
    "unbatched patches": (lambda: nn.Conv2d(2, 5, (4, 8), (4, 8)), (2, 8, 24)),
    "3-D patches": (lambda: nn.Conv3d(2, 5, (2, 2, 8), (2, 2, 8)), (2, 2, 4, 5, 16)),
}


@pytest.mark.parametrize("kind", PRODUCTS)
def test_a_product_runs_in_seqfuse(kind, convert, dtype):
    make, shape = PRODUCTS[kind]
    stock, x = randomized(make()), leaf(*shape)
    ours = convert(copy.deepcopy(stock))
    with our_calls() as calls:
        assert_same(ours, stock, x, dtype=dtype)
    assert calls == ["linear", "linear_backward"]
    with torch.no_grad():
        assert ours(x).stride() == stock(x).stride()
    assert packed(ours) == ["weight"] * (convert is sf.freeze)
    assert_same_state(ours.state_dict(), stock.state_dict())
    assert sf.report(ours).share == 1


@pytest.mark.parametrize("kind", PRODUCTS)
def test_a_product_compiles_whole_and_is_copied(kind, convert):
    make, shape = PRODUCTS[kind]
    stock, x = randomized(make()), torch.randn(shape)
    ours = convert(copy.deepcopy(stock))
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    for model in (compiled, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        with our_calls() as calls, torch.no_grad():
            assert_close(model(x), stock(x))
        assert calls == ["linear"]


@pytest.mark.parametrize("trained", ["x", "weight", "bias", "x bias"])
def test_a_linear_layer_keeps_what_stock_keeps(trained):
    """So an edit in place that stock allows is allowed, and a frozen layer holds no activation."""
    stock, results = nn.Linear(8, 8), []
    for model in (accelerated(stock), stock):
        leaves = {"x": X.clone(), "weight": model.weight, "bias": model.bias}
        leaves = [
            t for name, t in leaves.items() if t.requires_grad_(name in trained).requires_grad
        ]
        x = leaves[0] * 1 if "x" in trained else X.clone()
        y = model(x)
        with torch.no_grad():
            (model.weight if trained == "weight" else x).mul_(3)
        results.append(torch.autograd.grad(y.relu_().square().sum(), leaves))
    assert_close(*results)


def test_a_layer_that_does_not_train_keeps_no_input_under_autocast():
    layer, x, kept = accelerated(nn.Linear(8, 4)).requires_grad_(False), leaf(3, 8), []
    with (
        torch.autocast("cpu"),
        torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.shape) or t, lambda t: t),
    ):
        y = layer(x)
    y.sum().backward()
    assert (3, 8) not in kept
    assert_close(x.grad, layer.weight.sum(0).expand(3, 8), torch.bfloat16)


def test_a_second_derivative_through_a_layer_that_does_not_train():
    stock, x, results = nn.Linear(8, 4).requires_grad_(False), leaf(3, 8), []
    for model in (accelerated(stock), sf.freeze(copy.deepcopy(stock)), stock):
        (slope,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
        results.append(torch.autograd.grad(slope.square().sum(), x))
    assert_close(results[:2], results[2:] * 2)


@pytest.mark.parametrize(
    ("weight", "bias", "x"),
    [
        (torch.arange(6).view(2, 3), None, torch.arange(3)),
        (torch.eye(3), None, torch.ones(3)),
        (torch.ones(3), None, torch.ones(2, 3)),
        (torch.eye(3), torch.ones(1), torch.ones(2, 3)),
        (torch.eye(3).to_sparse(), None, torch.ones(2, 3)),
        (torch.eye(3), None, torch.ones((1,) * 9 + (3,))),
        (torch.eye(3), torch.ones(3), torch.ones(0, 3)),
        (torch.ones(3, 0), torch.ones(3), torch.ones(2, 0)),
    ],
)
def test_a_linear_layer_takes_all_that_stock_takes(weight, bias, x, convert):
    layer = nn.Linear(3, 3)
    layer.weight, layer.bias = (t if t is None else nn.Parameter(t, False) for t in (weight, bias))
    assert torch.equal(convert(layer)(x), F.linear(x, weight, bias))
    with pytest.raises(RuntimeError):
        layer(torch.ones(2, 4))


def test_a_lazy_layer(convert):
    model = convert(nn.Sequential(nn.LazyLinear(4)))
    assert sf.report(model)[0].weights == 0
    assert_close(model(X), F.linear(X, model[0].weight, model[0].bias))


def test_a_subclass_that_multiplies_for_itself_stays_stock():
    class Direct(nn.Linear):
        def forward(self, x):
            return x @ self.weight.T

    model = sf.freeze(nn.Sequential(Direct(8, 8), nn.Linear(8, 8)))
    assert packed(model) == ["1.weight"] and sf.report(model).share == 0.5


@pytest.mark.parametrize(
    "settings",
    [
        {"stride": 4},
        {"padding": 1},
        {"dilation": 2},
        {"groups": 2},
        {"kernel_size": 1, "stride": 1},
    ],
)
def test_any_other_convolution_stays_stock(settings):
    stock, x = nn.Conv2d(2, 4, **{"kernel_size": 8, "stride": 8} | settings), leaf(1, 2, 24, 24)
    model = sf.freeze(nn.Sequential(copy.deepcopy(stock), nn.Linear(4, 4)))
    assert torch.equal(model[0](x), stock(x)) and not sf.report(model)[0].fused


def test_patches_follow_their_layers_settings_and_their_inputs_format(convert):
    stock, x = nn.Conv2d(3, 4, 8, 8), torch.randn(2, 3, 16, 24)
    ours, last = convert(copy.deepcopy(stock)), x.contiguous(memory_format=torch.channels_last)
    assert_close(ours(last), stock(last))
    assert ours(last).stride() == stock(last).stride()
    with pytest.raises(RuntimeError, match="Kernel size"):
        ours(x[:, :, :7])
    assert_close(ours.to(memory_format=torch.channels_last)(x), stock(x))
    ours.stride = stock.stride = (4, 4)
    assert_close(ours(x), stock(x))


def test_narrow_patches_are_ours_only_where_that_is_quicker():
    stock = nn.Conv2d(3, 4, 4, 4)
    for size, expected in ((16, ["linear"]), (64, [])):
        x = torch.randn(1, 3, size, size)
        with our_calls() as calls:
            assert_close(accelerated(stock)(x), stock(x))
        assert calls == expected


@pytest.mark.parametrize(
    "duplicate", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_tied_head_is_packed_and_stays_tied(duplicate):
    stock, ids = Tied(), torch.randint(20, (2, 5))
    ours = duplicate(sf.freeze(copy.deepcopy(stock)))
    assert_same(ours, stock, ids)
    for _ in range(2):
        with torch.no_grad():
            for _ in range(6):
                assert_close(ours(ids), stock(ids))
            assert ours.head.weight is ours.table.weight and packed(ours) == ["table.weight"]
            for model in (ours, stock):
                model.table.weight[ids[0, 0]] += 1
    assert_same_state(sf.restore(ours).state_dict(), stock.state_dict())
    assert ours.head.weight is ours.table.weight


@torch.no_grad()
def test_a_tied_head_sees_what_max_norm_writes_to_its_table():
    stock = Tied(max_norm=0.5)
    ours = sf.freeze(copy.deepcopy(stock))
    for ids in torch.arange(10).view(10, 1):
        assert_close(ours(ids), stock(ids))
        sf.freeze(ours)


def helper(x, bias):
    return F.scaled_dot_product_attention(x, x, x, bias)


class Processor:
    def __call__(self, x, bias):
        return self.attend(x, bias)

    def attend(self, x, bias):
        return helper(x, bias)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.projection, self.bias = nn.Linear(4, 4), nn.Parameter(torch.randn(2, 5, 5))


class ThroughHelper(Attention):
    def forward(self, x):
        return helper(self.projection(x), self.bias)


class ThroughBase(ThroughHelper):
    def forward(self, x):
        return -super().forward(x)


class ThroughAlias(Attention):
    def forward(self, x):
        return sum(aliased(y, y, y, self.bias) for y in [self.projection(x)])


IMPLEMENTATIONS = {"fused": functools.partial(helper)}


class ThroughTable(Attention):
    def forward(self, x):
        return IMPLEMENTATIONS["fused"](self.projection(x), self.bias)


class ThroughObject(Attention):
    def __init__(self):
        super().__init__()
        self.processor = Processor()

    def forward(self, x):
        return self.processor(self.projection(x), self.bias)


@pytest.mark.parametrize(
    "kind", [ThroughHelper, ThroughBase, ThroughAlias, ThroughTable, ThroughObject]
)
def test_attention_with_a_position_bias_is_reached_by_any_route(kind, convert):
    stock = kind()
    with our_calls() as calls:
        assert_same(convert(copy.deepcopy(stock)), stock, leaf(3, 2, 5, 4))
    assert calls == ["linear", "attention", "attention_backward", "linear_backward"]


class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.scale, self.eps, self.limit = nn.Parameter(torch.ones(width)), 0.1, None

    def rms(self, x):
        return torch.sqrt(self.eps + (x * x).mean(dim=-1, keepdim=True))

    def forward(self, x):
        y = self.scale * x / self.rms(x)
        return y if self.limit is None else y.clamp(max=self.limit)


@pytest.mark.parametrize("kind", [LlamaRMSNorm, T5LayerNorm, GemmaRMSNorm, Norm])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_rms_norm_that_is_written_out(kind, dtype):
    stock, x = randomized(kind(8)), (1e-3 * torch.randn(2, 5, 8)).requires_grad_()
    ours = accelerated(stock)
    with our_calls() as calls:
        assert_same(ours, stock, x, dtype=dtype)
    assert calls == ["layer_norm", "layer_norm_backward"] and sf.report(ours).share == 1
    for other in (x.double(), x.bfloat16(), x.transpose(0, 1), x[..., :1]):
        assert ours(other).dtype == stock(other).dtype
        assert ours(other).stride() == stock(other).stride()
        assert_close(ours(other), stock(other))


def clamped_if_possible(self, x):
    try:  # noqa: SIM105
        x = x.clamp(-1, 1)
    except:  # noqa: E722
        pass
    return (x.square().mean(-1, True) + self.eps).sqrt()


NOT_QUITE = {
    "a step in a try": lambda _: mock.patch.object(Norm, "rms", clamped_if_possible),
    "a limit": lambda norm: mock.patch.object(norm, "limit", 0.5),
    "epsilon outside the root": lambda _: mock.patch.object(
        Norm, "rms", lambda self, x: x.square().mean(-1, True).sqrt() + self.eps
    ),
    "another axis": lambda norm: mock.patch.object(
        norm, "rms", lambda x: (x.square().mean(0, True) + 0.1).sqrt()
    ),
    "a branch on the shape": lambda _: mock.patch.object(
        Norm, "rms", lambda self, x: (x.square().mean(-1, True) + x.dim()).sqrt()
    ),
    "a branch on a mode": lambda _: mock.patch.object(
        Norm,
        "rms",
        lambda self, x: (x.square().mean(-1, True) + 1 + torch.is_grad_enabled()).sqrt(),
    ),
    "a narrow step": lambda _: mock.patch.object(
        Norm, "rms", lambda self, x: (x.to(torch.half).square().mean(-1, True) + self.eps).sqrt()
    ),
    "a patched function": lambda _: mock.patch.object(torch, "sqrt", lambda x: x),
}


@pytest.mark.parametrize("change", NOT_QUITE)
def test_a_norm_that_is_not_quite_that_runs_its_own_code(change):
    ours = sf.accelerate(Norm(8))
    ours(X)
    with NOT_QUITE[change](ours), our_calls() as calls:
        assert torch.equal(ours(X), Norm.forward(ours, X))
        assert not calls and sf.report(ours).share == 0
    ours.eps = 2.0
    with our_calls() as calls:
        assert_close(ours(X), Norm.forward(ours, X))
    assert calls == ["layer_norm"]


class InPlaceNorm(Norm):
    def forward(self, x):
        x /= self.rms(x)
        return self.scale * x


def test_a_norm_that_writes_to_its_input_still_does():
    stock, ours, theirs = InPlaceNorm(8), X.clone(), X.clone()
    assert_close([accelerated(stock)(ours), ours], [stock(theirs), theirs])


def test_a_jagged_batch_through_frozen_weights():
    stock = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 8), nn.Linear(8, 9))
    stock[2].weight = stock[0].weight
    ids = torch.nested.nested_tensor([torch.arange(2), torch.arange(5)], layout=torch.jagged)
    assert_close(sf.freeze(copy.deepcopy(stock))(ids).values(), stock(ids).values())


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_large_dropout_is_ours_and_follows_the_generator(reentrant):
    model, x = sf.accelerate(nn.Sequential(nn.Dropout(0.25), nn.Linear(4, 4)))[0], leaf(4, 64, 64)
    torch.manual_seed(1)
    with our_calls() as calls:
        y = model(x) if reentrant is None else checkpoint(model, x, use_reentrant=reentrant)
        y.sum().backward()
    assert set(calls) == {"dropout", "dropout_backward"}
    assert x.grad.unique().tolist() == pytest.approx([0, 4 / 3])
    assert float(x.grad.mean()) == pytest.approx(1, abs=0.02) and torch.equal(y, x * x.grad)
    assert not torch.equal(model(x), y)
    torch.manual_seed(1)
    assert torch.equal(model(x), y) and model.eval()(x) is x


def test_a_pipeline_is_converted_in_place():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    pipeline = transformers.pipeline("text-classification", name, device="cpu")
    (expected,) = pipeline("What a delight!")
    assert sf.freeze(sf.accelerate(pipeline)) is pipeline and sf.report(pipeline).share == 1
    with our_calls() as calls:
        assert pipeline("What a delight!") == [pytest.approx(expected)]
    assert sf.compare(pipeline, "What a delight!").error < 1e-5
    assert calls and not packed(sf.restore(pipeline).model)
    with pytest.raises(TypeError, match="Module or a transformers pipeline, got str"):
        sf.freeze(name)
