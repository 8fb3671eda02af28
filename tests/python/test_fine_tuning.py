"""transformers' language models with labels, and the trainers, against stock."""

import copy
import pickle
from collections import Counter
from unittest import mock

import pytest
import torch
import transformers
from support import assert_close, attended_tokens, our_calls
from tiny_families import GENERATORS, LAYERS, RIGHT, TEXT_ENCODERS, inputs_for, tiny
from tiny_tokenizers import WORDS, write_word_pieces

import seqfuse.torch as sf

HEADS = dict.fromkeys(TEXT_ENCODERS, transformers.AutoModelForMaskedLM) | GENERATORS
SOME = ["bert", "modernbert", "llama", "gpt2", "bart", "t5"]
OURS = "linear_cross_entropy"


def both(name, **settings):
    stock = tiny(name, head=HEADS[name], **settings)
    if hasattr(stock, "final_logits_bias"):
        stock.final_logits_bias.normal_()
    return sf.accelerate(copy.deepcopy(stock)), stock


def labelled(model):
    inputs = inputs_for(model)
    ids = inputs.pop("decoder_input_ids", inputs.get("input_ids"))
    return inputs | {"labels": ids.masked_fill((ids == 1) | (ids % 4 == 0), -100)}


def step(model, then=lambda outputs: outputs[0], **keywords):
    outputs = model(**labelled(model) | keywords)
    trained = [p for p in model.parameters() if p.requires_grad]
    gradients = torch.autograd.grad(then(outputs), trained, materialize_grads=True)
    return outputs[:2], gradients


def layout(outputs):
    return type(outputs), [(name, getattr(x, "dtype", type(x))) for name, x in outputs.items()]


@pytest.mark.parametrize("name", HEADS)
def test_loss_logits_and_gradients_are_stocks(name):
    ours, stock = both(name)
    with our_calls() as calls:
        actual = step(ours)
    assert calls.count(OURS) == calls.count(OURS + "_backward") == 1
    assert_close(actual, step(stock))
    assert "Div" in type(actual[0][0].grad_fn).__name__  # Stock's would be NllLoss.
    with torch.inference_mode():
        actual, expected = (model(**labelled(model)) for model in (ours, stock))
    assert layout(actual) == layout(expected)
    assert_close(actual[:2], expected[:2])


@pytest.mark.parametrize("name", SOME)
def test_a_second_loss_on_edited_logits(name):
    def then(outputs):
        assert type(outputs) is tuple
        outputs[1][..., :5] = 0
        return outputs[0] + outputs[1].sin().mean()

    assert_close(*(step(model, then, return_dict=False) for model in both(name)))


@pytest.mark.parametrize("name", SOME)
def test_default_arguments_are_fused_under_autocast(name):
    ours, stock = both(name)
    with torch.autocast("cpu"):
        with our_calls() as calls:
            actual = step(ours)
        assert_close(actual, step(stock), torch.bfloat16)
        actual, expected = (model(**labelled(model)) for model in (ours, stock))
    counts = Counter(calls)
    assert counts[OURS] == 1
    assert counts["feed_forward"] == LAYERS * (1 + stock.config.is_encoder_decoder)
    assert layout(actual) == layout(expected)


@pytest.mark.parametrize("name", ["qwen3", "gpt2", "t5"])
@torch.no_grad()
def test_a_cache_that_was_filled_under_autocast_can_be_continued(name):
    def continued(model):
        inputs = inputs_for(model, torch.ones_like(RIGHT))
        outputs = model(**inputs)
        field = next(name for name in outputs if name in ("cache", "past_key_values"))
        ids = "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"
        inputs |= {ids: inputs[ids][:, :1], "attention_mask": None, field: outputs[field]}
        return model(**inputs).logits, [entry[0] for entry in outputs[field]]

    with torch.autocast("cpu"):
        actual, expected = map(continued, both(name))
    assert [keys.dtype for keys in actual[1]] == [keys.dtype for keys in expected[1]]
    assert_close(actual, expected, torch.bfloat16)


@pytest.mark.parametrize("name", ["llama", "modernbert", "bert"])
@pytest.mark.parametrize(
    "keywords",
    [
        {"num_items_in_batch": torch.tensor(50)},
        {"num_items_in_batch": 7.5},
        {"shift_labels": torch.arange(27).view(3, 9)},
        {"ignore_index": 5, "labels": torch.arange(27).view(3, 9) % 7},
    ],
    ids=lambda keywords: next(iter(keywords)),
)
def test_arguments_of_the_loss(name, keywords):
    assert_close(*(step(model, **keywords) for model in both(name)))


def own_loss(model):
    model.loss_function = lambda logits, labels, **_: logits.square().mean()


def hooked_head(model):
    model.get_output_embeddings().register_forward_hook(lambda _, __, y: 2 * y)


def hook_around_the_head(model):
    model.cls.register_forward_hook(lambda _, __, y: y.mul_(2))


def adapter(model):
    model.lm_head = torch.nn.Sequential(model.lm_head, torch.nn.Tanh())


