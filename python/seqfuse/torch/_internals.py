"""All that seqfuse takes from PyTorch's private names, under names of its own.

Each that a release may drop has a stand-in, with which only its own feature is lost.
tests/python/test_internals.py tries that, and fails if another file uses a private name. The
bindings use one more, and do without it if they must; see torch_storage.cc.
"""

import sys
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from pkgutil import resolve_name
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.overrides import TorchFunctionMode, has_torch_function

Result = TypeVar("Result")

FOUND: dict[str, bool] = {}  # Of each name that has been looked for.


def find(name: str, stand_in: Any = None) -> Any:
    """What "module:attribute" names."""
    try:
        value, FOUND[name] = resolve_name(name), True
    except (ImportError, AttributeError):
        value, FOUND[name] = stand_in, False
    return value


def _yes(*_: Any) -> bool:
    return True


def _no(*_: Any) -> bool:
    return False


STOCK_HAS_BFLOAT16 = find("torch.cpu:_is_avx512_bf16_supported", _yes)()

# Tracers and transforms. One that we cannot ask about is taken to be at work.

# What a tracer has in an ordinary tensor's place.
_FAKE = find("torch._subclasses.fake_tensor:FakeTensor", Tensor)
_FUNCTIONAL = find("torch._subclasses.functional_tensor:FunctionalTensor", Tensor)
TRACED_TENSORS = (_FAKE, _FUNCTIONAL)
is_autocast_on = find(
    "torch._C:_is_any_autocast_enabled",
    lambda: torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"),
)
_dispatch_modes = find("torch._C:_len_torch_dispatch_stack", _yes)
_has_func_transform = find("torch._C:_are_functorch_transforms_active", _yes)
_is_batch_in_disguise = find("torch._C:_functorch.is_legacy_batchedtensor", _no)
_is_symbolic_zero = find("torch:Tensor._is_zerotensor", _no)
_is_jit_tracing = find("torch._C:_is_tracing", _yes)
_compilation = find("torch._guards:CompileContext.try_get", _no)
_top_saved_tensor_hooks = find("torch._C:_autograd._top_saved_tensors_default_hooks")
_forward_ad: Any = torch.autograd.forward_ad
if find("torch.autograd.forward_ad:_current_level") is None:
    _forward_ad = SimpleNamespace(_current_level=0)
# is_tracing() for native code: questions to ask, and an (owner, name, value) that must hold.
TRACERS = (_dispatch_modes, _has_func_transform, _is_jit_tracing)
NO_FORWARD_MODE = (_forward_ad, "_current_level", -1)
# ``torch.compiler.disable``, without importing the compiler before its first call.
uncompiled = find("torch._compile:_disable_dynamo", torch.compiler.disable)
current_cuda_stream = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda at: torch.cuda.current_stream(at).cuda_stream
)


def is_transformed() -> bool:
    """Whether torch.func or forward-mode differentiation is at work."""
    return _has_func_transform() or _forward_ad._current_level >= 0


def is_tracing() -> bool:
    """Whether anything is recording or transforming the operators that run."""
    return (
        is_dynamo_compiling()  # Every other tracer has a mode on the dispatch stack.
        or _dispatch_modes() > 0
        or _has_func_transform()
        or _forward_ad._current_level >= 0
        or _is_jit_tracing()
    )


def is_inside_compiler() -> bool:
    """In PyTorch 2.10, ``is_compiling()`` is false in the compiler's own code."""
    return is_compiling() or (bool(_compilation()) and not is_inside_export())


def is_inside_export() -> bool:
    """torch.export looks at the parameters before ``is_exporting()`` turns true."""
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(name.startswith("torch.export") for name in callers)


def saved_tensor_hooks() -> Any:
    return _top_saved_tensor_hooks(True) if _top_saved_tensor_hooks else object()


def autograd_region() -> tuple[bool, Any]:
    """What changes on entering a checkpoint of either kind."""
    return torch.is_grad_enabled(), saved_tensor_hooks()


def version_of(tensor: Tensor) -> int:
    """It goes up with each edit in place, of the tensor or of a view of it."""
    return tensor._version


def has_no_memory(gradient: Tensor) -> bool:
    """Autograd makes such gradients: a batch of them that looks like one, or a symbolic zero."""
    return _is_batch_in_disguise(gradient) or _is_symbolic_zero(gradient)


