"""Trains two character language models with stock PyTorch and with seqfuse, from the same start.

Then runs them, and a larger encoder, at each precision.
"""

import argparse
import copy
import sys
import time
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn

import seqfuse.torch

CONTEXT = 128
BATCH = 16
REPORTS = 6
# Both runs add the same numbers in different orders, and training slowly magnifies the difference.
LOSS_TOLERANCE = 0.02
# Of the largest error in an output, relative to the largest output.
ERROR_TOLERANCES = {"exact": 1e-4, "bfloat16": 0.03, "int8": 0.1}


class LstmModel(nn.Module):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.characters = nn.Embedding(vocabulary, 64)
        self.lstm = nn.LSTM(64, 128, num_layers=2, batch_first=True)
        self.norm = nn.LayerNorm(128)
        self.head = nn.Linear(128, vocabulary)

    def forward(self, text: Tensor) -> Tensor:
        return self.head(self.norm(self.lstm(self.characters(text))[0]))


class TransformerModel(nn.Module):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.characters = nn.Embedding(vocabulary, 128)
        self.positions = nn.Embedding(CONTEXT, 128)
        layer = nn.TransformerEncoderLayer(
            128, 4, 512, 0.0, "gelu", batch_first=True, norm_first=True
        )
        self.layers = nn.TransformerEncoder(layer, 2, nn.LayerNorm(128), enable_nested_tensor=False)
        self.head = nn.Linear(128, vocabulary)
        self.mask = nn.Buffer(nn.Transformer.generate_square_subsequent_mask(CONTEXT))

    def forward(self, text: Tensor) -> Tensor:
        x = self.characters(text) + self.positions(torch.arange(CONTEXT, device=text.device))
        return self.head(self.layers(x, self.mask, is_causal=True))


class Trainer:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.optimizer = torch.optim.Adam(model.parameters(), lr=2e-3, fused=True)
        self.losses: list[float] = []
        self.seconds: list[float] = []

    def step(self, batch: Tensor) -> None:
        start = time.perf_counter()
        logits = self.model(batch[:, :-1])
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.losses.append(loss.item())  # It waits for a GPU.
        self.seconds.append(time.perf_counter() - start)

    def loss(self, steps: int) -> float:
        return sum(self.losses[-steps:]) / steps

    def speed(self) -> float:
        """In characters a second, leaving out the first step, which sets things up."""
        return BATCH * CONTEXT * (len(self.seconds) - 1) / sum(self.seconds[1:])


def sample(text: Tensor) -> Tensor:
    """A batch of passages, each with the character that follows it."""
    starts = torch.randint(len(text) - CONTEXT, (BATCH, 1))
    return text[starts + torch.arange(CONTEXT + 1)]


def race_training(name: str, model: nn.Module, text: Tensor, steps: int) -> bool:
    """The two take turns at each batch, so a busy machine slows both alike."""
    stock, fused = Trainer(model), Trainer(seqfuse.torch.accelerate(copy.deepcopy(model)))
    print(f"\n{name}, {sum(p.numel() for p in model.parameters()):,} parameters")
    print(f"{'':6}{'loss':^20}{'characters a second':^24}")
    print(f"{'step':>6}{'PyTorch':>10}{'seqfuse':>10}{'PyTorch':>12}{'seqfuse':>12}")
    interval = max(steps // REPORTS, 2)
    for step in range(1, steps + 1):
        batch = sample(text)
        stock.step(batch)
        fused.step(batch)
        if step % interval == 0:
            losses = f"{stock.loss(interval):10.4f}{fused.loss(interval):10.4f}"
            print(f"{step:6}{losses}{stock.speed():12,.0f}{fused.speed():12,.0f}", flush=True)
    gap = abs(fused.loss(interval) / stock.loss(interval) - 1)
    print(
        f"The losses differ by {gap:.2%}. "
        f"seqfuse trains {fused.speed() / stock.speed():.2f}x as fast."
    )
    return gap < LOSS_TOLERANCE


def race_inference(name: str, model: nn.Module, x: Tensor) -> bool:
    print(f"\n{name}, against stock PyTorch in float32")
    agreed = True
    for precision, tolerance in ERROR_TOLERANCES.items():
        seqfuse.torch.freeze(model, precision=precision)
        print(f"{precision:>10}:", end=" ", flush=True)
        agreed &= seqfuse.torch.compare(model, x).error < tolerance
    return agreed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300, help="for each model; at least 2")
    parser.add_argument("--device", default="cpu", help="for cuda, see docs/cuda.md")
    arguments = parser.parse_args()
    steps, device = max(arguments.steps, 2), arguments.device

    # The text of Python's help() topics, which is the language reference.
    raw = torch.tensor(list("".join(topics.values()).encode("ascii", "ignore")))
    alphabet, text = raw.unique(return_inverse=True)
    where = f"{torch.get_num_threads()} threads" if device == "cpu" else device
    print(f"{len(text):,} characters of English, {where}, dropout off")
    torch.manual_seed(0)
    models = {"LSTM": LstmModel(len(alphabet)), "Transformer": TransformerModel(len(alphabet))}
    agreed = [
        race_training(name, model.to(device), text.to(device), steps)
        for name, model in models.items()
    ]
    if device == "cpu":  # A GPU has no packed weights.
        for name, model in models.items():
            agreed.append(race_inference(f"The trained {name}", model, sample(text)[:, :-1]))
        layer = nn.TransformerEncoderLayer(384, 12, 1536, activation="gelu", batch_first=True)
        encoder, x = nn.TransformerEncoder(layer, 6), torch.randn(4, CONTEXT, 384)
        agreed.append(race_inference("An untrained encoder of MiniLM's size", encoder, x))
    sys.exit(None if all(agreed) else "seqfuse and PyTorch do not agree.")


if __name__ == "__main__":
    main()
