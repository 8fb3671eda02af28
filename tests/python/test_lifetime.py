"""What a converted model owns and lets go of: its memory, its weights', and the process's state."""

import copy
import gc
import pickle
import random
import signal
import sys
import threading
import time
import tracemalloc
import weakref

import pytest
import torch
import transformers
from models import IDS, PACKABLE, Everything, X, bert, encoder_layer, tokens
from support import assert_close, first, our_calls
from tiny_models import tiny_inputs, tiny_model
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import seqfuse.torch as sf
from seqfuse.torch.modules import _blocks

LAYERS = PACKABLE | {
    "Linear": (lambda: nn.Linear(8, 6), (X,)),
    "Conv1D": (lambda: transformers.Conv1D(6, 8), (X,)),
    "LayerNorm": (lambda: nn.LayerNorm(8), (X,)),
}


@pytest.mark.parametrize("make", [nn.Linear, nn.GRUCell])
def test_a_call_owns_the_memory_that_it_reads(make, convert):
    model, x, stop, results = (
        convert(make(512, 512)),
        torch.randn(256, 512),
        threading.Event(),
        [],
    )

    @torch.no_grad()
    def serve():
        while not stop.is_set():
            results.append(torch.equal(model(x), expected))

    with torch.no_grad():
        expected = model(x)
    server = threading.Thread(target=serve)
    server.start()
    while len(results) < 60 and server.is_alive():
        vector_to_parameters(parameters_to_vector(model.parameters()).detach(), model.parameters())
        for parameter in model.parameters():
            parameter.data = parameter.data.clone()
            torch.full_like(parameter, torch.nan)  # It is likely to get the memory just freed.
        time.sleep(0.001)
    stop.set()
    server.join()
    assert len(results) >= 60 and all(results)


def unchanged(tensor):
    return tensor


