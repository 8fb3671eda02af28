"""Hugging Face models: tiny random ones of each family, and real ones from the hub."""

import copy
import inspect
import pickle

import peft
import pytest
import torch
import transformers
from support import assert_close, our_calls, packed, randomized, stack_calls
from transformers import AutoConfig, AutoModel, AutoModelForMaskedLM, AutoTokenizer

import seqfuse.torch as sf

FAMILIES = ["bert", "roberta", "xlm-roberta", "electra", "distilbert"]
MASK = torch.arange(9) < torch.tensor([[9], [3], [6]])
MUCH_PADDING = torch.arange(50) < torch.tensor([[50], [3], [21]])
TEXTS = [
    "A short one.",
    "It was a dull, overlong film, and I left well before the end.",
    "What a delight!",
]


def tiny(family, implementation="sdpa", head=AutoModelForMaskedLM, **settings):
    sizes = {"vocab_size": 30, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes["hidden_dim" if family == "distilbert" else "intermediate_size"] = 24
    config = AutoConfig.for_model(family, **sizes, **settings)
    return randomized(head.from_config(config, attn_implementation=implementation)).eval()


def run(model, mask=MASK, **keywords):
    """Its outputs, and the gradients of a loss on the real tokens."""
    ids = torch.randint(3, 30, mask.shape, generator=torch.Generator().manual_seed(0))
    outputs = model(input_ids=ids, attention_mask=mask.long(), **keywords)
    trained = [p for p in model.parameters() if p.requires_grad]
    gradients = torch.autograd.grad(outputs[0][mask].sin().sum(), trained, allow_unused=True)
    return dict(outputs), gradients


def stock_kernels(call):
    with torch.profiler.profile() as profile:
        call()
    return [event.name for event in profile.events()]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_outputs_and_gradients_are_kept(family, implementation):
    stock = tiny(family, implementation)
    ours = sf.accelerate(copy.deepcopy(stock))
    assert list(ours.state_dict()) == list(stock.state_dict())
    assert ours.get_input_embeddings().weight is ours.get_output_embeddings().weight
    everything = {"output_hidden_states": True, "output_attentions": implementation == "eager"}
    for keywords in ({}, everything, {}):
        assert_close(run(ours, **keywords), run(stock, **keywords))
    assert (
        "aten::bmm" not in (ran := stock_kernels(lambda: run(ours)))
        and ran.count("aten::linear") <= 3
    )


@pytest.mark.parametrize("family", ["bert", "distilbert"])
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_skip_padding_keeps_the_real_tokens(family, implementation):
    stock = tiny(family, implementation, AutoModel)
    ours = sf.accelerate(copy.deepcopy(stock), skip_padding=True)
    (actual, gradients), (expected, stocks_gradients) = run(ours), run(stock)
    assert not actual["last_hidden_state"][~MASK].any()
    assert_close(
        (actual["last_hidden_state"][MASK], gradients),
        (expected["last_hidden_state"][MASK], stocks_gradients),
    )
    assert_close(run(ours, output_hidden_states=True), run(stock, output_hidden_states=True))


@pytest.mark.parametrize("family", ["bert", "distilbert"])
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize(
    ("mask", "packs"),
    [
        (MUCH_PADDING, True),
        (MUCH_PADDING.flip(1), True),
        (MUCH_PADDING & (torch.arange(50) % 3 != 1), True),
        (MUCH_PADDING & torch.tensor([[True], [False], [True]]), False),
        (MASK, False),
    ],
    ids=["right", "left", "holes", "an empty sample", "little"],
)
def test_padding_gets_no_keys_and_keeps_its_outputs(family, implementation, mask, packs):
    stock = tiny(family, implementation, AutoModel)
    ours = sf.accelerate(copy.deepcopy(stock))
    with our_calls() as calls:
        assert_close(run(ours, mask), run(stock, mask))
    assert (calls[calls.index("multi_head_attention") - 1] == "embedding") == packs
    ids = torch.randint(30, mask.shape)
    with torch.no_grad(), stack_calls() as stacks:
        assert_close(ours(ids, mask)[0], stock(ids, mask)[0])
    assert len(stacks) == 1
    with torch.no_grad(), torch.autocast("cpu"):
        assert_close(sf.freeze(ours)(ids, mask)[0].bfloat16(), stock(ids, mask)[0].bfloat16())


@pytest.mark.parametrize("skip_padding", [False, True])
def test_a_learned_mask_gets_its_gradient(skip_padding):
    stock = tiny("bert", "eager", AutoModel)
    ours = sf.accelerate(copy.deepcopy(stock), skip_padding=skip_padding)
    x = torch.randn(*MUCH_PADDING.shape, 16)
    mask = torch.where(MUCH_PADDING, 0, -torch.inf)[:, None, None].requires_grad_()
    assert_close(
        *(torch.autograd.grad(m.encoder(x, mask)[0].sin().sum(), mask) for m in (ours, stock))
    )


@pytest.mark.parametrize("skip_padding", [False, True])
@pytest.mark.parametrize("mask", [MASK, MUCH_PADDING])
def test_gradient_checkpointing_recomputes_the_same_dropout(skip_padding, mask):
    plain = sf.accelerate(tiny("bert"), skip_padding=skip_padding).train()
    checkpointed = copy.deepcopy(plain)
    checkpointed.gradient_checkpointing_enable({"use_reentrant": False})
    results, saved = [], []
    for model in (plain, checkpointed):
        torch.manual_seed(1)
        saved.append(0)

        def count(tensor):
            saved[-1] += 1
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(count, lambda t: t):
            results.append(run(model, mask))
    assert_close(*results)
    assert saved[1] < saved[0]


@pytest.mark.parametrize("lora_first", [True, False])
def test_every_lora_adapter_gets_stocks_gradient(lora_first):
    def with_lora(model):
        torch.manual_seed(2)
        targets = ["query", "value", "intermediate.dense"]
        return peft.get_peft_model(
            model, peft.LoraConfig(target_modules=targets, init_lora_weights=False)
        )

    stock = tiny("bert")
    ours = copy.deepcopy(stock)
    ours = sf.accelerate(with_lora(ours)) if lora_first else with_lora(sf.accelerate(ours))
    actual = run(ours)
    assert len(actual[1]) == 12 and all(gradient.any() for gradient in actual[1])
    assert_close(actual, run(with_lora(stock)))


def test_a_checkpoint_never_names_seqfuse(convert, tmp_path):
    stock = tiny("roberta")
    convert(copy.deepcopy(stock), skip_padding=True).save_pretrained(tmp_path)
    assert not any(b"seqfuse" in file.read_bytes() for file in tmp_path.iterdir())
    assert_close(run(AutoModelForMaskedLM.from_pretrained(tmp_path)), run(stock))


def test_a_lora_adapter_merges_into_a_frozen_model():
    stock, results = tiny("bert"), []
    for model in (sf.freeze(copy.deepcopy(stock)), stock):
        torch.manual_seed(2)
        config = peft.LoraConfig(target_modules=["query", "dense"], init_lora_weights=False)
        adapted, ids = peft.get_peft_model(model, config), torch.randint(30, (2, 5))
        results.append((adapted(ids).logits, adapted.merge_and_unload()(ids).logits))
    assert_close(*results)


def test_the_config_stays_as_it_is_and_can_ask_for_attentions(convert):
    model = tiny("bert", "eager", AutoModel)
    before = dict(vars(model.config))
    assert vars(convert(model).config) == before
    model.config.output_attentions = True
    with torch.no_grad():
        assert len(model(torch.randint(30, (2, 5))).attentions) == 2


def test_freeze_pickle_and_restore():
    stock = tiny("electra")
    frozen = pickle.loads(pickle.dumps(sf.freeze(copy.deepcopy(stock))))
    ids = torch.randint(30, (2, 5))
    for _ in range(5):
        assert_close(frozen(ids).logits, stock(ids).logits)
    assert len(packed(frozen)) == 15
    assert [type(m) for m in sf.restore(frozen).modules()] == [type(m) for m in stock.modules()]
    assert frozen.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_a_frozen_model_is_one_operator(family):
    stock = tiny(family, head=AutoModel, embedding_size=16)
    ours = sf.freeze(copy.deepcopy(stock))
    assert inspect.signature(ours.forward) == inspect.signature(stock.forward)
    ids = torch.randint(30, MASK.shape)
    ids[0, 2] = stock.config.pad_token_id  # RoBERTa gives it no position.
    assert_close(dict(ours(ids)), dict(pickle.loads(pickle.dumps(ours))(ids)))
    pooled = ["linear"] if hasattr(stock, "pooler") else []
    types = {} if family == "distilbert" else {"token_type_ids": torch.randint(2, ids.shape)}
    for arguments, keywords, whole in [
        ((ids,), {}, True),
        (
            (ids, torch.ones_like(ids)),
            {"return_dict": True, "output_attentions": False} | types,
            True,
        ),
        ((ids, MASK.long()), {}, True),
        ((ids,), {"position_ids": ids}, False),
        ((ids,), {"output_hidden_states": True}, False),
        ((), {"input_ids": ids}, True),
    ]:
        with our_calls() as calls:
            actual, expected = ours(*arguments, **keywords), stock(*arguments, **keywords)
        assert type(actual) is type(expected)
        assert_close(dict(actual), dict(expected))
        assert (calls == ["encoder", *pooled]) == whole
    assert_close(ours(ids, return_dict=False), stock(ids, return_dict=False))


def last(model):
    return model.encoder.layer[-1]


CHANGES = {
    "epsilon": lambda m: setattr(last(m).output.LayerNorm, "eps", 0.5),
    "bias in place": lambda m: last(m).output.dense.bias.data.mul_(3),
    "other memory": lambda m: setattr(last(m).output.dense.bias, "data", torch.ones(16)),
    "embeddings' epsilon": lambda m: setattr(m.embeddings.LayerNorm, "eps", 0.5),
    "positions in place": lambda m: m.embeddings.position_ids.data.clamp_(max=2),
    "one activation": lambda m: setattr(
        last(m).intermediate, "intermediate_act_fn", torch.nn.ReLU()
    ),
    "no bias": lambda m: setattr(last(m).output.dense, "bias", None),
    "scale": lambda m: [setattr(x.attention.self, "scaling", 0.01) for x in m.encoder.layer],
    "activation": lambda m: setattr(last(m).intermediate, "intermediate_act_fn", torch.nn.Tanh()),
    "hook": lambda m: last(m).attention.self.key.register_forward_hook(lambda _, x, y: -y),
    "stack's hook": lambda m: m.encoder.register_forward_pre_hook(lambda _, x: (-x[0],)),
    "forward": lambda m: setattr(m.embeddings.LayerNorm, "forward", torch.sin),
    "pooler": lambda m: setattr(m.pooler, "activation", torch.nn.Sigmoid()),
    "no pooler": lambda m: setattr(m, "pooler", None),
    "fewer layers": lambda m: m.encoder.layer.pop(0),
    "new table": lambda m: m.set_input_embeddings(torch.nn.Embedding(30, 16)),
    "max_norm": lambda m: setattr(m.embeddings.word_embeddings, "max_norm", 0.1),
    "dropout": lambda m: setattr(m.embeddings.dropout.train(), "p", 1.0),
    "weights": lambda m: m.load_state_dict({k: -v for k, v in m.state_dict().items()}),
    "dtype": lambda m: m.double(),
    "config": lambda m: setattr(m.config, "output_hidden_states", True),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_frozen_model_follows_changes_between_calls(change):
    stock = tiny("bert", head=AutoModel)
    ids, results = torch.randint(30, (2, 5)), []
    for model in (sf.freeze(copy.deepcopy(stock)), stock):
        model(ids)
        torch.manual_seed(3)
        CHANGES[change](model)
        results.append(dict(model(ids)))
    assert_close(*results)


@torch.no_grad()
def test_a_compiler_that_may_break_its_graph_leaves_a_frozen_model_one_operator():
    frozen, ids = sf.freeze(tiny("bert", head=AutoModel)), torch.randint(30, (2, 5))
    for fullgraph in (False, True):
        torch.compiler.reset()
        with our_calls() as calls:
            y = torch.compile(frozen, fullgraph=fullgraph, backend="aot_eager")(ids)[0]
        assert_close(y, frozen(ids)[0])
        assert fullgraph or calls == ["encoder", "linear"]


def test_compile_with_a_full_graph():
    model = sf.accelerate(tiny("bert"))
    assert_close(run(torch.compile(model, fullgraph=True, backend="aot_eager")), run(model))
    with torch.no_grad():
        ids, frozen = torch.randint(30, (2, 5)), sf.freeze(model)
        compiled = torch.compile(frozen, fullgraph=True, backend="aot_eager")
        assert_close(frozen(ids).logits, compiled(ids).logits)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize(
    ("family", "settings"),
    [("gemma", {"num_key_value_heads": 1}), ("gpt_neox", {}), ("bert", {"is_decoder": True})],
)
def test_other_families_get_the_attention_core_under_sdpa(family, settings, implementation):
    stock = tiny(family, implementation, transformers.AutoModelForCausalLM, **settings)
    ours = sf.accelerate(copy.deepcopy(stock))
    assert_close(run(ours, use_cache=False), run(stock, use_cache=False))
    ran = stock_kernels(lambda: run(ours))
    assert not {"aten::scaled_dot_product_attention", "aten::layer_norm"} & set(ran)
    assert ("aten::softmax" in ran) == (implementation == "eager")  # That is the model's own code.
    prompt, greedy = (
        torch.randint(3, 30, (70, 3)),
        {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0},
    )
    assert torch.equal(ours.generate(prompt, **greedy), stock.generate(prompt, **greedy))


@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", AutoModel),
        (
            "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
            transformers.AutoModelForSequenceClassification,
        ),
    ],
)
@torch.no_grad()
def test_a_real_model(name, head):
    batch = AutoTokenizer.from_pretrained(name)(TEXTS, padding=True, return_tensors="pt")
    model = head.from_pretrained(name)
    expected = copy.deepcopy(model).double()(**batch)[0]
    assert_close(sf.freeze(model)(**batch)[0], expected)
    assert all(entry.fused for entry in sf.report(model))


def test_fine_tuning_a_real_bert_follows_stock():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    batch = AutoTokenizer.from_pretrained(name)(TEXTS, padding=True, return_tensors="pt")
    stock = transformers.BertForSequenceClassification.from_pretrained(name).eval()
    curves = []
    for model in (sf.accelerate(copy.deepcopy(stock), skip_padding=True), stock):
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.02), []
        for _ in range(5):
            losses.append(model(**batch, labels=torch.tensor([1, 0, 1])).loss)
            optimizer.zero_grad()
            losses[-1].backward()
            optimizer.step()
        curves.append(torch.stack(losses))
    assert curves[0][-1] < curves[0][0]
    assert_close(*curves)
