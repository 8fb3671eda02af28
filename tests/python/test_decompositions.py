"""The decompositions against the kernels, and under everything that they stand in for.

Run as a script, this file is one rank of a ring.
"""

import math
import os
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from operator_problems import (
    PROBLEMS,
    Problem,
    covering,
    draw,
    uses,
)
from support import assert_close

import seqfuse.torch as sf
from seqfuse import _native
from seqfuse._arguments import slot_of
from seqfuse.torch.dispatch._operators import ALLOCATOR
from seqfuse.torch.dispatch.decompositions import DECOMPOSITIONS, decompose

OPERATORS = [name for name in DECOMPOSITIONS if name != "embedding_renorm"]
RECURRENT = ("lstm", "gru", "rnn")
TRACED = 2  # Of the covering problems. Each takes seconds.


@pytest.fixture(autouse=True)
def _one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def incoming(outputs):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(t.shape, generator=generator).bfloat16().to(t) for t in outputs]


def by_kernels(problem):
    """The outputs, the gradients, and the inputs as the call leaves them."""
    problem = problem.mapped(torch.clone)
    forward, backward = (_native.operators[problem.name + end] for end in ("", "_backward"))
    found = forward.call(problem.tensors, problem.options, problem.wanted, True, ALLOCATOR, 1, None)
    saved = tuple(slot.name for slot in forward.slots if slot.role == "saved")
    outputs = found[: len(problem.wanted)]
    known = problem.tensors | dict(zip(problem.wanted + saved, found, strict=True))
    differentiable = problem.with_gradients(outputs)
    for name, gradient in zip(differentiable, incoming(differentiable.values()), strict=True):
        known["grad." + name] = gradient
    slots = {slot.name for slot in backward.slots}
    known = {entry: t for entry, t in known.items() if slot_of(entry) in slots}
    asked = {"grad." + entry: torch.empty_like(t) for entry, t in problem.learned().items()}
    backward.call(known | asked, problem.options, (), False, ALLOCATOR, 1, None)
    return outputs, list(asked.values()), problem.tensors


def by_decomposition(problem, elementary=False, through=lambda function: function):
    problem = problem.mapped(lambda t: t.clone().requires_grad_(t.is_floating_point()))
    outputs = through(problem.decomposed)(elementary)
    differentiable = list(problem.with_gradients(outputs).values())
    floats = {entry: t for entry, t in problem.tensors.items() if t.requires_grad}
    found = torch.autograd.grad(
        differentiable, list(floats.values()), incoming(differentiable), materialize_grads=True
    )
    gradients = dict(zip(floats, found, strict=True))
    assert not any(gradients[entry].any() for entry in floats if problem.is_constant(entry))
    return outputs, [gradients[entry] for entry in problem.learned()], problem.tensors


def layout(tensors):
    return [(t.shape, t.dtype) for t in tensors]


def assert_agree(actual, expected):
    assert layout(actual[0]) == layout(expected[0])
    assert_close(actual[:2], expected[:2])
    inputs = [
        {n: t.double().nan_to_num(0, 0, 0) for n, t in side[2].items()}
        for side in (actual, expected)
    ]
    assert_close(*inputs)


every_operator = pytest.mark.parametrize("name", OPERATORS)
both_ways = pytest.mark.parametrize("elementary", [False, True])


@every_operator
@both_ways
def test_random_problems_equal_the_reference(name, elementary):
    for seed in range(PROBLEMS):
        problem = draw(name, seed)
        assert_agree(by_decomposition(problem, elementary), by_kernels(problem))


@every_operator
@both_ways
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_narrower_dtypes(name, elementary, dtype):
    for seed in range(20):
        problem = draw(name, seed, dtype)
        actual = by_decomposition(problem, elementary)
        exact = by_kernels(problem.mapped(lambda t: t.double() if t.is_floating_point() else t))
        assert layout(actual[0]) == layout(by_kernels(problem)[0])
        assert_close(actual[:2], exact[:2], dtype)


