"""The modules that mix tokens by a linear recurrence, and the MLPs beside them.

A mixer calls its projections as stock does, so they may have hooks and adapters. Between them, it
has our convolution, scan and norm. quirks.json gives each class one of the forms here.
"""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, is_grad_enabled, nn

from seqfuse.torch import functional
from seqfuse.torch._internals import weight_of
from seqfuse.torch._transformers import (
    Cache,
    DynamicCache,
    LinearAttentionLayer,
    StaticCache,
    records_outputs,
)
from seqfuse.torch.convert.hugging_face._families import Family
from seqfuse.torch.convert.hugging_face._parts import activation_name, kinds_of, why_from_hub
from seqfuse.torch.dispatch._operators import (
    CONV1D,
    GATED_DELTA_RULE,
    LAYER_NORM,
    SELECTIVE_SCAN,
    Operator,
    Options,
    Tensors,
)
from seqfuse.torch.dispatch._routing import ORDINARY_OR_NONE, is_exporting_onnx, lacks_kernel
from seqfuse.torch.frozen._weight import TUNED_FLOATS
from seqfuse.torch.guard._attachment import has_foreign_forward
from seqfuse.torch.modules._adapters import Adapters, base_of, why_not_plain
from seqfuse.torch.modules._blocks import (
    CODE,
    FAILED_TRIAL,
    LINEARS,
    Examiner,
    examined,
    passes_trial,
    random_values,
)
from seqfuse.torch.modules._products import linear_like_stock

# Models pass these on to every module, and no mixer reads them.
_UNREAD = {"use_cache", "return_dict", "position_ids", "cache_position", "num_items_in_batch"}
_UNREAD |= {"output_attentions", "output_hidden_states", "output_router_logits"}


