"""A step of a model that generates, as one call of the stack, with its last norm and its head.

The weights sweep the caches at each step, and then any operator of PyTorch's takes tens of
microseconds. So none of the model's own forward runs, and options stand for its masks.
"""

import inspect
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from seqfuse._native import ArgumentError
from seqfuse.torch._internals import children_of, is_autocast_on, is_tracing, weight_of
from seqfuse.torch._transformers import (
    implementation_of,
    masking_utils,
    modeling_outputs,
    records_outputs,
    tables_of,
)
from seqfuse.torch.convert._forward import has_foreign_mode
from seqfuse.torch.convert.hugging_face import _caches, _loop
from seqfuse.torch.convert.hugging_face._families import HEADS, Family, Head
from seqfuse.torch.convert.hugging_face._layer import Inputs, asks_for
from seqfuse.torch.convert.hugging_face._parts import Parts, assemble, at, kinds_of, norm_of
from seqfuse.torch.convert.hugging_face._stack import Layers, WiredStack, as_frozen, borrower_of
from seqfuse.torch.convert.hugging_face._stack_cache import CachedStep, give_back_static, room_of
from seqfuse.torch.dispatch._operators import LAYER_NORM, LINEAR, Tensors
from seqfuse.torch.dispatch._stack import Stack, StackBlock
from seqfuse.torch.frozen._weight import TUNED_FLOATS
from seqfuse.torch.guard._known_code import has_hooks
from seqfuse.torch.modules._blocks import (
    CODE,
    DROPOUTS,
    EMBEDDINGS,
    LINEARS,
    NORMS,
    Examiner,
    examined,
    passes_trial,
    random_values,
)

_AHEAD = 32  # Steps whose angles, biases or rows of positions are made at once.
_MOST_EXPECTED = 512  # Tokens that a cache gets room for before they come.


class Decoder:
    """The module that loops over the layers keeps this, so nothing in it may hold that module."""

    def __init__(self, owner: Any, head: Head, layers: list[Parts]) -> None:
        config, first = owner.config, layers[0]
        self.head, self.first = head, first
        self.passes_trial: dict[type, bool] = {}  # By the model's class.
        paths = head.words, head.positions, head.embedding_norm, head.rotary
        modules: list[Any] = [path and at(owner, path) for path in paths]
        self.words, self.positions, self.norm, self.rotary = modules
        self.words_scale = head.words_scale and at(owner, head.words_scale)
        # Under a finite mask, a query that sees no key attends to all of them.
        self.has_finite_masks = first.is_eager or first.layout.positions == "relative"
        # Such angles depend on the last position that they are asked for.
        scaling = str(getattr(self.rotary, "rope_type", ""))
        self.has_fixed_angles = "dynamic" not in scaling and "longrope" not in scaling

        types = (getattr(config, "layer_types", None) or [""] * len(layers))[: len(layers)]
        slides = [head.sliding == "all" or (head.sliding and "sliding" in t) for t in types]
        windows = tuple(config.sliding_window if does else None for does in slides)
        angles = types if head.rotary_by_type else [""] * len(layers)
        self.angle_types = set(angles)
        cross = (("hide_keys", "hidden memory"),) if first.cross_attention else None
        self.borrower = borrower_of(layers, cross is not None, windows)
        masks = ("hide_keys", "hidden"), ("score_bias", "bias")
        wirings = tuple(
            (
                (*masks, ("rotary_cos", "cos" + kind), ("rotary_sin", "sin" + kind)),
                (("causal", True), ("window_left", window and window - 1)),
                cross,
            )
            for kind, window in zip(angles, windows, strict=True)
        )

        self.parameters: Tensors = {}
        ending = [StackBlock(LINEAR, {"weight": "head", "bias": "head bias"}, {})]
        if head.final_norm:
            parameters, options = norm_of(at(owner, head.final_norm), "last")
            self.parameters = {slot: weight_of(norm, name) for slot, norm, name in parameters}
            options["rms"] = options.pop("norm") == "rms"
            options["zero_centered"] = bool(first.attention.options.get("zero_centered"))
            names = {"scale": "last_scale", "shift": "last_shift"}
            ending.insert(0, StackBlock(LAYER_NORM, names, options))
        self.wired = WiredStack(layers, wirings, ending)
        self.parameters |= self.wired.parameters()

    def stack_for(self, model: Any) -> Stack:
        head, projection = self.head, at(model, self.head.projection)
        weights = self.wired.operands(self.parameters)
        weights["head"], weights["head bias"] = weight_of(projection), weight_of(projection, "bias")
        if head.logits_bias:
            if weights["head bias"] is not None:
                raise ArgumentError("the head has two biases")
            weights["head bias"] = at(model, head.logits_bias).squeeze(0)
        if head.scaled_if and getattr(model.config, head.scaled_if, False):
            scale: Any = weights["last_scale"]
            weights["last_scale"] = scale * len(scale) ** -0.5
        return self.wired.stack.holding(weights)

    def placed(self, x: Tensor, positions: Tensor, past: int, capacity: int) -> dict[str, Tensor]:
        """All that depends on the tokens' positions. Their axis is the last but one."""
        found = {}
        for kind in self.angle_types if self.rotary else ():
            found["cos" + kind], found["sin" + kind] = self.rotary(
                x, positions, *[kind][: bool(kind)]
            )
        if self.positions:
            rows = positions + getattr(self.positions, "offset", 0)
            table = weight_of(self.positions)
            found["positions"] = nn.functional.embedding(rows.clamp(max=len(table) - 1), table)
        if self.first.layout.positions == "relative":
            core, tokens = self.first.attention.core, positions.shape[1]
            bias = core.compute_bias(tokens, capacity, device=x.device, past_seen_tokens=past)
            found["bias"] = bias.contiguous()
        return found

    def has_position(self, position: int) -> bool:
        table = self.positions
        return not table or position + getattr(table, "offset", 0) < len(weight_of(table))