@every_operator
def test_no_slot_or_option_is_left_out(name):
    """The random problems use each one, so a decomposition that ignored it would differ."""
    native = _native.operators[name]
    names = {slot.name for slot in native.slots if not slot.name.startswith("saved_")}
    names |= {option.name for option in native.options} - {"nranks", "ring_id"}
    drawn = [draw(name, seed) for seed in range(PROBLEMS)]
    assert set().union(*map(uses, drawn)) == names


@every_operator
def test_an_unknown_option_is_an_error(name):
    with pytest.raises(TypeError, match="colour"):
        replace(problem := draw(name, 0), options=problem.options | {"colour": 1}).decomposed()


@pytest.mark.parametrize(
    ("name", "fused"),
    [
        ("attention", torch.nn.functional.scaled_dot_product_attention),
        ("layer_norm", torch.nn.functional.layer_norm),
        ("layer_norm", torch.nn.functional.rms_norm),
        ("lstm", torch.lstm),
        ("gru", torch.gru),
        ("rnn", torch.rnn_tanh),
    ],
)
def test_fused_functions_serve_unless_elementary(name, fused):
    called = []

    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            called.append(function)
            return function(*arguments, **keywords or {})

    def count(elementary):
        called.clear()
        for problem in [draw(name, seed) for seed in range(PROBLEMS)]:
            with Recorder():
                problem.decomposed(elementary)
        return called.count(fused)

    assert count(elementary=False) >= 5 and count(elementary=True) == 0


def test_renorm_writes_what_the_kernel_writes():
    for seed in range(30):
        problem = draw("embedding", seed).without("keep_table")
        options = problem.options | {"max_norm": 1.5}
        ours, theirs = problem.mapped(torch.clone).tensors, problem.tensors
        assert decompose("embedding_renorm", ours, options, ()) == []
        _native.operators["embedding_renorm"].call(theirs, options, (), False, ALLOCATOR, 1, None)
        assert_close(ours, theirs)


def test_a_sparse_gradient():
    problem = draw("embedding", 0).without("scale_grad_by_freq")
    sparse = by_decomposition(replace(problem, options=problem.options | {"sparse": True}))
    assert sparse[1][0].is_sparse
    assert_agree(sparse, by_kernels(problem))


def poisoned(problem):
    """With NaN in each row that the problem pads, or hides from every query."""
    tensors = problem.mapped(torch.clone).tensors

    def poison(entry, hidden):
        if entry in tensors and hidden is not None:
            rows = tensors[entry]
            rows = rows.movedim(0, -2) if problem.name in RECURRENT and rows.dim() == 3 else rows
            rows = rows[:, None] if problem.name in RECURRENT and rows.dim() == 2 else rows
            rows = rows.transpose(0, 1) if rows.dim() == 4 else rows
            rows[(None,) * (3 - rows.dim())].masked_fill_(hidden[..., None], math.nan)

    def past(lengths, count):
        return torch.arange(count) >= tensors[lengths][:, None] if lengths in tensors else None

    if problem.name in RECURRENT:
        poison("x", past("lengths", len(tensors["x"]) if tensors["x"].dim() == 3 else 1))
        return replace(problem, tensors=tensors)
    poison("query", past("query_lengths", tensors["query"].shape[-2]))
    for entry in {"key", "value"} & set(tensors):
        poison(entry, past("key_lengths", tensors[entry].shape[-2]))
        if "key_cache" not in tensors:
            poison(entry, tensors.get("hide_keys"))
    if "key_cache" in tensors:
        for entry in ("key_cache", "value_cache"):
            poison(entry, past("cache_lengths", tensors[entry].shape[2]))
    return replace(problem, tensors=tensors)


