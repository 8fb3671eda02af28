"""Other libraries' private names sit in one file for each, and are still where it expects them."""

import ast
import importlib
import re
from pathlib import Path

import pytest
import torch
import transformers
from models import bert, encoder_layer

import seqfuse

PACKAGE = Path(seqfuse.torch.__file__).parents[1]
INTERNALS = [PACKAGE / "torch/_internals.py", PACKAGE / "torch/_hugging_face/_internals.py"]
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


@pytest.mark.parametrize("file", INTERNALS, ids=["PyTorch", "transformers"])
def test_no_private_name_has_moved(file):
    model = bert()
    model.gradient_checkpointing_enable()
    owners = [
        *(torch, torch._C, torch._C._functorch, torch._C._autograd, torch.autograd.forward_ad),
        *(importlib.import_module("torch._dynamo.config"), torch.empty(1).untyped_storage()),
        *(
            torch.empty(1),
            encoder_layer(),
            torch.nn.TransformerDecoderLayer,
            encoder_layer().self_attn,
            torch.nn.modules.module,
            torch.nn.LSTM(1, 1),
            torch.nn.Conv1d,
            torch.overrides,
            torch.cpu,
            torch._C._dynamo.guards,
        ),
        *(model.config, model.encoder.layer[0], transformers.AttentionInterface()),
        transformers.utils.output_capturing,
    ]
    tree = TREES[file]
    strings = [n.value for n in ast.walk(tree) if isinstance(n, ast.Constant)]
    names = {*private_names(tree), *(s for s in strings if re.fullmatch("_[a-z_]+[a-z]", str(s)))}
    names -= {"_kernel_funcs"}  # Only with the kernels package, and test_families.py tries it.
    names -= {"_dynamo_marked_constant"}  # We set it, and test_hugging_face.py tries that.
    names -= {"_global", *([] if torch.backends.cuda.is_built() else ["_cuda_getCurrentRawStream"])}
    moved = [name for name in sorted(names) if not any(hasattr(owner, name) for owner in owners)]
    assert not moved, f"{file.relative_to(PACKAGE)} uses {moved}, which are gone from this release"
    assert len(names) > 3
