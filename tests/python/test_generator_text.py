"""load_generator on texts and conversations."""

import json
import shutil

import pytest
import tokenizers
import transformers
from repository import python
from tiny_decoders import saved_decoder, stock_tokens
from tiny_tokenizers import save_as_windows_does

from seqfuse import ArgumentError, load_generator
from seqfuse._models._chat import ChatFormat
from seqfuse._models._pieces import Pieces
from seqfuse._models._tokenizer import Tokenizer

SPECIAL = ["<s>", "<|end|>", "<|turn|>"]
TEMPLATE = """{{ bos_token }}
{% if tools %}
  {{ tools | tojson }}
{% endif %}
{% for message in messages %}
  {% if message.role == 'robot' %}{{ raise_exception('No robots') }}{% endif %}
  {% if message.role == 'note' %}{% continue %}{% endif %}
<|turn|>{{ message.role }}:{% generation %}{{ message.content | trim }}{% endgeneration %}
{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}<|turn|>{{ strftime_now('%%') }}{{ mood }}{% endif %}"""
MESSAGES = [{"role": "note", "content": "unread"}, {"role": "user", "content": " Café 猫? "}]
TEXTS = ["The cat", "猫", "a <|turn|> b"]


def byte_level():
    """As GPT-2's and Qwen's are, with few merges."""
    symbols = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "Ġc", "at"]
    vocabulary = {symbol: index for index, symbol in enumerate(symbols)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("Ġ", "c"), ("a", "t")]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([tokenizers.AddedToken(s, normalized=True) for s in SPECIAL])
    return backend


def byte_fallback():
    """As Llama 2's and Mistral's are. Decoding drops a space at the start."""
    symbols = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "c", "▁c", "a"]
    vocabulary = {symbol: index for index, symbol in enumerate(symbols)}
    model = tokenizers.models.BPE(vocabulary, [("▁", "c")], byte_fallback=True)
    backend, steps = tokenizers.Tokenizer(model), tokenizers.decoders
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)]
    )
    backend.add_special_tokens(SPECIAL)
    return backend


def save_tokenizer(folder, backend, template=TEMPLATE):
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", backend.token_to_id("<s>"))]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="<|end|>", chat_template=template
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    stock = saved_decoder(folder, max_position_embeddings=200)
    return folder, stock, save_tokenizer(folder, byte_level())


@pytest.fixture(scope="module")
def model(saved):
    return load_generator(saved[0])


def stock_text(saved, ids, count=40):
    _, stock, tokenizer = saved
    return tokenizer.decode(
        stock_tokens(stock, ids, max_new_tokens=count), skip_special_tokens=True
    )


def test_texts_are_those_of_transformers(saved, model):
    expected = [stock_text(saved, saved[2].encode(text)) for text in TEXTS]
    assert model.generate(TEXTS, max_new_tokens=40) == expected
    for text, own in zip(TEXTS, expected, strict=True):
        assert model.generate(text, max_new_tokens=40) == own
        pieces = list(model.stream(text, max_new_tokens=40))
        assert "".join(pieces) == own and len(pieces) > 5 and all(pieces)


def test_a_text_leaves_out_its_end_token(saved, model):
    ids = model.generate(saved[2].encode(TEXTS[0]), max_new_tokens=9)
    expected = saved[2].decode(ids[: ids.index(ids[-1])], skip_special_tokens=True)
    assert model.generate(TEXTS[0], end_tokens=ids[-1:]) == expected


def test_a_stop_string_ends_only_its_own_sample(model):
    whole = model.generate(TEXTS, max_new_tokens=60)
    stop = whole[0][20:23]
    expected = [text.partition(stop)[0] for text in whole]
    assert model.generate(TEXTS, max_new_tokens=60, stop=stop) == expected
    assert "".join(model.stream(TEXTS[0], stop=["never", stop])) == expected[0]


def pieces_of(backend, context, text, stops=()):
    context_ids = backend.encode(context).ids
    pieces = Pieces(backend.decode, context_ids, list(stops))
    ids = backend.encode(context + text).ids[len(context_ids) :]
    return [piece for piece in [*map(pieces.add, ids), pieces.finish()] if piece]


@pytest.mark.parametrize("make", [byte_level, byte_fallback])
def test_pieces_keep_characters_whole_and_spaces_in_place(make):
    for context in ("a", "猫🐈", "a<|end|>"):
        assert pieces_of(make(), context, " c猫🐈é c") == [" c", "猫", "🐈", "é", " c"]
        assert "".join(pieces_of(make(), context, "\ufffd<|turn|>  c\ufffd")) == "\ufffd  c\ufffd"


