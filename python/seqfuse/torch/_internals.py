"""All that seqfuse takes from PyTorch's private names, under names of its own.

tests/python/test_internals.py fails if one has moved, or if another file uses one. The bindings'
check of a storage's size uses one more, and does without it if it must; see torch_storage.cc.
"""

import sys
import traceback
from collections.abc import Callable
from importlib import import_module
from importlib.abc import MetaPathFinder
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as all_modules

Result = TypeVar("Result")

STOCK_HAS_BFLOAT16 = torch.cpu._is_avx512_bf16_supported()

# Tracers and transforms.

TRACED_TENSORS = (FakeTensor, FunctionalTensor)  # What a tracer has in an ordinary tensor's place.
is_autocast_on = torch._C._is_any_autocast_enabled
without_subclass_overrides = torch._C.DisableTorchFunctionSubclass
count_function_modes = torch._C._len_torch_function_stack
function_modes = torch.overrides._get_current_function_mode_stack
function_mode_at = torch._C._get_function_stack_at
pop_function_mode = torch._C._pop_torch_function_stack
push_function_mode = torch._C._push_on_torch_function_stack
_dispatch_modes = torch._C._len_torch_dispatch_stack
_has_func_transform = torch._C._are_functorch_transforms_active
_is_batch_in_disguise = torch._C._functorch.is_legacy_batchedtensor
_is_jit_tracing = torch._C._is_tracing
# is_tracing() for native code: questions to ask, and an (owner, name, value) that must hold.
TRACERS = (_dispatch_modes, _has_func_transform, _is_jit_tracing)
NO_FORWARD_MODE = (forward_ad, "_current_level", -1)


def is_transformed() -> bool:
    """Whether torch.func or forward-mode differentiation is at work."""
    return _has_func_transform() or forward_ad._current_level >= 0


def is_tracing() -> bool:
    """Whether anything is recording or transforming the operators that run."""
    return (
        is_dynamo_compiling()  # Every other tracer has a mode on the dispatch stack.
        or _dispatch_modes() > 0
        or _has_func_transform()
        or forward_ad._current_level >= 0
        or _is_jit_tracing()
    )


def is_inside_export() -> bool:
    """torch.export looks at the parameters before ``is_exporting()`` turns true."""
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(name.startswith("torch.export") for name in callers)


def saved_tensor_hooks() -> Any:
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def autograd_region() -> tuple[bool, Any]:
    """What changes on entering a checkpoint of either kind."""
    return torch.is_grad_enabled(), saved_tensor_hooks()


def has_no_memory(gradient: Tensor) -> bool:
    """Autograd makes such gradients: a batch of them that looks like one, or a symbolic zero."""
    return _is_batch_in_disguise(gradient) or gradient._is_zerotensor()


def unobserved(function: Callable[..., Result], *arguments: Any, inference: bool = False) -> Result:
    """Calls it hidden from every tracer, transform and tensor subclass.

    These contexts are native, so Ctrl-C cannot come between one's end and its clean-up.
    """
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableFuncTorch(),
        torch._C._InferenceMode(inference),
    ):
        return function(*arguments)


def uncompiled(function: Callable[..., Result]) -> Callable[..., Result]:
    """``torch.compiler.disable``, without importing the compiler before its first call."""
    return _disable_dynamo(function)


def may_break_graph() -> bool:
    """While torch.compile traces: whether it takes a graph break for anything but an error."""
    tracer = sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator.current_tx()
    return not (tracer.one_graph or tracer.error_on_graph_break)


vars(may_break_graph)["_dynamo_marked_constant"] = True  # The tracer runs it, and keeps the answer.


def current_cuda_stream(device: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device)


class _OnDynamoImport(MetaPathFinder):
    """Finds nothing, and only waits. Importing the compiler ourselves would take a second."""

    def find_spec(self, name: str, *_: Any) -> None:
        if name == _TRACER:
            _allow_recurrent_layers()


_TRACER = "torch._dynamo.variables.builder"
_WAITER = _OnDynamoImport()


def _allow_recurrent_layers() -> None:
    # Assigning to the setting would change it for this thread alone.
    import_module("torch._dynamo.config")._config["allow_rnn"].default = True


def let_compiler_trace_rnns() -> None:
    """By default torch.compile breaks its graph at any nn.RNNBase, whatever its forward is."""
    if _TRACER in sys.modules:
        _allow_recurrent_layers()
    elif _WAITER not in sys.meta_path:
        sys.meta_path.insert(0, _WAITER)


# Modules.

PARAMETERS, RECURRENT_WEIGHTS = "_parameters", "_flat_weights"
REPLICATE = "_replicate_for_data_parallel"
ATTENTION_BLOCK, FEED_FORWARD_BLOCK = "_sa_block", "_ff_block"  # Of nn's Transformer layers.
CROSS_ATTENTION_BLOCK = "_mha_block"
CONVOLVE = "_conv_forward"
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
GLOBAL_HOOKS = tuple(getattr(all_modules, "_global" + name) for name in _HOOKS)


def parameters_of(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffers_of(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def children_of(module: nn.Module) -> dict[str, Any]:
    return module._modules


def hooks_of(module: nn.Module) -> list[dict[int, Any]]:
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
    """A shallow copy of the module and its submodules, with changed parameters and no hooks."""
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


def unnest(nested: Tensor) -> tuple[Tensor, Tensor, Callable[[Tensor], Tensor]]:
    """Its [tokens, width] values, its samples' offsets, and a function that nests such values."""
    nested = nested.contiguous()
    sizes = nested._nested_tensor_size()
    places = nested._nested_tensor_strides(), nested._nested_tensor_storage_offsets()
    return (
        nested.values().view(-1, nested.size(-1)),
        nn.functional.pad(sizes[:, 0].cumsum(0), (1, 0)),
        lambda values: torch._nested_view_from_buffer(values.flatten(), sizes, *places),
    )


# Storage.

# What torch.compile asks of an input beyond its shape and dtype, with no need of its values.
ASKED_BY_COMPILER = {Tensor._is_view, Tensor.untyped_storage, Tensor.grad_dtype.__get__}  # type: ignore[union-attr]
has_same_kind = torch._has_compatible_shallow_copy_type
# Compiled graphs allocate with this, which takes (shape, strides, dtype) and skips the dispatcher.
empty_strided_on_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]


def count_owners(tensor: Tensor) -> int:
    """A number that rises with each tensor, array or storage object that shares its memory."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) + sys.getrefcount(storage)


def allocator_owns(tensor: Tensor) -> bool:
    """False if PyTorch has only been lent the memory, by NumPy or a mapped file for instance."""
    if tensor.untyped_storage().resizable():
        return True
    try:
        torch._lazy_clone(tensor)  # It refuses all other memory, and copies nothing.
    except RuntimeError:
        return False
    return True


def unreadable_like(tensor: Tensor, message: str) -> Tensor:
    """A tensor with no memory. It can be viewed, but any use of its values raises the message."""
    storage = torch._C._construct_storage_from_data_pointer(0, tensor.device, tensor.nbytes)
    unreadable = tensor.new_empty(0).set_(storage, 0, tensor.shape, tensor.stride())
    torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, message)
    return unreadable
