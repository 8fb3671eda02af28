"""Models with linear recurrences or experts, against transformers' own code."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from support import accelerated, assert_close, our_calls, packed, randomized
from torch import nn

import seqfuse.torch as sf
from seqfuse.torch.convert.hugging_face._families import HYBRIDS

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "vocab_size": 50, "eos_token_id": None}
SIZES |= {"bos_token_id": None, "pad_token_id": 0}
ATTENTION = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
ATTENTION |= {"intermediate_size": 48}
DELTA = ATTENTION | {"layer_types": ["linear_attention", "full_attention"]}
DELTA |= {"linear_key_head_dim": 8, "linear_value_head_dim": 12}
DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
ROUTED = {"num_experts": 20, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
SHARED = ROUTED | {"shared_expert_intermediate_size": 16}
LOCAL = ATTENTION | {"num_local_experts": 20, "num_experts_per_tok": 2}
MAMBA2 = {"num_heads": 8, "head_dim": 8, "state_size": 6, "chunk_size": 4}
# Each model's type and settings, and the operators that it must come to.
MODELS = {
    "mamba": ("mamba", {"state_size": 5}, {"conv1d", "selective_scan"}),
    "falcon_mamba": ("falcon_mamba", {"use_bias": True}, {"conv1d", "selective_scan"}),
    "mamba2": ("mamba2", MAMBA2 | {"n_groups": 1}, {"conv1d", "selective_scan"}),
    "grouped mamba2": (
        "mamba2",
        MAMBA2 | {"n_groups": 2, "time_step_limit": (0.02, 0.05), "use_conv_bias": False},
        {"selective_scan"},
    ),
    "qwen3_5": ("qwen3_5_text", DELTA, {"conv1d", "gated_delta_rule", "feed_forward"}),
    "qwen3_5_moe": ("qwen3_5_moe_text", DELTA | SHARED, {"gated_delta_rule", "experts"}),
    "qwen3_next": ("qwen3_next", DELTA | SHARED, {"gated_delta_rule", "experts"}),
    "qwen3_moe": ("qwen3_moe", ATTENTION | ROUTED, {"experts"}),
    "phimoe": ("phimoe", LOCAL, {"experts"}),
    "gpt_oss": ("gpt_oss", LOCAL, {"linear"}),
}
IDS = torch.arange(22).view(2, 11) * 7 % 49 + 1
MASK = (torch.arange(11) >= torch.tensor([[0], [4]])).long()
every_model = pytest.mark.parametrize("name", MODELS)
mixers = pytest.mark.parametrize("name", ["mamba", "mamba2", "qwen3_5"])


def tiny(name, **changes):
    kind, settings, _ = MODELS[name]
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings | changes)
    return randomized(transformers.AutoModelForCausalLM.from_config(config)).eval()


def step(model):
    outputs = model(IDS, attention_mask=MASK, labels=IDS.masked_fill(MASK == 0, -100))
    trained = [p for p in model.parameters() if p.requires_grad]
    gradients = torch.autograd.grad(outputs.loss, trained, materialize_grads=True)
    return outputs.loss, outputs.logits[MASK == 1], gradients


def test_every_family_is_tried():
    assert HYBRIDS.keys() <= MODELS.keys()


@every_model
def test_outputs_and_gradients_are_stocks(name, convert):
    stock = tiny(name)
    ours = convert(copy.deepcopy(stock))
    with our_calls() as calls:
        assert_close(step(ours), step(stock))
    assert MODELS[name][2] <= set(calls)
    left = {e.kind for e in sf.report(ours) if not e.fused}
    assert not [kind for kind in left if kind.endswith(("Mixer", "Net", "MLP", "Experts", "1d"))]


@every_model
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 2}])
def test_generating_gives_stocks_tokens_and_scores(name, options):
    stock, rows = tiny(name), slice(1 if "prompt_lookup_num_tokens" in options else 2)
    options = options | {"attention_mask": MASK[rows], "max_new_tokens": 5, "do_sample": False}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    ours, theirs = (
        m.generate(IDS[rows], **options) for m in (sf.freeze(copy.deepcopy(stock)), stock)
    )
    assert torch.equal(ours.sequences, theirs.sequences)
    assert_close(ours.logits, theirs.logits)


@mixers
@pytest.mark.parametrize("has_gradients", [False, True])
def test_a_cache_holds_what_stocks_does(name, has_gradients):
    stock, results = tiny(name), []
    for model in (accelerated(stock), stock):
        cache, logits = transformers.DynamicCache(config=model.config), []
        with torch.set_grad_enabled(has_gradients):
            for ids in IDS.split([2, 1, 1, 6, 1], 1):
                logits.append(model(ids, cache=cache, use_cache=True).logits)
        layer = cache.layers[0]
        results.append((logits, layer.conv_states, layer.recurrent_states, layer.get_seq_length()))
    assert_close(*results)


@mixers
def test_stock_goes_on_from_our_cache(name):
    stock = tiny(name)
    cache = transformers.DynamicCache(config=stock.config)
    with torch.no_grad():
        accelerated(stock)(IDS[:, :-1], cache=cache, use_cache=True)
        assert_close(
            stock(IDS[:, -1:], cache=cache, use_cache=True).logits[:, 0], stock(IDS).logits[:, -1]
        )


@pytest.mark.parametrize("name", ["mamba", "mamba2", "qwen3_5_moe"])
@pytest.mark.parametrize("mode", ["autocast", "bfloat16"])
def test_narrow_modes_are_as_close_to_float32_as_stock(name, mode):
    stock = tiny(name, num_experts_per_tok=20)  # With all chosen, rounding reroutes no token.
    exact = stock(IDS).logits
    stock = stock.bfloat16() if mode == "bfloat16" else stock
    with torch.autocast("cpu", enabled=mode == "autocast"):
        ours, theirs = accelerated(stock)(IDS).logits, stock(IDS).logits
    assert ours.dtype == theirs.dtype
    assert (ours - exact).abs().median() <= 2 * (theirs - exact).abs().median()


@mixers
def test_adapters_and_hooks_on_the_projections_count(name):
    targets = ["in_proj", "x_proj", "in_proj_qkv", "up_proj"]
    config = peft.LoraConfig(target_modules=targets, init_lora_weights=False)
    stock = peft.inject_adapter_in_model(config, tiny(name))
    ours = accelerated(stock)
    for model in (ours, stock):
        output = next(m for path, m in model.named_modules() if path.endswith("out_proj"))
        output.register_forward_hook(lambda _module, _inputs, y: 2 * y)
    with our_calls() as calls:
        assert_close(step(ours), step(stock))
    assert "conv1d_backward" in calls


def test_a_patched_scan_is_left_to_stock(monkeypatch):
    stock = tiny("mamba")
    ours, source = accelerated(stock), transformers.models.mamba.modeling_mamba
    scan = source.mamba_selective_scan
    monkeypatch.setattr(source, "mamba_selective_scan", lambda x, *a, **k: scan(2 * x, *a, **k))
    assert_close(ours(IDS).logits, stock(IDS).logits)
    assert any("mamba_selective_scan has been replaced" in e.detail for e in sf.report(ours))


@pytest.mark.parametrize("owner", ["instance", "class"])
def test_a_patched_gate_of_experts_is_followed(owner, monkeypatch):
    stock = tiny("qwen3_moe")
    ours = sf.freeze(copy.deepcopy(stock))
    for experts in (model.model.layers[0].mlp.experts for model in (ours, stock)):
        target = experts if owner == "instance" else type(experts)
        monkeypatch.setattr(target, "_apply_gate", lambda *a: a[-1][..., ::2].sin(), raising=False)
    assert_close(ours(IDS).logits, stock(IDS).logits)


@pytest.mark.parametrize("precision", ["int8", "bfloat16"])
def test_experts_are_rounded_and_routers_are_not(precision):
    stock = tiny("phimoe", hidden_size=96, intermediate_size=96)
    ours = sf.freeze(copy.deepcopy(stock), precision=precision)
    block, theirs = ours.model.layers[0].mlp, stock.model.layers[0].mlp
    assert packed(block) == ["experts.gate_up_proj", "experts.down_proj"]
    assert {e.precision for e in sf.report(block.experts)} == {precision}
    x = torch.randn(1, 9, 96)
    with torch.no_grad():
        y, alone = block(x), block(x[:, 3:4])
        assert 0 < (y - theirs(x)).norm() < 0.03 * y.norm()
        assert_close(alone, y[:, 3:4])
        assert torch.equal(pickle.loads(pickle.dumps(block))(x), y)
    assert_close(sf.restore(ours).state_dict(), stock.state_dict())


def test_a_token_has_the_same_bits_in_any_batch_of_experts():
    weights, x = (torch.randn(5, 48, 40), torch.randn(5, 40, 24)), torch.randn(70, 40)
    scores, chosen = torch.rand(70, 5).topk(2)
    y = sf.functional.experts(x, chosen, scores, *weights)
    for rows in (slice(3, 4), slice(20, 33)):
        assert torch.equal(
            sf.functional.experts(x[rows], chosen[rows], scores[rows], *weights), y[rows]
        )


@pytest.mark.parametrize("name", ["mamba2", "qwen3_5_moe"])
def test_they_compile(name):
    stock = tiny(name)
    torch.compiler.reset()
    ours = torch.compile(accelerated(stock), backend="aot_eager")
    with our_calls() as calls:
        assert_close(step(ours), step(stock))
    assert MODELS[name][2] <= set(calls)


def test_a_module_that_only_looks_like_experts_is_left_alone():
    module = nn.Sequential(nn.Linear(4, 4))
    module.has_gate = module.is_transposed = False
    assert [e.kind for e in sf.report(sf.accelerate(module))] == ["Linear"]
