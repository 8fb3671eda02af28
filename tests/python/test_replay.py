"""A layer's usual call is recorded and replayed, and anything that could change it is noticed."""

import contextlib
import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from support import assert_close, first, packed, randomized
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrize, prune
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import seqfuse.torch as sf
from seqfuse.torch.dispatch._operators import Operator

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

randn = torch.randn
LAYERS = {
    "embedding": (lambda: nn.Embedding(40, 8), lambda: (torch.randint(40, (2, 3)),)),
    "layer norm": (lambda: nn.LayerNorm(8), lambda: (randn(2, 3, 8),)),
    "layer norm of two axes": (lambda: nn.LayerNorm((3, 8)), lambda: (randn(2, 3, 8),)),
    "rms norm": (lambda: nn.RMSNorm(8), lambda: (randn(3, 8),)),
    "linear": (lambda: nn.Linear(8, 8, bias=False), lambda: (randn(3, 8),)),
    "lstm": (lambda: nn.LSTM(8, 8), lambda: (randn(2, 3, 8), (randn(1, 3, 8), randn(1, 3, 8)))),
    "lstm, batch first": (
        lambda: nn.LSTM(8, 6, 2, batch_first=True, bidirectional=True, proj_size=4),
        lambda: (randn(3, 2, 8), None),
    ),
    "wide lstm": (lambda: nn.LSTM(64, 64), lambda: (randn(2, 3, 64),)),
    "gru": (lambda: nn.GRU(8, 8, 2), lambda: (randn(3, 3, 8),)),
    "rnn, unbatched": (lambda: nn.RNN(8, 8), lambda: (randn(1, 8), randn(1, 8))),
    "lstm cell": (lambda: nn.LSTMCell(8, 8), lambda: (randn(3, 8), (randn(3, 8), randn(3, 8)))),
    "gru cell": (lambda: nn.GRUCell(8, 8), lambda: (randn(8), randn(8))),
    "rnn cell": (lambda: nn.RNNCell(8, 8), lambda: (randn(3, 8),)),
}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def is_replayed(layer, *arguments):
    ordinary = Operator.__call__
    with mock.patch.object(Operator, "__call__", autospec=True, side_effect=ordinary) as call:
        layer(*arguments)
    return not call.called


def recorded(kind, convert):
    """A converted layer that replays, its stock twin, and new arguments."""
    make, arguments = LAYERS[kind]
    stock = randomized(make()).eval()
    ours = convert(copy.deepcopy(stock))
    for _ in range(2):
        ours(*arguments())
    assert is_replayed(ours, *arguments())
    return ours, stock, arguments()


@pytest.mark.parametrize("kind", LAYERS)
def test_a_replay_gives_the_ordinary_calls_bits_in_new_tensors(kind, convert):
    ours, stock, arguments = recorded(kind, convert)
    expected, actual = copy.deepcopy(ours)(*arguments), ours(*arguments)
    ours(*LAYERS[kind][1]())
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_stride=True)
    assert_close(actual, stock(*arguments))
    assert not any(tensor.is_inference() for tensor in tree_leaves(actual))
    with torch.inference_mode():
        assert all(tensor.is_inference() for tensor in tree_leaves(ours(*arguments)))


def name_of_weight(layer):
    return next(name for name, _ in layer.named_parameters())


def weight(layer):
    return next(layer.parameters())


class Negation(nn.Module):
    def forward(self, x):
        return -x


def negate_results(layer):
    class Negating(type(layer)):
        def forward(self, *arguments):
            return tree_map(torch.neg, super().forward(*arguments))

    layer.__class__ = Negating


CHANGES = {
    "a write": lambda m: weight(m).neg_(),
    "a write through data": lambda m: weight(m).data.neg_(),
    "a write to the last parameter": lambda m: [*m.parameters()][-1].add_(1),
    "new data": lambda m: setattr(weight(m), "data", -weight(m)),
    "other strides": lambda m: setattr(
        weight(m), "data", torch.stack([-weight(m)] * 2, -1)[..., 0]
    ),
    "a pending negation": lambda m: setattr(
        m, name_of_weight(m), nn.Parameter(weight(m).data._neg_view())
    ),
    "a new parameter": lambda m: setattr(m, name_of_weight(m), nn.Parameter(-weight(m))),
    "a state dict": lambda m: m.load_state_dict({n: -t for n, t in m.state_dict().items()}),
    "pruning": lambda m: prune.l1_unstructured(m, name_of_weight(m), 0.9),
    "a parametrization": lambda m: parametrize.register_parametrization(
        m, name_of_weight(m), Negation()
    ),
    "a hook": lambda m: m.register_forward_hook(lambda _, __, y: tree_map(torch.neg, y)),
    "a subclass": negate_results,
}
OWN_CHANGES = [
    ("layer norm", lambda m: setattr(m, "eps", 1.0)),
    ("layer norm", lambda m: setattr(m, "bias", None)),
    ("layer norm", lambda m: vars(m).update(weight=-m.weight)),
    ("linear", lambda m: setattr(m, "bias", nn.Parameter(torch.ones(8)))),
    ("embedding", lambda m: setattr(m, "max_norm", 0.1)),
    ("gru", lambda m: setattr(m, "batch_first", True)),
    ("gru", lambda m: vars(m).update(training=True, dropout=1.0)),
    ("lstm", lambda m: m._flat_weights.__setitem__(0, -m.weight_ih_l0)),
    ("lstm", lambda m: m._flat_weights.insert(0, m._flat_weights.pop(1))),
    ("rnn cell", lambda m: setattr(m, "nonlinearity", "relu")),
]


