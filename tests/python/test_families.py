"""Each family of quirks.json against its stock self, on tiny random models."""

import copy
import pickle
import re
import sys
import types
from collections import Counter
from unittest import mock

import pytest
import torch
import transformers
from support import assert_close, attended_tokens, model_calls, our_calls, stack_calls
from tiny_families import (
    GENERATORS,
    HOLES,
    LAYERS,
    LEFT,
    MODELS,
    ONE_OPERATOR,
    RIGHT,
    TEXT_ENCODERS,
    TEXTS,
    inputs_for,
    tiny,
)
from tiny_tokenizers import write_word_pieces
from transformers import AutoModel, AutoTokenizer, DynamicCache

import seqfuse.torch as sf
from seqfuse import load_encoder
from seqfuse.torch.convert.hugging_face._families import FAMILIES
from seqfuse.torch.dispatch._operators import Operator
from seqfuse.torch.dispatch._stack import Stack

every_model = pytest.mark.parametrize("name", MODELS)
both_implementations = pytest.mark.parametrize("implementation", ["sdpa", "eager"])


def tensors_of(outputs):
    return {name: list(v) if name == "cache" else v for name, v in outputs.items()}


def run(model, mask=RIGHT, **keywords):
    outputs = model(**inputs_for(model, mask), **keywords)
    trained = [p for p in model.parameters() if p.requires_grad]
    return tensors_of(outputs), torch.autograd.grad(
        outputs[0].sin().sum(), trained, materialize_grads=True
    )


def blocks_in(calls):
    counts = Counter(calls)
    return counts["multi_head_attention"], counts["feed_forward"]


def blocks_of(model, mask=RIGHT):
    if model.config.model_type == "deberta-v2" and not mask.all():
        return 2 * LAYERS, LAYERS  # With gradients, its padding attends by itself.
    if model.config.is_encoder_decoder:
        return 3 * LAYERS, 2 * LAYERS
    return LAYERS + hasattr(model, "head"), LAYERS  # SigLIP pools by attention.


def test_every_family_has_a_model_here():
    found = {name.split()[0].replace("-", "_").removesuffix("_vision_model") for name in MODELS}
    found = {name.removesuffix("_text") for name in found}
    assert found >= set(FAMILIES)


@every_model
@both_implementations
def test_outputs_and_gradients_are_stocks(name, implementation):
    stock = tiny(name, implementation)
    ours = sf.accelerate(copy.deepcopy(stock))
    for mask in (RIGHT, LEFT, torch.ones_like(RIGHT), RIGHT & torch.tensor([[1], [0], [1]]).bool()):
        with our_calls() as calls:
            actual = run(ours, mask)
        # For a query that sees no key, T5 gets a gradient from sdpa that is not the true one.
        compared = 1 if "t5" in name and implementation == "sdpa" and not mask[1].any() else 2
        assert_close(actual[:compared], run(stock, mask)[:compared])
        assert blocks_in(calls) == blocks_of(stock, mask)
    everything = {"output_hidden_states": True, "output_attentions": implementation == "eager"}
    assert_close(run(ours, **everything), run(stock, **everything))
    with torch.no_grad():
        assert_close(*(tensors_of(m(**inputs_for(m))) for m in (sf.freeze(ours), stock)))


@every_model
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("mask", [LEFT, torch.ones_like(LEFT)], ids=["padded", "full"])
def test_with_gradients_off_the_layers_are_one_stack_with_their_own_bits(
    name, implementation, mask
):
    stock = tiny(name, implementation)
    ours, inputs = sf.accelerate(copy.deepcopy(stock)), inputs_for(stock, mask)
    with torch.no_grad(), stack_calls() as stacks:
        actual = tensors_of(ours(**inputs))
        assert len(stacks) == 1 + stock.config.is_encoder_decoder
        assert_close(actual, tensors_of(stock(**inputs)))
        for path, layer in ours.named_modules():
            if re.fullmatch(r"\D*\.0", path):  # With a hook on one, each is called by itself.
                layer.register_forward_hook(lambda *_: None)
        one_by_one = tensors_of(ours(**inputs))
        assert len(stacks) == 1 + stock.config.is_encoder_decoder
    if name != "mpnet":  # By themselves its layers add the bias to the mask first.
        assert torch.equal(actual["last_hidden_state"], one_by_one["last_hidden_state"])