def _examine(owner: Any, family: Family, head: Head, examiner: Examiner) -> Decoder | None:
    layers: Layers | None = _loop.examine(owner, family, examiner)
    masks, config = getattr(masking_utils, "ALL_MASK_ATTENTION_FUNCTIONS", None), owner.config
    if layers is None or masks is None or any(module.training for module in owner.modules()):
        return None
    name, first = implementation_of(config), layers.parts[0]
    examiner.watch([], lambda: [vars(config), *tables_of(masks)])
    if masks.get(name) is not getattr(masking_utils, f"{name}_mask", None):
        return None
    if any(getattr(config, field, None) for field in head.unless) or not (
        layers.may_stack and layers.may_borrow
    ):
        return None
    if not (first.is_causal and getattr(config, "is_causal", True)):
        return None
    if not first.cross_attention and config.num_hidden_layers != len(layers.parts):
        return None
    if (
        first.layout.positions == "relative"
        and not first.attention.core.has_relative_attention_bias
    ):
        return None
    if any(has_hooks(module, records_outputs) for module in owner.modules()):
        return None
    expected = {head.positions: EMBEDDINGS, head.final_norm: NORMS, head.rotary: ()}
    for path, child in children_of(owner).items():
        kinds = expected.get(path, DROPOUTS) + kinds_of(child, family)
        is_called = path in (layers.name, head.words, head.embedding_norm)
        if not is_called and examiner.why_not_plain(path, child, kinds):
            return None
    try:
        decoder = Decoder(owner, head, layers.parts)
    except (ArgumentError, AttributeError, TypeError, ValueError):
        return None
    return None if getattr(decoder.positions, "max_norm", None) is not None else decoder


def decoder_of(model: Any, family: Family) -> Decoder | None:
    """None unless the model is the one that its Head describes, and nothing looks inside it."""
    head, examiner = HEADS[type(model).__name__], Examiner(records_outputs)
    owner = at(model, head.decoder)
    inner = {owner, at(model, head.decoder.partition(".")[0])}
    if CODE[type(model)].why_changed(model) or any(
        examiner.why_not_plain("", module, kinds_of(module, family)) for module in inner
    ):
        return None
    if examiner.why_not_plain("", at(model, head.projection), LINEARS):
        return None
    decoder = examined(
        owner,
        lambda _, examiner: _examine(owner, family, head, examiner),
        records_outputs,
        with_parameters=True,
        topic="decoder",
    )
    if decoder and type(model) not in decoder.passes_trial:
        decoder.passes_trial[type(model)] = passes_trial(
            model, lambda twin, generator: _both_ways(twin, decoder, generator)
        )
    return decoder if decoder and decoder.passes_trial[type(model)] else None


