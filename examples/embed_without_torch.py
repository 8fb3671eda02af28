"""Embeds each line of a text file, and prints the most alike pair. Needs seqfuse and tokenizers."""

import argparse
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download  # It comes with tokenizers.
from tokenizers import Tokenizer

import seqfuse

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
FILES = ["*config*.json", "modules.json", "model.safetensors", "tokenizer.json"]


def embed(lines: list[str], folder: Path, precision: str | None) -> np.ndarray:
    model = seqfuse.load_encoder(folder, precision)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(model.max_tokens)
    vectors = []
    for first in range(0, len(lines), 64):
        texts = [text.ids for text in tokenizer.encode_batch(lines[first : first + 64])]
        offsets = np.cumsum([0, *map(len, texts)])
        vectors.append(model.embed(np.concatenate(texts), token_offsets=offsets))
    return np.concatenate(vectors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", metavar="FOLDER", help=f"by default, it downloads {MODEL}")
    parser.add_argument("--precision", choices=["bfloat16", "int8"])
    parser.add_argument("--save", metavar="FILE", help="writes the non-empty lines' vectors (.npy)")
    arguments = parser.parse_args()
    text = arguments.file.read_text("utf-8-sig")
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    if len(lines) < 2:
        parser.error(f"{arguments.file} must have at least two lines of text")

    folder = Path(arguments.model or snapshot_download(MODEL, allow_patterns=FILES))
    vectors = embed(lines, folder, arguments.precision)
    if arguments.save:
        np.save(arguments.save, vectors)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    rows = (vectors[:i] @ vectors[i] for i in range(1, len(lines)))
    score, first, second = max((row.max(), row.argmax(), len(row)) for row in rows)
    print(f"{score:.2f}  {lines[first]}\n      {lines[second]}")


if __name__ == "__main__":
    main()
