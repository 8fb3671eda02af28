"""A frozen weight reads like any tensor, and no write to it is lost."""

import contextlib
import copy
import io
import itertools
import linecache
import pickle
import resource
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
from frozen_weights import ALIASES, READS, WRITES, each, serve
from models import PACKABLE, Everything, X, tokens
from support import accelerated, assert_close, assert_same_state, first, packed
from torch import nn

import seqfuse.torch as sf
from seqfuse.torch.frozen import _weight


def matrices(model):
    names = [name for name, p in model.named_parameters() if p.dim() == 2]
    return [name for name in names if "embedding" not in name]


def test_freeze_packs_and_keeps_results_and_state(dtype):
    stock = Everything().to(dtype).eval()
    frozen, x = sf.freeze(copy.deepcopy(stock)), tokens()
    assert torch.equal(frozen(x), accelerated(stock)(x))
    expected = [] if dtype == torch.float64 else matrices(stock)  # Stock computes in float64.
    assert packed(frozen) == expected
    assert_same_state(frozen.state_dict(), stock.state_dict())
    assert packed(sf.freeze(frozen)) == expected


@pytest.mark.parametrize("read", READS)
def test_a_read_gives_the_values(read):
    stock = Everything()
    frozen = sf.freeze(copy.deepcopy(stock))
    for name in packed(frozen):
        ours, theirs = (READS[read](model.get_parameter(name)) for model in (frozen, stock))
        assert torch.equal(ours, theirs)


def test_a_read_that_bypasses_the_parameter_is_an_error():
    frozen = sf.freeze(nn.LSTM(8, 4))
    with pytest.raises(RuntimeError, match="memory of a frozen weight"):
        torch.utils.dlpack.to_dlpack(frozen.weight_hh_l0)


def test_looking_at_a_frozen_model_leaves_it_packed():
    frozen = sf.freeze(Everything())
    for p in frozen.parameters():
        assert p.numel() == p.shape.numel() and p.is_contiguous() and p.dtype == torch.float32
        repr(p)
    frozen.to("cpu").float().cpu().eval().requires_grad_(False).zero_grad()
    frozen.lstm.flatten_parameters()
    assert packed(frozen) == packed(copy.deepcopy(frozen)) == matrices(frozen)


def test_a_model_that_is_moved_nowhere_before_each_call_is_packed_again():
    frozen = sf.freeze(nn.Linear(8, 8))
    frozen.state_dict()
    for _ in range(6):
        frozen.to("cpu")(X)
    assert packed(frozen) == ["weight"]


def test_a_checkpoint_of_a_frozen_model_is_a_stock_one():
    stock = Everything()
    frozen = sf.freeze(copy.deepcopy(stock))
    for state in (dict(frozen.named_parameters()), frozen.state_dict()):
        torch.save(state, file := io.BytesIO())
        assert_same_state(torch.load(io.BytesIO(file.getvalue())), stock.state_dict())
    loaded = safetensors.torch.load(safetensors.torch.save(sf.freeze(frozen).state_dict()))
    assert all(torch.equal(loaded[name], p) for name, p in stock.named_parameters())


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("kind", PACKABLE)
@torch.no_grad()
def test_a_write_lands_whole(kind, write):
    make, arguments = PACKABLE[kind]
    model, donor = sf.freeze(make()), make().eval()
    model(*arguments)
    WRITES[write](model, donor)
    assert_close(serve(model, *arguments), first(donor(*arguments)))
    if write not in ("vector", "load and assign", "assignment"):
        assert packed(model) == matrices(model)
    assert_same_state(model.state_dict(), donor.state_dict())


