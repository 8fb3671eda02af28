"""Tokenizers' files as checkpoints have them, with few enough tokens for a tiny model."""

import json

WORDS = ["the", "The", "cat", "Cat", "sat", "mat", "café", "cafe", "猫", "##s", "q", ":", "."]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, "a\u2028b", "on"]
AWKWARD = [
    "The Cats sat on the mat.",
    "",
    " \t\r\n",
    "Café 猫猫 🐈 cat\0s",
    "the [SEP] cat [MASK] [PAD] </s> <mask><|endoftext|>",
    "the cat sat. " * 300,
    "cat" * 2000 + " sat",
]


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content, indent=1))


def write_word_pieces(folder, **settings):
    (folder / "vocab.txt").write_text("".join(token + "\n" for token in VOCABULARY))
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "BertTokenizer"} | settings)


def write_byte_pairs(folder, kind="RobertaTokenizer", **settings):
    merges = ["Ġ c", "a t", "Ġc at", "h e", "# #"]
    tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "<|endoftext|>", *"ĠTChecatsmon.#"]
    tokens += [merge.replace(" ", "") for merge in merges]
    write_json(folder / "vocab.json", {token: i for i, token in enumerate(tokens)})
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *merges, ""]))
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": kind} | settings)


def save_as_windows_does(folder):
    for file in folder.rglob("*"):
        if file.suffix in (".json", ".txt", ".jinja"):
            file.write_text(file.read_text(), "utf-8-sig", newline="\r\n")
