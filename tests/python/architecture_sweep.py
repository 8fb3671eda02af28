"""Comparing one architecture with its stock self, after accelerate, freeze and restore."""

import contextlib
import copy
import faulthandler
import functools
import math
import random
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
import transformers
from float64_answer import CHAOTIC, MASKED, TOLERANCE, Float64Answer, distance, form
from support import kernels_at_any_size
from tiny_models import MODEL_CLASSES, accepts, padded, tiny_inputs, tiny_model

import seqfuse.torch as sf

# A deep model can amplify rounding past support's tolerance. How far is measured on stock alone, by
# moving every weight by one rounding. Another order of summation may cost this many of those.
ROUNDINGS = 16
# A run of the model that takes longer ends the process.
MOST_SECONDS = 120
# Whether the kernels take calls of any size, or stock gets those at which it is quicker.
ROUTINGS = {"any_size": kernels_at_any_size, "default": contextlib.nullcontext}


@dataclass
class Outcome:
    compared: int = 0
    skipped: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)
    excused: list[str] = field(default_factory=list)
    fused: bool = False


def _leaves(value, path="output"):
    """Every tensor in a result, caches included, by its path. None holds its place."""
    if isinstance(value, transformers.Cache | transformers.cache_utils.CacheLayerMixin):
        value = {name: item for name, item in vars(value).items() if item is not None}
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        return {
            inner: leaf
            for name, item in value.items()
            for inner, leaf in _leaves(item, f"{path}.{name}").items()
        }
    return {path: value} if value is None or isinstance(value, torch.Tensor) else {}


@torch.no_grad()
def _inference(model, inputs, **options):
    return _leaves(model(**inputs, **options))


def _training(model, inputs):
    """The outputs, and the gradients of a fixed random loss. Eval mode keeps dropout off."""
    outputs = _leaves(model(**inputs))
    generator = torch.Generator().manual_seed(1)
    terms = [
        (t.where(t.abs() < MASKED, 0) * torch.randn(t.shape, generator=generator)).sum()
        for t in outputs.values()
        if t is not None and t.requires_grad
    ]
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    gradients = torch.autograd.grad(sum(terms), list(trained.values()), allow_unused=True)
    return outputs | _leaves(dict(zip(trained, gradients, strict=True)), "gradient")


def _generation(model, inputs):
    """Greedy steps with the model's cache: their tokens, their logits and the cache itself."""
    prompt = {name: value for name, value in inputs.items() if name != "decoder_input_ids"}
    settings = transformers.GenerationConfig(
        min_new_tokens=3,
        max_new_tokens=3,
        do_sample=False,
        num_beams=1,
        use_cache=True,
        output_logits=True,
        return_dict_in_generate=True,
        decoder_start_token_id=1,
        pad_token_id=0,
    )
    return _leaves(model.generate(**prompt, generation_config=settings))


def _scenarios(model, inputs):
    """What can be asked of a model of its kind, and the conversions after which it is asked."""
    right, left = (padded(model, inputs, side) for side in ("right", "left"))
    scenarios = {
        "inference": (_inference, inputs, "accelerate freeze"),
        "gradients": (_training, inputs, "accelerate restore"),
    }
    for side, masked in {"right": right, "left": left}.items() if left else ():
        scenarios[f"inference, padded on the {side}"] = (_inference, masked, "freeze")
        scenarios[f"gradients, padded on the {side}"] = (_training, masked, "accelerate")
    if accepts(model, "logits_to_keep"):
        last = functools.partial(_inference, logits_to_keep=4)
        scenarios["the last logits"] = (last, inputs, "accelerate freeze")
    if model.can_generate():
        scenarios["generation"] = (_generation, left or inputs, "accelerate freeze")
    if accepts(model, "output_attentions") or accepts(model, "kwargs"):
        maps = functools.partial(_inference, output_attentions=True, output_hidden_states=True)
        scenarios["attention maps"] = (maps, right or inputs, "accelerate freeze")
    return scenarios


def _run(function, model, inputs):
    """Seeded, since some models mask or sample at random even in eval mode."""
    faulthandler.dump_traceback_later(MOST_SECONDS, exit=True)
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)
    return function(model, {name: value.clone() for name, value in inputs.items()})


def _run_nudged(function, stock, inputs):
    """With each weight moved to the next float above or below it."""
    model, generator = copy.deepcopy(stock), torch.Generator().manual_seed(2)
    with torch.no_grad():
        for weight in filter(torch.is_floating_point, model.parameters()):
            signs = torch.randn(weight.shape, generator=generator)
            weight.copy_(weight.nextafter(torch.full_like(weight, math.inf).copysign(signs)))
    return _run(function, model, inputs)


class Unsteady(Exception):
    """Stock disagrees with itself."""


