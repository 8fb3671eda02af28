"""The stack's binding, and the programs on its page. tests/cpp has the stack's own tests."""

import gc
import re
import signal
import subprocess
import weakref

import numpy as np
import pytest
import torch
from repository import ROOT

import seqfuse
from seqfuse._native import ArgumentError, Stack, StackCache

WIDTH = 32
HEADS = {"d_model": WIDTH, "n_heads": 4, "add_residual": True, "norm": "rms"}
RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32) / 4


def attention():
    return {"qkv_weight": normal(3 * WIDTH, WIDTH), "output_weight": normal(WIDTH, WIDTH)}


def run(stack, x, cache=None, **tensors):
    y = x * 0
    stack.run({"x": x, "y": y, **tensors}, cache)
    return y


@pytest.fixture
def decoder():
    return Stack(
        [
            ("multi_head_attention", attention(), HEADS | {"causal": True}),
            ("multi_head_attention", attention() | {"key": "memory"}, HEADS),
            ("layer_norm", {"scale": normal(WIDTH), "shift": None}, {}),
        ]
    )


@pytest.mark.parametrize("precision", ["exact", "bfloat16", "int8"])
def test_a_stack_has_the_bits_of_its_operators(precision):
    first = {name: seqfuse.PackedWeight(array, precision) for name, array in attention().items()}
    second = {"weight1": normal(48, WIDTH), "weight2": normal(WIDTH, 48)}
    stack = Stack(
        [
            ("multi_head_attention", first | {"hide_keys": "padding"}, HEADS),
            ("feed_forward", second, {"activation": "gelu"}),
        ]
    )
    x, padding = normal(2, 5, WIDTH), normal(2, 5) > 0.2
    hidden = seqfuse.multi_head_attention(query=x, hide_keys=padding, **first, **HEADS).y
    expected = seqfuse.feed_forward(x=hidden, **second, activation="gelu").y
    np.testing.assert_array_equal(run(stack, x, padding=padding), expected)

    y = torch.empty(2, WIDTH)
    stack.run({"x": torch.from_numpy(x), "padding": padding, "rows": torch.tensor([0, 5]), "y": y})
    np.testing.assert_array_equal(y, expected[:, 0])


@pytest.mark.parametrize("precision", ["exact", "bfloat16", "int8"])
@pytest.mark.parametrize("normalize_before", [False, True])
def test_key_rows_hide_the_other_keys(precision, normalize_before):
    shapes = {"qkv_weight": (192, 64), "output_weight": (64, 64)}
    weights = {n: seqfuse.PackedWeight(normal(*shape), precision) for n, shape in shapes.items()}
    options = HEADS | {"d_model": 64, "normalize_before": normalize_before}
    stack = Stack([("multi_head_attention", weights | {"hide_keys": "padding"}, options)] * 2)
    x, padding = normal(3, 30, 64), np.arange(30) >= np.array([[30], [0], [11]])
    seen, expected = np.flatnonzero(~padding), run(stack, x, padding=padding)
    np.testing.assert_array_equal(run(stack, x, key_rows=seen), expected)
    y = np.empty((2, 64), np.float32)
    stack.run({"x": x, "key_rows": seen, "rows": np.array([89, 2]), "y": y})
    np.testing.assert_array_equal(y, expected.reshape(90, 64)[[89, 2]])
    with pytest.raises(IndexError, match="key_rows must rise"):
        run(stack, x, key_rows=np.array([4, 4]))
    with pytest.raises(ArgumentError, match="key_rows excludes hide_keys"):
        run(stack, x, key_rows=seen, padding=padding)


@pytest.mark.parametrize("precision", ["exact", "bfloat16", "int8"])
@pytest.mark.parametrize(
    ("shape", "samples"),
    [
        ((3, 30), {}),
        ((3, 30), {"token_lengths": np.array([30, 12, 25])}),
        ((90,), {}),
        ((90,), {"token_offsets": np.array([0, 0, 30, 30, 41, 65, 90], np.int32)}),
    ],
)
def test_the_last_attention_has_the_same_bits_for_a_few_queries(precision, shape, samples):
    shapes = {"qkv_weight": (192, 64), "output_weight": (64, 64)}
    weights = {n: seqfuse.PackedWeight(normal(*shape), precision) for n, shape in shapes.items()}
    block = ("multi_head_attention", weights | {"qkv_bias": normal(192)}, HEADS | {"d_model": 64})
    x, rows, y = normal(*shape, 64), np.array([70, 0, 41, 41, 3]), np.empty((5, 64), np.float32)
    for stack in (Stack([block]), Stack([block, block, ("layer_norm", {}, {})])):
        stack.run({"x": x, "rows": rows, "y": y, **samples})
        np.testing.assert_array_equal(y, run(stack, x, **samples).reshape(90, 64)[rows])


