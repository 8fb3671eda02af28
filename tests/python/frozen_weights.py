"""The ways in which users read, write and alias a weight, which a frozen one must bear."""

import copy

import numpy as np
import torch
from support import first
from torch import nn

import seqfuse.torch as sf


@torch.no_grad()
def serve(model, *arguments):
    """Enough calls for any weight that can be packed again to be. All must give the same bits."""
    results = [first(model(*arguments)) for _ in range(6)]
    assert all(torch.equal(result, results[0]) for result in results)
    return results[0]


READS = {
    "arithmetic": lambda w: w @ w.T + 1,
    "indexing": lambda w: w[1:, 2],
    "in a list": lambda w: torch.cat([w, w]),
    "by keyword": lambda w: torch.add(torch.ones(()), other=w),
    "view": lambda w: w.view(-1),
    "data": lambda w: w.data,
    "NumPy": lambda w: torch.tensor(w.detach().numpy().copy()),
    "list": lambda w: torch.tensor(w.tolist()),
    "DLPack": lambda w: torch.from_dlpack(w.detach()),
    "as a source": lambda w: torch.empty(w.shape).copy_(w),
    "conversion": lambda w: w.double(),
    "Parameter": nn.Parameter,
    "as_subclass": lambda w: w.as_subclass(torch.Tensor),
    "deepcopy": copy.deepcopy,
    "linear": lambda w: nn.functional.linear(torch.eye(w.shape[1]), w),
    "as a table": lambda w: sf.functional.embedding(torch.tensor([1, 0]), w),
    "as data": lambda w: sf.functional.linear(w, torch.eye(w.shape[1])),
    "text": lambda w: torch.tensor(list(repr(w).encode())),
}


def each(write):
    def write_all(model, donor):
        for ours, theirs in zip(model.parameters(), donor.parameters(), strict=True):
            write(ours, theirs.detach().clone())

    return write_all


def through_state_dict(model, donor):
    for name, tensor in model.state_dict().items():
        tensor.lerp_(donor.state_dict()[name], 1.0)


def assign(model, donor):
    for name, parameter in copy.deepcopy(donor).named_parameters():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, parameter)


def assign_unseen(weight, new):
    with torch._C.DisableTorchFunction():
        weight.data = new


WRITES = {
    "in place": each(lambda w, new: w.copy_(new)),
    "data in place": each(lambda w, new: w.data.copy_(new)),
    "data": each(lambda w, new: setattr(w, "data", new)),
    "index": each(lambda w, new: w.__setitem__(slice(None), new)),
    "view": each(lambda w, new: w.view(-1).copy_(new.view(-1))),
    "out": each(lambda w, new: torch.add(new, 0, out=w)),
    "set_": each(lambda w, new: w.set_(new)),
    "data, unseen": each(assign_unseen),
    "NumPy": each(lambda w, new: np.copyto(w.detach().numpy(), new.numpy())),
    "storage": each(lambda w, new: w.untyped_storage().copy_(new.untyped_storage())),
    "foreach": lambda m, d: torch._foreach_copy_(list(m.parameters()), list(d.parameters())),
    "vector": lambda m, d: nn.utils.vector_to_parameters(
        nn.utils.parameters_to_vector(d.parameters()), m.parameters()
    ),
    "state_dict": through_state_dict,
    "load": lambda m, d: m.load_state_dict(d.state_dict()),
    "load and assign": lambda m, d: m.load_state_dict(copy.deepcopy(d.state_dict()), assign=True),
    "assignment": assign,
}


def lend(weight):
    array = weight.detach().numpy().copy()
    weight.data = torch.from_numpy(array)
    return array


ALIASES = {
    "tensor": (lambda w: w.detach()[1:], "shares its memory"),
    "array": (lambda w: w.detach().numpy(), "shares its memory"),
    "storage": (lambda w: w.untyped_storage(), "shares its memory"),
    "lent array": (lend, "belongs to an array"),
}
