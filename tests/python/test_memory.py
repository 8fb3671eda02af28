"""Storage that is gone, inputs that are overwritten, and the scratch that threads leave behind."""

import resource
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import seqfuse
import seqfuse.torch as sf

GONE = "its storage was freed or is too small"


def shrink(tensor, size):
    tensor.untyped_storage().resize_(size)


def view(*shape):
    """Past its storage's start, so that its address is not null once that is freed."""
    return torch.randn(2, *shape)[1]


@pytest.mark.parametrize("left", ["nothing", "the start", "all but a byte"])
@pytest.mark.parametrize("name", ["x", "weight", "bias", "y"])
def test_any_argument_with_too_little_storage_is_refused(name, left):
    tensors = {"x": view(5, 8), "weight": view(8, 3).T, "bias": view(3), "y": view(5, 3)}
    seqfuse.linear(**tensors)  # So that the next call finds its plan ready.
    size = tensors[name].untyped_storage().nbytes()
    shrink(tensors[name], {"nothing": 0, "the start": 4, "all but a byte": size - 1}[left])
    with pytest.raises(seqfuse.ArgumentError, match=f"linear: {name}: {GONE}"):
        seqfuse.linear(**tensors)


def test_views_that_still_fit_their_storage_are_taken():
    whole = torch.arange(12.0).view(3, 4)
    first, repeated, empty = whole[:1], whole[0].expand(100, 4), whole[3:]
    shrink(whole, 16)
    for x in first, repeated, empty:
        y = sf.functional.linear(x, torch.ones(1, 4))
        assert y.tolist() == [[6]] * len(x)


@pytest.mark.parametrize("freed", ["input", "weight"])
@pytest.mark.parametrize("when", ["forward", "backward"])
def test_storage_freed_before_either_pass_is_refused(freed, when):
    x, weight = view(5, 8).requires_grad_(), view(3, 8).requires_grad_()
    y = sf.functional.linear(x, weight)
    shrink(x if freed == "input" else weight, 0)
    with pytest.raises(RuntimeError, match=GONE):
        sf.functional.linear(x, weight) if when == "forward" else y.sum().backward()


def test_packing_refuses_freed_storage():
    weight = view(3, 8)
    shrink(weight, 0)
    with pytest.raises(seqfuse.ArgumentError, match=GONE):
        seqfuse.pack_weight(weight)


def test_storage_is_measured_without_calling_python():
    """Fails if PyTorch moves what bindings/torch_storage.cc reads, which slows every small call."""
    calls = []

    class Watched(torch.Tensor):
        def storage_offset(self):
            calls.append(self)
            return super().storage_offset()

    seqfuse.layer_norm(x=view(4).as_subclass(Watched), y=view(4))
    assert not calls


def test_storage_is_measured_where_tensors_are_laid_out_otherwise():
    class Unfamiliar(torch.Tensor):
        _cdata = None

    x = view(4).as_subclass(Unfamiliar)
    seqfuse.layer_norm(x=x, y=view(4))
    shrink(x, 31)
    with pytest.raises(seqfuse.ArgumentError, match="it needs 32 bytes and has 31"):
        seqfuse.layer_norm(x=x, y=view(4))


def normal(*shape):
    return torch.randn(shape).numpy()


@pytest.mark.parametrize(("output", "state"), [("hy", "hx"), ("cy", "cx")])
def test_an_lstm_updates_its_state_in_place_unless_it_saves(output, state):
    arguments = {"x": normal(4, 2, 8), "weight_ih": [normal(32, 8)], "weight_hh": [normal(32, 8)]}
    arguments |= {"state_size": 8, state: normal(1, 2, 8)}
    expected = getattr(seqfuse.lstm(**arguments, **{output: True}), output)
    arguments[output] = arguments[state]
    with pytest.raises(seqfuse.ArgumentError, match=f"{output} overwrites {state}"):
        seqfuse.lstm(**arguments, save_for_backward=True)
    seqfuse.lstm(**arguments)
    np.testing.assert_array_equal(arguments[state], expected)


@pytest.mark.parametrize("output", ["y", "sum"])
@pytest.mark.parametrize("overwritten", ["x", "residual"])
def test_a_norm_in_place_has_no_backward_pass(output, overwritten):
    arguments = {"x": normal(3, 8), "residual": normal(3, 8)}
    arguments[output] = arguments[overwritten][:]
    message = f"{output} overwrites {overwritten}"
    with pytest.raises(seqfuse.ArgumentError, match=message):
        seqfuse.layer_norm(**arguments, save_for_backward=True)
    result = seqfuse.layer_norm(**arguments)
    with pytest.raises(seqfuse.ArgumentError, match=message):
        result.backward(y=normal(3, 8), x=True)


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() >> 20


def test_idle_threads_hold_no_large_scratch():
    x, weight = normal(1024, 16, 256), normal(256, 256)
    y = x.copy()
    weights = {f"{name}_weight": weight for name in ("query", "key", "value", "output")}
    turn, idle, held = threading.Lock(), threading.Barrier(6), []

    def attend():
        seqfuse.multi_head_attention(query=x, y=y, **weights, d_model=256, n_heads=4, threads=1)

    def serve():
        with turn:
            attend()
        idle.wait()
        held.append(resident_megabytes() - before)
        idle.wait()

    seqfuse.clear_cache()
    before = resident_megabytes()
    attend()
    one_call = resident_megabytes() - before
    threads = [threading.Thread(target=serve) for _ in range(idle.parties)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert one_call > 50 and max(held) < 1.5 * one_call
    seqfuse.clear_cache()
    assert resident_megabytes() - before < one_call / 2
