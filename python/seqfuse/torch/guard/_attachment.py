"""Attaching our methods to one instance of a stock class, which stays what it is.

They lie in the instance's dict. If they were bound to the instance, it would hold itself, and only
the garbage collector could free it. So they are bound to its Attachment, which holds it weakly.
"""

import copy
import gc
import operator
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator
from enum import Enum
from functools import wraps
from types import MethodType
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from seqfuse.torch._internals import parameters_of
from seqfuse.torch.frozen._weight import FrozenWeight, freeze_weight

Method = Callable[..., Any]

ATTACHMENT = "_seqfuse"


class Role(Enum):
    """What a converted module is to us. Pickles store the values."""

    NONE = ""
    LAYER = "layer"  # One of torch.nn's, or a subclass.
    DROPOUT = "dropout"
    CONV1D = "Conv1D"  # transformers' linear layer.
    PATCHES = "patches"  # A convolution whose stride equals its kernel.
    CONVOLUTION = "convolution"  # Any other nn.Conv1d.
    RMS_NORM = "RMS norm"  # One that is written out in elementary operations.
    ATTENTION = "attention"  # Anybody's module that calls scaled_dot_product_attention.
    TRANSFORMERS_ATTENTION = "transformers attention"
    TRANSFORMERS_LAYER = "transformers layer"
    TRANSFORMERS_STACK = "transformers stack"
    TRANSFORMERS_MODEL = "transformers model"
    TRANSFORMERS_GENERATOR = "transformers generator"
    TRANSFORMERS_HEAD = "transformers head"  # Any other language model.
    TRANSFORMERS_MIXER = "transformers mixer"  # A linear recurrence's, or the MLP beside it.
    TRANSFORMERS_EXPERTS = "transformers experts"
    POOLING = "pooling"  # It reads only the real tokens of a text encoder that it holds.


_STORED_ROLES = {"frozen stack": Role.NONE}  # Of format 2.


class Attachment:
    """What a converted module holds, beside the methods themselves."""

    role = Role.NONE
    has_forward = False  # The role comes with one.
    frozen = False  # It holds frozen weights, or a submodule does.
    skips_padding = False
    passed_trial = False  # A block's last verdict, for when no trial can be run.
    replay: Any = None  # A layer's recorded call.
    calls_not_replayed = 0

    def __init__(self, kind: type, attributes: "_Attributes") -> None:
        self.kind = kind
        self.examined: dict[str, Any] = {}  # A block's last examination on each topic.
        self.attributes: Callable[[], Any] = weakref.ref(attributes)
        self.module: Callable[[], Any] = lambda: None

    def settings(self) -> dict[str, Any]:
        """What a copy starts with. Pickles store these names."""
        names = ("role", "frozen", "skips_padding", "passed_trial")
        return {name: getattr(self, name) for name in names}

    def owner(self) -> nn.Module:
        module = self.module()
        return self._find_owner() if module is None else module

    def _find_owner(self) -> nn.Module:
        attributes = self.attributes()
        for holder in _holders_of(attributes) if type(attributes) is _Attributes else ():
            if isinstance(holder, nn.Module) and vars(holder) is attributes:
                self.module = weakref.ref(holder)  # A clone, which was given a copy of a dict.
                return holder
        # A method has outlived its module, as in `accelerate(Model()).encode`.
        heir: nn.Module = object.__new__(self.kind)
        vars(heir).update(attributes)
        attach(heir, **self.settings())
        self.module = lambda: heir
        return heir

    def __reduce__(self) -> Any:
        """In a copy of a method that somebody else keeps, as wrappers do, the module stands in."""
        return operator.getitem, ([self.owner()], 0)


def _holders_of(attributes: dict[str, Any]) -> Iterator[Any]:
    """The module is usually being called, which spares us a search of the whole heap."""
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        yield frame.f_locals.get("self")
    yield from gc.get_referrers(attributes)


class _Attributes(dict[str, Any]):
    """A converted module's dict. People clone modules by copying that.

    Our methods would bring such a clone to the original's weights. So ``copy`` gives it methods of
    its own, and every other way to list the entries leaves ours out.
    """

    def _stock(self) -> dict[str, Any]:
        """A method of ours that a wrapper has put aside, under another name, is the wrapper's."""
        ours = {ATTACHMENT, *(name for name in _OUR_NAMES if _is_ours(self.get(name)))}
        return {name: value for name, value in dict.items(self) if name not in ours}

    def __iter__(self) -> Iterator[str]:
        return iter(self._stock())

    def keys(self) -> Any:
        return self._stock().keys()

    def values(self) -> Any:
        return self._stock().values()

    def items(self) -> Any:
        return self._stock().items()

    def copy(self) -> "_Attributes":
        return self._attached(self._stock())

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Attributes":
        return self._attached(copy.deepcopy(self._stock(), memo))

    def __reduce__(self) -> Any:
        return dict, (), None, None, iter(self.items())

    def _attached(self, stock: dict[str, Any]) -> "_Attributes":
        twin = _Attributes(stock)
        if attachment := self.get(ATTACHMENT):
            _bind(twin, attachment.kind, attachment.settings())
        return twin

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        """Our methods may live on, as bound methods do."""
        if not is_exiting() and (attachment := self.get(ATTACHMENT)):
            remains = self._stock()
            attachment.attributes, attachment.examined = lambda: remains, {}


