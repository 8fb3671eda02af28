import math

import pytest
import torch
from support import (
    accelerated,
    assert_close,
    assert_same,
    leaf,
    randomized,
    run,
    skip_kink_after_rounding,
)
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import seqfuse
import seqfuse.torch as sf

OPTIONS = [
    {},
    {"num_layers": 3, "bidirectional": True},
    {"num_layers": 2, "proj_size": 6, "batch_first": True},
    {"bias": False, "bidirectional": True, "proj_size": 6},
]


def on_cpu(*lengths):
    return torch.tensor(lengths, device="cpu")


def state_for(module, *batch):
    units = module.num_layers * (1 + module.bidirectional)
    return leaf(units, *batch, module.proj_size or module.hidden_size), leaf(
        units, *batch, module.hidden_size
    )


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("given", ["input", "state", "unbatched", "packed", "sorted"])
def test_matches_stock(dtype, options, given):
    stock = nn.LSTM(7, 19, **options)
    x, state = leaf(5, 5, 7), state_for(stock, 5)
    arguments = {
        "input": (x[:4],),
        "state": (x, state),
        "unbatched": (x[0], state_for(stock)),
        "packed": (pack_padded_sequence(x, on_cpu(2, 5, 1, 5, 3), enforce_sorted=False), state),
        "sorted": (pack_padded_sequence(x, on_cpu(4, 4, 3, 1, 1)),),
    }[given]
    assert_same(accelerated(stock), stock, *arguments, dtype=dtype)


@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize("bias", [True, False])
def test_the_cell_matches_stock(dtype, batch, bias):
    stock = nn.LSTMCell(7, 19, bias)
    assert_same(accelerated(stock), stock, leaf(*batch, 7), dtype=dtype)
    assert_same(
        accelerated(stock),
        stock,
        leaf(*batch, 7),
        (leaf(*batch, 19), leaf(*batch, 19)),
        dtype=dtype,
    )


def test_the_same_seed_gives_stocks_initial_weights():
    torch.manual_seed(3)
    stock = nn.LSTM(4, 5, 2, proj_size=3)
    torch.manual_seed(3)
    ours = sf.LSTM(4, 5, 2, proj_size=3)
    assert list(ours.state_dict()) == list(stock.state_dict())
    assert all(map(torch.equal, ours.parameters(), stock.parameters()))


