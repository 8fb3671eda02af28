"""Frozen modules, whose weights exist only in packed form."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from seqfuse import _native
from seqfuse._arguments import packed_shape
from seqfuse.torch._support import why_stock


def _pack(weight: Tensor) -> Tensor:
    shape = packed_shape(*weight.shape)
    return torch.from_numpy(_native.pack(weight)).view(weight.dtype).view(shape[1:]).expand(shape)


class PackedWeight(Tensor):
    """Stands where a frozen module's Parameter was.

    It has the weight's shape, dtype and device, which other code may look at, but no values. So
    nothing can read a stale copy, or write to one and believe that it changed the model.
    """

    parts: tuple[Tensor, ...]  # Equal bands of the [out, in] weight's rows, each packed.
    transposed: bool  # The Parameter was [in, out].
    trainable: bool

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, weight: Tensor, parts: int, transposed: bool) -> "PackedWeight":
        self = Tensor._make_wrapper_subclass(
            cls, weight.shape, dtype=weight.dtype, device=weight.device
        )
        rows = weight.detach().t() if transposed else weight.detach()
        self.parts = tuple(_pack(band) for band in rows.chunk(parts))
        self.transposed = transposed
        self.trainable = weight.requires_grad
        return self

    def unpack(self) -> nn.Parameter:
        with torch.inference_mode(False):
            weight = torch.empty(self.shape, dtype=self.dtype, device=self.device)
            rows = weight.t() if self.transposed else weight
            for packed, band in zip(self.parts, rows.chunk(len(self.parts)), strict=True):
                _native.unpack(packed, band)
            return nn.Parameter(weight, self.trainable)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"PackedWeight({list(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(
            f"{func} was given a weight of a frozen model. Read it through state_dict(), change it "
            "through load_state_dict(), or call seqfuse.torch.restore() first."
        )


class Freezable(nn.Module):
    """A module that ``freeze`` can take the weights out of."""

    # Modules that accelerate() converts never ran our __init__, so these defaults are the class's.
    _frozen: tuple[str, ...] = ()  # The weights that are packed whenever they are on the CPU.
    _packed: dict[str, tuple[Tensor, ...]] | None = None

    def _packable(self) -> dict[str, tuple[int, bool]]:
        """For each weight: into how many bands of rows it parts, and whether it is [in, out]."""
        raise NotImplementedError

    def _weights_replaced(self) -> None:
        """For a module that keeps its own references to its weights."""

    def _freeze(self, names: tuple[str, ...]) -> None:
        self._frozen = names
        packed = dict(self._packed or {})
        for name in names:
            weight = self._parameters.get(name)
            if weight is None or weight.numel() == 0 or why_stock(weight):
                continue
            # The entry stays, as None, to keep its place in the state_dict's order.
            self.__dict__[name] = PackedWeight(weight, *self._packable()[name])
            self._parameters[name] = None
            packed[name] = self.__dict__[name].parts
        self._packed = packed
        self._weights_replaced()

    def _thaw(self) -> None:
        for name in self._packed or ():
            self._parameters[name] = self.__dict__.pop(name).unpack()
        self.__dict__.pop("_packed", None)
        self.__dict__.pop("_frozen", None)
        self._weights_replaced()

    @contextmanager
    def _thawed(self) -> Iterator[None]:
        names = self._frozen
        if names:
            self._thaw()
        try:
            yield
        finally:
            if names:
                self._freeze(names)

    def _plain_copy(self) -> "Freezable":
        """A shallow copy with ordinary Parameters, so that reading disturbs no running call."""
        copy = object.__new__(type(self))
        copy.__dict__.update(self.__dict__, _parameters=dict(self._parameters))
        copy._thaw()
        return copy

    def train(self, mode: bool = True) -> Any:
        if mode and self._frozen:
            raise RuntimeError("a frozen model cannot train; call seqfuse.torch.restore first")
        return super().train(mode)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self._frozen:
            super().__setattr__(name, value)
            return
        with self._thawed():
            super().__setattr__(name, value)

    def _save_to_state_dict(self, *arguments: Any) -> None:
        nn.Module._save_to_state_dict(self._plain_copy() if self._packed else self, *arguments)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        with self._thawed():
            super()._load_from_state_dict(*arguments)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        with self._thawed():
            return super()._apply(fn, recurse)

    def __getstate__(self) -> dict[str, Any]:
        if not self._frozen:
            return super().__getstate__()
        return self._plain_copy().__getstate__() | {"_frozen": self._frozen}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: value for name, value in state.items() if name != "_frozen"})
        if state.get("_frozen"):
            self._freeze(state["_frozen"])


def weight_of(module: nn.Module, name: str = "weight") -> Any:
    """A parameter as the operators take it: packed, or whatever the attribute now is.

    Module.__getattr__ takes a microsecond, so it is the last resort.
    """
    parameter = module._parameters.get(name)
    if parameter is not None:
        return parameter
    packed = module._packed if isinstance(module, Freezable) else None
    return packed[name][0] if packed and name in packed else getattr(module, name)
