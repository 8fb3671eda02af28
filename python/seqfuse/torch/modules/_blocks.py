"""Deciding that a block of modules is the one we know, so that an operator may stand for it.

Its code, its children and its settings must be the known ones. Then each distinct block has a
trial: it runs once both ways on a small input.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from seqfuse._native import holds
from seqfuse.torch._internals import is_tracing, parameters_of, stand_in, unobserved, weight_of
from seqfuse.torch.functional._norms import default_rms_epsilon
from seqfuse.torch.guard._attachment import attachment_of, has_foreign_forward
from seqfuse.torch.guard._guard import Attribute, snapshot_of
from seqfuse.torch.guard._known_code import KnownCode, has_hooks, stock_code
from seqfuse.torch.modules._attention import MultiheadAttention
from seqfuse.torch.modules._layers import Embedding, LayerNorm, Linear, RMSNorm

Finding = TypeVar("Finding")

# Exact types. A subclass or a wrapper may compute anything, even if it has the same attributes.
NORMS = (LayerNorm, RMSNorm, nn.LayerNorm, nn.RMSNorm)
LINEARS = (Linear, nn.Linear)
DROPOUTS = (nn.Dropout,)
EMBEDDINGS = (Embedding, nn.Embedding)
ATTENTIONS = (MultiheadAttention, nn.MultiheadAttention)

CODE: dict[type, KnownCode] = {
    nn.Dropout: stock_code(nn.Dropout, "dropout"),
    nn.Embedding: stock_code(nn.Embedding, "embedding"),
    nn.GELU: stock_code(nn.GELU, "gelu"),
    nn.Identity: stock_code(nn.Identity),
    nn.LayerNorm: stock_code(nn.LayerNorm, "layer_norm"),
    nn.Linear: stock_code(nn.Linear, "linear"),
    nn.ModuleList: KnownCode(nn.ModuleList, ["__getitem__", "__iter__"]),
    nn.MultiheadAttention: stock_code(
        nn.MultiheadAttention,
        *("multi_head_attention_forward", "linear", "scaled_dot_product_attention", "softmax"),
        methods=["merge_masks"],
    ),
    nn.ReLU: stock_code(nn.ReLU, "relu"),
    nn.RMSNorm: stock_code(nn.RMSNorm, "rms_norm"),
    nn.SiLU: stock_code(nn.SiLU, "silu"),
    nn.Tanh: stock_code(nn.Tanh),
    **{
        ours: stock_code(ours)
        for ours in (Embedding, LayerNorm, Linear, MultiheadAttention, RMSNorm)
    },
}
_ACTIVATIONS = {nn.GELU: "gelu", nn.ReLU: "relu", nn.SiLU: "silu"}
_ACTIVATION_FUNCTIONS = (
    (nn.functional.relu, "relu"),
    (torch.relu, "relu"),
    (nn.functional.gelu, "gelu"),
    (nn.functional.silu, "silu"),
)


class Examiner:
    """Looks at a block's parts, and notes what it relied on outside the modules themselves."""

    def __init__(self, harmless_hook: Callable[[Any], bool] | None = None) -> None:
        self.harmless_hook = harmless_hook
        self.attributes: list[Attribute] = []
        self.tables: list[Any] = []  # Dicts and lists.

    def watch(self, attributes: list[Attribute], tables: Callable[[], list[Any]]) -> None:
        if not is_dynamo_compiling():  # It has guards of its own.
            self.attributes += attributes
            self.tables += tables()

    def why_changed(self, module: nn.Module, code: KnownCode) -> str:
        why = code.why_changed(module)
        if not is_dynamo_compiling():
            self.attributes += code.attributes(module)
        return why

    def why_not_plain(self, name: str, child: Any, kinds: tuple[type, ...]) -> str:
        """Why calling the child might do anything but what one of these classes is known to."""
        kind = type(child)
        if kind not in kinds:
            return f"{name} is a {kind.__module__}.{kind.__name__}"
        if has_hooks(child, self.harmless_hook):
            return f"{name} has hooks"
        if has_foreign_forward(child):
            return f"{name}: forward has been replaced"
        if why := self.why_changed(child, CODE[kind]):
            return f"{name}: {why}"
        if kind in NORMS and len(child.normalized_shape) != 1:
            return f"{name} normalises several axes"
        return ""

    def activation_name(self, activation: Any) -> str | None:
        """None unless it is one of PyTorch's that the operators have."""
        if not isinstance(activation, nn.Module):
            return next(
                (name for known, name in _ACTIVATION_FUNCTIONS if activation is known), None
            )
        if self.why_not_plain("", activation, tuple(_ACTIVATIONS)):
            return None
        is_tanh = type(activation) is nn.GELU and activation.approximate == "tanh"
        return "gelu_tanh" if is_tanh else _ACTIVATIONS[type(activation)]


