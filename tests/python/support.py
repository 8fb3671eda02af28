"""Comparing a seqfuse module or function with stock PyTorch: outputs, gradients and all."""

import contextlib
import copy
import math
from unittest import mock

import pytest
import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_leaves, tree_map

import seqfuse.torch as sf
from seqfuse.torch.dispatch._operators import Operator
from seqfuse.torch.dispatch._routing import BREAK_EVEN
from seqfuse.torch.dispatch._stack import Stack
from seqfuse.torch.dispatch._transformer import Transformer

# Relative to the largest value of a tensor. The tests' sums have at most a few hundred terms, and
# their modules round to the dtype a handful of times in a row.
TOLERANCES = {
    torch.float64: 2**-53 * 4096,
    torch.float32: 2**-24 * 256,
    torch.float16: 2**-11 * 16,
    torch.bfloat16: 2**-8 * 16,
}


def assert_close(actual, expected, dtype=None):
    actual, expected = tree_leaves(actual), tree_leaves(expected)
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours is None) == (theirs is None)
        if ours is None:
            continue
        ours, theirs = ours.detach().to_dense(), theirs.detach().to_dense().to(ours.device)
        scale = max(1.0, float(theirs.abs().max())) if theirs.numel() else 1.0
        tolerance = TOLERANCES.get(dtype or ours.dtype, 0) * scale
        torch.testing.assert_close(ours.double(), theirs.double(), rtol=0, atol=tolerance)


def _converted(arguments, dtype):
    """Fresh leaves. A tensor that is given twice stays one tensor, as self attention needs."""
    made = {}

    def convert(value):
        if isinstance(value, PackedSequence):
            return PackedSequence(convert(value.data), *value[1:])
        if not isinstance(value, torch.Tensor) or not value.is_floating_point():
            return value
        leaf = value.detach().to(dtype, copy=True).requires_grad_(value.requires_grad)
        return made.setdefault(id(value), leaf)

    converted = tree_map(convert, arguments, is_leaf=lambda v: isinstance(v, PackedSequence))
    return converted, [leaf for leaf in made.values() if leaf.requires_grad]


def run(function, arguments, keywords=None, dtype=torch.float32, rounding=None):
    """The outputs, and the gradients of a fixed random loss, on values rounded to `rounding`."""
    rounded, _ = _converted((arguments, keywords or {}), rounding or dtype)
    (arguments, keywords), leaves = _converted(rounded, dtype)
    if isinstance(function, torch.nn.Module):
        function = copy.deepcopy(function).to(rounding or dtype).to(dtype)
        leaves += [p for p in function.parameters() if p.requires_grad]
    outputs = function(*arguments, **keywords)
    generator = torch.Generator().manual_seed(1)
    loss = sum(
        (
            t * torch.randn(t.shape, generator=generator, device="cpu").to(rounding or dtype).to(t)
        ).sum()
        for t in tree_leaves(outputs)
        if t is not None and t.requires_grad
    )
    return outputs, torch.autograd.grad(loss, leaves, allow_unused=True)


def assert_same(ours, stock, *arguments, dtype=torch.float32, **keywords):
    """Ours in `dtype` against stock in float64, on the same values."""
    actual = run(ours, arguments, keywords, dtype)
    for output in tree_leaves(actual[0]):
        assert output is None or not output.is_floating_point() or output.dtype == dtype
    assert_close(actual, run(stock, arguments, keywords, torch.float64, dtype), dtype)


def skip_kink_after_rounding(dtype):
    """A GPU rounds each product's operands, which can carry a value across a jump in the slope."""
    if torch.get_default_device().type == "cuda" and dtype.itemsize == 2:
        pytest.skip("float32 runs the same code")


def accelerated(module):
    return sf.accelerate(copy.deepcopy(module))


def randomized(module):
    """Biases and norms start at 0 and 1, which would hide mistakes."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return module


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def first(result):
    return result if isinstance(result, torch.Tensor) else result[0]


def assert_same_state(actual, expected):
    assert list(actual) == list(expected)
    assert all(torch.equal(actual[name], expected[name]) for name in expected)


def kernels_at_any_size():
    """Inside, converted layers take small training calls and large float64 ones themselves."""
    return mock.patch.dict(BREAK_EVEN, dict.fromkeys(BREAK_EVEN, 0) | {"float64": math.inf})


@contextlib.contextmanager
def our_calls():
    """The names of the operators whose kernels run inside."""
    calls, run_natively = [], Operator.run

    def recording(self, *arguments):
        calls.append(self.name)
        return run_natively(self, *arguments)

    def blocks(stack, _):
        calls.extend(block.operator.name for block in stack.blocks)

    with (
        mock.patch.object(Operator, "run", recording),
        stack_calls(blocks),
        model_calls(lambda *_: calls.append("encoder")),
    ):
        yield calls


@contextlib.contextmanager
def model_calls(watch):
    """Tells `watch` the tokens of each whole native model, and whether only first rows are read."""
    run_natively = Transformer.run

    def recording(self, ids, real, token_types, y, angles, skips_padding, first_only):
        run_natively(self, ids, real, token_types, y, angles, skips_padding, first_only)
        watch(int(real.sum()) if skips_padding else ids.numel(), first_only)

    with mock.patch.object(Transformer, "run", recording):
        yield


@contextlib.contextmanager
def stack_calls(watch=lambda stack, x: None):
    """The stacks that run inside."""
    stacks, run_natively = [], Stack.run

    def recording(self, tensors, cache):
        y = run_natively(self, tensors, cache)
        stacks.append(self)
        watch(self, tensors["x"])
        return y

    with mock.patch.object(Stack, "run", recording):
        yield stacks


@contextlib.contextmanager
def attended_tokens():
    """How many tokens each attention block or whole encoder that runs inside is given."""
    counts, run_natively = [], Operator.run

    def recording(self, tensors, *arguments):
        if self.name == "multi_head_attention":
            sides = (tensors[name] for name in ("query", "key") if tensors.get(name) is not None)
            counts.append(max(side.shape[:-1].numel() for side in sides))
        return run_natively(self, tensors, *arguments)

    def of_stack(_, x):
        counts.append(x.shape[:-1].numel())

    with (
        mock.patch.object(Operator, "run", recording),
        stack_calls(of_stack),
        model_calls(lambda tokens, _: counts.append(tokens)),
    ):
        yield counts


def packed(model):
    """The names of the weights that are in packed form now."""
    return [name for name, weight in model.named_parameters() if getattr(weight, "packed", None)]