@pytest.mark.parametrize("how", ["first", "second", "hooked"])
@pytest.mark.parametrize("kind", LAYERS)
def test_backward_reads_what_forward_read(kind, how, convert):
    make, arguments = LAYERS[kind]
    model, found = make().eval(), []
    for swaps in (False, True):
        ours = convert(copy.deepcopy(model))
        inputs = [a.clone().requires_grad_(a.is_floating_point()) for a in arguments]
        if how == "hooked":
            with torch.autograd.graph.saved_tensors_hooks(unchanged, unchanged):
                y = first(ours(*inputs))
        else:
            y = first(ours(*inputs))
        weights = [p for name, p in ours.named_parameters() if "pooler" not in name]
        for weight in weights if swaps else ():
            weight.data = torch.randn_like(weight)
        leaves = [x for x in inputs if x.requires_grad] + weights
        found.append(torch.autograd.grad(y.sin().sum(), leaves, create_graph=how == "second"))
    assert_close(*found)


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def used(architecture):
    if architecture == "torch.nn":
        return Everything().eval(), {"tokens": tokens()}
    model = tiny_model(architecture, "sdpa").eval()
    return model, tiny_inputs(model)[0]


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("precision", [None, "exact", "int8"])
@pytest.mark.parametrize("architecture", ["torch.nn", "bert", "modernbert", "llama", "t5", "gemma"])
def test_a_model_is_freed_with_its_last_reference(architecture, precision):
    model, inputs = used(architecture)
    sf.freeze(model, precision=precision) if precision else sf.accelerate(model)
    models = [model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    for model in models:
        for trains in (True, False, False):
            with torch.set_grad_enabled(trains):
                model(**inputs)
    parts = [weakref.ref(p) for m in models for p in (*m.modules(), *m.parameters())]
    del model, models
    assert not [type(part()) for part in parts if part() is not None]


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("kind", LAYERS)
def test_a_method_outlives_its_model_as_a_bound_one_does(kind, convert):
    make, arguments = LAYERS[kind]
    stock = make().eval()
    model = convert(copy.deepcopy(stock))
    forward, weight = model.forward, weakref.ref(next(model.parameters()))
    del model
    with our_calls() as calls:
        assert_close(first(forward(*arguments)), first(stock(*arguments)))
    assert calls
    del forward, calls
    assert weight() is None


def by_update(model):
    twin = object.__new__(type(model))
    vars(twin).update(vars(model))
    return twin


def with_dict(copied):
    def clone(model):
        twin = object.__new__(type(model))
        twin.__dict__ = copied(vars(model))
        return twin

    return clone


CLONES = {
    "copy": with_dict(lambda attributes: attributes.copy()),
    "copy.copy": with_dict(copy.copy),
    "deepcopy": with_dict(copy.deepcopy),
    "dict": with_dict(dict),
    "items": with_dict(lambda attributes: {n: copy.copy(v) for n, v in attributes.items()}),
    "update": by_update,
}
USES = {
    "call": lambda clone: clone,
    "forward": lambda clone: clone.forward,
    "deepcopy": copy.deepcopy,
    "pickle": lambda clone: pickle.loads(pickle.dumps(clone)),
    "compile": lambda clone: torch.compile(clone, backend="eager"),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("how", CLONES)
def test_a_clone_of_the_dict_has_its_own_weights(how, use, convert):
    torch.compiler.reset()
    original, donor = convert(nn.Linear(8, 6)), nn.Linear(8, 6)
    clone = CLONES[how](original)
    clone._parameters = dict(donor.named_parameters())
    assert_close(USES[use](clone)(X), donor(X))
    assert_close(original(X), X @ original.weight.T + original.bias)


def test_a_method_that_a_wrapper_keeps_is_copied_with_its_module(convert):
    model = convert(nn.Linear(8, 6))
    model.inner_forward = model.forward
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        nn.init.zeros_(twin.weight)
        assert_close(twin.inner_forward(X), twin.bias.expand(2, 5, 6))


@pytest.mark.parametrize(("make", "x"), [(bert, IDS), (encoder_layer, X)])
def test_nothing_grows_with_a_dropout_schedule(make, x):
    model, sizes = sf.accelerate(make()).train(), []
    trials = dict(_blocks._TRIALS)
    tracemalloc.start()
    for step in range(120):
        for module in model.modules():
            for name in {"p", "dropout"} & vars(module).keys():
                setattr(module, name, 0.1 + step * 1e-4)
        model(x)
        if step % 60 == 59:
            sys._clear_type_cache()  # It holds the names of up to 4,096 look-ups.
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[1] - sizes[0] < 60 * 200 and trials == _blocks._TRIALS


def interrupt_often(call, is_intact):
    """As Ctrl-C would, at random times."""
    armed = []

    def interrupt(*_):
        if armed:
            armed.clear()
            raise KeyboardInterrupt

    handler = signal.signal(signal.SIGALRM, interrupt)
    try:
        for _ in range(1500):
            try:
                armed.append(True)
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 5e-4))
                while armed:
                    call()
            except KeyboardInterrupt:
                pass
            assert is_intact()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)


@torch.no_grad()
def test_ctrl_c_leaves_no_mode_behind(convert):
    class Attends(nn.Module):
        def __init__(self):
            super().__init__()
            self.projection = nn.Linear(8, 8)

        def forward(self, x):
            x = self.projection(x)
            return nn.functional.scaled_dot_product_attention(x, x, x)

    model = convert(Attends())
    interrupt_often(lambda: model(X), lambda: not torch.overrides.has_torch_function((X,)))


@torch.no_grad()
def test_ctrl_c_in_a_classifier_does_not_make_its_encoder_skip_padding():
    model = sf.accelerate(transformers.BertForSequenceClassification(bert().config).eval())
    mask = torch.arange(6) < torch.tensor([[6], [2]])
    interrupt_often(lambda: model(IDS, mask), lambda: model.bert(IDS, mask)[0][1, -1].any())