def may_break_graph() -> bool:
    """While torch.compile traces: whether it takes a graph break for anything but an error."""
    try:
        tracer = sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator.current_tx()
        return not (tracer.one_graph or tracer.error_on_graph_break)
    except (KeyError, AttributeError):
        return False


def may_trace_rnns() -> bool:
    """While torch.compile traces: by default it breaks its graph at any nn.RNNBase."""
    return getattr(sys.modules.get("torch._dynamo.config"), "allow_rnn", False)


for _question in (may_break_graph, may_trace_rnns):
    vars(_question)["_dynamo_marked_constant"] = True  # The tracer runs it, and keeps the answer.

# Modes. Python handles Ctrl-C as a function starts and after a call. So it can come between the
# steps of a context that is written in Python, but not before the one native call of a `finally`.

_PLAIN = (torch.empty(0, device="cpu"),)
count_function_modes = find(
    "torch._C:_len_torch_function_stack", lambda: has_torch_function(_PLAIN)
)
function_modes = find(
    "torch.overrides:_get_current_function_mode_stack", lambda: [object()] * count_function_modes()
)
_push_mode = find("torch._C:_push_on_torch_function_stack")
_pop_mode = find("torch._C:_pop_torch_function_stack")


def with_mode(mode: TorchFunctionMode, call: Any, /, *arguments: Any, **keywords: Any) -> Any:
    if is_dynamo_compiling():
        with mode:
            return call(*arguments, **keywords)
    if not (_push_mode and _pop_mode):
        return call(*arguments, **keywords)
    try:
        _push_mode(mode)
        return call(*arguments, **keywords)
    finally:
        _pop_mode()


def without_mode(top: TorchFunctionMode, call: Any, /, *arguments: Any, **keywords: Any) -> Any:
    try:
        _pop_mode()
        return call(*arguments, **keywords)
    finally:
        _push_mode(top)


without_subclass_overrides = find("torch._C:DisableTorchFunctionSubclass", nullcontext)
_without_overrides = find("torch._C:DisableTorchFunction", nullcontext)
_without_dispatch = find("torch._C:_DisableTorchDispatch", nullcontext)
_without_transforms = find("torch._C:_DisableFuncTorch", nullcontext)
_without_autocast = find("torch._C:_DisableAutocast", lambda: torch.autocast("cpu", enabled=False))
_inference_mode = find("torch._C:_InferenceMode", torch.inference_mode)
CAN_FREEZE = nullcontext not in (
    *(without_subclass_overrides, _without_overrides, _without_dispatch, _without_transforms),
)


def unobserved(function: Callable[..., Result], *arguments: Any, inference: bool = False) -> Result:
    """Calls it hidden from autocast, and from every tracer, transform and tensor subclass."""
    with (
        _without_overrides(),
        _without_dispatch(),
        _without_transforms(),
        _without_autocast(),
        _inference_mode(inference),
    ):
        return function(*arguments)


# Modules.

PARAMETERS, RECURRENT_WEIGHTS = "_parameters", "_flat_weights"
ATTENTION_BLOCK, FEED_FORWARD_BLOCK = "_sa_block", "_ff_block"  # Of nn's Transformer layers.
CROSS_ATTENTION_BLOCK = "_mha_block"
CONVOLVE = "_conv_forward"
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
GLOBAL_HOOKS = tuple(find(f"torch.nn.modules.module:_global{name}", {0: _yes}) for name in _HOOKS)
# What the fast paths of nn.TransformerEncoderLayer and nn.MultiheadAttention call.
FAST_ENCODER_LAYER = find("torch:_transformer_encoder_layer_fwd")
FAST_ATTENTION = find("torch:_native_multi_head_attention")


