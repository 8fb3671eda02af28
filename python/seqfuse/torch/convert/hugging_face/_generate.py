"""transformers' own generate(), on a twin of the model that has less to do at each step.

The twin shares the model's attributes. Its class overrides a few methods with ones that give the
same results. The loops themselves stay stock's, since they take under a fifth of a step.
"""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, GenerationMixin

from seqfuse.torch._internals import CAN_FREEZE
from seqfuse.torch._transformers import GENERATION, modeling_outputs, records_outputs
from seqfuse.torch.convert.hugging_face._beams import Search
from seqfuse.torch.convert.hugging_face._decoder import Steps
from seqfuse.torch.convert.hugging_face._families import Family
from seqfuse.torch.convert.hugging_face._layer import Inputs
from seqfuse.torch.convert.hugging_face._scores import Processors, Scores, is_shipped
from seqfuse.torch.convert.hugging_face._stack_cache import give_back_static
from seqfuse.torch.guard._attachment import Role, role_of
from seqfuse.torch.guard._known_code import KnownCode, has_hooks

_CALLBACKS = ("logits_processor", "stopping_criteria", "streamer", "prefix_allowed_tokens_fn")
_SEARCH_CODE = KnownCode(
    GenerationMixin,
    (GENERATION.beams, GENERATION.top_k, GENERATION.may_improve, "prepare_inputs_for_generation"),
)


def _steps_of(model: Any, family: Family) -> Steps | None:
    is_ours = role_of(model) is Role.TRANSFORMERS_GENERATOR
    return Steps.of(model, family) if is_ours and not has_hooks(model, records_outputs) else None


class _Run:
    """One call of generate(). It stands for the model's own ``__call__``."""

    def __init__(self, steps: Steps, family: Family, keywords: Inputs) -> None:
        self.steps, self.family = steps, family
        given = [keywords[name] for name in _CALLBACKS if keywords.get(name) is not None]
        callbacks = [one for some in given for one in (some if isinstance(some, list) else [some])]
        self.calls_back = not all(map(is_shipped, callbacks))  # To code that may change the model.
        self.was_given_a_cache = any(isinstance(value, Cache) for value in keywords.values())
        self.caches: dict[int, Any] = {}
        self.search: Search | None = None
        self.encoded: tuple[Tensor, Tensor] | None = None  # An input, and its encoder's states.

    def __call__(self, *arguments: Any, **inputs: Any) -> Any:
        if self.search and inputs.get("cache") is self.search.cache:
            return self.search.step(self._step, inputs)
        return self._step(*arguments, **inputs)

    def _step(self, *arguments: Any, **inputs: Any) -> Any:
        model = self.steps.model
        steps = _steps_of(model, self.family) if self.calls_back else self.steps
        if not steps or arguments or torch.is_grad_enabled() or (result := steps(inputs)) is None:
            result = model(*arguments, **inputs)
            if not arguments and inputs.keys() == {
                "input_features",
                "decoder_input_ids",
                "use_cache",
            }:
                self.encoded = inputs["input_features"], result.encoder_last_hidden_state
            return result
        self.caches[id(inputs["cache"])] = inputs["cache"]
        return result


def generate(model: Any, family: Family, /, *arguments: Any, **keywords: Any) -> Any:
    kind: Any = type(model)
    # Scores, like a frozen weight, is a subclass that has to switch its own override off.
    is_plain = CAN_FREEZE and len(arguments) <= 2 and not keywords.get("custom_generate")
    if not (steps := is_plain and _steps_of(model, family)):
        return kind.generate(model, *arguments, **keywords)
    run = _Run(steps, family, keywords)
    twin: Any = object.__new__(_twin_kind(kind))
    object.__setattr__(twin, "__dict__", vars(model))
    object.__setattr__(twin, "__call__", run)
    try:
        return kind.generate(twin, *arguments, **keywords)
    finally:
        for used in run.caches.values():
            give_back_static(used)