# For each role, the methods that it gives an instance of a class. A copy or a pickle needs
# them here, though they come from above. So the package's __init__.py fills this in.
ROLES: dict[Role, Callable[[type], dict[str, Method]]] = {}
_OUR_FUNCTIONS: set[Any] = set()
_OUR_NAMES = (
    *("forward", "new_cache", "encode", "predict", "generate"),
    *("train", "register_parameter", "__reduce_ex__"),
)


def on_owner(method: Method) -> Method:
    """The method in a form that can be attached."""

    @wraps(method)
    def attached(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        return method(self.owner() if type(self) is Attachment else self, *arguments, **keywords)

    return attached


def attachment_of(module: nn.Module) -> Attachment | None:
    if is_dynamo_compiling():  # It knows of a dict only what that lists.
        return getattr(module, ATTACHMENT, None)
    return module.__dict__.get(ATTACHMENT)


def role_of(module: nn.Module) -> Role:
    """None if the forward that goes with the role has been taken away."""
    attachment = attachment_of(module)
    if attachment is None:
        return Role.NONE
    is_intact = not attachment.has_forward or _is_ours(module.forward)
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
    attributes = vars(module)
    if not isinstance(attributes, _Attributes):
        _replace_dict(module, attributes := _Attributes(attributes))
    attachment = _bind(attributes, type(module), settings, not has_foreign_forward(module))
    attachment.module = weakref.ref(module)
    return attachment


def _bind(
    attributes: _Attributes, kind: type, settings: dict[str, Any], replaces_forward: bool = False
) -> Attachment:
    attachment = attributes.get(ATTACHMENT) or Attachment(kind, attributes)
    vars(attachment).update(settings, kind=kind)
    methods = ROLES[attachment.role](kind) | _COPYING | (_FROZEN if attachment.frozen else {})
    attachment.has_forward = "forward" in methods
    _OUR_FUNCTIONS.update(methods.values())
    bound = {
        name: MethodType(function, attachment)
        for name, function in methods.items()
        if name not in attributes or (replaces_forward and name == "forward")
    }
    attributes.update(bound, **{ATTACHMENT: attachment})
    return attachment


def detach(module: nn.Module) -> None:
    """If the user has since wrapped one of our methods, the wrapper stays, and keeps working."""
    if attachment := attachment_of(module):
        attachment.module, attachment.examined = lambda: module, {}
        _replace_dict(module, dict(vars(module)))


def _replace_dict(module: nn.Module, attributes: dict[str, Any]) -> None:
    old = vars(module)
    object.__setattr__(module, "__dict__", attributes)
    old[ATTACHMENT] = None  # A block around the module may guard this one, and must see a change.


def train(module: nn.Module, mode: bool = True) -> Any:
    """Adapters may train over frozen weights that need no gradient."""
    if mode and any(type(p) is FrozenWeight and p.requires_grad for p in module.parameters()):
        raise RuntimeError("a frozen model cannot train; call seqfuse.torch.restore first")
    return type(module).train(module, mode)


def register_parameter(module: nn.Module, name: str, param: nn.Parameter | None) -> None:
    """Assigning a Parameter comes here. It may be another model's too, so it is not frozen."""
    old = parameters_of(module).get(name)
    if type(old) is FrozenWeight and old.rounding and type(param) is nn.Parameter:
        warnings.warn(
            f"a weight that was frozen at {old.precision} has been replaced with a new Parameter, "
            "which is exact until you call seqfuse.torch.freeze again",
            stacklevel=4,
        )
    type(module).register_parameter(module, name, param)


def _reduce(module: nn.Module, protocol: Any) -> Any:
    """For pickle, copy.copy and copy.deepcopy, so that their module is converted too."""
    reduced: Any = type(module).__reduce_ex__(module, protocol)
    attachment = attachment_of(module)
    if attachment is None or len(reduced) < 3 or not isinstance(reduced[2], dict):
        return reduced
    constructor, arguments, state, *rest = reduced
    weights = parameters_of(module).values()
    frozen = [(w, *w.packing) for w in weights if type(w) is FrozenWeight]
    recipe = constructor, arguments, attachment.settings() | {"role": attachment.role.value}, frozen
    return new_converted, recipe, dict(state), *rest


def new_converted(
    constructor: Callable[..., nn.Module],
    arguments: tuple[Any, ...],
    settings: dict[str, Any],
    frozen: list[tuple[Any, ...]],
) -> nn.Module:
    """Pickles store this name, and its arguments."""
    module, role = constructor(*arguments), settings["role"]
    attach(module, **settings | {"role": _STORED_ROLES.get(role) or Role(role)})
    for weight, *packing in frozen:
        freeze_weight(weight, *packing)
    return module


_COPYING = {"__reduce_ex__": on_owner(_reduce)}
_FROZEN = {"train": on_owner(train), "register_parameter": on_owner(register_parameter)}