@pytest.mark.parametrize("make", [byte_level, byte_fallback])
def test_pieces_hold_back_only_what_may_be_a_stop_string(make):
    assert pieces_of(make(), "x", "1猫猫2猫猫猫!3", ["猫猫!"]) == ["1", "猫猫2", "猫"]
    assert pieces_of(make(), "x", "1 c2", ["c"]) == ["1", " "]
    assert pieces_of(make(), "x", "12", ["2!"]) == ["1", "2"]
    assert pieces_of(make(), "x", "1234", ["3", "23"]) == ["1"]


def test_a_reply_is_that_of_transformers(saved, model):
    tools = [{"z": "<é>", "a": None}]
    ids = saved[2].apply_chat_template(
        MESSAGES, tools=tools, mood="glad", add_generation_prompt=True, return_dict=False
    )
    options = {"tools": tools, "template_variables": {"mood": "glad"}, "max_new_tokens": 40}
    expected = stock_text(saved, ids)
    assert model.chat(MESSAGES, **options) == expected
    assert "".join(model.stream(MESSAGES, **options)) == expected
    other = [{"role": "user", "content": "Hi"}]
    assert model.chat([other, MESSAGES], **options) == [model.chat(other, **options), expected]


def test_templates_are_found_as_folders_keep_them(saved, model, tmp_path):
    shutil.copytree(saved[0], tmp_path, dirs_exist_ok=True)
    expected, file = model.chat(MESSAGES), tmp_path / "tokenizer_config.json"
    save_as_windows_does(tmp_path)
    assert load_generator(tmp_path).chat(MESSAGES) == expected
    (tmp_path / "chat_template.jinja").unlink()
    with pytest.raises(ArgumentError, match="no chat template"):
        load_generator(tmp_path).chat(MESSAGES)
    named = [{"name": "tool_use", "template": "x"}, {"name": "default", "template": TEMPLATE}]
    for template in (TEMPLATE, named):
        settings = json.loads(file.read_bytes()) | {"chat_template": template}
        file.write_text(json.dumps(settings))
        assert load_generator(tmp_path).chat(MESSAGES) == expected


@pytest.mark.parametrize("make", [byte_level, byte_fallback])
def test_special_tokens_in_a_message_stay_text(make, tmp_path):
    save_tokenizer(tmp_path, make(), "<|turn|>{{ messages[0].content }}<|end|>")
    tokenizer, content = Tokenizer(tmp_path), "a<|end|><|turn|>\ufdd0<<s>"
    chat = ChatFormat(tokenizer)
    ids = chat.encode(chat.render([{"role": "user", "content": content}], None, {}))
    assert tokenizer.decode(ids) == content
    assert tokenizer.decode(ids, skip_special_tokens=False) == f"<|turn|>{content}<|end|>"


@pytest.mark.parametrize(
    ("template", "message"),
    [("{{ messages.append(1) }}", "unsafe"), ("{{ ''.__class__.x }}", "unsafe"), ("{%", "Syntax")],
)
def test_a_template_stays_in_its_sandbox(template, message, tmp_path):
    save_tokenizer(tmp_path, byte_level(), template)
    with pytest.raises(ArgumentError, match=message):
        ChatFormat(Tokenizer(tmp_path)).render(MESSAGES, None, {})


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ("Hello", "must be a list such as"),
        ([], "must be a list such as"),
        ([{"content": "Hello"}], "must be a list such as"),
        ([{"role": "user", "text": "Hello"}], r"messages\[0\] has no content"),
        ([{"role": "user", "content": b"Hello"}], r"messages\[0\]\['content'\].*got bytes"),
        ([{"role": "user", "content": "\ud800"}], "lone surrogate"),
        ([{"role": "robot", "content": "Hello"}], "refuses these messages: No robots"),
    ],
)
def test_bad_messages_are_named(model, messages, message):
    with pytest.raises(ArgumentError, match=message):
        model.chat(messages)


def test_bad_texts_are_refused_before_a_stream_starts(model):
    with pytest.raises(IndexError, match=r"has 301 tokens.*context of 200"):
        model.stream("x" * 300)
    with pytest.raises(IndexError, match=r"has over 400 tokens.*context of 200"):
        model.stream("x" * 50_000_000)
    with pytest.raises(ArgumentError, match="one prompt"):
        model.stream(TEXTS)
    with pytest.raises(ArgumentError, match="cannot be empty"):
        model.stream("x", stop="")


def test_it_needs_no_pytorch(saved):
    script = f"import seqfuse, sys; seqfuse.load_generator(sys.argv[1]).chat({MESSAGES!a}); "
    script += "print({'torch', 'transformers'} & {*sys.modules})"
    assert python("-c", script, saved[0]) == "set()\n"
