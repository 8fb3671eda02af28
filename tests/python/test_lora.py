"""PEFT's LoRA inside fused blocks, against stock."""

import copy

import peft
import pytest
import torch
import transformers
from support import assert_close, attended_tokens, our_calls
from tiny_families import GENERATORS, TEXT_ENCODERS, inputs_for, tiny
from torch import nn

import seqfuse.torch as sf

HEADS = dict.fromkeys(TEXT_ENCODERS, transformers.AutoModelForMaskedLM) | GENERATORS
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def config(**settings):
    defaults = {"target_modules": "all-linear", "init_lora_weights": False, "r": 3, "lora_alpha": 5}
    return peft.LoraConfig(**defaults | settings)


def adapted(model, **settings):
    torch.manual_seed(2)
    return peft.get_peft_model(model, config(**settings))


def both(name="llama", **settings):
    stock = adapted(tiny(name, head=HEADS[name]), **settings)
    return sf.accelerate(copy.deepcopy(stock)), stock


def step(model):
    logits = model(**inputs_for(model)).logits
    trained = [p for p in model.parameters() if p.requires_grad]
    loss = logits.sin().mean()
    return logits, torch.autograd.grad(loss, trained, materialize_grads=True) if trained else ()


def layers_of(model):
    return [
        e
        for e in sf.report(model)
        if e.name.rpartition(".")[2].isdigit()
        and e.kind.endswith(("Layer", "Block"))
        and not e.within
    ]


def assert_fused_and_stocks(ours, stock):
    with our_calls() as calls:
        assert_close(step(ours), step(stock))
    assert "feed_forward" in calls and {e.tier for e in layers_of(ours)} == {"block"}
    with torch.no_grad():
        assert_close(*(model(**inputs_for(model)).logits for model in (ours, stock)))


@pytest.mark.parametrize("name", HEADS)
def test_every_family_stays_fused(name):
    assert_fused_and_stocks(*both(name))


def test_ranks_and_scalings_may_differ_within_a_block():
    patterns = {"rank_pattern": {"k_proj": 5}, "alpha_pattern": {"q_proj": 0, "down_proj": 11}}
    assert_fused_and_stocks(*both(use_rslora=True, **patterns))


def test_each_change_of_the_adapters_takes_effect():
    def rescale(model):
        for module in model.modules():
            if isinstance(module, peft.tuners.lora.LoraLayer):
                module.set_scale("default", 0.3)

    def add(model):
        torch.manual_seed(3)
        model.add_adapter("other", config(r=2, target_modules=["v_proj", "up_proj"]))
        model.set_adapter("other")

    models, seen = both(), []
    for change in (
        rescale,
        add,
        lambda model: model.base_model.set_adapter(["default", "other"]),
        lambda model: model.merge_adapter(),
        lambda model: model.unmerge_adapter(),
        lambda model: model.base_model.disable_adapter_layers(),
        lambda model: model.base_model.enable_adapter_layers(),
        lambda model: model.base_model.delete_adapter("default"),
    ):
        for model in models:
            change(model)
            model.get_input_embeddings().requires_grad_()
        assert_fused_and_stocks(*models)
        seen.append(round(step(models[0])[0].sum().item(), 2))
    assert len(set(seen)) == 4


def test_disabling_merged_adapters_unmerges_them():
    models = both()
    for model in models:
        model.merge_adapter()
        model.base_model.disable_adapter_layers()
    assert_close(*map(step, models))
    assert_close(*(model.state_dict() for model in models))


def test_dropout_is_drawn_anew_and_has_stocks_mean_and_spread():
    ids = torch.randint(3, 30, (1, 4)).expand(4000, -1)
    ours, stock = (model.train() for model in both(lora_dropout=0.4))
    for module in (*ours.modules(), *stock.modules()):
        vars(module).update(
            {"attention_dropout": 0.0} if "attention_dropout" in vars(module) else {}
        )
    with our_calls() as calls:
        actual, expected = (model(ids).logits for model in (ours, stock))
    assert "feed_forward" in calls and not torch.equal(actual, ours(ids).logits)
    spread = expected.std(0)
    assert ((actual.mean(0) - expected.mean(0)).abs() < 0.15 * spread).all()
    assert ((actual.std(0) - spread).abs() < 0.15 * spread).all()
    assert_fused_and_stocks(ours.eval(), stock.eval())


