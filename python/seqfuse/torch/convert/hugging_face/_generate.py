"""transformers' own generate(), on a twin of the model that has less to do at each step.

The twin shares the model's attributes. Its class overrides a few methods with ones that give the
same results. The loops themselves stay stock's, since they take under a fifth of a step.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from seqfuse.torch._transformers import BEAM_SEARCH, BEAM_TOP_K, SAMPLE, records_outputs
from seqfuse.torch.convert.hugging_face._decoder import Steps
from seqfuse.torch.convert.hugging_face._families import Family
from seqfuse.torch.convert.hugging_face._scores import Processors, Scores, is_shipped
from seqfuse.torch.convert.hugging_face._stack_cache import give_back_static
from seqfuse.torch.guard._attachment import Role, role_of
from seqfuse.torch.guard._known_code import has_hooks

_CALLBACKS = ("logits_processor", "stopping_criteria", "streamer", "prefix_allowed_tokens_fn")


def _steps_of(model: Any, family: Family) -> Steps | None:
    is_ours = role_of(model) is Role.TRANSFORMERS_GENERATOR
    return Steps.of(model, family) if is_ours and not has_hooks(model, records_outputs) else None


class _Run:
    """One call of generate(). It stands for the model's own ``__call__``."""

    def __init__(self, steps: Steps, family: Family, calls_back: bool) -> None:
        self.steps, self.family = steps, family
        self.calls_back = calls_back  # To the user's code, which may change the model.
        self.caches: dict[int, Any] = {}

    def __call__(self, *arguments: Any, **inputs: Any) -> Any:
        model = self.steps.model
        steps = _steps_of(model, self.family) if self.calls_back else self.steps
        if not steps or arguments or torch.is_grad_enabled() or (result := steps(inputs)) is None:
            return model(*arguments, **inputs)
        self.caches[id(inputs["cache"])] = inputs["cache"]
        return result


def generate(model: Any, family: Family, /, *arguments: Any, **keywords: Any) -> Any:
    kind = type(model)
    is_plain = len(arguments) <= 2 and not keywords.get("custom_generate")
    if not (steps := is_plain and _steps_of(model, family)):
        return kind.generate(model, *arguments, **keywords)
    given = [keywords[name] for name in _CALLBACKS if keywords.get(name) is not None]
    callbacks = [one for some in given for one in (some if isinstance(some, list) else [some])]
    run = _Run(steps, family, calls_back=not all(map(is_shipped, callbacks)))
    twin: Any = object.__new__(_twin_kind(kind))
    object.__setattr__(twin, "__dict__", vars(model))
    object.__setattr__(twin, "__call__", run)
    try:
        return kind.generate(twin, *arguments, **keywords)
    finally:
        for used in run.caches.values():
            give_back_static(used)


@cache
def _twin_kind(kind: Any) -> type:
    def loop(name: str) -> Any:
        def run(twin: Any, input_ids: Tensor, **keywords: Any) -> Any:
            config, stock = keywords["generation_config"], keywords["logits_processor"]
            twin.__call__.steps.most_tokens = config.max_length
            keywords["logits_processor"] = Processors.of(stock, config)
            return getattr(kind, name)(twin, input_ids, **keywords)

        return run

    def top_k(twin: Any, *arguments: Any, **keywords: Any) -> Any:
        if (scores := keywords.get("accumulated_log_probs")) is not None:
            keywords["accumulated_log_probs"] = scores.as_subclass(Scores)
        return getattr(kind, BEAM_TOP_K)(twin, *arguments, **keywords)

    def masks(twin: Any, *, attention_mask: Any, **_: Any) -> Any:
        """For a static cache. If the model's own forward does run, it makes them itself."""
        return attention_mask

    methods = {SAMPLE: loop(SAMPLE), BEAM_SEARCH: loop(BEAM_SEARCH), BEAM_TOP_K: top_k}
    methods["create_masks_for_generate"] = masks
    names = {"__module__": kind.__module__, "__slots__": ("__call__",)}
    return type(kind.__name__, (kind,), methods | names)