def examined(
    block: nn.Module,
    examine: Callable[[Any, Examiner], Finding],
    harmless_hook: Callable[[Any], bool] | None = None,
    with_parameters: bool = False,
    topic: str = "",
) -> Finding:
    """What ``examine`` finds, remembered while nothing changes. That is checked at every call.

    A block that is examined in two ways has a ``topic`` for each.
    """
    attachment = attachment_of(block)
    if attachment is None or is_dynamo_compiling():
        return examine(block, Examiner(harmless_hook))
    if (last := attachment.examined.get(topic)) and holds(last[0], block):
        return last[1]
    finding = examine(block, examiner := Examiner(harmless_hook))
    if not is_tracing():
        snapshot = snapshot_of(block, examiner.attributes, examiner.tables, with_parameters)
        attachment.examined[topic] = snapshot, finding
    return finding


FAILED_TRIAL = "it differed from the stock code on a trial input"
_TRIALS: dict[str, bool] = {}
_MOST_TRIALS = 256  # A block's description may change at every step, as with a counter in it.


def passes_trial(
    block: nn.Module, both_ways: Callable[[Any, torch.Generator], Iterable[tuple[Tensor, Tensor]]]
) -> bool:
    """``both_ways`` gives pairs of our results and stock's, for a stand-in of the block.

    The stand-in has small random float32 weights, so the verdict depends neither on the block's
    own values nor on its dtype or device, and the block and PyTorch's generator are untouched.
    """
    attachment = attachment_of(block)
    if attachment is None or is_tracing():
        return attachment is not None and attachment.passed_trial
    key = _describe(block)
    if (passes := _TRIALS.get(key)) is None:
        if len(_TRIALS) >= _MOST_TRIALS:
            _TRIALS.clear()
        passes = _TRIALS[key] = unobserved(_agree, block, both_ways)
    attachment.passed_trial = passes
    return attachment.passed_trial


def _describe(block: nn.Module) -> str:
    """All that tells one block from another in eval mode, but for its weights and its place."""
    facts: list[Any] = []
    for module in block.modules():
        facts += [type(module), [getattr(p, "shape", p) for p in parameters_of(module).values()]]
        for name, value in _without_rates(module):
            if name == "config":
                facts.append(_without_rates(value))
            elif name[0] != "_" and name not in ("training", "layer_idx", "forward"):
                facts += [name, getattr(value, "shape", value)]
    return repr(facts)


def _without_rates(owner: Any) -> list[tuple[str, Any]]:
    """A schedule may change those of dropout at every step."""
    is_dropout = type(owner) in DROPOUTS
    return [
        (name, value)
        for name, value in vars(owner).items()
        if not (isinstance(value, float) and (is_dropout or "drop" in name))
    ]


@torch.no_grad()
def _agree(
    block: nn.Module, both_ways: Callable[[Any, torch.Generator], Iterable[tuple[Tensor, Tensor]]]
) -> bool:
    generator = torch.Generator().manual_seed(0)

    def random_like(weight: Tensor) -> Tensor:
        # Each row is the last one shifted, so that a matrix takes next to no memory.
        values = random_values(generator, sum(weight.shape))
        scale = weight.shape[-1] ** -0.5 if weight.dim() == 2 else 1
        return (values * scale).as_strided(weight.shape, (1,) * weight.dim())

    twin = stand_in(block, random_like)
    for module in twin.modules():
        module.training = False
        vars(module).pop("forward", None)  # A tool may have left the class's own on the original.
    try:
        return all(
            ours.shape == stock.shape and (ours - stock).abs().max() <= 1e-4 * stock.abs().max()
            for ours, stock in both_ways(twin, generator)
        )
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        return False  # The stock code is not the one we know, or it fails, and will say so itself.


def random_values(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def rate_of(dropout: Any) -> float:
    return dropout.p if dropout.training else 0.0


def norm_arguments(norm: Any, x: Tensor) -> dict[str, Any]:
    rms = isinstance(norm, nn.RMSNorm)
    return {
        "norm": "rms" if rms else "layer",
        "norm_scale": weight_of(norm),
        "norm_shift": None if rms else weight_of(norm, "bias"),
        "epsilon": default_rms_epsilon(x.dtype) if norm.eps is None else norm.eps,
    }