@pytest.mark.parametrize("name", GENERATORS)
def test_each_step_of_greedy_generation_is_one_stack(name):
    model = sf.freeze(tiny(name, head=GENERATORS[name]))
    with stack_calls() as stacks:
        generate(model, LEFT)
    assert len(stacks) == 5 + model.config.is_encoder_decoder


@torch.no_grad()
def test_the_room_in_a_cache_holds_nothing_of_the_heap():
    model = sf.freeze(tiny("llama"))
    for _ in range(3):
        steps(model, cache := DynamicCache(), [3] * 40)
    steps(model, cache := DynamicCache(), [3, 4, 5])
    keys = cache.layers[0].keys
    assert keys.new_empty(0).set_(keys.untyped_storage()).count_nonzero() == keys.numel()


@pytest.mark.parametrize("activation", ["gelu_fast", "gelu_accurate"])
def test_each_gelu_that_the_loader_knows_is_fused(activation):
    stock = tiny("bert", hidden_act=activation)
    ours = sf.accelerate(copy.deepcopy(stock))
    with our_calls() as calls:
        assert_close(run(ours), run(stock))
    assert blocks_in(calls) == blocks_of(stock)


@torch.no_grad()
def test_a_loop_that_leaves_out_a_layer_runs_as_it_is_written():
    stock = tiny("llama")
    stock.config.num_hidden_layers -= 1
    ours, ids = sf.freeze(copy.deepcopy(stock)), torch.tensor([[3, 4, 5]])
    assert_close(tensors_of(ours(ids)), tensors_of(stock(ids)))


def rates_of(config):
    return [
        n for n, v in vars(config).items() if re.search("dropout|pdrop", n) and type(v) is float
    ]


@every_model
def test_each_dropout_is_where_stock_has_it(name):
    """A rate of 1 has the same mask in both."""
    rates = rates_of(tiny(name).config)
    for chosen in rates:
        settings = {rate: float(rate == chosen) for rate in rates}
        stock = tiny(
            name, "eager", **settings | ({"drop_path_rate": 0.0} if "dinov2" in name else {})
        ).train()
        # The embeddings' dropout would leave the layers nothing to get wrong.
        for path, module in stock.named_modules():
            module.training = not path.endswith(
                ("embeddings.dropout", "encoder", "decoder", "coder.dropout")
            )
        ours = sf.accelerate(copy.deepcopy(stock))
        with our_calls() as calls:
            assert_close(run(ours), run(stock))
        assert blocks_in(calls) == blocks_of(stock)


def test_a_layer_that_drops_paths_is_fused_only_for_inference():
    model = sf.accelerate(tiny("dinov2 gated").train())
    assert "it drops paths" in str(sf.report(model))
    assert "it drops paths" not in str(sf.report(model.eval()))


