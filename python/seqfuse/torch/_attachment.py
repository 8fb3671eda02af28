"""Attaching our methods to one instance of a stock class, which stays what it is."""

from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

from seqfuse.torch._frozen import FrozenWeight, Layout, freeze_weight
from seqfuse.torch._internals import REPLICATE, parameters_of

Method = Callable[..., Any]

ATTACHMENT = "_seqfuse"


class Attachment:
    """What a converted module holds, beside the methods themselves."""

    role = ""  # A key of ROLES.
    frozen = False  # It holds frozen weights, or a submodule does.
    skips_padding = False
    passed_trial = False  # A block's last verdict, for when no trial can be run.
    examined: Any = None  # A block's last examination.

    def settings(self) -> dict[str, Any]:
        """What a copy starts with. Pickles store these names."""
        names = ("role", "frozen", "skips_padding", "passed_trial")
        return {name: getattr(self, name) for name in names}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Attachment":
        """For a class that copies its whole dict, as a parametrized one does."""
        twin = Attachment()
        vars(twin).update(self.settings())
        return twin


# For each role, the methods that it gives an instance of a class. Pickles store the keys.
ROLES: dict[str, Callable[[type], dict[str, Method]]] = {"": lambda _: {}}


def attachment_of(module: nn.Module) -> Attachment | None:
    return module.__dict__.get(ATTACHMENT)


def role_of(module: nn.Module) -> str:
    """Nothing unless the module's forward is the one that we attached."""
    attachment = attachment_of(module)
    forward = module.__dict__.get("forward")
    return attachment.role if attachment and forward is not None and _is_ours(forward) else ""


def _is_ours(method: Any) -> bool:
    return isinstance(method, MethodType) and method.__func__ in _OUR_FUNCTIONS


_OUR_FUNCTIONS: set[Any] = set()


def has_foreign_forward(module: nn.Module) -> bool:
    return "forward" in module.__dict__ and not _is_ours(module.__dict__["forward"])


def attach(module: nn.Module, **settings: Any) -> Attachment:
    """Adds to what is attached already. A method that the instance has of its own stays."""
    attachment = attachment_of(module) or Attachment()
    vars(attachment).update(settings)
    methods = ROLES[attachment.role](type(module)) | _COPYING
    if attachment.frozen:
        methods["train"] = train
    _OUR_FUNCTIONS.update(methods.values())
    own = vars(module)
    bound = {name: MethodType(f, module) for name, f in methods.items() if name not in own}
    own.update(bound, **{ATTACHMENT: attachment})
    return attachment


def without_attachment(attributes: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in attributes.items()
        if name != ATTACHMENT and not _is_ours(value)
    }


def detach(module: nn.Module) -> None:
    """If the user has since wrapped one of our methods, the wrapper stays, and keeps working."""
    own = vars(module)
    for name in [name for name, value in own.items() if _is_ours(value)]:
        del own[name]
    own.pop(ATTACHMENT, None)


def train(module: nn.Module, mode: bool = True) -> Any:
    if mode and any(type(p) is FrozenWeight for p in module.parameters()):
        raise RuntimeError("a frozen model cannot train; call seqfuse.torch.restore first")
    return type(module).train(module, mode)


# A copy of the instance's dict would hold methods that are bound to the original.


def _reduce(module: nn.Module, protocol: Any) -> Any:
    """For pickle, copy.copy and copy.deepcopy."""
    reduced: Any = type(module).__reduce_ex__(module, protocol)
    attachment = attachment_of(module)
    if attachment is None or len(reduced) < 3 or not isinstance(reduced[2], dict):
        return reduced
    constructor, arguments, state, *rest = reduced
    weights = parameters_of(module).values()
    frozen = [(w, *w.arrangement) for w in weights if type(w) is FrozenWeight]
    recipe = constructor, arguments, attachment.settings(), frozen
    return new_converted, recipe, without_attachment(state), *rest


def new_converted(
    constructor: Callable[..., nn.Module],
    arguments: tuple[Any, ...],
    settings: dict[str, Any],
    frozen: list[tuple[nn.Parameter, int, bool]],
) -> nn.Module:
    """Pickles store this name, and its arguments."""
    module = constructor(*arguments)
    attach(module, **settings)
    for weight, *layout in frozen:
        freeze_weight(weight, Layout(*layout))  # type: ignore[arg-type]
    return module


def _replicate(module: nn.Module) -> nn.Module:
    """For nn.DataParallel."""
    replica = getattr(type(module), REPLICATE)(module)
    detach(replica)
    if attachment := attachment_of(module):
        attach(replica, **attachment.settings())
    return replica


_COPYING: dict[str, Method] = {"__reduce_ex__": _reduce, REPLICATE: _replicate}
