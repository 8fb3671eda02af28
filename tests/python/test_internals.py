"""Other libraries' private names sit in one file for each, and we can do without any one."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import torch
import transformers
from models import bert, encoder_layer
from torch import nn

import seqfuse.torch as sf
from seqfuse.torch._internals import FOUND

PACKAGE = Path(sf.__file__).parents[1]
INTERNALS = [PACKAGE / "torch/_internals.py", PACKAGE / "torch/_transformers.py"]
TREES = {file: ast.parse(file.read_text()) for file in PACKAGE.rglob("*.py")}


def private_names(tree):
    """Those that a file uses as attributes, in strings, or to import from another library."""
    for node in ast.walk(tree):
        names = []
        if isinstance(node, ast.Attribute):
            names = [node.attr]
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            names = [getattr(node.args[1], "value", None)]
        elif isinstance(node, ast.ImportFrom) and not node.module.startswith("seqfuse"):
            names = [*node.module.split("."), *(alias.name for alias in node.names)]
        yield from (name for name in names if isinstance(name, str) and re.match("_[^_]", name))


def our_own_names():
    yield from ("_replace", "_asdict", "_fields", "_getframe")  # Python's.
    for file, tree in TREES.items():
        yield file.stem
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef):
                yield node.name
            elif isinstance(getattr(node, "ctx", None), ast.Store):
                yield ast.unparse(node).removeprefix("self.")


def test_no_other_file_uses_a_private_name():
    ours = set(our_own_names())
    found = {
        f"{file.relative_to(PACKAGE)}: {name}"
        for file, tree in TREES.items()
        if file not in INTERNALS
        for name in private_names(tree)
        if name not in ours
    }
    assert not found


def test_this_release_has_every_name_that_is_looked_for():
    sf.accelerate(bert())
    assert len(FOUND) > 40 and all(FOUND.values()), [name for name in FOUND if not FOUND[name]]


def test_no_private_attribute_has_moved():
    model, layer = bert(), encoder_layer()
    model.gradient_checkpointing_enable()
    model.loss_function = None
    owners = [
        *(model, layer.linear1.weight),
        *(layer, layer.self_attn, nn.TransformerDecoderLayer, nn.LSTM(1, 1), nn.Conv1d),
        *(model.config, model.encoder.layer[0], transformers.AttentionInterface()),
        *(transformers.utils.output_capturing, torch, torch.autograd.forward_ad),
        transformers.GenerationMixin,
        *(transformers.integrations.moe, transformers.models.ergo.modeling_ergo.ErgoExperts),
    ]
    names = set()
    for tree in (TREES[file] for file in INTERNALS):
        strings = [str(n.value) for n in ast.walk(tree) if isinstance(n, ast.Constant)]
        names |= {*private_names(tree), *(s for s in strings if re.fullmatch("_[a-z_]+[a-z]", s))}
    names -= {"_internals", "_kernel_funcs"}  # That needs the kernels package; test_families.py.
    names -= {"_dynamo_marked_constant"}  # We set it, and test_hugging_face.py tries that.
    names -= {"_reorder_cache"}  # generate() asks whether a model has it; test_generating.py.
    names -= {"_is_view", "_cuda_getCurrentRawStream"}  # They have stand-ins.
    assert len(names) > 15
    assert not [name for name in names if not any(hasattr(owner, name) for owner in owners)]


def test_without_any_one_name_a_model_converts_and_is_right():
    sf.accelerate(bert())
    program = Path(__file__).with_name("without_a_name.py")
    done = subprocess.run([sys.executable, program, *FOUND], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    lost = dict(line.split(" ", 1) for line in done.stdout.splitlines())
    assert lost.keys() == FOUND.keys()
    assert lost["torch._C:_storage_Use_Count"] == "packing"
    assert lost["torch._C:DisableTorchFunctionSubclass"] == "packing int8"
    assert lost["transformers:PreTrainedConfig"] == "blocks"
    assert lost["transformers.cache_utils:DynamicSlidingWindowLayer"] == "nothing"
    assert sum("kernels" in features for features in lost.values()) <= 2
