"""The NumPy interface, and the process-wide behaviour that shows from it."""

import inspect
import math
import os
import pydoc
import subprocess
import sys
import threading
from pathlib import Path
from typing import Literal

import numpy as np
import pytest

import seqfuse

random = np.random.default_rng(0)


def normal(*shape):
    return random.standard_normal(shape, np.float32)


def python(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.run(
        command,
        capture_output=True,
        text=True,
        check=True,
        timeout=120,
        env=os.environ | environment,
    )


def test_it_works_without_pytorch():
    code = """
import sys
sys.modules["torch"] = None
import numpy as np, seqfuse
print(seqfuse.layer_norm(x=np.array([1, 3], np.float32), epsilon=0).y)
"""
    assert python(code).stdout == "[-1.  1.]\n"


def test_forward_and_backward():
    x, weight, grad_y, total = normal(5, 7), normal(3, 7), normal(5, 3), np.ones((3, 7), np.float32)
    result = seqfuse.linear(x=x, weight=weight, activation="relu", save_for_backward=True)
    gradients = result.backward(y=grad_y, x=True, weight=seqfuse.AddTo(total))
    through = grad_y * (x @ weight.T > 0)
    np.testing.assert_allclose(result.y, np.maximum(x @ weight.T, 0), atol=1e-5)
    np.testing.assert_allclose(gradients.x, through @ weight, atol=1e-5)
    np.testing.assert_allclose(total, 1 + through.T @ x, atol=1e-5)


def test_embedding_gradients():
    indices, grad_y = np.array([2, 0, 2], np.int32), normal(3, 4)
    dense = seqfuse.embedding(indices=indices, weight=normal(3, 4)).backward(y=grad_y, weight=True)
    sparse = seqfuse.sparse_embedding_backward(
        indices=indices, grad_y=grad_y, padding_idx=0, num_embeddings=3
    )
    np.testing.assert_array_equal(dense.weight, [grad_y[1], np.zeros(4), grad_y[0] + grad_y[2]])
    assert sparse.count == 2 and sparse.rows.tolist() == [2, 2, 0]
    np.testing.assert_array_equal(sparse.values[:2], grad_y[[0, 2]])


def test_lists_flat_weights_and_packing():
    weights = seqfuse.split_flat_lstm_weights(normal(4 * 5 * (3 + 5 + 2)), 3, 5)
    x = normal(6, 2, 3)
    result = seqfuse.lstm(x=x, state_size=5, hy=True, save_for_backward=True, **weights)
    np.testing.assert_array_equal(result.hy[0], result.y[-1])
    gradients = result.backward(y=np.ones_like(result.y), bias_ih=True, bias_hh=True)
    np.testing.assert_array_equal(gradients.bias_ih[0], gradients.bias_hh[0])
    weights["weight_hh"] = [seqfuse.pack_weight(weights["weight_hh"][0])]
    np.testing.assert_array_equal(seqfuse.lstm(x=x, state_size=5, **weights).y, result.y)


def recurrent_call(gates):
    weights = {"weight_ih": [normal(gates * 5, 3)], "weight_hh": [normal(gates * 5, 5)]}
    return {"x": normal(4, 2, 3), "state_size": 5, **weights}


@pytest.mark.parametrize(("name", "gates"), [("rnn", 1), ("gru", 3), ("lstm", 4)])
def test_a_gradient_on_the_final_state_alone_is_one_on_each_last_step(name, gates):
    result = getattr(seqfuse, name)(**recurrent_call(gates), lengths=[4, 2], save_for_backward=True)
    grad_hy, grad_y = normal(1, 2, 5), np.zeros_like(result.y)
    grad_y[[3, 1], [0, 1]] = grad_hy[0]
    ours = result.backward(hy=grad_hy, x=True, weight_hh=True)
    expected = result.backward(y=grad_y, x=True, weight_hh=True)
    np.testing.assert_allclose(ours.x, expected.x, atol=1e-6)
    np.testing.assert_allclose(ours.weight_hh[0], expected.weight_hh[0], atol=1e-6)
    assert np.abs(ours.x).max() > 0.01 and not ours.x[2:, 1].any()
    with pytest.raises(seqfuse.ArgumentError, match=r"grad\.y is required"):
        result.backward(x=True)


def test_any_other_output_may_have_the_only_gradient():
    grad_cy, grad_sum = normal(1, 2, 5), normal(2, 3)
    idle = seqfuse.lstm(**recurrent_call(4), cx=grad_cy, lengths=[0, 0], save_for_backward=True)
    np.testing.assert_array_equal(idle.backward(cy=grad_cy, cx=True).cx, grad_cy)
    norm = seqfuse.layer_norm(
        x=normal(2, 3), residual=normal(2, 3), sum=True, mean=True, variance=True
    )
    np.testing.assert_array_equal(norm.backward(y=None, sum=grad_sum, x=True).x, grad_sum)


def test_lengths_offsets_and_indices_may_be_lists():
    call, table, heads = recurrent_call(4), normal(3, 4), normal(1, 2, 5, 4)
    for lengths in ([4, 1], (np.int32(0), 3)):
        np.testing.assert_array_equal(
            seqfuse.lstm(lengths=lengths, **call).y,
            seqfuse.lstm(lengths=np.array(lengths), **call).y,
        )
    packed = {"query_offsets": [0, 1, 5], "key_offsets": [0, 1, 5]}
    y = seqfuse.attention(query=heads, key=heads, value=heads, **packed).y
    np.testing.assert_allclose(y[:, :, 0], heads[:, :, 0], atol=1e-6)  # It sees only itself.
    np.testing.assert_array_equal(
        seqfuse.embedding(indices=[[2], [0]], weight=table).y[:, 0], table[[2, 0]]
    )
    assert seqfuse.embedding(indices=[], weight=table).y.shape == (0, 4)
    for wrong in ([4, 1.5], [True, True], [4], [4, [1]], [4, None], [4, 2**70]):
        with pytest.raises(seqfuse.ArgumentError, match="lstm: lengths"):
            seqfuse.lstm(lengths=wrong, **call)
    with pytest.raises(IndexError, match="lengths"):
        seqfuse.lstm(lengths=[4, 5], **call)


def required_arguments(operator):
    parameters = inspect.signature(operator).parameters.values()
    return {one.name for one in parameters if one.default is one.empty}


def test_a_signature_says_what_is_required_and_what_the_defaults_are():
    call, parameters = recurrent_call(4), inspect.signature(seqfuse.lstm).parameters
    assert required_arguments(seqfuse.lstm) == call.keys()
    assert parameters["epsilon"].default == 1e-5 and parameters["norm"].default == "none"
    assert parameters["packing"].annotation == Literal["by_sample", "by_step"]
    assert parameters["projection_size"].annotation == int | None
    spelt_out = inspect.signature(seqfuse.lstm).bind(**call)
    spelt_out.apply_defaults()
    np.testing.assert_array_equal(seqfuse.lstm(**spelt_out.kwargs).y, seqfuse.lstm(**call).y)
    for name in call:
        with pytest.raises(seqfuse.ArgumentError, match=name):
            seqfuse.lstm(**{key: value for key, value in call.items() if key != name})


def test_help_shows_every_argument_of_every_operator():
    operators = [one for one in vars(seqfuse).values() if isinstance(one, seqfuse.Operator)]
    for operator in operators:
        text, names = pydoc.render_doc(operator), inspect.signature(operator).parameters.keys()
        assert all(f"    {name}" in text for name in names)
        assert names >= operator.option_names | {n for n in operator.slots if "saved_" not in n}
    assert "    weight: [out, in]; floats\n" in pydoc.render_doc(seqfuse.linear)
    assert "    dropout=0.0: from 0 to 1\n" in pydoc.render_doc(seqfuse.linear)


def test_a_packed_weight_tells_what_it_holds():
    weight = normal(21, 5).astype(np.float16)
    packed, values = seqfuse.pack_weight(weight), np.empty_like(weight)
    assert isinstance(packed, seqfuse.PackedWeight)
    assert (packed.shape, packed.dtype) == (weight.shape, weight.dtype)
    assert repr(packed.format) == "WeightFormat(precision='exact', layout='panels', scales='none')"
    packed.unpack_into(values)
    np.testing.assert_array_equal(values, weight)
    with pytest.raises(seqfuse.ArgumentError, match="x cannot be packed"):
        seqfuse.linear(x=packed, weight=weight)
    with pytest.raises(seqfuse.ArgumentError, match="must be a floating-point matrix"):
        seqfuse.pack_weight(weight[0])
    with pytest.raises(seqfuse.ArgumentError, match="cannot copy"):
        packed.unpack_into(values.T)


def test_a_stacked_weight_is_packed_like_any_other():
    call = {"query": normal(2, 7, 10), "output_weight": normal(10, 10), "d_model": 10, "n_heads": 2}
    weight = normal(30, 10)
    np.testing.assert_array_equal(
        seqfuse.multi_head_attention(qkv_weight=seqfuse.pack_weight(weight), **call).y,
        seqfuse.multi_head_attention(qkv_weight=weight, **call).y,
    )


def test_the_seed_alone_decides_the_mask():
    def mask(seed, index=None):
        ones, eye = np.ones((9, 70), np.float32), np.eye(70, dtype=np.float32)
        return seqfuse.linear(
            x=ones, weight=eye, dropout=0.5, training=True, seed=seed, implementation_index=index
        ).y

    assert all(np.array_equal(mask(7, index), mask(7)) for index in seqfuse.linear.implementations)
    assert not np.array_equal(mask(7), mask(8))


def test_a_read_only_array_may_be_read_but_not_written():
    weight = normal(3, 4)
    weight.flags.writeable = False
    np.testing.assert_array_equal(
        seqfuse.embedding(indices=np.array(1), weight=weight).y, weight[1]
    )
    with pytest.raises(seqfuse.ArgumentError, match="weight is written to, but is read-only"):
        seqfuse.embedding(indices=np.array(1), weight=weight, max_norm=1)


def test_the_trace_gives_the_choice_the_refusals_and_the_time():
    code = "import numpy as np, seqfuse; seqfuse.layer_norm(x=np.ones((2, 3)))"
    trace = python(code, SEQFUSE_TRACE="1").stderr
    assert trace.startswith("seqfuse: layer_norm ran reference in ")
    assert " ms: x=float64[2, 3]" in trace and "refused: it computes in float32" in trace
    assert python(code).stderr == ""


def test_pytorch_and_seqfuse_share_one_openmp_runtime():
    runtimes = "{m.split()[-1] for m in open('/proc/self/maps') if 'omp.so' in m}"
    for imports in ("torch, seqfuse", "seqfuse, torch"):
        code = f"import {imports}; print(len({runtimes}))"
        assert python(code).stdout == "1\n"


def test_a_call_releases_the_gil():
    """Only then can another thread see an output whose start is written and whose end is not."""
    weights = seqfuse.split_flat_lstm_weights(normal(4 * 64 * (1 + 64 + 2)), 1, 64)
    x = normal(20000, 1, 1)

    def seen_half_written():
        y = np.full((20000, 1, 64), np.nan, np.float32)
        arguments = {"x": x, "y": y, "state_size": 64, "threads": 1, **weights}
        caller = threading.Thread(target=seqfuse.lstm, kwargs=arguments)
        caller.start()
        while caller.is_alive() and math.isnan(y[0, 0, 0]):
            pass
        seen = not math.isnan(y[0, 0, 0]) and math.isnan(y[-1, 0, 0])
        caller.join()
        return seen

    assert any(seen_half_written() for _ in range(100))


def test_a_failed_allocation_is_a_memory_error_and_writes_nothing():
    row, y = np.broadcast_to(np.float16(1), (1, 2**48)), np.full((1, 1), 7, np.float16)
    with pytest.raises(MemoryError, match="linear: out of memory"):
        seqfuse.linear(x=row, weight=row, y=y)
    assert y == 7


def test_slices_of_one_array_may_interleave_but_not_overlap():
    both = normal(4, 6)
    expected = seqfuse.layer_norm(x=both[:, :3]).y
    with pytest.raises(seqfuse.ArgumentError, match="y overlaps x"):
        seqfuse.layer_norm(x=both[:, :3], y=both[::-1, 2:5])
    seqfuse.layer_norm(x=both[:, :3], y=both[:, 3:])
    np.testing.assert_array_equal(both[:, 3:], expected)


def test_a_repeated_call_sees_every_change_in_its_options_and_layouts():
    x, epsilon = normal(6, 6), np.array(0.5)

    def check(x, **options):
        centred = x if options.get("rms") else x - x.mean(1, keepdims=True)
        spread = np.sqrt((centred**2).mean(1, keepdims=True) + options.get("epsilon", 1e-5))
        np.testing.assert_allclose(
            seqfuse.layer_norm(x=x, **options).y, centred / spread, atol=1e-5
        )

    for _ in range(2):
        for view in (x, x.T, x[::-1], x.astype(np.float64), normal(6, 6)):
            check(view)
        for options in ({"epsilon": 0.5}, {"epsilon": 2}, {"rms": True}, {"rms": False}):
            check(x, **options)
        check(x, epsilon=epsilon)
        epsilon += 1
    check(x, rms=1)
    with pytest.raises(seqfuse.ArgumentError, match="rms must be"):
        check(x, rms=1.0)


def test_a_packed_weight_gives_its_memory_back_and_leaves_its_neighbours_whole():
    def resident_megabytes():
        return (
            int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20
        )

    weight, x = normal(500, 523), normal(3, 523)
    packed = [seqfuse.pack_weight(weight) for _ in range(200)]
    before = resident_megabytes()
    packed = packed[::20]
    assert before - resident_megabytes() > 180
    for survivor in packed:
        assert np.array_equal(
            seqfuse.linear(x=x, weight=survivor).y, seqfuse.linear(x=x, weight=weight).y
        )


@pytest.mark.parametrize("takes_keywords", [True, False])
def test_a_dlpack_capsule_with_no_version_is_taken(takes_keywords):
    x = np.arange(12, dtype=np.float32).reshape(3, 4)

    class Producer:
        def __dlpack__(self, **keywords):
            if keywords and not takes_keywords:
                raise TypeError
            return x.T.__dlpack__()

    assert np.array_equal(seqfuse.linear(x=x.T, weight=Producer()).y, x.T @ x)
