"""Checkpoints and ParamAttrs, against what data/record_paddle_feed_forward.py recorded."""

import copy
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import seqfuse
import seqfuse.torch as sf

DATA = Path(__file__).parent / "data"


@pytest.fixture
def saved():
    return pickle.loads((DATA / "paddle_feed_forward.pdparams").read_bytes())


def arrays_of(saved):
    return {key: value for key, value in saved.items() if key.startswith("_")}


def recorded_block():
    return sf.FusedFeedForward(
        3,
        4,
        linear1_weight_attr=sf.ParamAttr(learning_rate=0.5, regularizer=sf.L2Decay(0.3)),
        linear1_bias_attr=sf.ParamAttr(initializer=lambda bias: bias.fill_(1), need_clip=False),
        linear2_weight_attr=sf.L1Decay(0.2),
        linear2_bias_attr=sf.ParamAttr(trainable=False),
        ln2_scale_attr=sf.ParamAttr("scale", None, 2.0, sf.L2Decay(0.0)),
        ln2_bias_attr="bias",
    )


def assert_holds(block, arrays, tolerance=0):
    ours = {"_" + name: value.float() for name, value in block.state_dict().items()}
    theirs = {key: torch.tensor(value) for key, value in arrays.items()}
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)


@pytest.mark.parametrize("assign", [False, True])
def test_a_saved_file_loads_and_is_left_as_it_was(saved, assign):
    block, keys = sf.FusedFeedForward(3, 4), list(saved)
    block.load_state_dict(saved, assign=assign)
    assert_holds(block, arrays_of(saved))
    assert list(saved) == keys
    assert not np.shares_memory(block.ln2_bias.detach().numpy(), saved["_ln2_bias"])


def test_it_loads_as_part_of_a_frozen_model(saved):
    plain, x = sf.FusedFeedForward(3, 4).eval(), torch.randn(5, 3)
    plain.load_state_dict(saved)
    model = nn.Sequential(sf.FusedFeedForward(3, 4)).eval()
    sf.freeze(model)
    model.load_state_dict({f"0.{key}": torch.tensor(v) for key, v in arrays_of(saved).items()})
    assert torch.equal(model(x), plain(x))


def test_uint16_holds_the_bits_of_bfloat16(saved):
    rounded = {key: torch.tensor(value).bfloat16() for key, value in arrays_of(saved).items()}
    block = sf.FusedFeedForward(3, 4)
    block.load_state_dict({key: value.view(torch.uint16).numpy() for key, value in rounded.items()})
    assert_holds(block, {key: value.tolist() for key, value in rounded.items()})


def test_an_early_file_with_both_norms_gives_the_one_in_use(saved):
    both = saved | {"_ln1_scale": np.full(3, 7, np.float32), "_ln1_bias": np.zeros(3, np.float32)}
    after, before = sf.FusedFeedForward(3, 4), sf.FusedFeedForward(3, 4, normalize_before=True)
    after.load_state_dict(both)
    before.load_state_dict(both)
    assert_holds(after, arrays_of(saved))
    assert before.ln1_scale.tolist() == [7, 7, 7]


def test_a_file_of_another_block_is_refused(saved):
    with pytest.raises(RuntimeError, match=r'(?s)Missing.*"ln1_scale".*Unexpected.*"_ln2_scale"'):
        sf.FusedFeedForward(3, 4, normalize_before=True).load_state_dict(saved)
    with pytest.raises(RuntimeError, match="size mismatch for linear1_weight"):
        sf.FusedFeedForward(3, 5).load_state_dict(saved)
    with pytest.raises(RuntimeError, match=r'Unexpected.*"_ln2_bias"'):
        sf.FusedFeedForward(3, 4).load_state_dict(saved | {"ln2_bias": torch.zeros(3)})


@pytest.mark.parametrize("way", ["step", "closure", "maximize", "loss scaling"])
def test_training_ends_where_paddles_did(saved, way):
    block = pickle.loads(pickle.dumps(copy.deepcopy(recorded_block())))
    block.load_state_dict(saved)
    optimizer = torch.optim.SGD(
        sf.optimizer_groups(block, lr=0.1),
        momentum=0.9,
        weight_decay=0.05,
        maximize=way == "maximize",
        fused=way == "loss scaling",
    )
    scaler = torch.amp.GradScaler("cpu", 256, enabled=way == "loss scaling")

    def find_gradients():
        optimizer.zero_grad()
        loss = sum(parameter.sin().sum() for parameter in block.parameters())
        scaler.scale(-loss if way == "maximize" else loss).backward()
        nn.utils.clip_grad_norm_(sf.parameters_to_clip(block), scaler.get_scale())

    for _ in range(3):
        if way == "closure":
            optimizer.step(find_gradients)
        else:
            find_gradients()
            scaler.step(optimizer)
            scaler.update()
    assert_holds(block, json.loads((DATA / "paddle_feed_forward.json").read_text()), 1e-6)


def test_the_groups_hold_each_parameter_of_any_model_once():
    block = sf.FusedFeedForward(
        3, 4, linear1_weight_attr=sf.ParamAttr(learning_rate=0.5), gated=True
    )
    model = nn.Sequential(nn.Linear(3, 3), block, block)
    names = {parameter: name for name, parameter in model.named_parameters()}
    usual, halved = sf.optimizer_groups(model, lr=2.0)
    assert (usual.keys(), usual["lr"], halved["lr"]) == ({"params", "lr"}, 2, 1)
    assert [names[one] for one in halved["params"]] == ["1.linear1_weight", "1.gate_weight"]
    assert len(usual["params"]) == len(names) - 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sf.ParamAttr(None, None, False), "learning_rate must be a finite number"),
        (lambda: sf.ParamAttr(learning_rate=-1), "learning_rate must be a finite number"),
        (lambda: sf.ParamAttr(regularizer=0.1), "regularizer must be an L1Decay or an L2Decay"),
        (lambda: sf.L1Decay(float("nan")), "L1Decay: coeff must be a finite number"),
        (lambda: sf.FusedFeedForward(3, 4, ln2_bias_attr=1), "ln2_bias_attr must be a ParamAttr"),
    ],
)
def test_a_wrong_attr_is_refused(make, message):
    with pytest.raises(seqfuse.ArgumentError, match=message):
        make()