@pytest.mark.parametrize("name", ["attention", "multi_head_attention", *RECURRENT])
@both_ways
def test_nan_in_padding_reaches_nothing(name, elementary):
    tried = 0
    for seed in range(PROBLEMS):
        problem = draw(name, seed)
        problem = replace(problem, wanted=tuple(n for n in problem.wanted if "next_" not in n))
        spoiled = poisoned(problem)
        if any(t.isnan().any() for t in spoiled.tensors.values()):
            tried += 1
            assert_close(*(by_decomposition(p, elementary)[:2] for p in (spoiled, problem)))
    assert tried >= 10


@both_ways
def test_nan_in_keys_past_the_last_causal_query_reaches_nothing(elementary):
    query, key, value = (torch.randn(1, 2, count, 4).double() for count in (3, 5, 5))
    key[:, :, 3:] = value[:, :, 3:] = math.nan
    tensors = {"query": query, "key": key, "value": value}
    problem = Problem("attention", tensors, {"causal": True}, ("y",))
    assert_agree(by_decomposition(problem, elementary), by_kernels(problem))


def small_lstm(steps=3, batch=2, **tensors):
    shapes = {"x": (steps, batch, 3), "weight_ih[0]": (16, 3), "weight_hh[0]": (16, 4)}
    tensors |= {entry: torch.randn(shape).double() for entry, shape in shapes.items()}
    return Problem("lstm", tensors, {"state_size": 4}, ("y", "hy", "cy"))


def test_a_clipped_nan_reaches_no_gradient():
    problem = small_lstm(cx=torch.tensor([[[math.nan, math.inf, -math.inf, 0.1]] * 2]).double())
    problem.options |= {"lstm_state_clip_min": -0.5, "lstm_state_clip_max": 0.5}
    problem.options["lstm_state_clip_nan"] = True
    assert_agree(by_decomposition(problem), by_kernels(problem))


def small_attention(queries=3, keys=3, **tensors):
    for entry, count in (("query", queries), ("key", keys), ("value", keys)):
        tensors[entry] = torch.randn(1, 2, count, 4).double()
    return Problem("attention", tensors, {}, ("y",))


@both_ways
def test_empty_problems(elementary):
    norm = Problem("layer_norm", {"x": torch.ones(2, 0).double()}, {}, ("y", "mean", "variance"))
    for problem in (
        small_lstm(steps=0),
        small_lstm(batch=0),
        small_attention(queries=0),
        small_attention(keys=0),
        small_attention(keys=0, key_lengths=torch.tensor([0])),
        norm,
    ):
        actual, expected = problem.decomposed(elementary), by_kernels(problem)[0]
        assert layout(actual) == layout(expected)
        assert_close(actual, expected)


def cached(lengths, keys):
    tensors = {"query": torch.randn(2, 2, 4), "key": torch.randn(2, keys, 4)}
    tensors |= {"qkv_weight": torch.randn(12, 4), "output_weight": torch.randn(4, 4)}
    tensors |= {entry: torch.randn(2, 1, 5, 4) for entry in ("key_cache", "value_cache")}
    tensors = {entry: t.double() for entry, t in tensors.items()}
    tensors["cache_lengths"] = torch.tensor(lengths)
    wanted = ("y", "next_key_cache", "next_value_cache", "next_cache_lengths")
    return Problem("multi_head_attention", tensors, {"d_model": 4, "n_heads": 1}, wanted)


@both_ways
def test_cross_attention_with_no_new_keys(elementary):
    problem = cached([5, 2], keys=0)
    assert_agree(by_decomposition(problem, elementary), by_kernels(problem))


