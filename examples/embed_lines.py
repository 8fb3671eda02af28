"""Embeds each line of a text file with MiniLM, and prints the most alike pairs."""

import argparse
from pathlib import Path

import torch
from transformers import AutoModel, AutoTokenizer

import seqfuse.torch

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MAX_TOKENS = 256  # From its sentence_bert_config.json. Its tokenizer would allow 512.


@torch.no_grad()
def embed(lines: list[str]) -> torch.Tensor:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = seqfuse.torch.freeze(AutoModel.from_pretrained(MODEL), skip_padding=True)
    sums = []
    for first in range(0, len(lines), 64):
        texts = lines[first : first + 64]
        batch = tokenizer(
            texts, padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt"
        )
        sums.append((model(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1))
    return torch.nn.functional.normalize(torch.cat(sums))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument(
        "--save", metavar="FILE", help="writes the vectors of the non-empty lines, with torch.save"
    )
    arguments = parser.parse_args()
    text = arguments.file.read_text("utf-8-sig")
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    if len(lines) < 2:
        parser.error(f"{arguments.file} must have at least two lines of text")

    vectors = embed(lines)
    if arguments.save:
        torch.save(vectors, arguments.save)
    scores, partners = (vectors @ vectors.T).triu(1).max(1)
    for index in scores[:-1].argsort(descending=True)[:3]:
        print(f"{scores[index]:.2f}  {lines[index]}\n      {lines[partners[index]]}")


if __name__ == "__main__":
    main()
