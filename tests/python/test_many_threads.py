"""Ways of dividing the work that only come into use when there are more threads than heads."""

import pytest
import torch

import seqfuse.torch as sf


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

    def gradients(threads):
        torch.set_num_threads(threads)
        torch.manual_seed(0)
        y = sf.functional.scaled_dot_product_attention(
            query, key, value, enable_gqa=True, **options
        )
        return torch.autograd.grad(y, (query, key, value), y.detach())

    usual = torch.get_num_threads()
    try:
        alone = gradients(1)
        for threads in (2, 7):
            assert all(map(torch.equal, gradients(threads), alone))
    finally:
        torch.set_num_threads(usual)
