"""A folder's tokenizer gives the ids that transformers' gives."""

import sys

import pytest
import transformers
from tiny_tokenizers import (
    AWKWARD,
    save_as_windows_does,
    write_byte_pairs,
    write_json,
    write_word_pieces,
)

from seqfuse import ArgumentError
from seqfuse._models._tokenizer import Tokenizer

TEXTS = [*AWKWARD, "a <new> word, and a <Role>"]
NEW = {"20": {"content": "<new>", "special": False}, "21": {"content": "<Role>", "special": True}}


@pytest.mark.parametrize(
    ("write", "settings"),
    [
        (write_word_pieces, {}),
        (write_word_pieces, {"do_lower_case": False, "truncation_side": "left"}),
        (write_word_pieces, {"strip_accents": False, "tokenize_chinese_chars": False}),
        (write_word_pieces, {"split_special_tokens": True}),
        (write_word_pieces, {"added_tokens_decoder": NEW}),
        (write_word_pieces, {"additional_special_tokens": ["<Role>"]}),
        (write_byte_pairs, {}),
        (write_byte_pairs, {"add_prefix_space": True}),
        (write_byte_pairs, {"kind": "GPT2Tokenizer"}),
    ],
)
def test_ids_are_those_of_transformers(tmp_path, write, settings):
    write(tmp_path, **settings)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    expected = theirs(TEXTS)["input_ids"]
    theirs.backend_tokenizer.enable_truncation(5, direction=theirs.truncation_side)
    theirs.backend_tokenizer.enable_padding(length=64)
    theirs.save_pretrained(tmp_path / "whole")
    for change in (lambda _: None, save_as_windows_does):
        change(tmp_path)
        for folder in (tmp_path, tmp_path / "whole"):
            assert list(map(Tokenizer(folder).encode, TEXTS)) == expected
            assert Tokenizer(folder).truncates_left == ("truncation_side" in settings)


def test_the_settings_win_over_tokenizer_json(tmp_path):
    write_word_pieces(tmp_path)
    transformers.AutoTokenizer.from_pretrained(tmp_path).save_pretrained(tmp_path)
    write_word_pieces(tmp_path, do_lower_case=False)
    assert Tokenizer(tmp_path).encode("The the") == [2, 6, 5, 3]
    assert Tokenizer(tmp_path, lower_case=True).encode("The Café") == [2, 5, 11, 3]
    assert Tokenizer(tmp_path, overrides={"do_lower_case": True}).encode("Café") == [2, 12, 3]


def test_the_files_are_needed_only_at_first(tmp_path):
    write_word_pieces(tmp_path)
    write_json(tmp_path / "added_tokens.json", {"<b>": 21, "<a>": 20})
    (tmp_path / "chat_template.jinja").write_text("a\nb", "utf-8-sig", newline="\r\n")
    tokenizer = Tokenizer(tmp_path)
    for file in tmp_path.iterdir():
        file.unlink()
    assert tokenizer.encode("<a> cats <b>") == [2, 20, 7, 14, 21, 3]
    assert tokenizer.decode([2, 7, 14, 3]) == "cats"
    assert tokenizer.settings["chat_template"] == "a\nb"
    assert tokenizer.special_tokens["sep_token"] == "[SEP]"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("vocab.txt", None, "no tokenizer.json, nor vocab.txt. Pass token ids"),
        ("vocab.txt", b"[PAD]\n", r"vocab.txt lacks \[UNK\]"),
        ("vocab.txt", b"\xff\xfe", "cannot read .*vocab.txt: 'utf-8'.* save it again"),
        ("tokenizer.json", b'{"version": "1.0", ', "cannot read .*tokenizer.json: EOF"),
        ("tokenizer_config.json", b"[]", "cannot read .*tokenizer_config.json"),
        ("tokenizer_config.json", b'{"tokenizer_class": "Own"}', "has no tokenizer.json. Pass"),
        ("special_tokens_map.json", b'{"sep_token": {}}', "files in .* have a bad field"),
    ],
)
def test_a_missing_or_damaged_file_is_named(tmp_path, name, content, message):
    write_word_pieces(tmp_path)
    (tmp_path / name).unlink() if content is None else (tmp_path / name).write_bytes(content)
    with pytest.raises(ArgumentError, match=message):
        Tokenizer(tmp_path).encode("cat")


def test_a_missing_package_is_named(tmp_path, monkeypatch):
    write_word_pieces(tmp_path)
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(ImportError, match=r"pip install 'seqfuse\[text\]'"):
        Tokenizer(tmp_path).encode("cat")