class _Past:
    """A mixer's layer of the cache, or None. It is updated as stock would."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer
        self.is_known = layer is not None and layer.has_previous_state[0]

    def convolved(self, mixer: Any, x: Tensor) -> Tensor:
        weight = weight_of(mixer.conv1d).flatten(1).to(x.dtype)
        tensors: Tensors = {"x": x, "weight": weight, "bias": weight_of(mixer.conv1d, "bias")}
        options = {"kernel_size": weight.shape[1], "groups": len(weight)}
        options |= {"causal": True, "activation": "silu"}
        if not self.is_known:
            if self.layer is not None:
                self.layer.update_conv_state(x.mT, conv_kernel_size=weight.shape[1])
            return CONV1D(tensors, options)[0]
        self.layer.cumulative_length_linear.add_(x.shape[1])
        return _continued(
            CONV1D, tensors, options, "history", self.layer.conv_states[0].mT, x.dtype
        )

    def scanned(
        self,
        operator: Operator,
        tensors: Tensors,
        options: Options,
        ours: Callable[[Tensor], Tensor] = lambda state: state,
        theirs: Callable[[Tensor], Tensor] = lambda state: state,
    ) -> Tensor:
        """``ours`` and ``theirs`` view a state in the operator's shape and in the cache's."""
        if self.layer is None:
            return operator(tensors, options)[0]
        if self.is_known:
            held = ours(self.layer.recurrent_states[0])
            return _continued(operator, tensors, options, "state", held, torch.float32)
        y, state, *_ = operator(tensors, options, ("y", "next_state"))
        self.layer.update_recurrent_state(theirs(state).contiguous())
        return y


def _continued(
    operator: Operator, tensors: Tensors, options: Options, name: str, held: Tensor, dtype: Any
) -> Tensor:
    """Reads the slot of that name from ``held``, and leaves its next values there."""
    if held.dtype == dtype and not (is_grad_enabled() or torch.compiler.is_compiling()):
        return operator(tensors | {name: held, f"next_{name}": held}, options)[0]
    before = held.to(dtype, copy=True)
    y, after, *_ = operator(tensors | {name: before}, options, ("y", f"next_{name}"))
    held.copy_(after)
    return y


def _masked(x: Tensor, mask: Tensor | None) -> Tensor:
    return x if mask is None else (x * mask[:, :, None]).to(x.dtype)


def _rates(mixer: Any) -> Tensor:
    return -weight_of(mixer, "A_log").float().exp()


def _rms(x: Tensor, norm: Any, scaled: bool = True) -> Tensor:
    tensors: Tensors = {"x": x, "scale": weight_of(norm).float() if scaled else None}
    return LAYER_NORM(tensors, {"epsilon": norm.variance_epsilon, "rms": True})[0]


def _mamba(mixer: Any, x: Tensor, mask: Tensor | None, past: _Past) -> Tensor:
    u, z = mixer.in_proj(x).chunk(2, -1)
    u, size = _masked(past.convolved(mixer, u), mask), mixer.ssm_state_size
    dt, b, c = mixer.x_proj(u).split([mixer.time_step_rank, size, size], -1)
    if hasattr(mixer, "dt_layernorm"):
        dt, b, c = mixer.dt_layernorm(dt), mixer.b_layernorm(b), mixer.c_layernorm(c)
    tensors = {"x": u, "dt": linear_like_stock(dt, weight_of(mixer.dt_proj)), "a": _rates(mixer)}
    tensors |= {"b": b[:, :, None], "c": c[:, :, None], "d": weight_of(mixer, "D").float(), "z": z}
    tensors["dt_bias"] = weight_of(mixer.dt_proj, "bias").float()
    y = past.scanned(SELECTIVE_SCAN, tensors, {}, _transposed, _transposed)
    return mixer.out_proj(y.to(x.dtype))


def _transposed(state: Tensor) -> Tensor:
    return state.mT


def _mamba2(mixer: Any, x: Tensor, mask: Tensor | None, past: _Past) -> Tensor:
    width, groups, heads = mixer.intermediate_size, mixer.n_groups, mixer.num_heads
    z, u, dt = mixer.in_proj(x).split([width, mixer.conv_dim, heads], -1)
    keys = groups * mixer.ssm_state_size
    u, b, c = _masked(past.convolved(mixer, u), mask).split([width, keys, keys], -1)
    tensors = {"x": u, "dt": dt, "a": _rates(mixer)[:, None], "z": z}
    tensors |= {"b": b.unflatten(2, (groups, -1)), "c": c.unflatten(2, (groups, -1))}
    tensors |= {"d": weight_of(mixer, "D").float(), "dt_bias": weight_of(mixer, "dt_bias").float()}
    is_step = past.is_known and x.shape[1] == 1  # Stock's has no limits.
    y = past.scanned(
        SELECTIVE_SCAN,
        tensors,
        {} if is_step else dict(zip(("dt_min", "dt_max"), mixer.time_step_limit, strict=True)),
        lambda state: state.view(len(state), width, -1).mT,
        lambda state: state.mT.unflatten(1, (heads, -1)),
    )
    if (size := mixer.norm.group_size) == width:
        return mixer.out_proj(_rms(y, mixer.norm).to(x.dtype))
    y = _rms(y.unflatten(2, (-1, size)), mixer.norm, scaled=False).flatten(2)
    return mixer.out_proj((weight_of(mixer.norm) * y).to(x.dtype))


def _delta_net(mixer: Any, x: Tensor, _: Tensor | None, past: _Past) -> Tensor:
    if hasattr(mixer, "in_proj_qkv"):
        u, z, b, a = (getattr(mixer, f"in_proj_{part}")(x) for part in ("qkv", "z", "b", "a"))
    else:
        *parts, z, b, a = mixer.fix_query_key_value_ordering(
            mixer.in_proj_qkvz(x), mixer.in_proj_ba(x)
        )
        u = torch.cat([part.flatten(2) for part in parts], 2)
    query, key, value = past.convolved(mixer, u).split([mixer.key_dim] * 2 + [mixer.value_dim], -1)
    tensors: Tensors = {
        "query": query.unflatten(2, (-1, mixer.head_k_dim)),
        "key": key.unflatten(2, (-1, mixer.head_k_dim)),
        "value": value.unflatten(2, (-1, mixer.head_v_dim)),
        "g": _rates(mixer) * nn.functional.softplus(a.float() + weight_of(mixer, "dt_bias")),
        "beta": b.sigmoid(),
    }
    y = _rms(past.scanned(GATED_DELTA_RULE, tensors, {"normalize": True}), mixer.norm)
    return mixer.out_proj(y.flatten(2) * nn.functional.silu(z.flatten(2)))


_FORMS = {"mamba": _mamba, "mamba2": _mamba2, "delta_net": _delta_net}


def _layer_of(mixer: Any, cache: Any, steps: int, form: str) -> Any:
    """The mixer's layer of the cache, or NotImplemented."""
    if cache is None:
        return None
    if type(cache) not in (Cache, DynamicCache, StaticCache) or cache.offloading:
        return NotImplemented
    layer = cache.layers[mixer.layer_idx]
    if type(layer) is not LinearAttentionLayer or layer.record_past:
        return NotImplemented
    # Stock's Mamba starts several tokens from an empty state, whatever the cache holds.
    return (
        NotImplemented if form == "mamba" and steps > 1 and layer.has_previous_state[0] else layer
    )


def _mix(
    mixer: Any,
    form: str,
    /,
    hidden_states: Tensor,
    cache: Any = None,
    attention_mask: Tensor | None = None,
    **others: Any,
) -> Any:
    x = hidden_states
    if any(value is not None and name not in _UNREAD for name, value in others.items()):
        return NotImplemented
    if lacks_kernel(x, "selective_scan") or x.dtype not in TUNED_FLOATS or x.dim() != 3:
        return NotImplemented
    if not x.numel() or (layer := _layer_of(mixer, cache, x.shape[1], form)) is NotImplemented:
        return NotImplemented
    return _FORMS[form](mixer, _masked(x, attention_mask), attention_mask, _Past(layer))


