"""For each name given: converts models in a process that lacks it, and prints what is lost."""

import copy
import os
import pkgutil
import sys
import traceback
import warnings

import torch
import torch._dynamo  # Each child would take seconds to import these.
from torch import nn
from transformers import BertModel, GPT2Config, GPT2LMHeadModel  # noqa: F401


def features_lost():
    from models import IDS, Everything, X, bert, encoder_layer
    from support import assert_close, first, kernels_at_any_size, our_calls, packed

    import seqfuse.torch as sf

    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    calls = [
        (Everything().eval(), (IDS % 20,)),
        (nn.TransformerEncoder(encoder_layer(), 1).eval(), (X, None, padding)),
        (bert(num_hidden_layers=1), (IDS,)),
    ]
    with kernels_at_any_size(), our_calls() as operators:
        for stock, arguments in calls:
            ours = sf.accelerate(copy.deepcopy(stock))
            for model in (ours, stock):
                first(model(*arguments)).sin().sum().backward()
            assert_close(*([p.grad for p in model.parameters()] for model in (ours, stock)))
            with torch.no_grad():
                for _ in range(2):
                    assert_close(first(sf.freeze(ours)(*arguments)), first(stock(*arguments)))
    sizes = {"vocab_size": 40, "n_embd": 8, "n_layer": 1, "n_head": 2}
    stock = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=None, eos_token_id=None)).eval()
    models = sf.freeze(copy.deepcopy(stock)), stock
    assert torch.equal(*(m.generate(IDS, max_new_tokens=3, pad_token_id=0) for m in models))
    try:
        rounds = sf.freeze(nn.Linear(128, 128), precision="int8") is not None
    except NotImplementedError:
        rounds = False
    kept = {
        "kernels": "lstm" in operators,
        "blocks": any(entry.tier == "block" for entry in sf.report(ours)),
        "packing": packed(ours),
        "int8": rounds,
    }
    return " ".join(feature for feature, works in kept.items() if not works) or "nothing"


def without(missing, resolve=pkgutil.resolve_name):
    def resolve_others(name):
        if name == missing:
            raise AttributeError(name)
        return resolve(name)

    pkgutil.resolve_name = resolve_others
    print(missing, features_lost(), flush=True)


warnings.simplefilter("ignore")
torch.set_num_threads(1)
failures = 0
for name in sys.argv[1:]:
    if child := os.fork():
        failures += os.waitpid(child, 0)[1] != 0
        continue
    try:
        without(name)
    except Exception:
        print(f"Without {name}:", traceback.format_exc(), file=sys.stderr, flush=True)
        os._exit(1)
    os._exit(0)
sys.exit(failures > 0)
