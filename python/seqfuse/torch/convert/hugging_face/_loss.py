"""A language model that is given labels, with its head and its loss as one operator.

The model's own forward runs, on a twin whose head also finds the loss. That loss counts only if
the head's logits arrive untouched where stock would compute its own. If not, stock computes it
from them, and the operator's backward pass takes their gradient.
"""

import math
import sys
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from seqfuse._native import ArgumentError
from seqfuse.torch import functional
from seqfuse.torch._bytecode import names_used
from seqfuse.torch._internals import children_of, is_autocast_on, is_tracing, version_of, weight_of
from seqfuse.torch._transformers import LOSS_FUNCTION, loss_utils, records_outputs
from seqfuse.torch.convert.hugging_face._families import HEADS, Family
from seqfuse.torch.convert.hugging_face._layer import Inputs
from seqfuse.torch.convert.hugging_face._parts import kinds_of
from seqfuse.torch.dispatch._routing import lacks_kernel
from seqfuse.torch.guard._known_code import KnownCode, stock_code
from seqfuse.torch.modules._blocks import CODE, LINEARS, Examiner
from seqfuse.torch.modules._products import stock_is_quicker

_IGNORED = -100
_SHIFTS = {"ForCausalLMLoss": True, "ForMaskedLMLoss": False}  # transformers' loss functions.
CODE[nn.CrossEntropyLoss] = stock_code(nn.CrossEntropyLoss, "cross_entropy")


def predicts_tokens(kind: type) -> bool:
    return kind.__name__.endswith(("ForCausalLM", "LMHeadModel", "ForMaskedLM"))


def forward(model: Any, family: Family, /, *arguments: Any, **keywords: Any) -> Any:
    kind: Any = type(model)
    labels = keywords.get("labels")
    is_plain = type(labels) is Tensor and labels.is_cpu and labels.dtype == torch.int64
    # Past the second, an argument might be one that the labels stand in for.
    may_fuse = is_plain and len(arguments) <= 2 and not is_tracing()
    if may_fuse and (path := _path_to_head(model, family)):
        run = _with_loss_function if "loss_function" in names_used(kind) else _with_cross_entropy
        if (result := run(model, path, arguments, keywords)) is not None:
            return result
    return kind.forward(model, *arguments, **keywords)


def _path_to_head(model: Any, family: Family) -> list[str]:
    """Empty unless the model and each module on the way compute what they are known to."""
    head, examiner = model.get_output_embeddings(), Examiner(records_outputs)
    if CODE[type(model)].why_changed(model) or examiner.why_not_plain("", head, LINEARS):
        return []

    def search(module: nn.Module) -> list[str]:
        for name, child in children_of(module).items():
            if child is head:
                return [name]
            if child is not None and child is not model.base_model and (rest := search(child)):
                is_known = not examiner.why_not_plain("", child, kinds_of(child, family))
                return [name, *rest] if is_known else []
        return []

    return search(model)


def _twin(module: Any, path: list[str], head: "_Head") -> Any:
    """A shallow copy that has ``head`` at the end of the path."""
    if not path:
        return head
    twin = object.__new__(type(module))
    vars(twin).update(vars(module).items())
    vars(twin)[path[0]] = _twin(children_of(module)[path[0]], path[1:], head)
    return twin


class _Head:
    """Stands for the output layer in one call."""

    def __init__(self, model: Any, targets: Tensor, ignore_index: int) -> None:
        self.layer, self.targets = model.get_output_embeddings(), targets
        self.ignore_index, self.bias = ignore_index, weight_of(self.layer, "bias")
        self.logits: Tensor | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.layer, name)

    def __call__(self, x: Tensor) -> Tensor:
        weight, rows = weight_of(self.layer), x.shape[:-1]
        if (
            rows.numel() == self.targets.numel()
            and (x.dtype == weight.dtype or is_autocast_on())
            and not (lacks_kernel(x, "linear_cross_entropy") or stock_is_quicker(x, weight))
        ):
            try:
                self.total, logits = functional.linear_cross_entropy(
                    x,
                    weight,
                    self.targets.reshape(rows),
                    linear_bias=self.bias,
                    reduction="sum",
                    ignore_index=self.ignore_index,
                    return_logits=True,
                )
            except (ArgumentError, IndexError):  # Stock takes more, and has its own errors.
                return self.layer(x)
            self.logits = logits
            return logits
        return self.layer(x)

    def loss_of(self, logits: Tensor, count: Any = None) -> Tensor | None:
        """None unless these are the logits that it made."""
        if logits is not self.logits or (not logits.is_inference() and version_of(logits)):
            return None
        return self.total / ((self.targets != self.ignore_index).sum() if count is None else count)


@cache
def _code_of_losses(kind: type) -> KnownCode:
    names = (*_SHIFTS, "fixed_cross_entropy")
    functions = [(nn.functional, "cross_entropy"), *((loss_utils, name) for name in names)]
    return KnownCode(kind, (), functions)