@pytest.mark.parametrize("settings", [{"use_dora": True}, {"lora_bias": True}])
def test_variants_run_unfused(settings):
    ours, stock = both("bert", **settings)
    assert_close(step(ours), step(stock))
    assert all("variant of LoRA" in entry.detail for entry in layers_of(ours))


def test_padding_can_be_skipped():
    ours, stock = both("bert")
    ids = torch.randint(3, 30, (3, 9))
    real = torch.arange(9) < torch.tensor([[9], [2], [5]])
    results = []
    with attended_tokens() as counts:
        for model in (sf.accelerate(ours, skip_padding=True), stock):
            logits = model(ids, attention_mask=real).logits[real]
            trained = [p for p in model.parameters() if p.requires_grad]
            results.append((logits, torch.autograd.grad(logits.sin().sum(), trained)))
    assert_close(*results)
    assert set(counts) == {16}


def test_a_batch_of_mixed_adapters():
    with torch.no_grad():
        models = [model.eval() for model in both()]
        inputs = inputs_for(models[0]) | {"adapter_names": ["default", "__base__", "default"]}
        assert_close(*(model(**inputs).logits for model in models))


def test_generating_follows_adapters_that_train():
    models, ids = both(), torch.randint(3, 30, (2, 5))
    settings = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    for _ in range(2):
        assert_close(*(model.generate(ids, do_sample=False, **settings).logits for model in models))
        for weight in (p for model in models for p in model.parameters() if p.requires_grad):
            weight.data.mul_(-1.5).add_(0.01)


@pytest.mark.parametrize("lora_first", [False, True])
@pytest.mark.parametrize(
    ("precision", "error"), [("exact", 1e-4), ("bfloat16", 0.02), ("int8", 0.05)]
)
def test_adapters_train_over_a_frozen_base(precision, error, lora_first):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    base = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=40)
    )
    stock = adapted(copy.deepcopy(base)).train()
    if lora_first:
        ours = sf.freeze(adapted(base), precision=precision).train()
    else:
        ours = adapted(sf.freeze(base, precision=precision)).train()
    step(ours)  # Adapters that came after freezing give the blocks new trials.
    with our_calls() as calls:
        actual = torch.cat([gradient.flatten() for gradient in step(ours)[1]])
    assert calls.count("feed_forward") == calls.count("feed_forward_backward") == 2
    expected = torch.cat([gradient.flatten() for gradient in step(stock)[1]])
    assert (actual - expected).norm() < error * expected.norm()
    assert all(precision.replace("exact", "float32") in e.precision for e in layers_of(ours))


def test_autocast_and_checkpointing():
    ours, stock = (model.train() for model in both(lora_dropout=0.2))
    results = []
    for checkpoints in (False, True):
        if checkpoints:
            ours.gradient_checkpointing_enable({"use_reentrant": False})
        torch.manual_seed(0)
        results.append(step(ours))
    assert_close(*results)
    with torch.autocast("cpu"), our_calls() as calls:
        actual = step(ours.eval())
    assert "feed_forward" in calls
    assert_close(actual, step(stock.eval()), torch.bfloat16)


def test_the_feed_forward_block_of_a_stock_layer():
    layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True)
    stock = adapted(nn.Sequential(layer), target_modules=["linear1", "linear2"])
    ours, x = sf.accelerate(copy.deepcopy(stock)), torch.randn(3, 50, 16)
    results = []
    with our_calls() as calls:
        for model in (ours, stock):
            trained = [p for p in model.parameters() if p.requires_grad]
            results.append(torch.autograd.grad(model(x).sin().sum(), trained))
    assert "feed_forward" in calls
    assert_close(*results)
    with torch.no_grad():
        assert_close(ours.eval()(x), stock.eval()(x))