def _judge(actual, expected, run_nudged, answer):
    """How the results differ beyond rounding, if they do, and those that `answer` excuses."""
    if actual.keys() != expected.keys():
        return f"only one side has {sorted(actual.keys() ^ expected.keys())[:3]}", []
    misses = {path: distance(actual[path], expected[path]) for path in expected}
    misses = {path: miss for path, miss in misses.items() if miss > TOLERANCE}
    nudged, unsteady, excused = run_nudged() if misses else {}, None, []
    for path, miss in misses.items():
        spread = distance(nudged.get(path), expected[path])
        if spread > CHAOTIC:
            unsteady = f"one rounding of the weights moves stock's {path} by {spread:.1e}"
        elif form(actual[path]) != form(expected[path]):
            return f"{path} is {form(actual[path])}, not {form(expected[path])}", []
        elif miss > (allowed := TOLERANCE + ROUNDINGS * spread):
            fault = f"{path} is off by {miss:.1e}, where rounding explains {allowed:.1e}"
            if not (excuse := answer and answer.excuse(path, actual[path], expected[path])):
                return fault, []
            excused.append(f"{fault}, but {excuse}")
    if unsteady and not excused:
        raise Unsteady(unsteady)
    return "", excused


def _bytes(tensor):
    return tensor.contiguous().flatten().view(torch.uint8).numpy(force=True).tobytes()


def _identity(model):
    """All that a conversion must leave alone. The Parameters come too, so that no id is reused."""
    modules = dict(model.named_modules(remove_duplicate=False))
    parameters = dict(model.named_parameters(remove_duplicate=False))
    configs = {
        name: module.config
        for name, module in modules.items()
        if isinstance(module, transformers.PreTrainedModel)
    }
    return {
        "module types": [(name, type(module)) for name, module in modules.items()],
        "config": [
            (name, id(c), repr(vars(c)), c._attn_implementation) for name, c in configs.items()
        ],
        "Parameter objects": [(name, id(p), p.requires_grad) for name, p in parameters.items()],
        "state_dict": [(name, form(t), _bytes(t)) for name, t in model.state_dict().items()],
    }, parameters


def _describe(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def _compare(architecture, implementation, conversions, may_excuse, outcome):
    try:
        stock = tiny_model(architecture, implementation)
        pristine = copy.deepcopy(stock)
        inputs, refusal = tiny_inputs(stock)
    except Exception as error:
        outcome.skipped.append(f"{implementation}: stock raises {_describe(error)}")
        return
    if refusal:
        outcome.skipped.append(f"{implementation}, all but text: stock raises {_describe(refusal)}")
    scenarios, expected = _scenarios(stock, inputs), {}
    for name, (function, arguments, _) in scenarios.items():
        try:
            result = _run(function, stock, arguments)
        except Exception as error:
            outcome.skipped.append(f"{implementation}, {name}: stock raises {_describe(error)}")
            continue
        if any(t is not None and t.isnan().any() for t in result.values()):
            outcome.skipped.append(f"{implementation}, {name}: stock gives NaN")
        else:
            expected[name] = result
    if "inference" not in expected:
        return  # Tokens chosen among NaNs would be arbitrary.
    answers = {
        name: Float64Answer(functools.partial(_run, function), pristine, arguments)
        for name, (function, arguments, _) in scenarios.items()
    }

    for conversion in conversions:
        stage = f"{implementation}, after {conversion}"
        if conversion != "restore":
            ours = copy.deepcopy(pristine)  # Attention maps leave hooks, which can prevent fusion.
        before, _parameters = _identity(ours)
        getattr(sf, conversion)(ours)
        after, _ = _identity(ours)
        outcome.failed += [f"{stage}: changed {key}" for key in before if before[key] != after[key]]
        outcome.fused |= any(entry.fused for entry in sf.report(ours))
        for name in expected:
            function, arguments, asked_after = scenarios[name]
            if conversion not in asked_after:
                continue
            run_nudged = functools.partial(_run_nudged, function, pristine, arguments)
            # Refusing a result takes a thousand runs, and one refusal decides the outcome.
            answer = answers[name] if may_excuse and not outcome.failed else None
            try:
                actual = _run(function, ours, arguments)
                fault, excused = _judge(actual, expected[name], run_nudged, answer)
            except Unsteady as reason:
                outcome.skipped.append(f"{stage}, {name}: {reason}")
                continue
            except Exception as error:
                fault, excused = _describe(error), []
            outcome.compared += 1
            if fault:
                outcome.failed.append(f"{stage}, {name}: {fault}")
            if excused:
                outcome.excused.append("\n  ".join([f"{stage}, {name}:", *excused]))


def compare(architecture, routing, may_excuse, conversions=("accelerate", "freeze", "restore")):
    """Every scenario, under each attention implementation that the architecture has."""
    outcome = Outcome()
    faulthandler.dump_traceback_later(MOST_SECONDS, exit=True)
    try:
        model_class = getattr(transformers, MODEL_CLASSES[architecture], None)
        has_sdpa = getattr(model_class, "_supports_sdpa", False)
        with ROUTINGS[routing]():
            for implementation in ["eager", "sdpa"] if has_sdpa else ["eager"]:
                _compare(architecture, implementation, conversions, may_excuse, outcome)
    finally:
        faulthandler.cancel_dump_traceback_later()
    return outcome