def _with_loss_function(
    model: Any, path: list[str], arguments: tuple[Any, ...], keywords: Inputs
) -> Any:
    """For a model that calls its ``loss_function``. None if that is not transformers' own."""
    function: Any = model.loss_function
    kind: Any = type(model)
    name, labels = getattr(function, "__name__", ""), keywords["labels"]
    if name not in _SHIFTS or getattr(loss_utils, name, None) != function:
        return None
    if _code_of_losses(kind).why_changed(model) or not labels.dim():
        return None
    ignore_index, targets = keywords.get("ignore_index", _IGNORED), labels
    if _SHIFTS[name] and (targets := keywords.get("shift_labels")) is None:
        targets = nn.functional.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    head = _Head(model, targets, ignore_index)

    def loss_function(
        logits: Tensor, labels: Tensor, vocab_size: int, *more: Any, **options: Any
    ) -> Tensor:
        is_foreseen = (
            not more
            and labels is keywords["labels"]
            and vocab_size == logits.shape[-1]
            and all(options.get(n) is keywords.get(n) for n in ("ignore_index", "shift_labels"))
        )
        loss = head.loss_of(logits, options.get("num_items_in_batch")) if is_foreseen else None
        return function(logits, labels, vocab_size, *more, **options) if loss is None else loss

    twin = _twin(model, path, head)
    vars(twin)[LOSS_FUNCTION] = loss_function
    return kind.forward(twin, *arguments, **keywords)


class _AddedByHead:
    """Stands for BART's ``final_logits_bias``, in ``logits + bias.to(device)``."""

    def __init__(self, bias: Tensor, head: _Head) -> None:
        self.bias, self.head = bias, head

    def to(self, _: Any) -> "_AddedByHead":
        return self

    def __radd__(self, logits: Tensor) -> Tensor:
        if logits is not self.head.logits:
            return logits + self.bias
        # Under autocast the sum is wider than the head's result.
        self.head.logits = wide = logits.to(torch.promote_types(logits.dtype, self.bias.dtype))
        return wide


def _with_cross_entropy(
    model: Any, path: list[str], arguments: tuple[Any, ...], keywords: Inputs
) -> Any:
    """For a model that calls ``CrossEntropyLoss()``, and so is run without its labels."""
    kind: Any = type(model)
    name, names, source = kind.__name__, names_used(kind), sys.modules[kind.__module__]
    inputs = dict(keywords)
    labels = inputs.pop("labels")
    is_pair = name in HEADS and HEADS[name].returns == "Seq2SeqLMOutput"
    if not (is_pair or name.endswith("ForMaskedLM")):  # Others may shift or filter the labels.
        return None
    criterion = getattr(model, "mlm_loss_fct", None)  # DistilBERT keeps its own.
    if criterion is None and "CrossEntropyLoss" in names:
        criterion = getattr(source, "CrossEntropyLoss", nn.CrossEntropyLoss)()
    if criterion is None or Examiner().why_not_plain("", criterion, (nn.CrossEntropyLoss,)):
        return None
    if criterion.weight is not None or criterion.label_smoothing or criterion.reduction != "mean":
        return None
    if is_pair and not _feed_decoder(model, labels, inputs):
        return None

    head = _Head(model, labels, criterion.ignore_index)
    twin = _twin(model, path, head)
    if "final_logits_bias" in names and head.bias is None:
        head.bias = model.final_logits_bias[0]
        vars(twin)["final_logits_bias"] = _AddedByHead(model.final_logits_bias, head)
    result = kind.forward(twin, *arguments, **inputs)
    logits = result[0]
    if (loss := head.loss_of(logits)) is None:
        loss = criterion(logits.view(-1, logits.size(-1)), labels.reshape(-1))
    elif not is_autocast_on():
        loss = loss.to(logits.dtype)
    return (loss, *result) if isinstance(result, tuple) else type(result)(loss=loss, **result)


def _feed_decoder(model: Any, labels: Tensor, inputs: Inputs) -> bool:
    """Does what else an encoder-decoder would do with its labels. False if it would complain."""
    if labels.dim() != 2 or labels.shape[1] > getattr(model, "max_target_positions", math.inf):
        return False
    if hasattr(model, "final_logits_bias"):  # BART's kind keeps no cache then.
        if inputs.get("use_cache"):
            return False
        inputs["use_cache"] = False
    if inputs.get("decoder_input_ids") is None and inputs.get("decoder_inputs_embeds") is None:
        shift = getattr(sys.modules[type(model).__module__], "shift_tokens_right", None)
        inputs["decoder_input_ids"] = (
            shift(labels, model.config.pad_token_id, model.config.decoder_start_token_id)
            if shift
            else model.prepare_decoder_input_ids_from_labels(labels)
        )
    return True