@pytest.mark.parametrize("alias", ALIASES)
@pytest.mark.parametrize("frozen_first", [False, True])
def test_a_weight_is_not_packed_while_something_shares_its_memory(alias, frozen_first):
    (take, reason), stock = ALIASES[alias], nn.LSTM(8, 4)
    model = copy.deepcopy(stock)
    held = [take(m.weight_ih_l0) for m in (sf.freeze(model) if frozen_first else model, stock)]
    serve(model if frozen_first else sf.freeze(model), X)
    assert packed(model) == ["weight_hh_l0"] and reason in str(sf.report(model))
    for other in held:
        other[:] = 0
    assert_close(serve(model, X), stock(X)[0])
    del held, other
    serve(model, X)
    assert len(packed(model)) == (1 if alias == "lent array" else 2)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_another_process_writes_through_shared_memory():
    model, donor = sf.freeze(nn.LSTM(8, 4)).share_memory(), nn.LSTM(8, 4)
    serve(model, X)
    context = torch.multiprocessing.get_context("fork")
    writer = context.Process(target=model.load_state_dict, args=(donor.state_dict(),))
    writer.start()
    writer.join(60)
    assert_close(serve(model, X), donor(X)[0])
    assert "shared memory" in str(sf.report(model))


def test_a_weight_that_is_taken_both_ways_round_stays_as_it_is():
    model = nn.ModuleList([sf.FusedFeedForward(4, 16), nn.Linear(16, 4)])
    model[1].weight = model[0].linear1_weight
    sf.freeze(model)
    assert model[1].weight is model[0].linear1_weight and packed(model) == ["0.linear2_weight"]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_of_a_frozen_model_is_frozen(duplicate):
    frozen, x = sf.freeze(Everything()), tokens()
    twin, expected = duplicate(frozen), frozen(x)
    each(lambda w, _: w.data.zero_())(frozen, frozen)
    assert torch.equal(serve(twin, x), expected) and packed(twin) == matrices(twin)
    with pytest.raises(RuntimeError, match="frozen model cannot train"):
        twin.train()


@pytest.mark.parametrize("swaps", [False, True])
def test_a_frozen_model_changes_dtype(swaps):
    stock, x = Everything().eval(), tokens()
    frozen = sf.freeze(copy.deepcopy(stock))
    torch.__future__.set_swap_module_params_on_conversion(swaps)
    try:
        frozen.float().bfloat16()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert torch.equal(serve(frozen, x), accelerated(stock.bfloat16())(x))
    assert swaps or packed(frozen) == matrices(frozen)


def test_a_refusal_to_train_changes_no_mode():
    frozen = sf.freeze(nn.Sequential(nn.Dropout(), nn.Sequential(nn.Dropout(), Everything())))
    for module in (frozen, frozen[1], frozen[1][1].layer):
        with pytest.raises(RuntimeError, match="frozen model cannot train"):
            module.train()
    assert not any(module.training for module in frozen.modules())
    sf.restore(frozen[1])
    assert frozen.train()[0].training


@pytest.mark.parametrize("kind", PACKABLE)
def test_gradients_flow_through_a_frozen_model(kind):
    make, arguments = PACKABLE[kind]
    stock, results = make().eval(), []
    for model in (sf.freeze(copy.deepcopy(stock)), stock):
        penalty = model.get_parameter(matrices(model)[0]).square().sum()
        serve(model, *arguments)  # The weight that the penalty saved must not be packed under it.
        (first(model(*arguments)).sin().sum() + penalty).backward()
        results.append([p.grad for p in model.parameters()])
    assert_close(*results)


@pytest.mark.parametrize("kind", PACKABLE)
@pytest.mark.parametrize("situation", ["frozen in between", "save_on_cpu", "checkpoint"])
def test_backward_with_weights_that_are_packed_or_saved_through_hooks(kind, situation):
    make, arguments = PACKABLE[kind]
    stock, results = make().eval(), []
    for freeze, model in ((sf.freeze, accelerated(stock)), (lambda model: model, stock)):
        if situation == "frozen in between":
            y = model(*arguments)
            freeze(model)
        elif situation == "checkpoint":
            y = torch.utils.checkpoint.checkpoint(freeze(model), *arguments, use_reentrant=False)
        else:
            with torch.autograd.graph.save_on_cpu(pin_memory=False):
                y = freeze(model)(*arguments)
        first(y).sin().sum().backward()
        results.append([p.grad for p in model.parameters()])
    assert_close(*results)


