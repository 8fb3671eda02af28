"""Embeds each line of a text file, and prints the most alike pair. Needs only seqfuse[text]."""

import argparse
from pathlib import Path

import numpy as np

import seqfuse

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default=MODEL, help="a folder, or a name on the Hub")
    parser.add_argument("--precision", choices=["bfloat16", "int8"])
    parser.add_argument("--save", metavar="FILE", help="writes the non-empty lines' vectors (.npy)")
    arguments = parser.parse_args()
    text = arguments.file.read_text("utf-8-sig")
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    if len(lines) < 2:
        parser.error(f"{arguments.file} must have at least two lines of text")

    vectors = seqfuse.load_encoder(arguments.model, arguments.precision).encode(lines)
    if arguments.save:
        np.save(arguments.save, vectors)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    rows = (vectors[:i] @ vectors[i] for i in range(1, len(lines)))
    score, first, second = max((row.max(), row.argmax(), len(row)) for row in rows)
    print(f"{score:.2f}  {lines[first]}\n      {lines[second]}")


if __name__ == "__main__":
    main()
