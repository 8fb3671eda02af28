"""Ways of dividing the work that only come into use when there are more threads than rows."""

import pytest
import torch

import seqfuse.torch as sf


def assert_same_bits_on(counts, compute):
    def on(threads):
        torch.set_num_threads(threads)
        torch.manual_seed(0)
        return compute()

    usual = torch.get_num_threads()
    try:
        alone = on(1)
        for threads in counts:
            assert all(map(torch.equal, on(threads), alone))
    finally:
        torch.set_num_threads(usual)


@pytest.mark.parametrize("lengths", [[70], [0], [70, 9]])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bidirectional": True, "recurrent_dropout": 0.2, "dropout": 0.2},
        {"layer_norm": "each_product"},
        {"proj_size": 250},
    ],
)
def test_an_lstm_has_the_same_bits_when_threads_share_a_sample(options, lengths):
    lstm = sf.LSTM(20, 260, 2, **options)
    x = torch.randn(70, len(lengths), 20, requires_grad=True)
    resets = torch.rand(70, len(lengths)) < 0.1

    def results():
        y, state, cells = lstm(x, lengths=lengths, resets=resets, return_cells=True)
        return y, *state, cells, *torch.autograd.grad(y, (x, *lstm.parameters()), y.detach())

    assert_same_bits_on((2, 4), results)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(
    "make",
    [
        lambda: sf.GRU(20, 300, 2, recurrent_dropout=0.2),
        lambda: sf.GRU(20, 300, reset_before=True, layer_norm="each_product"),
        lambda: sf.RNN(20, 520, low_memory=True, layer_norm="summed_gates"),
    ],
)
def test_a_gru_and_an_rnn_have_too(make, batch):
    module, x = make(), torch.randn(70, batch, 20, requires_grad=True)

    def results():
        y, h = module(x)
        return y, h, *torch.autograd.grad(y, (x, *module.parameters()), y.detach())

    assert_same_bits_on((2, 4), results)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True, "dropout_p": 0.2},
        {"window": (40, 3), "alignment": "end"},
        {"key_lengths": [700, 0], "query_lengths": [650, 90]},
        {"hide_keys": (torch.arange(900) < torch.tensor([[300], [600]]))},
    ],
)
def test_attention_backward_has_the_same_bits_when_threads_share_a_head(options):
    query = torch.randn(2, 2, 700, 16, requires_grad=True)
    key, value = (torch.randn(2, 1, 900, 16, requires_grad=True) for _ in range(2))

    def gradients():
        y = sf.functional.scaled_dot_product_attention(
            query, key, value, enable_gqa=True, **options
        )
        return torch.autograd.grad(y, (query, key, value), y.detach())

    assert_same_bits_on((2, 7), gradients)