def own_criterion(model):
    model.mlm_loss_fct.label_smoothing = 0.3


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("llama", own_loss),
        ("llama", hooked_head),
        ("llama", adapter),
        ("bert", hook_around_the_head),
        ("distilbert", own_criterion),
    ],
)
def test_a_changed_head_or_loss_runs_as_it_is(name, change):
    ours, stock = both(name)
    step(ours)
    change(ours), change(stock)
    with our_calls() as calls:
        assert_close(step(ours), step(stock))
    assert OURS not in calls


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_a_patched_cross_entropy_is_called(name):
    models = both(name)
    with mock.patch("torch.nn.functional.cross_entropy", lambda x, *_, **__: x.square().mean()):
        assert_close(*map(step, models))


def test_logits_that_the_model_goes_on_to_change():
    config = transformers.Gemma3TextConfig(
        **tiny("llama").config.to_diff_dict() | {"rope_parameters": None},
        final_logit_softcapping=2.0,
    )
    stock = transformers.Gemma3ForCausalLM(config)
    assert_close(step(sf.accelerate(copy.deepcopy(stock))), step(stock))


def test_a_base_with_lora_trains_through_a_head_that_does_not():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    stock = peft.get_peft_model(both("llama")[1], config)
    with our_calls() as calls:
        assert_close(step(sf.accelerate(copy.deepcopy(stock))), step(stock))
    assert OURS in calls


def test_sparse_prediction():
    assert_close(*map(step, both("modernbert", sparse_prediction=True)))


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_a_label_out_of_range_has_stocks_error(name):
    with pytest.raises(IndexError, match="Target 30 is out of bounds"):
        step(both(name)[0], labels=torch.full((3, 9), 30))


def test_a_head_that_is_frozen_pickled_or_restored():
    ours, stock = both("bert")
    with our_calls() as calls, torch.no_grad():
        loss = pickle.loads(pickle.dumps(sf.freeze(ours)))(**labelled(ours)).loss
    assert OURS in calls
    assert_close(loss, stock(**labelled(stock)).loss)
    assert "forward" not in vars(sf.restore(ours))


def training_arguments(kind, folder, **more):
    return kind(
        folder,
        max_steps=50,
        learning_rate=1e-3,
        per_device_train_batch_size=2,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        use_cpu=True,
        disable_tqdm=True,
        **more,
    )


def losses_of(trainer):
    trainer.train()
    return torch.tensor([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])


def test_trainer_with_gradient_accumulation_follows_stock(tmp_path):
    pytest.importorskip("accelerate")
    ids = torch.randint(3, 30, (16, 9))
    labels = ids.masked_fill(torch.arange(9) >= torch.randint(2, 10, (16, 1)), -100)
    data = [{"input_ids": x, "labels": y} for x, y in zip(ids, labels, strict=True)]
    arguments = training_arguments(
        transformers.TrainingArguments, tmp_path, gradient_accumulation_steps=2
    )
    with our_calls() as calls:
        actual, expected = (
            losses_of(transformers.Trainer(model, arguments, train_dataset=data))
            for model in both("llama", num_hidden_layers=1)
        )
    assert calls.count(OURS) == 100 and expected[-1] < expected[0]
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-4)  # It logs four decimals.


@pytest.fixture
def embedders(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    tiny("bert", hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0).save_pretrained(
        tmp_path
    )
    write_word_pieces(tmp_path)
    stock = library.SentenceTransformer(str(tmp_path))
    return sf.accelerate(copy.deepcopy(stock)), stock


def embedded(model):
    texts = [" ".join(WORDS[:count]) for count in (2, 9, 5)]
    features = dict(model.tokenizer(texts, padding=True, return_tensors="pt"))
    with attended_tokens() as rows:
        y = model(features)["sentence_embedding"]
    mask, parameters = features["attention_mask"], list(model.parameters())
    gradients = torch.autograd.grad(y.sin().sum(), parameters, materialize_grads=True)
    return (y, gradients), rows and rows[-1] == mask.sum() < mask.numel()


def test_a_sentence_transformer_skips_padding_while_it_trains(embedders):
    ours, stock = embedders
    expected, _ = embedded(stock)
    for training in (False, True):
        actual, skips = embedded(ours.train(training))
        assert_close(actual, expected)
        assert skips == training
    ours.forward = torch.autocast("cpu")(ours.forward)  # As Trainer does for bf16=True.
    assert embedded(ours)[1]
    ours.register_forward_hook(lambda *_: None)
    assert not embedded(ours)[1]


def test_a_classifier_skips_padding_inside_a_trainers_wrapper():
    model = sf.accelerate(tiny("bert", head=transformers.AutoModelForSequenceClassification))
    model.forward = torch.autocast("cpu")(model.forward)
    with attended_tokens() as rows:
        model.train()(**inputs_for(model), labels=torch.tensor([0, 1, 0])).loss.backward()
    assert rows == [RIGHT.sum()] * LAYERS