def _both_ways(
    twin: Any, real: Decoder, generator: torch.Generator
) -> Iterator[tuple[Tensor, Tensor]]:
    """The layers have had trials of their own, so one is enough here, and a few logits."""
    head, first = real.head, real.first
    owner = at(twin, head.decoder)
    name = next(n for n, child in children_of(owner).items() if type(child) is nn.ModuleList)
    children_of(owner)[name] = at(owner, name)[:1]
    projection = at(twin, head.projection)
    few = min(16, len(projection.weight))
    projection.weight = nn.Parameter(projection.weight[:few])
    projection.bias = None if projection.bias is None else nn.Parameter(projection.bias[:few])
    if head.logits_bias:
        setattr(twin, head.logits_bias, random_values(generator, 1, few))
    activation = first.feed_forward.options["activation"]
    steps = Steps(
        twin, Decoder(owner, head, [assemble(at(owner, name)[0], first.layout, activation)])
    )

    is_pair = first.cross_attention is not None
    inputs: Inputs = {"use_cache": True, "return_dict": True}
    if is_pair:
        memory = random_values(generator, 2, 3, first.attention.options["d_model"])
        inputs["encoder_outputs"] = modeling_outputs.BaseModelOutput(memory)
        inputs["attention_mask"] = torch.tensor([[1, 1, 1], [1, 1, 0]], device="cpu")
    caches = [_caches.empty_cache(is_pair) for _ in range(2)]
    for tokens in (3, 1):
        ids = torch.randint(few, (2, tokens), generator=generator, device="cpu")
        inputs["decoder_input_ids" if is_pair else "input_ids"] = ids
        ours = steps(inputs | {"cache": caches[0]})
        if ours is None:
            raise TypeError
        yield ours.logits, type(twin).forward(twin, **inputs, cache=caches[1]).logits


@cache
def _names_of(forward: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(forward).parameters)[1:]


def _beams_in(memory: Tensor, mask: Tensor | None) -> int:
    """generate() repeats each source for its beams."""

    def repeats(tensor: Tensor, beams: int) -> bool:
        groups = tensor.unflatten(0, (-1, beams))
        return all(torch.equal(groups[:, 0], groups[:, beam]) for beam in range(1, beams))

    tensors = [memory] if mask is None else [mask, memory]
    divisors = (beams for beams in range(len(memory), 0, -1) if len(memory) % beams == 0)
    return next(beams for beams in divisors if all(repeats(t, beams) for t in tensors))


def _is_plain(tensor: Any, *shapes: tuple[int, ...]) -> bool:
    return tensor is None or (type(tensor) is Tensor and tensor.is_cpu and tensor.shape in shapes)


