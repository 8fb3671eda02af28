"""A language model, on ids, texts and conversations. See docs/generating.md."""

import functools
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from seqfuse import _native
from seqfuse._models._chat import ChatFormat
from seqfuse._models._inputs import checked_text, integers
from seqfuse._models._pieces import Pieces
from seqfuse._models._source import LoadedModel, Source, SourceLike
from seqfuse._models._tokenizer import Tokenizer
from seqfuse._native import ArgumentError


def _ids(name: str, given: Any) -> list[int]:
    is_flat = isinstance(given, list | tuple) and all(map(np.isscalar, given))
    if not (is_flat or isinstance(given, range) or getattr(given, "ndim", None) == 1):
        remedy = "; decode it first" if isinstance(given, bytes) else ""
        raise ArgumentError(f"{name} must be a flat list of ids, got {given!r:.60}{remedy}")
    return np.asarray(integers(name, given)).tolist()


def _count(name: str, given: Any, bits: int = 63) -> int:
    if not isinstance(given, numbers.Integral) or not 0 <= int(given) < 2**bits:
        raise ArgumentError(f"{name} must be an integer from 0 to 2**{bits} - 1, got {given!r}")
    return int(given)


def _number(name: str, given: Any) -> float:
    if not isinstance(given, numbers.Real):
        raise ArgumentError(f"{name} must be a number, got {given!r}")
    return float(given)


_NATIVE_OPTIONS: dict[str, Callable[[str, Any], Any]] = {
    "max_new_tokens": _count,
    "end_tokens": _ids,
    "repetition_penalty": _number,
    "temperature": _number,
    "top_k": _count,
    "top_p": _number,
    "min_p": _number,
    "draft": lambda _, given: bool(given),
    "reuse_prefix": lambda _, given: bool(given),
}


def _native_options(given: dict[str, Any]) -> _native.GenerateOptions:
    options = _native.GenerateOptions()
    for name, value in given.items():
        if name not in _NATIVE_OPTIONS:
            known = ", ".join([*_NATIVE_OPTIONS, "seed", "stop", "threads"])
            raise TypeError(f"there is no option {name}; the options are {known}")
        if value is not None:
            setattr(options, name, _NATIVE_OPTIONS[name](name, value))
    return options


def _seeds(given: Any, count: int) -> list[int | None]:
    seeds = list(given) if np.ndim(given) == 1 else [given] * count
    if len(seeds) != count:
        raise ArgumentError(f"seed must be one integer, or a list of {count}, got {len(seeds)}")
    return [None if seed is None else _count("seed", seed, 64) for seed in seeds]


def _stop_strings(given: Any) -> list[str]:
    is_list = isinstance(given, list | tuple | set)
    stops = [checked_text("stop", s) for s in (given if is_list else [given]) if given is not None]
    if "" in stops:
        raise ArgumentError("a stop string cannot be empty")
    return stops


def _is_conversation(given: Any) -> bool:
    return isinstance(given, list | tuple) and any(isinstance(m, Mapping) for m in given[:1])


def _as_batch(given: Any) -> tuple[list[Any], bool]:
    """The prompts, and whether they came as a batch."""
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        return [given], False
    items = given.tolist() if hasattr(given, "tolist") else list(given)
    if _is_conversation(items):
        raise ArgumentError("the prompt is a list of messages; pass those to chat()")
    if not isinstance(items, list) or any(isinstance(i, numbers.Number) for i in items[:1]):
        return [items], False
    return items, True


class _Run:
    """Some prompts on their way through a model.

    contexts: for each prompt that is to give text, the ids that its text follows.
    """

    def __init__(
        self,
        model: "GeneratorModel",
        prompts: list[list[int]],
        contexts: list[list[int] | None],
        /,
        seed: Any = None,
        stop: Any = None,
        threads: int = 0,
        **options: Any,
    ) -> None:
        self._stops = _stop_strings(stop)
        if self._stops and None in contexts:
            raise ArgumentError("stop strings need a text prompt; for ids, give end_tokens")
        self._threads = _count("threads", threads, 31)
        self._native = _native.Generation(
            model._native, prompts, _native_options(options), _seeds(seed, len(prompts))
        )
        self._texts = [
            None if context is None else Pieces(model._tokenizer.decode, context, self._stops)
            for context in contexts
        ]

    def pieces(self, as_they_come: bool = True) -> Iterator[tuple[int, int | str]]:
        """Each id or piece of text, after its sample's index."""
        while not self._native.done:
            for sample, ids, ends in self._native.advance(not as_they_come, self._threads):
                text = self._texts[sample]
                if text is None:
                    yield from ((sample, token) for token in ids)
                    continue
                piece = "".join(map(text.add, ids[:-1] if ends else ids))
                if text.has_stopped:
                    self._native.stop(sample)
                if piece:
                    yield sample, piece
        for sample, text in enumerate(self._texts):
            if text is not None and (piece := text.finish()):
                yield sample, piece

    def results(self) -> list[Any]:
        parts: list[list[Any]] = [[] for _ in self._texts]
        for sample, piece in self.pieces(as_they_come=bool(self._stops)):
            parts[sample].append(piece)
        pairs = zip(self._texts, parts, strict=True)
        return [own if text is None else "".join(own) for text, own in pairs]