def _both_ways(
    form: str, mixer: Any, generator: torch.Generator
) -> Iterator[tuple[Tensor, Tensor]]:
    """A prompt, and a step from the cache that it leaves."""
    caches = [Cache([LinearAttentionLayer() for _ in range(mixer.layer_idx + 1)]) for _ in range(2)]
    logger = logging.getLogger("transformers.integrations.hub_kernels")
    for steps in (3, 1):
        x = random_values(generator, 2, steps, mixer.hidden_size)
        with patch.object(logger, "disabled", True):  # It would say that the model will be slow.
            stock = type(mixer).forward(mixer, x, cache=caches[1])
        yield _mix(mixer, form, x, caches[0]), stock
        for name in ("conv_states", "recurrent_states"):
            yield tuple(getattr(cache.layers[-1], name)[0] for cache in caches)


def _why_not_mixer(mixer: Any, family: Family, examiner: Examiner) -> str:
    form = family.mixers[type(mixer).__name__]
    # Stock reads these modules' parameters itself, unless it is told to fetch them first.
    for name in ("conv1d", "dt_proj") if form == "mamba" else ("conv1d",):
        child = getattr(mixer, name, None)
        if not isinstance(child, nn.Conv1d | nn.Linear) or has_foreign_forward(child):
            return f"{name} has been replaced"
    norm = getattr(mixer, "norm", None)
    if form != "mamba" and (why := examiner.why_not_plain("norm", norm, kinds_of(norm, family))):
        return why
    if {mixer.activation, getattr(norm, "activation", "silu")} - {"silu", "swish"}:
        return "its activation is not SiLU"
    weights = [*mixer.parameters(recurse=False), *mixer.conv1d.parameters()]
    if not ORDINARY_OR_NONE.issuperset(map(type, weights)):
        return "a parameter is of a subclass"
    return "" if passes_trial(mixer, partial(_both_ways, form)) else FAILED_TRIAL


class _Mlp(NamedTuple):
    """down_proj(act_fn(gate_proj(x)) * up_proj(x))"""

    linears: dict[str, Any]  # By the slot of the weight.
    adapters: Adapters
    activation: str

    @staticmethod
    def of(mlp: Any, examiner: Examiner) -> "_Mlp | str":
        names = {"weight1": "up_proj", "gate_weight": "gate_proj", "weight2": "down_proj"}
        for name in names.values():
            if why := why_not_plain(examiner, name, getattr(mlp, name, None), LINEARS):
                return why
        if (activation := activation_name(mlp.act_fn, examiner)) is None:
            return "the activation is not one that seqfuse has"
        linears = {slot: getattr(mlp, name) for slot, name in names.items()}
        try:
            return _Mlp(
                {s: base_of(x) for s, x in linears.items()}, Adapters.of(linears), activation
            )
        except ValueError as error:
            return str(error)

    def __call__(self, x: Tensor) -> Any:
        tensors = self.adapters.tensors()
        for slot, linear in self.linears.items():
            tensors[slot] = weight_of(linear)
            tensors[slot.replace("weight", "bias")] = weight_of(linear, "bias")
        if lacks_kernel(x, "feed_forward") or not ORDINARY_OR_NONE.issuperset(
            map(type, tensors.values())
        ):
            return NotImplemented
        options = {"norm": "none", "add_residual": False, "dropout_rate": 0.0, "training": True}
        arguments: Any = tensors | options | self.adapters.options
        return functional.feed_forward(x, activation=self.activation, **arguments)


def _mlp_both_ways(mlp: Any, generator: torch.Generator) -> Iterator[tuple[Tensor, Tensor]]:
    x, ours = random_values(generator, 3, mlp.hidden_size), _Mlp.of(mlp, Examiner())
    if isinstance(ours, str):
        raise ValueError(ours)
    yield ours(x), type(mlp).forward(mlp, x)


def _examine(family: Family, module: Any, examiner: Examiner) -> _Mlp | str:
    """An MLP's parts, or why the module is left to stock, or nothing."""
    if why := examiner.why_changed(module, CODE[type(module)]) or why_from_hub(module, examiner):
        return why
    if not is_mlp(module, family):
        return _why_not_mixer(module, family, examiner)
    found = _Mlp.of(module, examiner)
    return found if isinstance(found, str) or passes_trial(module, _mlp_both_ways) else FAILED_TRIAL


def is_mlp(module: nn.Module, family: Family) -> bool:
    return family.mixers[type(module).__name__] == "gated_mlp"


def parts_of(module: nn.Module, family: Family) -> _Mlp | str:
    return examined(module, partial(_examine, family), records_outputs, with_parameters=True)


def forward(module: Any, family: Family, /, *arguments: Any, **keywords: Any) -> Any:
    found, y = "stock" if is_exporting_onnx() else parts_of(module, family), NotImplemented
    if isinstance(found, _Mlp):
        y = found(*arguments, **keywords)
    elif not found:
        y = _mix(module, family.mixers[type(module).__name__], *arguments, **keywords)
    return type(module).forward(module, *arguments, **keywords) if y is NotImplemented else y