def test_a_parameter_that_is_given_a_frozen_weight_as_its_data_is_not_lost():
    stock, other = nn.LSTM(8, 4), nn.LSTM(8, 4)
    for ours, theirs in zip(
        other.parameters(), sf.freeze(copy.deepcopy(stock)).parameters(), strict=True
    ):
        ours.data = theirs
    with pytest.raises(RuntimeError, match="restore"):
        other(X)
    assert_same_state(sf.restore(other).state_dict(), stock.state_dict())


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("need_weights", [False, True])
@torch.no_grad()
def test_a_frozen_attention_takes_a_nested_tensor(need_weights):
    stock = nn.MultiheadAttention(8, 2, batch_first=True).eval()
    x, results = torch.nested.nested_tensor([X[0], X[1, :2]]), []
    for model in (sf.freeze(copy.deepcopy(stock)), stock):
        y, weights = model(x, x, x, need_weights=need_weights)
        results.append((y.unbind(), weights))
    assert_close(*results)


CHANGES = {
    "freeze": (lambda model: model, sf.freeze),
    "restore": (sf.freeze, sf.restore),
    "to": (sf.freeze, lambda model: model.double()),
    "load_state_dict": (sf.freeze, lambda model: model.load_state_dict(model.state_dict())),
}


@pytest.mark.parametrize("change", CHANGES)
def test_an_interruption_at_any_line_loses_nothing(change):
    (prepare, act), stock = CHANGES[change], nn.LSTMCell(8, 4, bias=False)
    expected, files = stock(X[0])[0], ("_weight.py", "_in_place.py", "_attachment.py")

    def interrupt(frame, event, _):
        if not frame.f_code.co_filename.endswith(files):
            return None
        # Python takes no signal between a block's last line and the exit of its `with`.
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
        callers = {caller.f_code.co_name for caller, _ in traceback.walk_stack(frame)}
        if callers & {"_forget", "__del__"}:  # Python drops an exception in a finalizer.
            return None
        if event == "line" and not line.startswith("with ") and next(lines) == stop:
            raise KeyboardInterrupt
        return interrupt

    stop, finished = -1, False
    while not finished:
        model, lines, stop = prepare(copy.deepcopy(stock)), itertools.count(), stop + 1
        with contextlib.suppress(KeyboardInterrupt):
            sys.settrace(interrupt)
            act(model)
            finished = True
        sys.settrace(None)
        assert_close(model.float()(X[0])[0], expected)
        assert_same_state(sf.restore(model).state_dict(), stock.state_dict())
    assert stop > 10


@pytest.mark.parametrize(
    ("change", "allocates"), [("freeze", "PackedWeight"), ("restore", "_unpack")]
)
def test_running_out_of_memory_loses_nothing(change, allocates):
    (prepare, act), stock, x = CHANGES[change], Everything().eval(), tokens()
    model, works, calls = (
        prepare(copy.deepcopy(stock)),
        getattr(_weight, allocates),
        itertools.count(),
    )

    def failing(*arguments):
        if next(calls) == 9:  # With some weights changed and some not.
            raise MemoryError
        return works(*arguments)

    with mock.patch.object(_weight, allocates, failing), pytest.raises(MemoryError):
        act(model)
    assert_close(model(x), stock(x))
    assert_same_state(model.state_dict(), stock.state_dict())


@pytest.mark.parametrize("kind", ["LSTM", "encoder layer", "BERT"])
def test_calls_that_change_nothing_do_not_disturb_serving_threads(kind):
    make, arguments = PACKABLE[kind]
    model, done = sf.freeze(make()), threading.Event()
    expected, state = serve(model, *arguments), copy.deepcopy(model.state_dict())

    def keep_serving():
        while not done.is_set():
            assert torch.equal(serve(model, *arguments), expected)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(2) as pool:
        servers = [pool.submit(keep_serving) for _ in range(2)]
        try:
            for _ in range(20):
                model.to("cpu").load_state_dict(state)
                assert_same_state(sf.freeze(model).state_dict(), state)
        finally:
            done.set()
            sys.setswitchinterval(interval)
        for server in servers:
            server.result()


def test_a_frozen_model_holds_one_copy_of_its_weights():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()

    sf.freeze(nn.LSTM(8, 4))(X)
    model = nn.LSTM(2048, 2048)  # Matrices of 64 MB, which the allocator maps and unmaps.
    before = resident()
    for step in (sf.freeze, lambda m: m.state_dict(), sf.freeze, sf.restore):
        step(model)
        assert resident() - before < 32 << 20