def _search_for(twin: Any, input_ids: Tensor, keywords: Inputs) -> Search | None:
    """None if the scores or the cache can be seen, or the search is not the one that we know."""
    config, cache, run = keywords["generation_config"], keywords.get("cache"), twin.__call__
    is_seen = config.return_dict_in_generate or run.calls_back or run.was_given_a_cache
    if is_seen or config.do_sample or keywords.get("synced_gpus") or not input_ids.is_cpu:
        return None
    if cache is None or not keywords["use_cache"] or config.prefill_chunk_size:
        return None
    processors, model = keywords["logits_processor"], run.steps.model
    if type(processors) is not Processors or hasattr(model, GENERATION.reorder):
        return None
    if _SEARCH_CODE.why_changed(model):
        return None
    return Search(cache, processors, len(input_ids) // config.num_beams, config.num_beams)


@cache
def _twin_kind(kind: Any) -> type:
    def loop(name: str) -> Any:
        def run_loop(twin: Any, input_ids: Tensor, **keywords: Any) -> Any:
            config, run = keywords["generation_config"], twin.__call__
            run.steps.most_tokens = config.max_length
            keywords["logits_processor"] = Processors.of(keywords["logits_processor"], config)
            run.search = (
                _search_for(twin, input_ids, keywords) if name == GENERATION.beams else None
            )
            if run.search:
                keywords["logits_processor"] = run.search
            return getattr(kind, name)(twin, input_ids, **keywords)

        return run_loop

    def encode(twin: Any, **keywords: Any) -> Any:
        """To detect a language, Whisper has just encoded what it is now to transcribe."""
        encoded, twin.__call__.encoded = twin.__call__.encoded, None
        config, given = keywords["generation_config"], keywords["inputs_tensor"]
        if (
            encoded
            and not (config.output_attentions or config.output_hidden_states)
            and encoded[0].dtype == given.dtype
            and torch.equal(encoded[0], given)
            and not any(
                m.training or has_hooks(m, records_outputs) for m in twin.get_encoder().modules()
            )
        ):
            outputs = modeling_outputs.BaseModelOutput(encoded[1])
            return keywords["model_kwargs"] | {"encoder_outputs": outputs}
        return getattr(kind, GENERATION.encode)(twin, **keywords)

    def top_k(twin: Any, *arguments: Any, **keywords: Any) -> Any:
        if search := twin.__call__.search:
            running = keywords["accumulated_log_probs"]
            scores = running[:, :1].expand(-1, search.beams * search.logits.shape[1])
            scores = keywords["accumulated_log_probs"] = scores.as_subclass(Scores)
            scores.find_top_k = partial(search.top_k, running)
        return getattr(kind, GENERATION.top_k)(twin, *arguments, **keywords)

    def may_improve(twin: Any, *arguments: Any, **keywords: Any) -> Any:
        result = getattr(kind, GENERATION.may_improve)(*arguments, **keywords)
        if search := twin.__call__.search:
            is_open = result & (keywords["early_stopping"] is not True)
            search.note_done(is_open, keywords["is_sent_finished"], keywords["beam_scores"])
        return result

    def reorder(twin: Any) -> Any:
        search = twin.__call__.search
        return search.reorder if search else getattr(twin.__call__.steps.model, GENERATION.reorder)

    def masks(twin: Any, *, attention_mask: Any, **_: Any) -> Any:
        """For a static cache. If the model's own forward does run, it makes them itself."""
        return attention_mask

    members = {
        GENERATION.sample: loop(GENERATION.sample),
        GENERATION.beams: loop(GENERATION.beams),
        GENERATION.encode: encode,
        GENERATION.top_k: top_k,
        GENERATION.may_improve: may_improve,
        GENERATION.reorder: property(reorder),
        "create_masks_for_generate": masks,
        "__module__": kind.__module__,
        "__slots__": ("__call__",),
    }
    return type(kind.__name__, (kind,), members)
