"""The architecture sweep excuses what rounding explains, and nothing else."""

import torch
from float64_answer import MOST_NUDGES, Float64Answer
from torch import nn


def judged(function, x, ours, stock):
    """For a model that multiplies by 1, and then applies the function."""
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    inputs = {"x": torch.tensor([x])}
    answer = Float64Answer(lambda m, inputs: {"y": function(m(inputs["x"]))}, model, inputs)
    return answer.excuse("y", torch.tensor([ours]), torch.tensor([stock])), answer.nudges


def test_twice_stocks_error_is_excused_and_more_is_not():
    assert "stock is" in judged(torch.abs, 1.0, 1 - 1.9e-4, 1 + 1e-4)[0]
    assert judged(torch.abs, 1.0, 1 - 2.1e-4, 1 + 1e-4) == ("", MOST_NUDGES)


def test_a_jump_is_excused_only_within_a_rounding():
    def step(x):
        return (x > 1).to(x.dtype)

    assert "sensitivity is 1.0e+00" in judged(step, 1.0, 1.0, 0.0)[0]
    assert not judged(step, 1 - 2**-22, 1.0, 0.0)[0]


def test_stock_that_is_far_from_float64_excuses_nothing():
    assert not judged(torch.abs, 1.0, 0.5, 1.5)[0]