def test_beams_decode_as_the_whole_sequence_does(decoder):
    x, memory = normal(2, 6, WIDTH), normal(1, 4, WIDTH)
    x[1, :3] = x[0, :3]
    whole = run(decoder, x, memory=memory)
    cache = StackCache(decoder, samples=1, capacity=4)
    run(decoder, x[:1, :4], cache, memory=memory)
    cache.crop([3])
    cache = cache.fork(2)
    cache.reserve(6)
    np.testing.assert_array_equal(run(decoder, x[:, 3:5], cache), whole[:, 3:5])
    cache.reorder([1, 0])
    np.testing.assert_array_equal(run(decoder, x[::-1, 5:], cache), whole[::-1, 5:])
    assert (cache.lengths, cache.capacity, cache.dtype) == ([6, 6], 6, "float32")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float64"])
def test_views_of_a_cache_outlive_it_and_fill_another(dtype):
    def tensor(array):
        return torch.from_numpy(array).to(getattr(torch, dtype))

    weights = {name: tensor(array) for name, array in attention().items()}
    stack = Stack([("layer_norm", {}, {}), ("multi_head_attention", weights, HEADS)])
    x, cache, other = tensor(normal(2, 4, WIDTH)), *(StackCache(stack, 2, 9, dtype) for _ in "ab")
    run(stack, x[:, :3], cache)
    expected = run(stack, x[:, 3:], cache)
    keys, values = cache.read(1, "torch")
    assert cache.read(0, "torch") is None and keys.shape == (2, 4, 9, 8)
    if dtype != "bfloat16":
        np.testing.assert_array_equal(cache.read(1, "numpy")[1][:, :, :4], values[:, :, :4])
    del cache
    other.append([None, keys[:, :, :3]], [None, values[:, :, :3]])
    assert torch.equal(run(stack, x[:, 3:], other), expected)


def test_a_stack_holds_its_weights_and_nothing_of_a_step():
    weight, x = normal(WIDTH, WIDTH), normal(3, WIDTH)
    stack = Stack([("linear", {"weight": weight}, {})])
    run(stack, x)
    weight, x = weakref.ref(weight), weakref.ref(x)
    gc.collect()
    assert weight() is not None and x() is None
    del stack
    assert weight() is None


def test_a_signal_handler_cannot_reach_the_cache_and_ends_the_step():
    stack = Stack([("multi_head_attention", attention(), HEADS)] * 400)
    x, cache = normal(1, 4096, WIDTH), StackCache(stack, 1, 4096)

    def handler(*_):
        with pytest.raises(ArgumentError, match="a step is using it"):
            cache.reserve(5000)
        raise KeyboardInterrupt

    before = signal.signal(signal.SIGPROF, handler)
    try:
        signal.setitimer(signal.ITIMER_PROF, 0.1)
        with pytest.raises(KeyboardInterrupt):
            run(stack, x, cache)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)
    assert cache.lengths == [0]


@pytest.mark.parametrize(
    ("block", "message"),
    [
        (("softmax", {}, {}), "stack: block 0: there is no operator named softmax"),
        (("linear", {"wieght": normal(2, 2)}, {}), "no tensor or option named wieght"),
        (("linear", {"weight": [1.0]}, {}), "weight: it must be a dense array"),
        (("linear", {}, {"activation": "cubic"}), "activation must be one of"),
        (("lstm", {"weight_ih[0]": normal(2, 2)}, {}), "lstm cannot be one"),
    ],
)
def test_a_bad_block_is_refused(block, message):
    with pytest.raises(ArgumentError, match=message):
        Stack([block])


def test_a_bad_step_is_refused(decoder):
    x, cache = normal(1, 3, WIDTH), StackCache(decoder, 1, 2)
    with pytest.raises(ArgumentError, match="stack: y is required"):
        decoder.run({"x": x})
    with pytest.raises(ArgumentError, match="no block takes a tensor named mask"):
        run(decoder, x, memory=x, mask=x)
    with pytest.raises(IndexError, match="do not fit its capacity of 2"):
        run(decoder, x, cache, memory=x)
    with pytest.raises(ArgumentError, match="dtype must be 'float32'"):
        StackCache(decoder, 1, 2, "int8")
    assert cache.lengths == [0]


@pytest.mark.parametrize(
    ("fence", "compiler"),
    [("cpp", ["c++", "-std=c++20", "-xc++"]), ("c", ["cc", "-std=c99", "-pedantic-errors", "-xc"])],
)
def test_a_program_of_the_manual_runs(fence, compiler, tmp_path):
    page, build = (ROOT / "docs/operators/stack.md").read_text(), ROOT / "build"
    (source,) = re.findall(rf"```{fence}\n(.*?)```", page, re.DOTALL)
    command = [*compiler, "-", f"-I{ROOT / 'include'}", "-o", tmp_path / "program"]
    command += [f"-L{build}", "-lseqfuse", f"-Wl,-rpath,{build}"]
    subprocess.run(command, input=source, text=True, check=True)
    got, expected = subprocess.check_output([tmp_path / "program"], text=True).split(" is ")
    assert float(got) == float(expected) != 0
