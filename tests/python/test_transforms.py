"""What converted modules compute through their decompositions: higher derivatives and export."""

import copy

import onnxruntime
import pytest
import torch
from models import IDS, PACKABLE, Everything, X, bert, tokens
from support import accelerated, assert_close, first, leaf, our_calls, randomized
from torch import func, nn
from torch.autograd import forward_ad
from torch.autograd.functional import jacobian
from torch.nn.attention import SDPBackend, sdpa_kernel

import seqfuse
import seqfuse.torch as sf

pytestmark = pytest.mark.filterwarnings("ignore")


class Calling(nn.Module):
    """Gives any of the modules one input and one output."""

    def __init__(self, kind):
        super().__init__()
        norms = {"LayerNorm": lambda: nn.LayerNorm(8), "RMSNorm": lambda: nn.RMSNorm(8, 1e-3)}
        self.kind, self.inner = kind, (norms.get(kind) or PACKABLE[kind][0])()

    def forward(self, x):
        if self.kind == "BERT":
            return self.inner(inputs_embeds=x)[0]
        if self.kind == "MultiheadAttention":
            return self.inner(x, x, x)[0]
        return first(self.inner(x[0] if self.kind.endswith("Cell") else x))


def gradient_penalty(model, x):
    x = x.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
    leaves = [x, *model.parameters()]
    found = torch.autograd.grad(gradient.square().sum(), leaves, allow_unused=True)
    return [torch.zeros_like(t) if g is None else g for t, g in zip(leaves, found, strict=True)]


def forward_mode(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos())))


def per_sample_gradients(model, x):
    def loss(parameters, sample):
        return func.functional_call(model, parameters, sample).sin().sum()

    parameters = {name: p.detach() for name, p in model.named_parameters()}
    gradients = [func.grad(loss)(parameters, sample) for sample in (x, -x)]
    if not is_converted(model):  # Stock's LSTM has no batching rule.
        return {name: torch.stack([g[name] for g in gradients]) for name in parameters}
    return func.vmap(func.grad(loss), (None, 0))(parameters, torch.stack([x, -x]))


def is_converted(model):
    return all(entry.fused for entry in sf.report(model))


def batched_gradients(model, x):
    y = model(x := x.clone().requires_grad_())
    return torch.autograd.grad(y, x, torch.stack([y, y.cos()]).detach(), is_grads_batched=True)


def zero_gradient(model, x):
    return torch.autograd.grad(model(x := x.clone().requires_grad_()).sgn().sum(), x)[0] + 1


TRANSFORMS = {
    "gradient penalty": gradient_penalty,
    "forward mode": forward_mode,
    "jvp": lambda model, x: func.jvp(model, (x,), (x.cos(),)),
    "per-sample gradients": per_sample_gradients,
    "vectorized Jacobian": lambda model, x: jacobian(model, x, vectorize=True),
    "batched gradients": batched_gradients,
    "zero gradient": zero_gradient,
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("kind", [*PACKABLE, "LayerNorm", "RMSNorm"])
def test_a_transform_matches_stock(kind, transform, convert):
    stock, x = randomized(Calling(kind)).double().eval(), X.double()
    ours = convert(copy.deepcopy(stock))
    actual = TRANSFORMS[transform](ours, x)
    torch.backends.mha.set_fastpath_enabled(False)  # Like flash attention, it lacks derivatives.
    try:
        with sdpa_kernel(SDPBackend.MATH):
            assert_close(actual, TRANSFORMS[transform](stock, x))
    finally:
        torch.backends.mha.set_fastpath_enabled(True)


@pytest.mark.parametrize("options", [{}, {"sparse": True}, {"padding_idx": 5, "max_norm": 1.0}])
def test_a_second_derivative_through_an_embedding(options):
    stock, results = nn.Embedding(40, 8, **options).double(), []
    for model in (accelerated(stock), stock):
        (gradient,) = torch.autograd.grad(model(IDS).sin().sum(), model.weight, create_graph=True)
        assert gradient.is_sparse == model.sparse
        second = () if model.sparse else torch.autograd.grad(gradient.square().sum(), model.weight)
        results.append((gradient, second, model.weight))
    assert_close(*results)


def test_a_second_derivative_has_the_forward_passs_dropout_and_our_extras():
    lstm = sf.LSTM(4, 3, 2, dropout=0.3, recurrent_dropout=0.3, layer_norm="summed_gates").double()
    layer = sf.TransformerEncoderLayer(3, 1, 4, 0.3, "gelu", batch_first=True).double()
    weight = torch.randn(3, 3, dtype=torch.float64)

    def model(x):
        torch.manual_seed(1)
        cache = layer.self_attn.new_cache(3, 4)
        y = lstm(x, lengths=[2, 1, 2], resets=x[..., 0] > 0.5)[0].transpose(0, 1)
        y = layer(layer(y, cache=cache, is_causal=True), cache=cache, is_causal=True)
        return sf.functional.linear(y, weight, dropout=0.3, residual=y)

    x = torch.randn(2, 3, 4, dtype=torch.float64, requires_grad=True)
    with our_calls() as calls:
        kernels = torch.autograd.grad(model(x).sin().sum(), x)
    assert "lstm_backward" in calls and "feed_forward_backward" in calls
    assert_close(torch.autograd.grad(model(x).sin().sum(), x, create_graph=True), kernels)
    assert torch.autograd.gradgradcheck(model, x, fast_mode=True)


def test_a_decomposition_checks_its_arguments_as_the_kernels_do():
    attend, x = sf.functional.scaled_dot_product_attention, leaf(2, 2, 5, 4).to("meta")
    with pytest.raises(seqfuse.ArgumentError, match="alignment must be one of"):
        attend(x, x, x, alignment="middle")
    with pytest.raises(seqfuse.ArgumentError, match="bias must have shape"):
        func.vmap(lambda t: sf.functional.linear(t, X[0], torch.zeros(1)))(X)


class Ragged(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = sf.LSTM(8, 8, batch_first=True, layer_norm="each_product")
        self.attention = sf.MultiheadAttention(8, 2, batch_first=True, window=(1, 0))

    def forward(self, x, lengths):
        y = self.lstm(x, lengths=lengths)[0]
        return self.attention(y, y, y, lengths=lengths)[0]


@pytest.mark.parametrize(
    ("make", "examples", "inputs"),
    [
        (Everything, lambda: (tokens(),), lambda: (tokens(),)),
        (bert, lambda: (IDS, (IDS > 2).long()), lambda: (IDS.flip(0), (IDS > 4).long())),
        (Ragged, lambda: (X, torch.tensor([5, 2])), lambda: (-X, torch.tensor([1, 4]))),
    ],
)
def test_an_onnx_export_runs_in_onnx_runtime(make, examples, inputs, convert):
    stock, given = make().eval(), inputs()
    program = torch.onnx.export(convert(copy.deepcopy(stock)), examples(), verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    feeds = {slot.name: t.numpy() for slot, t in zip(session.get_inputs(), given, strict=True)}
    assert_close(torch.from_numpy(session.run(None, feeds)[0]), first(stock(*given)))
