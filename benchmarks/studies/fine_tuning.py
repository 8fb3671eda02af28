"""Whole training steps with default arguments: their time, their memory and their losses."""

import copy
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

import torch
from harness.memory import in_new_process, megabytes_for
from harness.timing import Call, alternate, peak_flops
from peers.comparison import header, milliseconds
from peers.encoders import MINILM
from torch import Tensor, nn

import seqfuse.torch as sf
from seqfuse.torch.frozen._rounding import PRECISIONS

SMOLLM = "HuggingFaceTB/SmolLM2-135M"
MODES = ("float32", "autocast")


@dataclass
class Task:
    model: Any
    loss: Callable[[Any], Tensor]
    flops: float  # The useful ones: none for padding, or for logits that the loss ignores.

    def step(self, model: Any, mode: str) -> Call:
        def step() -> Tensor:
            with torch.autocast("cpu", enabled=mode == "autocast"):
                loss = self.loss(model)
            loss.backward()
            for parameter in model.parameters():
                parameter.grad = None
            return loss.detach()

        return step


def _flops(module: nn.Module, tokens: Any) -> float:
    """A matrix takes part in three products, or in two if it does not train."""
    weights = [m.weight for m in module.modules() if isinstance(m, nn.Linear)]
    return sum(2.0 * (2 + w.requires_grad) * w.numel() for w in weights) * float(tokens)


def _attention_flops(config: Any, lengths: Tensor) -> float:
    return 3.5 * 4 * config.hidden_size * config.num_hidden_layers * float(lengths.square().sum())


def _paragraphs() -> list[str]:
    return [
        " ".join(p.split()) for text in topics.values() for p in text.split("\n\n") if p.strip()
    ]


def _sentence_transformer() -> Task:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(MINILM, device="cpu")
    lengths = torch.arange(8, 129, 8)
    mask = (torch.arange(128) < lengths[:, None]).long()
    sides = [torch.randint(1000, 30000, mask.shape) * mask for _ in range(2)]

    def loss(model: Any) -> Tensor:
        left, right = (
            model({"input_ids": ids, "attention_mask": mask})["sentence_embedding"] for ids in sides
        )
        return nn.functional.cross_entropy(20 * left @ right.T, torch.arange(len(left)))

    bert: Any = model[0].auto_model
    flops = _flops(bert.encoder, lengths.sum()) + _attention_flops(bert.config, lengths)
    return Task(model, loss, 2 * flops)


def _masked() -> Task:
    from transformers import BertConfig, BertForMaskedLM

    sizes: Any = {"hidden_size": 256, "intermediate_size": 1024}
    model = BertForMaskedLM(BertConfig(**sizes, num_hidden_layers=4, num_attention_heads=4))
    ids = torch.randint(1000, 30000, (16, 128))
    labels = ids.masked_fill(torch.rand(ids.shape) >= 0.15, -100)
    flops = _flops(model.bert, ids.numel()) + _flops(model.cls, (labels >= 0).sum())
    flops += _attention_flops(model.config, torch.full((16,), 128))
    return Task(model, lambda model: model(ids, labels=labels).loss, flops)


def _causal(lora: bool = False) -> Task:
    from transformers import AutoModelForCausalLM

    model: Any = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    if lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    ids = torch.randint(1000, 30000, (3, 200))
    flops = _flops(model, ids.numel()) + _attention_flops(model.config, torch.full((3,), 200)) / 2
    return Task(model, lambda model: model(ids, labels=ids).loss, flops)


TASKS: dict[str, Callable[[], Task]] = {
    "MiniLM in SentenceTransformer, 16 pairs of 8 to 128 tokens": _sentence_transformer,
    "Masked BERT of 4 x 256, 16 x 128 tokens": _masked,
    "SmolLM2-135M, 3 x 200 tokens": _causal,
    "The same with LoRA of rank 16 on all linears": lambda: _causal(lora=True),
}


def task_named(name: str) -> Task:
    torch.manual_seed(0)
    task = TASKS[name]()
    task.model.train()
    return task


def _rows(pattern: str) -> Iterator[str]:
    return (name for name in TASKS if pattern in f"fine_tuning {name}")


def _speeds(pattern: str, peer: str, prepared: Callable[[Any], Any]) -> Iterator[str]:
    columns = "Mode", "seqfuse", peer, "Speed-up", "Of the float32 peak"
    yield header("Forward and backward, in ms", "Model", *columns)
    for name in _rows(pattern):
        task = task_named(name)
        models = {"seqfuse": sf.accelerate(copy.deepcopy(task.model)), peer: prepared(task.model)}
        for mode in MODES:
            times = alternate({who: task.step(model, mode) for who, model in models.items()})
            cells = " | ".join(milliseconds(times[who]) for who in models)
            share = task.flops / times["seqfuse"] / peak_flops()
            yield f"| {name} | {mode} | {cells} | {times.ratio(peer, 'seqfuse')} | {share:.0%} |"