class Loop(nn.Module):
    """The documented equations of a one-layer, one-direction module, a step at a time."""

    def __init__(self, module):
        super().__init__()
        self.module = module

    def norm(self, name, t):
        scale, shift = (
            getattr(self.module, f"{name}_norm_{part}_l0") for part in ("scale", "shift")
        )
        return nn.functional.layer_norm(t, t.shape[-1:], scale, shift, self.module.layer_norm_eps)

    def forward(self, x, state, resets, return_cells):
        m, (h, c), outputs, cells = self.module, (s[0] for s in state), [], []
        for step, reset in zip(x, resets, strict=True):
            h, c = (s.masked_fill(reset[:, None], 0) for s in (h, c))
            from_x, from_h = step @ m.weight_ih_l0.T, h @ m.weight_hh_l0.T
            if m.layer_norm == "each_product":
                gates = self.norm("gate", from_x) + self.norm("recurrent", from_h)
            else:
                gates = self.norm("gate", from_x + from_h) if m.layer_norm else from_x + from_h
            i, f, g, o = (gates + m.bias_ih_l0 + m.bias_hh_l0).chunk(4, 1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            c = c.clamp(*m.cell_clip) if m.cell_clip else c
            shown = self.norm("cell", c) if m.layer_norm else c
            h, c = o.sigmoid() * shown.tanh(), shown if m.layer_norm == "summed_gates" else c
            outputs.append(h)
            cells.append(c)
        return torch.stack(outputs), (h[None], c[None]), torch.stack(cells)[None]


@pytest.mark.parametrize("layer_norm", [None, "each_product", "summed_gates"])
@pytest.mark.parametrize("extras", [{}, {"cell_clip": (-0.25, 0.5), "low_memory": True}])
def test_the_cells_match_their_equations(dtype, layer_norm, extras):
    if "cell_clip" in extras:
        skip_kink_after_rounding(dtype)
    module = randomized(sf.LSTM(7, 19, layer_norm=layer_norm, layer_norm_eps=0.01, **extras))
    resets = torch.rand(6, 3) < 0.3
    inputs = leaf(6, 3, 7), state_for(module, 3)
    assert_same(module, Loop(module), *inputs, dtype=dtype, resets=resets, return_cells=True)


@pytest.mark.cpu_only
def test_the_cell_module_takes_the_same_extras():
    extras = {"layer_norm": "summed_gates", "cell_clip": (-0.1, 0.1)}
    module, cell = randomized(sf.LSTM(4, 6, **extras)), sf.LSTMCell(4, 6, **extras)
    cell.load_state_dict({name.removesuffix("_l0"): t for name, t in module.state_dict().items()})
    x = torch.randn(2, 3, 4)
    assert torch.equal(cell(x[1], cell(x[0]))[0], module(x)[0][1])


@pytest.mark.parametrize("replaces", [False, True])
def test_clipping_replaces_nan_only_if_asked(replaces):
    cell = sf.LSTMCell(2, 3, cell_clip=(-1.0, 2.0), cell_clip_nan=replaces)
    _, c = cell(torch.randn(2), (torch.zeros(3), torch.tensor([math.nan, 1e3, -1e3])))
    assert c.nan_to_num(7).tolist() == [-1 if replaces else 7, 2, -1]


def test_padding_reaches_nothing_even_as_nan():
    module = sf.LSTM(1, 5, 2, bidirectional=True)
    padded = torch.tensor([1, 2, math.nan, math.nan]).view(4, 1, 1).requires_grad_()
    y, state = module(padded, lengths=[2])
    alone = module(padded[:2])
    assert_close((y[:2], state), alone)
    gradients = torch.autograd.grad(y.sum(), [padded, *module.parameters()])
    assert_close(gradients, torch.autograd.grad(alone[0].sum(), [padded, *module.parameters()]))
    assert not y[2:].any() and not gradients[0][2:].any()


def test_an_empty_sample_keeps_its_state():
    module = sf.LSTM(3, 4, 2, bidirectional=True)
    initial = state_for(module, 6)
    y, final = module(torch.randn(3, 6, 3), initial, lengths=[3, 2, 1, 0, 1, 2])
    incoming = [torch.randn_like(state) for state in final]
    gradients = torch.autograd.grad(final, initial, incoming)
    assert not y[:, 3].any()
    for a, b in zip((*final, *gradients), (*initial, *incoming), strict=True):
        assert torch.equal(a[:, 3], b[:, 3])


@pytest.mark.parametrize(
    "options", [{}, {"bidirectional": True, "num_layers": 2}, {"reverse": True}]
)
@pytest.mark.parametrize("flags", [torch.bool, torch.float32])
def test_a_reset_equals_two_separate_runs(options, flags):
    module = sf.LSTM(3, 4, batch_first=True, **options)
    x = leaf(1, 7, 3)
    y = module(x, resets=(torch.arange(7) == 3).to(flags)[None])[0]
    apart = torch.cat([module(x[:, :3])[0], module(x[:, 3:])[0]], 1)
    assert_close(y, apart)
    assert y.is_cuda or torch.equal(y, apart)  # cuBLAS picks its kernels by shape.
    for outputs, inputs in ((y[:, 3:], slice(0, 3)), (y[:, :3], slice(3, 7))):
        assert not torch.autograd.grad(outputs.sum(), x, retain_graph=True)[0][:, inputs].any()


def test_reverse_is_forward_on_the_flipped_sequence():
    forward, reverse = nn.LSTM(3, 4, 2), sf.LSTM(3, 4, 2, reverse=True)
    reverse.load_state_dict(forward.state_dict())
    x = torch.randn(6, 2, 3)
    y, state = forward(x.flip(0))
    assert_close(reverse(x), (y.flip(0), state))


def test_recurrent_dropout_keeps_one_mask_for_all_steps():
    module = sf.LSTM(3, 64, recurrent_dropout=0.5)
    module(torch.randn(20, 1, 3))[0].sum().backward()
    dropped = (module.weight_hh_l0.grad == 0).all(0)
    assert 16 <= dropped.sum() <= 48
    stock = nn.LSTM(3, 64)
    stock.load_state_dict(module.state_dict())
    x = torch.randn(5, 2, 3)
    assert_close(module.eval()(x), stock(x))


def test_dropout_between_layers_spares_the_recurrence_and_the_last_layer():
    module = sf.LSTM(3, 8, 2, dropout=1.0)
    x = torch.randn(5, 2, 3)
    y, (h, _) = module(x)
    assert torch.equal(y, module(2 * x)[0]) and y.all()
    assert torch.equal(h[0], module.eval()(x)[1][0][0])


def test_weights_may_be_computed():
    stock = nn.LSTM(3, 5)
    ours = accelerated(stock)
    for module in (stock, ours):
        nn.utils.parametrize.register_parametrization(module, "weight_hh_l0", nn.Tanh())
    x = torch.randn(4, 2, 3)
    gradients = [torch.autograd.grad(m(x)[0].sum(), list(m.parameters())) for m in (ours, stock)]
    assert_close(*gradients)


@pytest.mark.parametrize("data", [torch.float32, torch.bfloat16])
@pytest.mark.cpu_only
def test_streaming_a_frozen_lstm_equals_one_pass(data):
    module = sf.freeze(nn.LSTM(5, 40, 2).to(data))
    x = torch.randn(30, 2, 5).to(data)
    state = start = torch.zeros(2, 2, 40), torch.zeros(2, 2, 40)
    chunks = []
    for chunk in x.split([1, 1, 7, 21]):
        y, state = module(chunk, state)
        chunks.append(y)
    whole, final = module(x, start)
    assert torch.equal(torch.cat(chunks), whole) and all(map(torch.equal, state, final))
    assert state[1].dtype == torch.float32


@pytest.mark.cpu_only
@torch.no_grad()
def test_thousands_of_single_steps_equal_one_pass_and_share_a_plan():
    module, x = sf.freeze(nn.LSTM(128, 128)), torch.randn(2500, 1, 1, 128)
    state = (torch.zeros(1, 1, 128),) * 2
    seqfuse.clear_cache()
    for step in x:
        _, state = module(step, state)
    assert seqfuse.cached_plan_count() == 1
    assert all(map(torch.equal, state, module(x[:, 0])[1]))


@pytest.mark.parametrize("options", [{}, {"proj_size": 31}, {"layer_norm": "each_product"}])
def test_low_memory_saves_at_most_half(options):
    def saved_bytes(low_memory):
        module, x, sizes = sf.LSTM(32, 32, 2, low_memory=low_memory, **options), leaf(20, 4, 32), []
        given = {t.data_ptr() for t in (x, *module.parameters())}
        note = lambda t: sizes.append(0 if t.data_ptr() in given else t.nbytes)  # noqa: E731
        with torch.autograd.graph.saved_tensors_hooks(note, lambda t: t):
            module(x)
        return sum(sizes)

    assert 0 < saved_bytes(True) <= saved_bytes(False) / 2


@pytest.mark.cpu_only
def test_weights_are_not_cached():
    module, x = sf.LSTM(3, 4), torch.randn(5, 2, 3)
    assert module(x)[0].all()
    for index, parameter in enumerate(module.parameters()):
        parameter.data.zero_() if index % 2 else parameter.detach().numpy().fill(0)
    assert not module(x)[0].any()


def test_backward_works_in_eval_mode_and_under_autocast():
    stock, x = nn.LSTM(3, 4, 2, dropout=0.5).eval(), leaf(5, 2, 3)
    ours = accelerated(stock)
    # On the CPU, since cuDNN has no backward pass in eval mode.
    expected = run(stock.cpu(), (x.cpu(),), dtype=torch.float64)
    assert_close(run(ours, (x,)), expected, torch.float32)
    with torch.autocast(x.device.type, torch.bfloat16):
        narrowed = run(ours, (x,))
    assert narrowed[0][0].dtype == torch.bfloat16
    assert_close(narrowed, expected, torch.bfloat16)


def test_only_the_final_state_need_be_used():
    stock = nn.LSTM(3, 4, bidirectional=True)
    x = leaf(5, 2, 3)
    assert_close(*(torch.autograd.grad(m(x)[1][1].sum(), x) for m in (accelerated(stock), stock)))


def test_mxnets_flat_vector_holds_all_weights_and_then_all_biases():
    stock = nn.LSTM(3, 5, 2, bidirectional=True, proj_size=4)
    ordered = sorted(stock.named_parameters(), key=lambda item: item[0].startswith("bias"))
    flat = torch.cat([t.detach().flatten() for _, t in ordered]).requires_grad_()
    x = torch.randn(6, 2, 3)
    weights = sf.functional.split_flat_lstm_weights(flat, 3, 5, 2, True, 4)
    y, expected = sf.functional.lstm(x, bidirectional=True, **weights)[0], stock(x)[0]
    gradients = torch.autograd.grad(expected.sum(), [t for _, t in ordered])
    assert_close(
        (y, torch.autograd.grad(y.sum(), flat)),
        (expected, torch.cat([g.flatten() for g in gradients])),
    )


@pytest.mark.parametrize("layers", [0, 2])
def test_reset_parameters_finds_the_cells_norms_and_no_others(layers):
    if layers:
        module = sf.LSTM(3, 4, layers, bidirectional=True, layer_norm="each_product")
    else:
        module = sf.LSTMCell(3, 4, layer_norm="summed_gates")
    norms = {name: p.clone() for name, p in module.named_parameters() if "_norm_" in name}
    module.own_norm_scale = torch.nn.Parameter(torch.zeros(4))
    module.reset_parameters()
    assert len(norms) == (24 if layers else 4)
    for name, before in norms.items():
        assert torch.equal(getattr(module, name), before)
        assert (before == ("_scale" in name)).all()
    assert module.own_norm_scale.abs().max() <= 0.5  # PyTorch's own range for 4 hidden units.