@pytest.mark.parametrize(
    ("problem", "message"),
    [
        (small_attention(key_lengths=torch.tensor([4])), "key_lengths"),
        (small_attention(query_lengths=torch.tensor([-1])), "query_lengths"),
        *[
            (small_attention(query_offsets=t, key_offsets=t.clone()), "query_offsets")
            for t in map(torch.tensor, ([1, 3], [0, 2], [0, 4], [0, 2, 1, 3]))
        ],
        (
            small_attention(
                relative_keys=torch.ones(2, 3, 4).double(), relative_buckets=torch.tensor([0, 1, 3])
            ),
            "relative_buckets",
        ),
        (small_lstm(lengths=torch.tensor([1, 4])), "lengths"),
        (small_lstm(1, 4, packed_lengths=torch.tensor([1, 2])), "packed_lengths"),
        (small_lstm(1, 4, packed_lengths=torch.tensor([5, -1])), "packed_lengths"),
        (small_lstm(resets=torch.full((3, 2), 0.5)), "resets"),
        (cached([4, 0], keys=2), "cache_lengths"),
        (cached([0, -1], keys=2), "cache_lengths"),
    ],
)
def test_a_value_out_of_range_is_an_error(problem, message):
    with pytest.raises(IndexError, match=message):
        by_kernels(problem)
    with pytest.raises(IndexError, match=message):
        problem.decomposed()


@pytest.mark.parametrize("rate", [1e-6, 0.1, 0.3, 0.99999, 1 - 1e-9])
def test_rates_are_rounded_like_the_kernels(rate):
    tensors = {"x": torch.ones(512, 1).double(), "weight": torch.ones(512, 1).double()}
    options = {"dropout": rate, "training": True}
    problem = Problem("linear", tensors | {"seed": torch.tensor(5)}, options, ("y",))
    assert_agree(by_decomposition(problem), by_kernels(problem))


@both_ways
def test_dropout_without_a_seed_keeps_the_mean(elementary):
    ones, zeros = torch.ones(1, 1, 4096, 1), torch.zeros(1, 1, 1, 1)
    tensors = {"query": ones, "key": zeros, "value": zeros + 1}
    options = {"dropout": 0.25, "training": True}
    (y,) = decompose("attention", tensors, options, ("y",), elementary=elementary)
    assert y.unique().tolist() == pytest.approx([0, 4 / 3])
    assert abs(y.mean() - 1) < 0.04  # Four standard deviations.


def with_true_gradients(name):
    """As in PyTorch, these two options change the gradient and not the function."""
    return [problem.without("padding_idx", "scale_grad_by_freq") for problem in covering(name)]


@every_operator
def test_second_and_forward_derivatives(name):
    for problem in with_true_gradients(name):
        function, learned = problem.as_function(), list(problem.learned().values())
        directions = [torch.randn_like(t) for t in learned]

        def moved(steps, function=function, learned=learned, directions=directions):
            return function(
                *(t + s * d for t, s, d in zip(learned, steps, directions, strict=True))
            )

        steps = torch.zeros(len(learned), dtype=torch.float64, requires_grad=True)
        assert torch.autograd.gradcheck(moved, steps, check_forward_ad=True, fast_mode=True)
        assert torch.autograd.gradgradcheck(moved, steps, check_fwd_over_rev=True, fast_mode=True)


@every_operator
@pytest.mark.filterwarnings("error:There is a performance drop")
def test_torch_func(name):
    for problem in with_true_gradients(name):
        entry, x = next(iter(problem.learned().items()))
        direction = torch.randn_like(x)

        def loss(tensors, problem=problem):
            outputs = problem.with_gradients(problem.decomposed(True, **tensors))
            return sum(t.sin().sum() for t in outputs.values())

        def along(step, entry=entry, x=x, direction=direction, loss=loss):
            return loss({entry: x + step * direction})

        # Every tensor is batched: the seed, the lengths and the masks too.
        other = {n: ~t if n == "seed" else t for n, t in problem.tensors.items()}
        other[entry] = direction
        stacked = {n: torch.stack([t, other[n]]) for n, t in problem.tensors.items()}
        gradient = torch.func.grad(lambda x, rest, entry=entry, loss=loss: loss(rest | {entry: x}))
        expected = [gradient(tensors[entry], tensors) for tensors in (problem.tensors, other)]
        assert_close(torch.func.vmap(gradient)(stacked[entry], stacked), torch.stack(expected))

        step = torch.zeros((), dtype=torch.float64)
        assert_close(torch.func.jvp(along, (step,), (step + 1,))[1], torch.func.jacrev(along)(step))
        assert_close(
            torch.func.hessian(along)(step), torch.autograd.functional.hessian(along, step)
        )