@pytest.mark.parametrize("name", ["vit", "llama", "t5", "bart", "deberta-v2"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_keeps_the_gradients(name, reentrant):
    plain = sf.accelerate(tiny(name)).train()
    checkpointed = copy.deepcopy(plain)
    checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    counts = []
    sf.accelerate(checkpointed)  # Its trial is not to be counted.
    for model in (plain, checkpointed):
        torch.manual_seed(1)
        with our_calls() as calls:
            model(**inputs_for(model), use_cache=False)[0].sin().sum().backward()
        counts.append(blocks_in(calls)[1])
    assert counts[1] == 2 * counts[0]
    assert_close(*([p.grad for p in model.parameters()] for model in (plain, checkpointed)))


@pytest.mark.parametrize("name", ["modernbert", "mpnet", "dinov2", "qwen3", "gpt2", "t5"])
def test_compiling_and_autocast(name):
    stock = tiny(name)
    ours = sf.accelerate(copy.deepcopy(stock))
    uncached = {"use_cache": False} if name in GENERATORS else {}
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    with our_calls() as calls:
        assert_close(run(compiled, **uncached), run(stock, **uncached))
    assert blocks_in(calls) == blocks_of(stock)
    with torch.no_grad(), torch.autocast("cpu"):
        actual, expected = (m(**inputs_for(m), **uncached)[0] for m in (sf.freeze(ours), stock))
    assert actual.dtype == expected.dtype
    assert_close(actual, expected, torch.bfloat16)


@pytest.mark.parametrize("name", ["mpnet", "modernbert", "dinov2", "qwen3", "gpt2", "t5"])
def test_exporting_and_forward_derivatives(name, convert):
    stock = tiny(name, "eager")
    ours = convert(copy.deepcopy(stock))
    inputs = inputs_for(stock) | ({"use_cache": False} if name in GENERATORS else {})
    program = torch.export.export(ours, (), inputs)
    assert "seqfuse.feed_forward" in str(program.graph)
    assert_close(program.module()(**inputs)[0], stock(**inputs)[0])

    def derivative(model):
        vectors = {n: p.detach() for n, p in model.named_parameters() if p.dim() == 1}
        return torch.func.jvp(
            lambda v: torch.func.functional_call(model, v, (), inputs)[0], (vectors,), (vectors,)
        )

    assert_close(derivative(ours), derivative(stock))


@pytest.mark.parametrize(("precision", "most"), [("bfloat16", 1e-3), ("int8", 1e-2)])
@pytest.mark.parametrize(
    "name", ["modernbert", "mpnet", "dinov2", "qwen3", "gpt2", "t5", "gemma3_text", "deberta-v2"]
)
@torch.no_grad()
def test_lower_precisions_reach_the_fused_blocks(name, precision, most):
    stock = tiny(name, **{"d_model" if name == "t5" else "hidden_size": 64})  # Or none is rounded.
    ours = sf.freeze(copy.deepcopy(stock), precision=precision)
    with our_calls() as calls:
        actual, expected = (model(**inputs_for(model))[0] for model in (ours, stock))
    assert "encoder" in calls or blocks_in(calls) == blocks_of(stock, torch.ones(1))
    assert 1e-9 < 1 - torch.cosine_similarity(actual.double(), expected.double(), -1).mean() < most


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["qwen3", "modernbert", "t5", "gemma3_text", "deberta-v2"])
@torch.no_grad()
def test_narrow_models(name, dtype):
    stock = tiny(name).to(dtype)
    ours = sf.freeze(copy.deepcopy(stock))
    assert_close(ours(**inputs_for(ours))[0], stock.float()(**inputs_for(stock))[0])
    assert ("clamps" in str(sf.report(ours))) == (name == "t5" and dtype == torch.float16)


@torch.no_grad()
def test_mixed_dtypes_run_the_stock_code():
    stock = tiny("t5", head=transformers.AutoModelForTextEncoding).bfloat16()
    stock.encoder.block[-1].layer[1].DenseReluDense.wo.float()
    ids = torch.randint(30, (2, 5))
    assert_close(sf.freeze(copy.deepcopy(stock))(ids)[0], stock(ids)[0])


# Generating.


def generate(model, mask, **settings):
    inputs = inputs_for(model, mask)
    inputs.pop("decoder_input_ids", None)
    settings |= {"min_new_tokens": 5, "max_new_tokens": 5, "do_sample": False}
    # Whisper's own generate() adds only what a real checkpoint needs.
    result = transformers.GenerationMixin.generate(
        model, **inputs, **settings, return_dict_in_generate=True, output_logits=True
    )
    return result.sequences, result.logits


@pytest.mark.parametrize("name", GENERATORS)
@both_implementations
def test_generating_gives_stocks_tokens(name, implementation):
    stock = tiny(name, implementation, GENERATORS[name])
    ours = sf.freeze(copy.deepcopy(stock))
    for mask in (LEFT, torch.ones_like(LEFT)):
        for beams in (1, 3):
            with our_calls() as calls:
                actual = generate(ours, mask, num_beams=beams)
            assert_close(actual, generate(stock, mask, num_beams=beams))
            assert blocks_in(calls)[1] == (5 + stock.config.is_encoder_decoder) * LAYERS


@pytest.mark.parametrize(
    ("name", "config", "settings"),
    [
        ("llama", {}, {"cache_implementation": "static"}),
        ("t5", {}, {"cache_implementation": "static"}),
        ("llama", {}, {"use_cache": False}),
    ],
)
def test_other_caches_give_stocks_tokens(name, config, settings):
    stock = tiny(name, head=GENERATORS[name], **config)
    ours = sf.freeze(copy.deepcopy(stock))
    assert_close(generate(ours, LEFT, **settings), generate(stock, LEFT, **settings))


@pytest.mark.parametrize("window", [4, 11, 100])
@pytest.mark.parametrize("name", ["mistral", "qwen3"])
def test_a_cache_slides_as_stocks_does(name, window):
    some_layers = {"use_sliding_window": True, "max_window_layers": 1} if name == "qwen3" else {}
    stock = tiny(name, head=GENERATORS[name], sliding_window=window, **some_layers)
    ours = sf.freeze(copy.deepcopy(stock))
    for mask, beams in ((LEFT, 2), (torch.ones_like(LEFT), 1)):
        with our_calls() as calls:
            actual = generate(ours, mask, num_beams=beams)
        assert_close(actual, generate(stock, mask, num_beams=beams))
        assert blocks_in(calls)[1] == 5 * LAYERS


@pytest.mark.parametrize(
    "settings", [{"prompt_lookup_num_tokens": 2}, {"do_sample": True, "num_return_sequences": 3}]
)
@torch.inference_mode()
def test_speculating_and_sampling_give_stocks_tokens(settings):
    stock, results = tiny("llama", head=GENERATORS["llama"]), []
    for model in (sf.freeze(copy.deepcopy(stock)), stock):
        torch.manual_seed(0)
        results.append(model.generate(torch.tensor([[3, 4, 5] * 3]), max_new_tokens=12, **settings))
    assert torch.equal(*results)


def steps(model, cache, *ids):
    return [model(torch.tensor([step]), cache=cache)[0] for step in ids]


@torch.no_grad()
def test_a_cache_spoils_nothing_that_shares_it():
    stock, results = tiny("llama"), []
    for model in (sf.freeze(copy.deepcopy(stock)), stock):
        cache, fork = DynamicCache(), DynamicCache()
        outputs = steps(model, cache, [3, 4, 5], [6], [7, 8])
        fork.layers = [copy.copy(layer) for layer in cache.layers]
        held = cache.layers[0].keys
        outputs += steps(model, cache, [9])
        cache.layers[1].values[:, :, 0] = 0
        outputs += steps(model, fork, [10]) + steps(model, cache, [11])
        cache.crop(-4)
        outputs += steps(model, cache, *([i % 30] for i in range(50)))
        outputs += steps(model, pickle.loads(pickle.dumps(cache)), [12])
        results.append([outputs, held, list(cache), list(fork)])
    assert_close(*results)


HOLDS = {
    "the keys": lambda layer: layer.keys,
    "a view of the values": lambda layer: layer.values[0],
    "an array": lambda layer: layer.keys.numpy(),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("hold", HOLDS)
def test_a_write_to_what_a_cache_once_held_does_not_reach_it(hold, mode):
    stock, results = tiny("llama"), []
    for model in (sf.freeze(copy.deepcopy(stock)), stock):
        with mode():
            steps(model, cache := DynamicCache(), [3, 4, 5], [6])
            held = HOLDS[hold](cache.layers[0])
            steps(model, cache, [7])
            held *= -3
            results.append(steps(model, cache, [8]))
    assert_close(*results)


@pytest.mark.parametrize(
    "change", [lambda t: t.flip(2), lambda t: t[:, :, 1:], lambda t: t[:, :, :2]]
)
@torch.no_grad()
def test_a_caches_tensors_may_be_given_other_data(change):
    stock, results = tiny("llama"), []
    for model in (sf.freeze(copy.deepcopy(stock)), stock):
        steps(model, cache := DynamicCache(), [3, 4, 5], [6])
        for layer in cache.layers:
            layer.keys.data, layer.values.data = change(layer.keys), change(layer.values)
        results.append([steps(model, cache, [7], [8]), list(cache)])
    assert_close(*results)


@pytest.mark.parametrize("name", ["qwen3", "t5"])
def test_gradients_flow_back_through_a_cache(name):
    stock, results = tiny(name), []
    for model in (sf.accelerate(copy.deepcopy(stock)), stock):
        inputs = inputs_for(model, torch.ones_like(RIGHT))
        cache = model(**inputs).cache
        new = "decoder_input_ids" if name == "t5" else "input_ids"
        inputs |= {new: inputs[new][:, :2], "attention_mask": None}
        model(**inputs, cache=cache)[0].sin().sum().backward()
        results.append([p.grad for p in model.parameters()])
    assert_close(*results)


@torch.no_grad()
def test_a_patched_cache_gets_its_updates(monkeypatch):
    model, seen, update = sf.freeze(tiny("gpt2")), [], DynamicCache.update
    monkeypatch.setattr(DynamicCache, "update", lambda *a, **k: seen.append(1) or update(*a, **k))
    steps(model, DynamicCache(), [3, 4], [5])
    assert len(seen) == 2 * LAYERS


@both_implementations
def test_a_decoder_can_be_told_to_see_everything(implementation):
    stock = tiny("llama", implementation)
    ours, full = sf.accelerate(copy.deepcopy(stock)), torch.ones_like(RIGHT)
    assert_close(run(ours, full, is_causal=False), run(stock, full, is_causal=False))


@pytest.mark.parametrize("patch", ["rotation", "its helper", "hub kernel", "norm"])
def test_a_patched_decoder_runs_its_own_code(patch, monkeypatch):
    stock = tiny("llama")
    ours, source = sf.accelerate(copy.deepcopy(stock)), sys.modules[type(stock).__module__]
    run(ours)
    if patch == "hub kernel":
        pytest.importorskip("kernels")
        for model in (ours, stock):
            (function,) = model.layers[1].self_attn._kernel_funcs.values()
            function.forward = types.MethodType(
                lambda _, query, key, *rest: (query, -key), function
            )
    elif patch == "norm":
        monkeypatch.setattr(source.LlamaRMSNorm, "forward", lambda self, x: x * self.weight)
    elif patch == "rotation":
        monkeypatch.setattr(source, "apply_rotary_pos_emb", lambda query, key, *rest: (query, key))
    else:
        monkeypatch.setattr(source, "rotate_half", torch.neg)
    assert_close(run(ours), run(stock))


# DeBERTa.


@pytest.mark.parametrize(
    "settings",
    [
        {"share_att_key": False, "norm_rel_ebd": "none", "position_buckets": -1},
        {"pos_att_type": ["p2c"], "position_biased_input": True, "type_vocab_size": 2},
        {"relative_attention": False},
        {"conv_kernel_size": 3},
    ],
)
def test_each_form_of_deberta_is_fused(settings):
    stock = tiny("deberta-v2", **settings)
    ours = sf.accelerate(copy.deepcopy(stock))
    with our_calls() as calls:
        assert_close(run(ours), run(stock))
    assert blocks_in(calls) == blocks_of(stock)
    with torch.no_grad():
        assert_close(*(m(**inputs_for(m))[0] for m in (sf.freeze(ours), stock)))


@torch.no_grad()
def test_deberta_with_what_only_its_own_code_knows():
    stock, results = tiny("deberta-v2"), []
    x, pairs, seen = (
        torch.randn(2, 5, 16),
        torch.randint(-4, 4, (1, 5, 5)),
        torch.rand(2, 5, 5) < 0.5,
    )
    for model in (sf.freeze(copy.deepcopy(stock)), stock):
        found = [model.encoder(x, seen), model.encoder(x, seen[0, :2], relative_pos=pairs)]
        model.encoder.rel_embeddings.weight.data.mul_(-2)
        found.append(model(**inputs_for(model)))
        model.encoder.register_forward_hook(lambda *call, to=found: to.append(call[-1]))
        model(**inputs_for(model))
        results.append([dict(outputs) for outputs in found])
    assert_close(*results)


# Text encoders.


@pytest.mark.parametrize("name", [*ONE_OPERATOR, "modernbert with biases"])
@pytest.mark.parametrize("skip_padding", [False, True])
@torch.no_grad()
def test_a_padded_batch_is_one_operator(name, skip_padding):
    stock = tiny(name)
    ours = sf.freeze(copy.deepcopy(stock), skip_padding=skip_padding)
    for mask in (RIGHT, LEFT, HOLES):
        with our_calls() as calls:
            actual = ours(**inputs_for(ours, mask))
        expected = stock(**inputs_for(stock, mask))
        assert type(actual) is type(expected)
        assert "encoder" in calls and blocks_in(calls) == (0, 0)
        keeps_holes = mask is HOLES and name.startswith(("mpnet", "modernbert"))
        if skip_padding and not keeps_holes:
            assert_close(actual[0], expected[0] * mask[..., None])
        else:
            assert_close(dict(actual), dict(expected))


@pytest.mark.parametrize(
    "mask", [RIGHT, torch.ones(3, 20, dtype=torch.bool)], ids=["padded", "full"]
)
@pytest.mark.parametrize("name", ["bert", "distilbert", "roberta"])
def test_an_accelerated_classifiers_last_layer_computes_only_first_rows(name, mask):
    stock = tiny(name, head=transformers.AutoModelForSequenceClassification)
    ours, rows, run_natively = sf.accelerate(copy.deepcopy(stock)), [], Operator.run

    def counting(self, tensors, *arguments):
        if self.name == "feed_forward":
            rows.append(tensors["x"].shape[:-1].numel())
        return run_natively(self, tensors, *arguments)

    with mock.patch.object(Operator, "run", counting):
        assert_close(run(ours, mask), run(stock, mask))
    assert rows[-LAYERS:] == [mask.sum()] * (LAYERS - 1) + [len(mask)]
    with (
        torch.no_grad(),
        mock.patch.object(Stack, "run", autospec=True, side_effect=Stack.run) as spy,
    ):
        assert_close(*(m(**inputs_for(m, mask))[0] for m in (ours, stock)))
    assert len(spy.call_args.args[1]["rows"]) == len(mask)


@torch.no_grad()
def test_cls_pooling_spares_rows_only_where_no_caller_sees_them():
    library = pytest.importorskip("sentence_transformers")
    stock = library.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    stock[1].pooling_mode = "cls"
    ours, seen = sf.freeze(copy.deepcopy(stock)), []
    features = dict(stock.tokenizer(TEXTS, padding=True, return_tensors="pt"))
    real = features["attention_mask"].bool()
    with model_calls(lambda _, first_only: seen.append(first_only)):
        assert_close(*(m.encode(TEXTS, convert_to_tensor=True) for m in (ours, stock)))
        assert seen[-1]
        for model in (ours, stock):
            model.training = True  # With no dropout in its children.
        assert_close(*(m(dict(features))["token_embeddings"][real] for m in (ours, stock)))
        assert not seen[-1]


@pytest.mark.parametrize("name", TEXT_ENCODERS)
@torch.no_grad()
def test_a_frozen_model_has_the_loaders_bits(name, tmp_path):
    stock = tiny(name)
    stock.save_pretrained(tmp_path)
    inputs = inputs_for(stock)
    loaded = torch.from_numpy(load_encoder(tmp_path)(**inputs))
    frozen = sf.freeze(stock, skip_padding=True)(**inputs)[0]
    if FAMILIES[name.replace("-", "_")].text_encoder.rotary:  # Its angles are PyTorch's.
        assert_close(frozen, loaded)
    else:
        assert torch.equal(frozen, loaded)


@pytest.mark.parametrize(
    ("name", "settings", "first_only"),
    [
        *((name, {}, True) for name in ONE_OPERATOR),
        ("gte", {"type_vocab_size": 0}, True),
        ("electra", {"embedding_size": 6}, True),
        ("modernbert", {"classifier_pooling": "mean"}, False),
    ],
)
@torch.no_grad()
def test_a_classifiers_last_layer_computes_only_the_rows_that_it_reads(name, settings, first_only):
    stock = tiny(name, head=transformers.AutoModelForSequenceClassification, **settings)
    ours, seen = sf.freeze(copy.deepcopy(stock)), []
    for mask in (RIGHT, torch.ones(3, 20, dtype=torch.bool)):
        with model_calls(lambda _, is_first_only: seen.append(is_first_only)):
            for pick in (lambda m: m, lambda m: m.base_model):
                assert_close(*(pick(m)(**inputs_for(m, mask))[0] for m in (ours, stock)))
        assert seen[-2:] == [first_only, False]


@pytest.mark.parametrize("name", ["mpnet", "modernbert", "gte", "deberta-v2"])
@both_implementations
def test_training_on_the_real_tokens_keeps_their_distances(name, implementation):
    stock, results = tiny(name, implementation), []
    ours = sf.accelerate(copy.deepcopy(stock), skip_padding=True)
    with attended_tokens() as rows:
        for model in (ours, stock):
            y = model(**inputs_for(model, LEFT))[0][LEFT]
            y.sin().sum().backward()
            results.append((y, [p.grad for p in model.parameters()]))
    assert set(rows) == {int(LEFT.sum())}
    assert_close(*results)


@pytest.mark.parametrize("name", TEXT_ENCODERS)
@pytest.mark.parametrize("frozen", [False, True])
def test_a_classifier_skips_the_padding_that_it_cannot_see(name, frozen):
    stock = tiny(name, head=transformers.AutoModelForSequenceClassification)
    ours = (sf.freeze if frozen else sf.accelerate)(copy.deepcopy(stock))

    def check(pick, mask, skips):
        with torch.set_grad_enabled(not frozen), attended_tokens() as rows:
            call = (lambda m: m(**inputs_for(m, mask))[0]) if frozen else lambda m: run(m, mask)
            assert_close(call(pick(ours)), call(pick(stock)))
        assert rows[-1] == (mask.sum() if skips else mask.numel())

    check(lambda m: m, RIGHT, True)
    check(lambda m: m, LEFT, False)  # It reads the first token, which is padding.
    check(lambda m: m.base_model, RIGHT, False)
    ours.base_model.register_forward_hook(lambda *_: None)
    check(lambda m: m, RIGHT, False)


@pytest.mark.parametrize("name", TEXT_ENCODERS)
def test_a_classifier_whose_config_makes_it_causal(name, convert):
    stock = tiny(name, head=transformers.AutoModelForSequenceClassification, is_causal=True)
    with torch.no_grad():
        assert_close(*(m(**inputs_for(m))[0] for m in (convert(copy.deepcopy(stock)), stock)))


def test_a_classifier_with_a_head_cut_out_of_its_weights(convert):
    stock, results = tiny("bert", head=transformers.AutoModelForSequenceClassification), []
    for model in (convert(copy.deepcopy(stock)), stock):
        attention = model.bert.encoder.layer[1].attention
        for parameter in attention.self.parameters():
            parameter.data = parameter.data[:8].clone()
        attention.output.dense.weight.data = attention.output.dense.weight.data[:, :8].clone()
        results.append(run(model))
    assert_close(*results)


@pytest.mark.parametrize("frozen", [False, True])
def test_sentence_transformers_skip_padding_unless_it_is_asked_for(frozen):
    library = pytest.importorskip("sentence_transformers")
    convert = sf.freeze if frozen else sf.accelerate
    embedder = library.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    ranker = library.CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2")
    for stock, call, skips in [
        (embedder, lambda m: m.encode(TEXTS, convert_to_tensor=True), True),
        (
            embedder,
            lambda m: [t["token_embeddings"] for t in m.encode(TEXTS, output_value=None)],
            False,
        ),
        (ranker, lambda m: m.predict([(t, t) for t in TEXTS], convert_to_tensor=True), True),
    ]:
        ours = copy.deepcopy(convert(copy.deepcopy(stock)))
        sf.report(ours)
        with attended_tokens() as rows:
            assert_close(call(ours), call(stock))
        texts = [TEXTS] * (1 + (stock is ranker))
        mask = stock.tokenizer(*texts, padding=True, return_tensors="pt").attention_mask
        assert rows[-1] == (mask.sum() if skips else mask.numel())
        assert not {"encode", "predict"} & vars(sf.restore(ours)).keys()


@pytest.mark.parametrize(
    ("name", "side", "mode", "skips"),
    [
        ("qwen3", "left", "lasttoken", True),
        ("qwen3", "left", "cls", False),
        ("gemma3_text", "right", "lasttoken", True),
        ("gemma3_text bidirectional", "right", "mean", True),
    ],
)
@both_implementations
def test_a_decoder_that_embeds_skips_its_padding(name, side, mode, skips, implementation, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    tiny(name).save_pretrained(tmp_path)
    write_word_pieces(tmp_path, padding_side=side)
    parts = library.sentence_transformer.modules
    first = parts.Transformer(str(tmp_path), model_kwargs={"attn_implementation": implementation})
    stock = library.SentenceTransformer(modules=[first, parts.Pooling(16, mode)], device="cpu")
    ours, results = sf.accelerate(copy.deepcopy(stock)), []
    mask = stock.preprocess(TEXTS)["attention_mask"]
    with attended_tokens() as rows:
        for model in (ours, stock):
            vectors = model.encode(TEXTS, convert_to_tensor=True)
            model.train()(model.preprocess(TEXTS))["sentence_embedding"].sin().sum().backward()
            results.append((vectors, [p.grad for p in model.parameters()]))
    assert_close(*results)
    assert set(rows) == {int(mask.sum()) if skips else mask.numel()}


# Real checkpoints.


@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-mpnet-base-v2",
        "facebook/dinov2-small",
        "google/vit-base-patch16-224",
    ],
)
@torch.no_grad()
def test_a_real_encoder(name):
    model = AutoModel.from_pretrained(name)
    if model.main_input_name == "pixel_values":
        inputs = {"pixel_values": torch.randn(1, 3, 224, 224)}
    else:
        inputs = AutoTokenizer.from_pretrained(name)(TEXTS, padding=True, return_tensors="pt")
    expected = model(**inputs)[0]
    with our_calls() as calls:
        assert_close(sf.freeze(model)(**inputs)[0], expected)
    assert "encoder" in calls or blocks_in(calls)[1] >= 12


@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("distilbert/distilgpt2", GENERATORS["gpt2"]),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", GENERATORS["llama"]),
        ("google-t5/t5-small", GENERATORS["t5"]),
        ("openai/whisper-tiny", GENERATORS["whisper"]),
    ],
)
def test_a_real_model_generates_stocks_tokens(name, head):
    model = head.from_pretrained(name, dtype=torch.float32)
    if "whisper" in name:
        inputs = {"input_features": torch.randn(1, 80, 3000), "language": "en"}
    else:
        inputs = AutoTokenizer.from_pretrained(name)(
            "translate English to German: " + TEXTS[1], return_tensors="pt"
        )

    def tokens():
        return [
            model.generate(**inputs, max_new_tokens=8, do_sample=False, num_beams=n) for n in (1, 2)
        ]

    expected = tokens()
    sf.freeze(model)
    with our_calls() as calls:
        assert_close(tokens(), expected)
    assert "multi_head_attention" in calls and "attention" not in calls
    assert calls.count("linear") < blocks_in(calls)[1]