def check_is_obeyed(kind, change, convert):
    ours, stock, arguments = recorded(kind, convert)
    before = first(stock(*arguments))
    change(ours), change(stock)
    expected = stock(*arguments)
    assert not torch.allclose(first(expected), before, atol=1e-3)
    for _ in range(20):  # Through packing and recording again.
        assert_close(ours(*arguments), expected)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("kind", ["layer norm", "linear", "lstm", "gru cell"])
def test_a_change_to_any_layer_is_obeyed(kind, change, convert):
    check_is_obeyed(kind, CHANGES[change], convert)


@pytest.mark.parametrize(("kind", "change"), OWN_CHANGES)
def test_a_change_to_an_option_is_obeyed(kind, change, convert):
    check_is_obeyed(kind, change, convert)


def test_what_can_change_in_place_is_not_recorded():
    layer, x = sf.accelerate(nn.LayerNorm(8)), randn(3, 8)
    layer.normalized_shape = [8]
    assert not any(is_replayed(layer, x) for _ in range(5))
    layer = sf.accelerate(nn.Linear(8, 8))
    del layer.bias
    layer.register_buffer("bias", None)
    assert not any(is_replayed(layer, x) for _ in range(5))


def test_what_does_more_than_run_its_operator_is_not_recorded():
    dropping, x = sf.accelerate(nn.GRU(8, 8, 2, dropout=0.5)), randn(3, 3, 8)
    assert len({dropping(x)[0].sum().item() for _ in range(5)}) == 5
    limiting = sf.accelerate(nn.Embedding(4, 8, max_norm=1.0))
    assert not any(is_replayed(limiting, torch.arange(3)) for _ in range(5))


def test_a_tensor_that_was_given_twice_may_be_two_later():
    stock, x, h, c = nn.LSTMCell(8, 8), *randn(3, 2, 8)
    ours = sf.accelerate(copy.deepcopy(stock))
    for state in [(h, h)] * 4 + [(h, c)] * 4 + [(c, c)]:
        assert_close(ours(x, state), stock(x, state))


class Doubled(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, arguments=(), keywords=None):
        result = super().__torch_function__(function, types, arguments, keywords)
        return 2 * result if function is nn.functional.layer_norm else result


@pytest.mark.parametrize(
    "other",
    [
        lambda x: x[:1],
        lambda x: x.mT.contiguous().mT,
        lambda x: x.bfloat16(),
        lambda x: x._neg_view(),
        lambda x: x.as_subclass(Doubled),
    ],
)
def test_another_kind_of_argument_is_noticed(other, convert):
    ours, stock, (x,) = recorded("layer norm", convert)
    torch.testing.assert_close(ours(other(x)), stock(other(x)))


def test_bad_arguments_get_their_errors(convert):
    ours, _, (indices,) = recorded("embedding", convert)
    with pytest.raises(IndexError, match="embedding"):
        ours(indices + 40)
    assert is_replayed(ours, indices)
    ours, _, (x,) = recorded("layer norm", convert)
    assert ours.to("meta")(x.to("meta")).is_meta
    ours, _, (x,) = recorded("layer norm", convert)
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage was freed"):
        ours(x)


class NegatingFunctions(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        return -result if function is nn.functional.linear else result


@pytest.mark.parametrize(
    "context",
    [
        lambda: torch.autocast("cpu", torch.bfloat16),
        torch.enable_grad,
        NegatingFunctions,
        lambda: mock.patch.object(nn.functional, "linear", lambda x, *_: -x),
        lambda: mock.patch.object(nn.Linear, "forward", lambda _, x: -x),
    ],
)
def test_a_mode_or_a_patch_is_obeyed(context, convert):
    ours, stock, (x,) = recorded("linear", convert)
    x.requires_grad_()
    for entered in (context, contextlib.nullcontext):
        for _ in range(4):
            with entered():
                actual, expected = ours(x), stock(x)
            rough = {"atol": 0.05, "rtol": 0.05} if expected.dtype == torch.bfloat16 else {}
            torch.testing.assert_close(actual, expected, **rough)
            assert actual.requires_grad == expected.requires_grad


def test_tracers_and_transforms_see_the_call():
    ours, stock, (x,) = recorded("layer norm", sf.accelerate)
    seen, other = [], randn(x.shape)

    class Listening(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            seen.append(str(function))
            return function(*arguments, **keywords or {})

    with Listening():
        ours(x)
    assert "seqfuse.layer_norm.default" in seen
    assert_close(torch.vmap(ours)(torch.stack([x, other])), stock(torch.stack([x, other])))
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, other)
        assert_close(*(forward_ad.unpack_dual(layer(dual)).tangent for layer in (ours, stock)))


def test_another_precision_is_obeyed():
    ours, stock, arguments = recorded("wide lstm", sf.freeze)
    exact = ours(*arguments)[0]
    rounded = sf.freeze(copy.deepcopy(stock), precision="int8")(*arguments)[0]
    assert not torch.equal(rounded, exact)
    assert torch.equal(sf.freeze(ours, precision="int8")(*arguments)[0], rounded)


def test_a_recording_keeps_nothing_alive_and_is_not_copied():
    ours, stock, arguments = recorded("lstm", sf.freeze)
    assert_close(pickle.loads(pickle.dumps(ours))(*arguments), stock(*arguments))
    for _ in range(20):
        ours(*arguments)
    assert len(packed(ours)) == 2 and is_replayed(ours, *arguments)

    ours, _, _ = recorded("layer norm", sf.accelerate)
    old, layer = weakref.ref(ours.weight), weakref.ref(ours)
    ours.weight = None
    assert old() is None
    del ours
    gc.collect()
    assert layer() is None


def test_threads_share_a_layer():
    ours, _, _ = recorded("gru", sf.freeze)
    inputs = randn(400, 3, 3, 8).unbind()
    expected = [ours(x) for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(torch.no_grad()(ours.__call__), inputs))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
