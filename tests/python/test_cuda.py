"""What is particular to CUDA tensors. `pytest --device=cuda` also runs the operators' own tests."""

import copy
import os
import subprocess
import sys

import pytest
import torch
from support import accelerated, assert_close, randomized
from torch import nn

import seqfuse.torch as sf
from seqfuse.torch.dispatch._operators import LINEAR

on_gpu = pytest.mark.skipif(
    torch.get_default_device().type != "cuda", reason="needs a GPU, and pytest --device=cuda"
)

# Fake tensors take the modules' way for CUDA up to the kernels, with no GPU.
ROUTES = """
import torch, seqfuse.torch as sf
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

class Log(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "seqfuse":
            assert all(t.is_cuda for t in args[0]), (func, args[1])
            print(func.__name__.split(".")[0], str(args[0][0].dtype)[6:], "seed" in args[1])
        return func(*args, **(kwargs or {}))

with FakeTensorMode(), torch.no_grad():
    on = {"device": "cuda"}
    x = torch.empty(5, 2, 8, **on)
    layer, lstm = sf.TransformerEncoderLayer(8, 2, 12, **on), sf.LSTMCell(8, 4, **on)
    norm, wide = sf.RMSNorm(8, **on), sf.Embedding(3, 8, dtype=torch.float64, **on)
    with Log():
        norm(x)
        wide(torch.empty(4, dtype=torch.int64, **on))
        if "lstm" in sf.cuda.OPERATORS:
            square = torch.empty(8, 8, **on)  # These two have no kernel, so they log nothing.
            sf.functional.linear(x, square, activation="quick_gelu")
            sf.functional.linear(x, square, output_scale=torch.empty(8, **on))
            layer(x, lengths=[5, 1])
            torch.set_autocast_enabled("cuda", True)
            assert lstm(torch.empty(2, 8, **on))[0].dtype == torch.float16
    assert sf.report(norm)[0].fused == ("layer_norm" in sf.cuda.OPERATORS)
assert "libseqfuse_cuda" not in open("/proc/self/maps").read()
"""
EVERYTHING = [
    "layer_norm float32 False",
    "multi_head_attention float32 True",
    "feed_forward float32 True",
    "lstm float16 False",
]


@pytest.mark.skipif(not sf.cuda._BUILT, reason="the CUDA back end is not built")
@pytest.mark.parametrize(("forced", "calls"), [("layer_norm", EVERYTHING[:1]), ("1", EVERYTHING)])
def test_only_forced_operators_take_cuda_tensors(forced, calls):
    if forced != "1" and sf.cuda.OPERATORS:
        pytest.skip("some operators need no forcing")
    environment = os.environ | {"SEQFUSE_FORCE_CUDA": forced}
    output = subprocess.check_output([sys.executable, "-c", ROUTES], env=environment, text=True)
    assert output.splitlines() == calls


@on_gpu
@pytest.mark.parametrize("kind", ["transformer", "lstm"])
def test_a_graph_draws_a_mask_at_each_replay_and_backward_uses_it(kind):
    if kind == "lstm":
        module = sf.LSTM(32, 32, 2, dropout=0.5, bidirectional=True)
    else:
        module = sf.TransformerEncoderLayer(32, 4, 64, dropout=0.5)
    x, lengths = torch.randn(9, 3, 32, requires_grad=True), torch.tensor([9, 2, 5])

    def step():
        y = module(x, lengths=lengths)
        y = y[0] if kind == "lstm" else y
        return y.detach(), *torch.autograd.grad(y.sin().sum(), [x, *module.parameters()])

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    replays = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        graph.replay()
        replays.append([t.clone() for t in captured])
        torch.manual_seed(seed)
        assert_close(replays[-1], step())
    assert not torch.equal(replays[0][0], replays[1][0])
    sf.cuda.check()


@on_gpu
def test_dropout_masks_equal_the_cpus():
    def mask(device):
        tensors = {"x": torch.ones(70, 1), "weight": torch.ones(90, 1), "seed": torch.tensor(7)}
        tensors = {name: t.to(device) for name, t in tensors.items()}
        return LINEAR(tensors, {"dropout": 0.5, "training": True})[0].cpu()

    assert torch.equal(mask("cuda"), mask("cpu"))


@on_gpu
def test_a_deferred_check_raises_at_the_end():
    module = sf.Embedding(10, 4)
    with pytest.raises(IndexError, match="got 10 at position"), sf.cuda.deferred_checks():
        y = module(torch.tensor([3, 10]))
    assert torch.equal(y[0], module.weight[3]) and y[1].isnan().all()
    sf.cuda.check()


@on_gpu
def test_work_goes_on_the_current_stream():
    module, x, stream = sf.LayerNorm(8), torch.zeros(4, 8), torch.cuda.Stream()
    values = torch.randn(4, 8)
    expected = module(values)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)
        y = module(x.copy_(values))
    stream.synchronize()
    assert torch.equal(y, expected)


@on_gpu
def test_tf32_is_used_only_when_pytorch_would(monkeypatch):
    x, weight = torch.full((256, 256), 1 + 2**-15), torch.eye(256)
    assert torch.equal(sf.functional.linear(x, weight), x)
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    assert torch.equal(sf.functional.linear(x, weight), torch.ones_like(x))


@on_gpu
def test_autocast_gives_stocks_dtypes():
    for stock in (nn.LayerNorm(16), nn.TransformerEncoderLayer(16, 2, 24, 0.0, "gelu")):
        x = torch.randn(5, 2, 16)
        with torch.autocast("cuda", torch.bfloat16):
            ours, theirs = accelerated(randomized(stock))(x), stock(x)
        assert ours.dtype == theirs.dtype
        assert_close(ours, theirs, torch.bfloat16)


@on_gpu
@torch.no_grad()
def test_a_frozen_model_keeps_plain_weights_on_a_gpu():
    stock, x = nn.LSTM(8, 8, device="cpu"), torch.randn(3, 2, 8)
    frozen = sf.freeze(copy.deepcopy(stock)).cuda()
    assert type(frozen.weight_hh_l0) is nn.Parameter
    assert_close(frozen(x), stock.cuda()(x))
