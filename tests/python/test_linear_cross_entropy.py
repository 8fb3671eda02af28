"""The head with its loss, against PyTorch's linear layer and cross-entropy."""

import math
import weakref

import numpy as np
import pytest
import torch
from support import assert_close
from torch.nn import functional as stock

import seqfuse
import seqfuse.torch as sf

fused = sf.functional.linear_cross_entropy


def problem(rows=(3, 9), width=24, classes=700):
    torch.manual_seed(0)
    x, weight = torch.randn(*rows, width), torch.randn(classes, width) / math.sqrt(width)
    labels = torch.randint(classes, rows).masked_fill(torch.rand(rows) < 0.3, -100)
    return [t.requires_grad_() for t in (x, weight, torch.randn(classes))], labels


def unfused(x, weight, labels, linear_bias=None, return_logits=False, **options):
    logits = stock.linear(x, weight, linear_bias)
    loss = stock.cross_entropy(logits.flatten(0, -2).float(), labels.flatten(), **options)
    loss = loss.view(labels.shape) if loss.dim() else loss
    return (loss, logits) if return_logits else loss


def results(function, learned, labels, then=lambda loss: loss, **options):
    x, weight, bias = learned
    loss = then(function(x, weight, labels, linear_bias=bias, **options))
    total = (loss * torch.linspace(1, 2, loss.numel()).view(loss.shape)).sum()
    return loss, torch.autograd.grad(total, [t for t in learned if t.requires_grad])


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_equals_stock(reduction, smoothing):
    options = {"reduction": reduction, "label_smoothing": smoothing}
    assert_close(*(results(f, *problem(), **options) for f in (fused, unfused)))


@pytest.mark.parametrize("logits", [False, True])
def test_several_chunks_and_bands_on_any_number_of_threads(logits):
    learned, labels = problem((1300,), 8, 4200)
    options = {"return_logits": logits, "then": lambda result: result[0] if logits else result}
    threads, found = torch.get_num_threads(), []
    for count in (1, 3):
        torch.set_num_threads(count)
        found.append(results(fused, learned, labels, **options))
    torch.set_num_threads(threads)
    assert all(map(torch.equal, *[(loss, *gradients) for loss, gradients in found]))
    assert_close(found[0], results(unfused, learned, labels, **options))


def second_loss(result):
    return result[0] + result[1].float().square().mean()


def edited(result):
    result[1][..., :300] = -7.0
    return second_loss(result)


@pytest.mark.parametrize("then", [lambda r: r[0], lambda r: r[1].float(), second_loss, edited])
@pytest.mark.parametrize("autocast", [False, True])
def test_the_logits_are_right_and_have_gradients(then, autocast):
    with torch.autocast("cpu", enabled=autocast):
        ours, theirs = (results(f, *problem(), then, return_logits=True) for f in (fused, unfused))
        (x, weight, _), labels = problem()
        loss, logits = fused(x, weight, labels, return_logits=True)
    narrow = torch.bfloat16 if autocast else torch.float32
    assert (loss.dtype, logits.dtype) == (torch.float32, narrow)
    assert_close(ours, theirs, narrow)


def test_backward_gives_the_logits_back_and_can_run_twice():
    (x, weight, _), labels = problem()
    loss, logits = fused(x, weight, labels, return_logits=True)
    memory = weakref.ref(logits.untyped_storage())
    del logits
    assert memory() is not None
    first = torch.autograd.grad(loss, (x, weight), retain_graph=True)
    assert memory() is None
    assert all(map(torch.equal, first, torch.autograd.grad(loss, (x, weight))))


def test_batches_that_share_a_count_add_up_to_the_whole():
    (x, weight, _), labels = problem()
    count = (labels != -100).sum()
    parts = [fused(x[:1], weight, labels[:1], count=count)]
    parts.append(fused(x[1:], weight, labels[1:], count=int(count)))
    assert_close(sum(parts), unfused(x, weight, labels))


def test_an_ignored_row_is_never_read():
    learned, labels = problem()
    expected = results(fused, learned, labels)
    learned[0].data[labels == -100] = math.nan
    assert_close(results(fused, learned, labels), expected)


def test_with_every_row_ignored_the_gradients_are_zero():
    learned, labels = problem()
    loss, gradients = results(fused, learned, torch.full_like(labels, -100))
    assert loss.isnan() and not any(gradient.any() for gradient in gradients)


def test_classes_that_a_bias_rules_out():
    learned, labels = problem()
    learned[2].data[:600] = -math.inf
    labels = torch.where(labels < 0, labels, 600 + labels % 100)
    assert_close(*(results(f, learned, labels) for f in (fused, unfused)))


def test_a_frozen_head():
    (x, _, _), labels = problem()
    head = torch.nn.Linear(24, 700).requires_grad_(False).eval()
    expected = results(unfused, [x, head.weight, head.bias], labels)
    assert_close(results(fused, [x, head.weight, head.bias], labels), expected)
    sf.freeze(head)
    assert_close(results(fused, [x, head.weight, head.bias], labels), expected)


def test_compiled():
    function = torch.compile(fused, fullgraph=True, backend="aot_eager")
    options = {"then": second_loss, "return_logits": True}
    assert_close(*(results(f, *problem(), **options) for f in (function, unfused)))


def test_numpy_with_a_packed_weight():
    (x, weight, _), labels = problem()
    packed = seqfuse.pack_weight(weight.detach().numpy())
    result = seqfuse.linear_cross_entropy(
        x=x.detach().numpy(), weight=packed, labels=labels.numpy()
    )
    assert np.isclose(result.y, unfused(x, weight, labels).item())


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"target": torch.full((3, 9), 700)}, IndexError, "from 0 to 699, or -100, got 700"),
        ({"target": torch.zeros(27, dtype=torch.int64)}, ValueError, "labels must have shape"),
        ({"count": 4, "reduction": "sum"}, ValueError, "reduction is not mean"),
        ({"count": -1}, IndexError, "count must be"),
        ({"reduction": "max"}, ValueError, "reduction must be"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing must be from 0 to 1"),
    ],
)
def test_bad_input(change, error, message):
    (x, weight, _), labels = problem()
    with pytest.raises(error, match=message):
        fused(x, weight, **{"target": labels} | change)