class Steps:
    """Calls of a model between which nothing can have changed it, so that it is examined once."""

    def __init__(self, model: Any, decoder: Decoder) -> None:
        self.model, self.decoder = model, decoder
        self.most_tokens = 0  # That a sample will come to, if more steps are known to follow.
        prefix = "decoder_" if decoder.borrower.crosses else ""
        self.ids, self.mask, self.positions = (
            prefix + name for name in ("input_ids", "attention_mask", "position_ids")
        )
        self._taken = {self.ids, self.mask, self.positions, "cache", "logits_to_keep"}
        if prefix:  # With the encoder's outputs, its inputs are idle.
            self._taken |= {"encoder_outputs", "attention_mask", model.main_input_name}
        self._taken &= set(_names_of(type(model).forward))
        config = decoder.first.config
        self._defaults = {"use_cache": config.use_cache, "return_dict": model.config.return_dict}
        self._borrower = as_frozen(decoder.borrower, decoder.first)
        self._stack: Stack | None = None
        self._ahead: dict[Any, dict[str, Tensor]] = {}
        self._memory_mask: tuple[Any, int, Tensor | None] = None, 0, None

    @staticmethod
    def of(model: Any, family: Family) -> "Steps | None":
        if is_tracing() or is_autocast_on() or has_foreign_mode():
            return None
        decoder = decoder_of(model, family)
        if decoder is None or any(
            asks_for(output, config, {})
            for output in ("hidden_states", "attentions")
            for config in (model.config, decoder.first.config)
        ):
            return None
        return Steps(model, decoder)

    def __call__(self, inputs: Inputs) -> Any:
        """What the model's forward returns, or None if that has to run."""
        flags = self._defaults | {
            name: value
            for name, value in inputs.items()
            if value is not None and name not in self._taken
        }
        if any(value is not (name in self._defaults) for name, value in flags.items()):
            return None
        ids, keeps = inputs.get(self.ids), inputs.get("logits_to_keep", 0)
        if type(ids) is not Tensor or ids.dim() != 2 or not ids.is_cpu or not ids.numel():
            return None
        if type(keeps) is not int or keeps < 0 or inputs.get("cache") is None:
            return None
        try:
            logits = self._step(ids, keeps, inputs)
        except ArgumentError:  # Stock takes more, such as mixed dtypes, and has its own errors.
            return None
        if logits is None:
            return None
        more = {"encoder_" + n: v for n, v in (inputs.get("encoder_outputs") or {}).items()}
        output = getattr(modeling_outputs, self.decoder.head.returns)
        return output(logits=logits, cache=inputs["cache"], **more)

    def _step(self, ids: Tensor, keeps: int, inputs: Inputs) -> Tensor | None:
        decoder, (samples, tokens) = self.decoder, ids.shape
        mask, positions = inputs.get(self.mask), inputs.get(self.positions)
        if mask is not None and (type(mask) is not Tensor or mask.dim() != 2):
            return None
        if mask is not None and decoder.has_finite_masks and not mask[:, -tokens:].all():
            return None
        x = decoder.words(ids)
        if x.dtype not in TUNED_FLOATS or not _is_plain(positions, (1, tokens), ids.shape):
            return None
        if decoder.first.layout.clamps_float16 and x.dtype == torch.float16:
            return None
        step = CachedStep.of(inputs["cache"], self._borrower, x.dtype, tokens)
        if step is None or not _is_plain(mask, (samples, step.past + tokens)):
            return None
        tensors = self._crossing(inputs, step, samples) if step.cross else {}
        if tensors is None:
            return None
        if self._stack is None or not self._stack.is_settled:
            self._stack = decoder.stack_for(self.model)
        expected = min(max(0, self.most_tokens - step.past - tokens), _MOST_EXPECTED + step.past)
        cache = step.native(self._stack, samples, tokens, expected)
        if (placed := self._placed(x, positions, step.past, cache.capacity)) is None:
            return None
        tensors |= placed

        if decoder.words_scale not in (None, 1):
            x = x * decoder.words_scale
        if decoder.positions:
            x = x + tensors.pop("positions")
        if decoder.norm:
            x = decoder.norm(x)
        if mask is not None and not mask.all():
            room = cache.capacity - mask.shape[1]
            tensors["hidden"] = nn.functional.pad(mask.logical_not(), (0, room))
        if 0 < keeps < tokens:
            rows = torch.arange(samples * tokens, device="cpu").view(samples, tokens)
            tensors["rows"] = rows[:, -keeps:].flatten()
        y = self._stack.run({"x": x} | tensors, cache)
        step.commit(tokens)
        return y.view(samples, keeps, -1) if "rows" in tensors else y

    def _crossing(self, inputs: Inputs, step: CachedStep, samples: int) -> Tensors | None:
        """The memory and its mask, once for all the beams of a source."""
        decoder = self.decoder
        outputs: Any = inputs.get("encoder_outputs")
        mask = inputs.get("attention_mask") if decoder.head.masks_memory else None
        if not hasattr(outputs, "to_tuple") or [*outputs] != ["last_hidden_state"]:
            return None
        memory = outputs.last_hidden_state
        if memory.dim() != 3 or len(memory) != samples or not _is_plain(mask, memory.shape[:2]):
            return None
        if step.needs_memory:
            if room_of(step.cross[0]) not in (None, memory.shape[1]):
                return None
            step.loan.beams = _beams_in(memory, mask)
        beams = step.loan.beams
        if self._memory_mask[0] is not mask or self._memory_mask[1] != beams:
            hidden = None if mask is None or mask.all() else mask.logical_not()
            if hidden is not None and (
                _beams_in(hidden, None) % beams
                or (decoder.has_finite_masks and hidden.all(1).any())
            ):
                return None
            self._memory_mask = mask, beams, None if hidden is None else hidden[::beams]
        given = memory[::beams] if step.needs_memory else None
        return {"memory": given, "hidden memory": self._memory_mask[2]}

    def _placed(
        self, x: Tensor, positions: Tensor | None, past: int, capacity: int
    ) -> dict[str, Tensor] | None:
        decoder, tokens = self.decoder, x.shape[1]
        rows = [range(past, past + tokens)] if positions is None else positions.tolist()
        if min(map(min, rows)) < 0 or not decoder.has_position(max(map(max, rows))):
            return None
        firsts = [row[0] for row in rows]
        if tokens == 1 and (found := self._ahead.get((past, capacity, *firsts))):
            return found
        positions = torch.tensor(rows, device="cpu") if positions is None else positions
        if tokens > 1 or not (self.most_tokens and decoder.has_fixed_angles):
            return decoder.placed(x, positions, past, capacity)
        ahead = decoder.placed(x, positions + torch.arange(_AHEAD, device="cpu"), past, capacity)
        each = zip(*(tensor.split(1, -2) for tensor in ahead.values()), strict=True)
        self._ahead = {
            (past + i, capacity, *(first + i for first in firsts)): dict(
                zip(ahead, tensors, strict=True)
            )
            for i, tensors in enumerate(each)
        }
        return self._ahead[(past, capacity, *firsts)]


def forward(model: Any, family: Family, /, *arguments: Any, **keywords: Any) -> Any:
    """The stock forward runs whenever it might do anything else."""
    stock = type(model).forward
    may_gain = not (is_tracing() or torch.is_grad_enabled()) and keywords.get("cache") is not None
    if may_gain and len(arguments) <= 1 and (steps := Steps.of(model, family)):
        inputs = dict(zip(_names_of(stock), arguments, strict=False))
        if inputs.keys().isdisjoint(keywords) and (result := steps(inputs | keywords)) is not None:
            give_back_static(keywords["cache"])
            return result
    return stock(model, *arguments, **keywords)