def parameters_of(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffers_of(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def children_of(module: nn.Module) -> dict[str, Any]:
    return module._modules


def hooks_of(module: nn.Module) -> list[dict[int, Any]]:
    """The two kinds of the forward pass come first."""
    return [getattr(module, name) for name in _HOOKS]


def weight_of(module: nn.Module, name: str = "weight") -> Any:
    """``getattr``, without the microsecond that Module.__getattr__ takes to find a parameter."""
    own = module.__dict__
    parameters = own["_parameters"]
    return parameters[name] if name in parameters and name not in own else getattr(module, name)


def recurrent_weights(layer: nn.RNNBase) -> list[Any]:
    """The list that the stock forward computes with. Some people replace it or its entries."""
    find, own, weights = layer._parameters.get, layer.__dict__, layer._flat_weights
    for index, name in enumerate(layer._flat_weights_names):
        if find(name) is not weights[index] or name in own:
            layer._update_flat_weights()
            return layer._flat_weights
    return weights


def has_one_projection(attention: nn.MultiheadAttention) -> bool:
    return attention._qkv_same_embed_dim


def convolve(layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return layer._conv_forward(x, weight, bias)


def stand_in(module: nn.Module, change: Callable[[Tensor], Tensor]) -> Any:
    """A shallow stock copy of it and its submodules, with changed parameters and no hooks."""
    twin = object.__new__(type(module))
    vars(twin).update(
        vars(module),
        **{name: {} for name in _HOOKS},
        _compiled_call_impl=None,
        _parameters={name: p if p is None else change(p) for name, p in module._parameters.items()},
        _buffers=dict(module._buffers),
        _modules={
            name: child if child is None else stand_in(child, change)
            for name, child in module._modules.items()
        },
    )
    return twin


# Nested tensors.

_NESTED_LAYOUT = [
    find(f"torch:Tensor._nested_tensor_{name}") for name in ("size", "strides", "storage_offsets")
]
_nested_view = find("torch:_nested_view_from_buffer")
CAN_UNNEST = all((*_NESTED_LAYOUT, _nested_view))


def unnest(nested: Tensor) -> tuple[Tensor, Tensor, Callable[[Tensor], Tensor]]:
    """Its [tokens, width] values, its samples' offsets, and a function that nests such values."""
    nested = nested.contiguous()
    layout = [part(nested) for part in _NESTED_LAYOUT]
    return (
        nested.values().view(-1, nested.size(-1)),
        nn.functional.pad(layout[0][:, 0].cumsum(0), (1, 0)),
        lambda values: _nested_view(values.flatten(), *layout),
    )


# Storage.

# What torch.compile asks of an input beyond its shape and dtype, with no need of its values.
ASKED_BY_COMPILER = {
    find(f"torch:Tensor.{name}") for name in ("_is_view", "untyped_storage", "grad_dtype.__get__")
}
has_same_kind = find("torch:_has_compatible_shallow_copy_type")
# Compiled graphs allocate with this, which takes (shape, strides, dtype) and skips the dispatcher.
empty_strided_on_cpu = find(
    "torch._C:_dynamo.guards._empty_strided_cpu",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cpu"),
)
_address_of = find("torch:UntypedStorage._cdata.__get__")
_use_count = find("torch._C:_storage_Use_Count")
_lazy_clone = find("torch:_lazy_clone")
_new_storage = find("torch._C:_construct_storage_from_data_pointer")
_forbid_access = find("torch._C:_set_storage_data_ptr_access_error_msg")
CAN_COUNT_OWNERS = bool(_address_of and _use_count)
CAN_PACK = bool(CAN_COUNT_OWNERS and _lazy_clone and _new_storage and _forbid_access)


def count_owners(tensor: Tensor) -> int:
    """A number that rises with each tensor, array or storage object that shares its memory."""
    storage = tensor.untyped_storage()
    return _use_count(_address_of(storage)) + sys.getrefcount(storage) if CAN_COUNT_OWNERS else 0


def allocator_owns(tensor: Tensor) -> bool:
    """False if PyTorch has only been lent the memory, by NumPy or a mapped file for instance."""
    if tensor.untyped_storage().resizable():
        return True
    try:
        _lazy_clone(tensor)  # It refuses all other memory, and copies nothing.
    except RuntimeError:
        return False
    return True


def unreadable_like(tensor: Tensor, message: str) -> Tensor:
    """A tensor with no memory. It can be viewed, but any use of its values raises the message."""
    storage = _new_storage(0, tensor.device, tensor.nbytes)
    unreadable = tensor.new_empty(0).set_(storage, 0, tensor.shape, tensor.stride())
    _forbid_access(_address_of(storage), message)
    return unreadable
