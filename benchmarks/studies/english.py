"""Real text, from Python's own manual, its sound, and what an encoder makes of it."""

import io
import subprocess
import wave
from functools import cache
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


@cache
def paragraphs() -> list[str]:
    """Those that are prose, each once."""
    pieces = (" ".join(text.split()) for text in "\n\n".join(topics.values()).split("\n\n"))
    return [
        text
        for text in dict.fromkeys(pieces)
        if len(text) > 60 and sum(c.isalpha() or c == " " for c in text) > 0.92 * len(text)
    ]


def speech(texts: list[str], seconds: int, pause: int) -> Tensor:
    """espeak-ng reading them, with pauses between, over faint noise, at 16 kHz."""
    text = f' <break time="{pause}s"/> '.join(texts)
    sound = subprocess.check_output(["espeak-ng", "-m", "--stdout"], input=text.encode())
    with wave.open(io.BytesIO(sound)) as file:
        rate, frames = file.getframerate(), file.readframes(seconds * file.getframerate())
    samples = torch.frombuffer(bytearray(frames), dtype=torch.int16) / 32768
    assert len(samples) == seconds * rate
    samples = functional.interpolate(samples[None, None], seconds * 16000, mode="linear")[0, 0]
    return samples + 0.003 * torch.randn(len(samples), generator=torch.manual_seed(0))


def batch_of(tokenizer: Any, lengths: list[int]) -> dict[str, Tensor]:
    """Passages that are cut to these numbers of tokens, and padded."""
    passages = (" ".join(paragraphs()[8 * i : 8 * i + 8]) for i in range(len(lengths)))
    texts = [
        tokenizer(passage, truncation=True, max_length=length)
        for passage, length in zip(passages, lengths, strict=True)
    ]
    batch = dict(tokenizer.pad(texts, return_tensors="pt"))
    assert batch["attention_mask"].sum(1).tolist() == lengths
    return batch


def pooled(hidden: Any, mask: Tensor) -> Tensor:
    """Each text's mean over its tokens, at unit length."""
    sums = torch.as_tensor(hidden).double().where(mask[..., None] == 1, 0).sum(1)
    return sums / sums.norm(dim=1, keepdim=True)


def error(embeddings: Tensor, exact: Tensor) -> Tensor:
    """1 - cosine, for each text."""
    return (embeddings - exact).square().sum(1) / 2