class GeneratorModel(LoadedModel):
    """A language model, from ``load_generator``. Any threads may call it at once.

    ``generate``, ``stream`` and ``chat`` take these options. By default they are as the folder
    says, or else the likeliest token is chosen until an end token comes or the context is full.

    max_new_tokens: the most to give.
    stop: a string or several. The text ends before the first that comes.
    end_tokens: the ids that end a sample. With ``[]``, none does.
    repetition_penalty: above 1, it makes the tokens so far less likely.
    temperature, top_k, top_p, min_p: any of these asks for sampling, but ``temperature=0``.
    seed: an integer, or a list with one for each prompt. By default, a new one.
    draft, reuse_prefix: both are on, and change only the speed.
    threads: the most to use, and by default OpenMP's maximum.
    """

    def __init__(self, source: Source, **options: Any) -> None:
        super().__init__(GeneratorModel, source, **options)
        self._native = native = _native.GeneratorModel(bytes(source), **options)
        self._tokenizer = Tokenizer(source.path)
        self.vocabulary_size = native.vocabulary_size
        self.max_tokens = native.max_tokens
        self.end_tokens = tuple(native.end_tokens)

    def __repr__(self) -> str:
        return f"<seqfuse generator model with a context of {self.max_tokens} tokens>"

    def generate(self, prompt: Any, **options: Any) -> Any:
        """What follows the prompt: ids for ids, a text for a text, or a list for a list of those.

        Ids include the end token, if one came.
        """
        prompts, is_batch = _as_batch(prompt)
        results = self._continuing(prompts, is_batch, options).results()
        return results if is_batch else results[0]

    def chat(self, messages: Any, **options: Any) -> Any:
        """The reply to a list of messages such as ``{"role": "user", "content": "Hello"}``.

        A list of conversations gets a list of replies. There are two more options:

        tools: JSON schemas of functions, for the chat template.
        template_variables: more for the template, such as ``{"enable_thinking": False}``.
        """
        is_batch = isinstance(messages, list | tuple) and any(map(_is_conversation, messages))
        results = self._replying(messages if is_batch else [messages], **options).results()
        return results if is_batch else results[0]

    def stream(self, prompt: Any, **options: Any) -> Iterator[Any]:
        """What ``generate`` gives for one prompt, or ``chat`` for one conversation, as it comes.

        It yields ids one by one, or pieces of text that never split a character.
        """
        if _is_conversation(prompt):
            run = self._replying([prompt], **options)
        else:
            prompts, is_batch = _as_batch(prompt)
            if is_batch:
                raise ArgumentError(f"stream takes one prompt, got a batch of {len(prompts)}")
            run = self._continuing(prompts, is_batch, options)
        return (piece for _, piece in run.pieces())

    @functools.cached_property
    def _chat_format(self) -> ChatFormat:
        return ChatFormat(self._tokenizer)

    def _continuing(self, prompts: list[Any], is_batch: bool, options: dict[str, Any]) -> _Run:
        ids, contexts = [], []
        for index, prompt in enumerate(prompts):
            name = f"prompt[{index}]" if is_batch else "a prompt"
            if isinstance(prompt, str):
                ids.append(self._tokenizer.encode(self._of_fair_size(name, prompt)))
            else:
                ids.append(_ids(f"{name} that is not a string", prompt))
            contexts.append(ids[-1] if isinstance(prompt, str) else None)
        return _Run(self, ids, contexts, **options)

    def _replying(
        self,
        conversations: Any,
        /,
        tools: Any = None,
        template_variables: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> _Run:
        chat = self._chat_format
        texts = (chat.render(own, tools, template_variables or {}) for own in conversations)
        ids = [chat.encode(self._of_fair_size("a conversation", text)) for text in texts]
        return _Run(self, ids, [[] for _ in ids], **options)

    def _of_fair_size(self, name: str, text: str) -> str:
        """Refuses a text that is far too long without tokenising all of it."""
        size = 16 * self.max_tokens
        while size < len(text):
            if len(self._tokenizer.encode(text[:size], name=name)) > 2 * self.max_tokens:
                raise IndexError(
                    f"{name} has over {2 * self.max_tokens} tokens, which leaves no room in the "
                    f"model's context of {self.max_tokens}; shorten it"
                )
            size *= 4
        return checked_text(name, text)


def load_generator(
    source: SourceLike, precision: str | None = None, *, generation_defaults: bool = True
) -> GeneratorModel:
    """Loads a decoder-only language model from a Hugging Face folder, or by its name on the Hub.

    precision: of its products, such as ``"bfloat16"`` or ``"int8"``. By default they are float32.
    generation_defaults: if false, only the end tokens are taken from generation_config.json.
    """
    options = {"precision": precision or "exact", "generation_defaults": bool(generation_defaults)}
    return GeneratorModel(Source.of_folder(source), **options)