@pytest.mark.parametrize(
    "name", [name for name in OPERATORS if any(s.is_seed for s in _native.operators[name].slots)]
)
def test_vmap_over_seeds_alone(name):
    problems = [problem for problem in covering(name) if "seed" in problem.tensors]
    assert problems
    for problem in problems:
        seeds = torch.stack([torch.tensor(3), problem.tensors["seed"]])
        batched = torch.func.vmap(lambda seed, p=problem: p.decomposed(True, seed=seed))(seeds)
        assert_close([t[1] for t in batched], by_kernels(problem)[0])


@every_operator
@both_ways
def test_meta(name, elementary):
    for problem in covering(name, torch.bfloat16):
        outputs = problem.mapped(lambda t: t.to("meta")).decomposed(elementary)
        assert layout(outputs) == layout(by_kernels(problem)[0])


@every_operator
def test_autocast_changes_nothing(name):
    for problem in covering(name, torch.float32):
        with torch.autocast("cpu"):
            outputs = problem.decomposed()
        assert layout(outputs) == layout(expected := problem.decomposed())
        assert all(map(torch.equal, outputs, expected))


def compiled(function, backend="aot_eager"):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend)


@every_operator
def test_compiles_whole(name):
    for problem in covering(name)[:TRACED]:
        assert_agree(by_decomposition(problem, through=compiled), by_kernels(problem))


def test_inductor_keeps_the_masks_and_the_checks():
    problem = small_attention(keys=70, key_lengths=torch.tensor([66]), seed=torch.tensor(-7))
    problem.options |= {"dropout": 0.25, "training": True}
    function = compiled(problem.decomposed, "inductor")
    assert_close(function(), by_kernels(problem)[0])
    problem.tensors["key_lengths"] += 5
    with pytest.raises(RuntimeError, match="out of bounds"):
        function()


class Exportable(torch.nn.Module):
    def __init__(self, problem):
        super().__init__()
        self.problem = problem

    def forward(self, values):
        return self.problem.decomposed(**dict(zip(self.problem.tensors, values, strict=True)))


def in_onnx_runtime(problem, **dynamic_axes):
    """Exports the problem. Returns the graph's operators, and a function to run others like it."""
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    dynamic = [
        dict.fromkeys(dynamic_axes.get(entry, ()), torch.export.Dim.DYNAMIC)
        for entry in problem.tensors
    ]
    model = torch.onnx.export(
        Exportable(problem).eval(),
        (list(problem.tensors.values()),),
        input_names=list(problem.tensors),
        dynamic_shapes=(dynamic,),
        verbose=False,
    ).model_proto
    session = onnxruntime.InferenceSession(model.SerializeToString())

    def run(other):
        inputs = {given.name: other.tensors[given.name].numpy() for given in session.get_inputs()}
        return [torch.from_numpy(output) for output in session.run(None, inputs)]

    return {node.op_type for node in model.graph.node}, run


@every_operator
def test_onnx(name):
    for problem in covering(name, torch.float32)[:TRACED]:
        problem = problem.without("seed", "training")
        _, run = in_onnx_runtime(problem)
        assert_close(run(problem), by_kernels(problem)[0])


def sized_lstm(batch, steps, _):
    problem = small_lstm(steps, batch).mapped(torch.Tensor.float)
    return problem, {"x": (0, 1)}, "LSTM"


