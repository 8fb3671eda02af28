"""Attaching our methods to one instance of a stock class, which stays what it is."""

import copy
import warnings
from collections.abc import Callable
from enum import Enum
from types import MethodType
from typing import Any

from torch import nn

from seqfuse.torch._frozen import FrozenWeight, freeze_weight
from seqfuse.torch._internals import REPLICATE, parameters_of

Method = Callable[..., Any]

ATTACHMENT = "_seqfuse"


class Role(Enum):
    """What a converted module is to us. Pickles store the values."""

    NONE = ""
    LAYER = "layer"  # One of torch.nn's, or a subclass.
    DROPOUT = "dropout"
    CONV1D = "Conv1D"  # transformers' linear layer.
    PATCHES = "patches"  # A convolution whose stride equals its kernel.
    RMS_NORM = "RMS norm"  # One that is written out in elementary operations.
    ATTENTION = "attention"  # Anybody's module that calls scaled_dot_product_attention.
    FROZEN_STACK = "frozen stack"
    TRANSFORMERS_ATTENTION = "transformers attention"
    TRANSFORMERS_LAYER = "transformers layer"
    TRANSFORMERS_STACK = "transformers stack"
    TRANSFORMERS_MODEL = "transformers model"
    POOLING = "pooling"  # It reads only the real tokens of a text encoder that it holds.


class Attachment:
    """What a converted module holds, beside the methods themselves."""

    role = Role.NONE
    has_forward = False  # The role comes with one.
    frozen = False  # It holds frozen weights, or a submodule does.
    skips_padding = False
    passed_trial = False  # A block's last verdict, for when no trial can be run.
    examined: Any = None  # A block's last examination.
    replay: Any = None  # A layer's recorded call.
    calls_not_replayed = 0

    def settings(self) -> dict[str, Any]:
        """What a copy starts with. Pickles store these names."""
        names = ("role", "frozen", "skips_padding", "passed_trial")
        return {name: getattr(self, name) for name in names}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Attachment":
        """For a class that copies its whole dict, as a parametrized one does."""
        twin = Attachment()
        vars(twin).update(self.settings(), has_forward=self.has_forward)
        return twin


# For each role, the methods that it gives an instance of a class. _roles.py fills this in.
ROLES: dict[Role, Callable[[type], dict[str, Method]]] = {Role.NONE: lambda _: {}}
_OUR_FUNCTIONS: set[Any] = set()


def attachment_of(module: nn.Module) -> Attachment | None:
    return module.__dict__.get(ATTACHMENT)


def role_of(module: nn.Module) -> Role:
    """None if the forward that goes with the role has been taken away."""
    attachment = attachment_of(module)
    if attachment is None:
        return Role.NONE
    is_intact = not attachment.has_forward or _is_ours(module.__dict__.get("forward"))
    return attachment.role if is_intact else Role.NONE


def _is_ours(method: Any) -> bool:
    return isinstance(method, MethodType) and method.__func__ in _OUR_FUNCTIONS


def has_foreign_forward(module: nn.Module) -> bool:
    """Tools that wrap a forward put the class's own back on the instance when they are done."""
    if "forward" not in module.__dict__:
        return False
    forward = module.__dict__["forward"]
    return not (_is_ours(forward) or forward == MethodType(type(module).forward, module))


def attach(module: nn.Module, **settings: Any) -> Attachment:
    """Adds to what is attached already. A method that the instance has of its own stays."""
    attachment = attachment_of(module) or Attachment()
    if getattr(vars(module).get(REPLICATE), "__self__", module) is not module:
        detach(module)  # It has a copy of another module's dict.
        attachment = copy.deepcopy(attachment)
    vars(attachment).update(settings)
    methods = ROLES[attachment.role](type(module)) | _COPYING
    attachment.has_forward = "forward" in methods
    if attachment.frozen:
        methods.update(train=train, register_parameter=register_parameter)
    _OUR_FUNCTIONS.update(methods.values())
    own = vars(module)
    taken = own.keys() - (set() if has_foreign_forward(module) else {"forward"})
    bound = {name: MethodType(f, module) for name, f in methods.items() if name not in taken}
    own.update(bound, **{ATTACHMENT: attachment})
    return attachment


def _attached_names(attributes: dict[str, Any]) -> list[str]:
    """If the user has since wrapped one of our methods, the wrapper stays, and keeps working."""
    methods = [name for name in METHOD_NAMES if _is_ours(attributes.get(name))]
    return [*methods, ATTACHMENT]


def detach(module: nn.Module) -> None:
    for name in _attached_names(vars(module)):
        vars(module).pop(name, None)


def train(module: nn.Module, mode: bool = True) -> Any:
    if mode and any(type(p) is FrozenWeight for p in module.parameters()):
        raise RuntimeError("a frozen model cannot train; call seqfuse.torch.restore first")
    return type(module).train(module, mode)


def register_parameter(module: nn.Module, name: str, param: nn.Parameter | None) -> None:
    """Assigning a Parameter comes here. It may be another model's too, so it is not frozen."""
    old = parameters_of(module).get(name)
    if type(old) is FrozenWeight and old.rounding and type(param) is nn.Parameter:
        warnings.warn(
            f"a weight that was frozen at {old.precision} has been replaced with a new Parameter, "
            "which is exact until you call seqfuse.torch.freeze again",
            stacklevel=3,
        )
    type(module).register_parameter(module, name, param)


# A copy of the instance's dict would hold methods that are bound to the original.


def _reduce(module: nn.Module, protocol: Any) -> Any:
    """For pickle, copy.copy and copy.deepcopy."""
    reduced: Any = type(module).__reduce_ex__(module, protocol)
    attachment = attachment_of(module)
    if attachment is None or len(reduced) < 3 or not isinstance(reduced[2], dict):
        return reduced
    constructor, arguments, state, *rest = reduced
    weights = parameters_of(module).values()
    frozen = [(w, *w.packing) for w in weights if type(w) is FrozenWeight]
    recipe = constructor, arguments, attachment.settings() | {"role": attachment.role.value}, frozen
    ours = _attached_names(state)
    return new_converted, recipe, {n: v for n, v in state.items() if n not in ours}, *rest


def new_converted(
    constructor: Callable[..., nn.Module],
    arguments: tuple[Any, ...],
    settings: dict[str, Any],
    frozen: list[tuple[Any, ...]],
) -> nn.Module:
    """Pickles store this name, and its arguments."""
    module = constructor(*arguments)
    attach(module, **settings | {"role": Role(settings["role"])})
    for weight, *packing in frozen:
        freeze_weight(weight, *packing)
    return module


def _replicate(module: nn.Module) -> nn.Module:
    """For nn.DataParallel."""
    replica = getattr(type(module), REPLICATE)(module)
    attach(replica)
    return replica


_COPYING: dict[str, Method] = {"__reduce_ex__": _reduce, REPLICATE: _replicate}
METHOD_NAMES = (
    "forward",
    "new_cache",
    "train",
    "register_parameter",
    "encode",
    "predict",
    *_COPYING,
)