def fine_tuning(pattern: str) -> Iterator[str]:
    return _speeds(pattern, "PyTorch", lambda model: model)


def fine_tuning_compiled(pattern: str) -> Iterator[str]:
    """Compiling takes minutes for each row."""
    return _speeds(pattern, "torch.compile", torch.compile)


def fine_tuning_memory(pattern: str) -> Iterator[str]:
    yield header("A step's peak above the weights, in MB", "Model", "Mode", "seqfuse", "PyTorch")
    for name in _rows(pattern):
        for mode, figures in zip(MODES, in_new_process(__name__, name).splitlines(), strict=True):
            yield f"| {name} | {mode} | {figures} |"


def _trainer(model: Any, settings: dict[str, Any]) -> Any:
    from transformers import AutoTokenizer, Trainer, TrainingArguments
    from transformers import DataCollatorForLanguageModeling as Collator

    tokenizer: Any = AutoTokenizer.from_pretrained(SMOLLM)
    tokenizer.pad_token = tokenizer.eos_token
    data: Any = [tokenizer(text, truncation=True, max_length=32) for text in _paragraphs()[:400]]
    arguments = TrainingArguments(
        **settings, per_device_train_batch_size=2, gradient_accumulation_steps=2
    )
    return Trainer(model, arguments, Collator(tokenizer, mlm=False), data)


def _sentence_trainer(model: Any, settings: dict[str, Any]) -> Any:
    import sentence_transformers as library
    from datasets import Dataset
    from pyarrow import table
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    texts = [text[:200] for text in _paragraphs()[:400]]  # Each is paired with the next.
    data = Dataset(table({"anchor": texts[0::2], "positive": texts[1::2]}), fingerprint="pairs")
    arguments = library.SentenceTransformerTrainingArguments(
        **settings, per_device_train_batch_size=4
    )
    loss = MultipleNegativesRankingLoss(model)
    return library.SentenceTransformerTrainer(model, arguments, data, loss=loss)


def _losses(make_trainer: Callable[..., Any], model: Any) -> Tensor:
    from transformers import PrinterCallback

    settings = {"max_steps": 50, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
    with tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer(model, settings | {"output_dir": folder, "use_cpu": True})
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return torch.tensor([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])


def fine_tuning_losses(pattern: str) -> Iterator[str]:
    columns = "First", "Last", "Largest difference from PyTorch's"
    yield header("The losses of 50 steps in float32, without dropout", "Trainer", *columns)
    for name, make_task, make_trainer in (
        ("Trainer, SmolLM2-135M", _causal, _trainer),
        ("SentenceTransformerTrainer, MiniLM", _sentence_transformer, _sentence_trainer),
    ):
        if pattern not in f"fine_tuning {name}":
            continue
        stock = make_task().model
        for module in stock.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0
        ours = _losses(make_trainer, sf.accelerate(copy.deepcopy(stock)))
        difference = (ours - _losses(make_trainer, stock)).abs().max()
        yield f"| {name} | {ours[0]:.3f} | {ours[-1]:.3f} | {difference:.1e} |"


def fine_tuning_rounded(_pattern: str) -> Iterator[str]:
    columns = "First loss", "Mean of the last 10", "Largest difference", "A step of 3 x 200, ms"
    yield header("50 steps of LoRA over a frozen SmolLM2-135M", "Base", *columns)
    task = task_named(list(TASKS)[-1])
    models = {
        name: sf.freeze(copy.deepcopy(task.model), precision=name).train() for name in PRECISIONS
    }
    times = alternate({name: task.step(model, "float32") for name, model in models.items()})
    stock = _losses(_trainer, task.model)
    for name, model in models.items():
        losses = _losses(_trainer, model)
        figures = (
            f"{losses[0]:.3f} | {losses[-10:].mean():.3f} | {(losses - stock).abs().max():.1e}"
        )
        yield f"| {name} | {figures} | {milliseconds(times[name])} |"


FINE_TUNING_STUDIES = (
    fine_tuning,
    fine_tuning_compiled,
    fine_tuning_memory,
    fine_tuning_losses,
    fine_tuning_rounded,
)

if __name__ == "__main__":
    _task = task_named(sys.argv[1])
    _models = sf.accelerate(copy.deepcopy(_task.model)), _task.model
    for _mode in MODES:
        print(" | ".join(f"{megabytes_for(_task.step(model, _mode)):.0f}" for model in _models))