def sized_gru(batch, steps, _):
    shapes = {"x": (steps, batch, 3), "weight_ih[0]": (12, 3), "weight_hh[0]": (12, 4)}
    tensors = {entry: torch.randn(shape) for entry, shape in shapes.items()}
    return Problem("gru", tensors, {"state_size": 4}, ("y", "hy")), {"x": (0, 1)}, "GRU"


def sized_causal_attention(batch, queries, keys):
    counts = {"query": queries, "key": keys, "value": keys}
    tensors = {entry: torch.randn(batch, 2, count, 4) for entry, count in counts.items()}
    problem = Problem("attention", tensors, {"causal": True}, ("y",))
    return problem, dict.fromkeys(tensors, (0, 2)), "Softmax"


def sized_decoding(batch, tokens, spare):
    tensors = {"query": torch.randn(batch, tokens, 8), "qkv_weight": torch.randn(16, 8) / 3}
    tensors["output_weight"] = torch.randn(8, 8) / 3
    tensors["query_lengths"] = torch.randint(tokens + 1, (batch,))
    tensors["cache_lengths"] = torch.randint(spare + 1, (batch,))
    axes = {"query": (0, 1), "query_lengths": (0,), "cache_lengths": (0,)}
    for entry in ("key_cache", "value_cache"):
        tensors[entry], axes[entry] = torch.randn(batch, 1, tokens + spare, 4), (0, 2)
    options = {"d_model": 8, "n_heads": 2, "n_key_heads": 1, "causal": True, "norm": "layer"}
    wanted = ("y", "mean_weights", "next_key_cache", "next_value_cache", "next_cache_lengths")
    return Problem("multi_head_attention", tensors, options, wanted), axes, "LayerNormalization"


def sized_encoder(batch, tokens, _):
    problem = covering("encoder", torch.float32)[0].without("seed", "training", "token_offsets")
    ids = [entry for entry in problem.tensors if slot_of(entry) == "ids"]
    problem.tensors |= {entry: torch.randint(4, (batch, tokens)) for entry in ids}
    problem.tensors["hide_keys"] = torch.rand(batch, tokens) < 0.5
    return problem, dict.fromkeys([*ids, "hide_keys"], (0, 1)), "Softmax"


@pytest.mark.parametrize(
    "sized", [sized_lstm, sized_gru, sized_causal_attention, sized_decoding, sized_encoder]
)
def test_onnx_with_dynamic_sizes(sized):
    example, axes, operator = sized(2, 5, 3)
    operators, run = in_onnx_runtime(example, **axes)
    assert operator in operators
    for sizes in ((3, 7, 9), (1, 1, 1), (4, 2, 2)):
        problem = sized(*sizes)[0]
        assert_close(run(problem), by_kernels(problem)[0])


def test_onnx_runtime_refuses_a_length_out_of_range():
    problem = small_attention(key_lengths=torch.tensor([2]))
    problem = problem.mapped(lambda t: t.float() if t.is_floating_point() else t)
    _, run = in_onnx_runtime(problem)
    problem.tensors["key_lengths"] += 2
    with pytest.raises(Exception, match="out of data bounds"):
        run(problem)


def test_over_gloo():
    from harness.launcher import torchrun  # Not on the path when this file runs as a script.

    assert torchrun(2, __file__).count("done") == 2


# The axis that is split, and of a mask or a cache, only if it has that axis.
SPLITS = {
    "embedding": {"weight": 0},
    "linear": {"x": -1, "weight": 1},
    "feed_forward": {"weight1": 0, "bias1": 0, "gate_weight": 0, "gate_bias": 0, "weight2": 1},
    "multi_head_attention": {
        **{part + end: 0 for part in ("query", "key", "value") for end in ("_weight", "_bias")},
        **dict.fromkeys(["hide_pairs", "keep_pairs", "score_bias", "key_cache", "value_cache"], 1),
        **dict.fromkeys(["output_weight", "relative_keys", "relative_queries"], 1),
        "position_bias": 0,
    },
}


