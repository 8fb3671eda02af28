"""What the linear recurrences promise beyond their formulas."""

import numpy as np
import pytest
import torch
from support import assert_close

import seqfuse
import seqfuse.torch as sf


def problem(rule, steps, decay=1.0):
    """The function, its arguments, and which of those have a value for each token."""
    if rule == "delta":
        query, key = torch.randn(2, 2, steps, 2, 16)
        tokens = {"query": query, "key": key, "value": torch.randn(2, steps, 4, 20)}
        tokens |= {"g": -decay * torch.rand(2, steps, 4), "beta": torch.rand(2, steps, 4)}
        return sf.functional.gated_delta_rule, tokens, {"normalize": True}
    heads, rates = (80, 16) if rule == "mamba" else (4, 1)
    tokens = {"x": torch.randn(2, steps, 80), "dt": torch.randn(2, steps, heads)}
    tokens |= {name: torch.randn(2, steps, 1, 16) for name in "bc"}
    return sf.functional.selective_scan, tokens, {"a": -decay * torch.rand(heads, rates)}


every_rule = pytest.mark.parametrize("rule", ["mamba", "mamba2", "delta"])


@every_rule
def test_steps_of_decoding_have_the_bits_of_one_call(rule):
    scan, tokens, others = problem(rule, 70)
    state, rows = None, []
    for steps in (slice(0, 37), *(slice(at, at + 1) for at in range(37, 70))):
        y, state = scan(**{name: t[:, steps] for name, t in tokens.items()}, **others, state=state)
        rows.append(y)
    assert all(map(torch.equal, (torch.cat(rows, 1), state), scan(**tokens, **others)))


@every_rule
@pytest.mark.parametrize("decay", [1e-2, 1e4])
def test_long_sequences_and_strong_decays_keep_their_accuracy(rule, decay):
    scan, tokens, others = problem(rule, 3000, decay)
    results = []
    for dtype in (torch.float32, torch.float64):
        given = {n: t.to(dtype).requires_grad_() for n, t in tokens.items()}
        fixed = {n: t.to(dtype) if n == "a" else t for n, t in others.items()}
        y, state = scan(**given, **fixed)
        results.append((y, state, torch.autograd.grad(y.sum() + state.sum(), list(given.values()))))
    assert_close(*results)


@every_rule
def test_training_saves_only_the_inputs(rule):
    scan, tokens, others = problem(rule, 50)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        scan(**{name: t.requires_grad_() for name, t in tokens.items()}, **others)
    inputs = [*tokens.values(), others.get("a", torch.ones(0))]
    assert 0 < sum(map(torch.numel, saved)) <= sum(map(torch.numel, inputs)) + 1


def test_numpy_updates_a_state_in_place():
    scan, tokens, others = problem("mamba", 5)
    state = np.zeros((2, 16, 80), np.float32)
    arrays = {name: t.numpy() for name, t in (tokens | others).items()}
    seqfuse.selective_scan(**arrays, state=state, next_state=state)
    assert torch.equal(torch.from_numpy(state), scan(**tokens, **others)[1])