def splittable(name, seed):
    """The kernels refuse to split adapters, and the norms of heads."""
    problem = draw(name, seed)
    adapters = [entry for entry in problem.tensors if "lora" in entry]
    return problem.without("query_norm_scale", "key_norm_scale", *adapters)


def is_stacked(problem):
    return "qkv_weight" in problem.tensors or "qkv_bias" in problem.tensors


def shard_of(problem, rank):
    tensors = dict(problem.tensors)
    for entry, axis in SPLITS[problem.name].items():
        if entry in tensors and tensors[entry].shape[axis] > 1:
            stacks = 2 if problem.options.get("stacked_gate") and entry.endswith("1") else 1
            parts = tensors[entry].chunk(stacks, axis)
            tensors[entry] = torch.cat([part.chunk(2, axis)[rank] for part in parts], axis)
    return replace(problem, tensors=tensors, options=problem.options | {"nranks": 2, "ring_id": 0})


def check_shards_equal_the_kernels(name, rank):
    for seed in range(30):
        # The kernels refuse the gradient of a bias that the ranks share.
        whole = splittable(name, seed).without("score_bias")
        if is_stacked(whole):
            continue
        shard = shard_of(whole, rank)
        shard.wanted = tuple(output for output in shard.wanted if output != "mean_weights")
        if "seed" in shard.tensors:
            shard.tensors["seed"] = shard.tensors["seed"] ^ rank  # Rank 0's counts.
        assert_agree(by_decomposition(shard, elementary=seed % 2), by_kernels(shard))


def check_derivatives_equal_one_ranks(name, rank):
    def derivatives(problem):
        entry, x = next(iter(problem.learned().items()))

        def loss(x):
            return problem.decomposed(True, **{entry: x})[0].sin().sum()

        return torch.func.jacrev(torch.func.grad(loss))(x), torch.func.hessian(loss)(x)

    for seed in range(5):
        whole = splittable(name, seed)
        if not is_stacked(whole):
            assert_close(derivatives(shard_of(whole, rank)), derivatives(whole))


def check_a_shared_bias_has_one_ranks_gradient(rank):
    torch.manual_seed(0)
    tensors = {part + "_weight": torch.randn(4, 4) for part in ("query", "key", "value", "output")}
    tensors |= {"query": torch.randn(2, 3, 4), "score_bias": torch.randn(1, 1, 3, 3)}
    whole = Problem("multi_head_attention", tensors, {"d_model": 4, "n_heads": 4}, ("y",))
    gradients = [by_decomposition(p)[1][-1] for p in (shard_of(whole, rank), whole)]
    assert gradients[1].any()
    assert_close(*gradients)


def check_ranks_drop_alike_without_a_seed(rank):
    shard = shard_of(splittable("feed_forward", 0).without("seed"), rank)
    shard.options |= {"training": True, "dropout_rate": 0.5}
    torch.manual_seed(rank)
    outputs = [None, None]
    dist.all_gather_object(outputs, [shard.decomposed()[0] for _ in range(4)])
    assert all(map(torch.equal, *outputs)) and not torch.equal(*outputs[0][:2])


if __name__ == "__main__":
    dist.init_process_group("gloo")
    sf.register_ring(0)
    for operator in SPLITS:
        check_shards_equal_the_kernels(operator, dist.get_rank())
    for operator in ("feed_forward", "multi_head_attention"):
        check_derivatives_equal_one_ranks(operator, dist.get_rank())
    check_a_shared_bias_has_one_ranks_gradient(dist.get_rank())
    check_ranks_drop_alike_without_a_seed(dist.get_rank())
    shard = shard_of(splittable("feed_forward", 0), dist.get_rank())
    assert_agree(by_decomposition(shard, through=compiled), by_kernels(shard))
    dist.barrier()
    print("done", flush=True)
    os._exit(0)
