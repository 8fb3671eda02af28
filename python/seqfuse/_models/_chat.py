"""From a conversation to its prompt, by the folder's chat template."""

import datetime
import functools
import json
import re
from collections.abc import Mapping
from typing import Any, NoReturn

from seqfuse._models._inputs import checked_text
from seqfuse._models._source import INSTALL_TEXT
from seqfuse._models._tokenizer import Tokenizer
from seqfuse._native import ArgumentError

# Noncharacters. Within a special token that a message quotes, they keep the tokenizer from seeing
# that token. The normaliser then takes them out.
_BREAK = "\ufdd0\ufde7\ufdd9"


def _refuse(message: str) -> NoReturn:
    raise ArgumentError(f"the chat template refuses these messages: {message}")


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """Jinja's own filter sorts the keys, and escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


@functools.lru_cache(maxsize=16)
def _compiled(template: str) -> Any:
    """In a sandbox, since a template is code from whoever made the folder."""
    try:
        import jinja2.ext
        import jinja2.sandbox
    except ImportError as error:
        raise ImportError(f"chat needs the jinja2 package: {INSTALL_TEXT}") from error
    if [int(part) for part in re.findall(r"\d+", jinja2.__version__)] < [3, 1, 6]:
        raise ImportError(f"chat needs jinja2 3.1.6, whose sandbox holds: {INSTALL_TEXT}")

    class GenerationTag(jinja2.ext.Extension):
        """It marks the assistant's words for training, and changes no text."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), True))

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    return environment.from_string(template)


class ChatFormat:
    """Only the template writes special tokens. One that a message quotes stays text, so a user
    cannot end a turn or speak as the system."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.backend.get_added_tokens_decoder().values()
        special = "|".join(re.escape(token.content) for token in added if token.special)
        self._special_starts = re.compile(f"(?={special or '(?!)'}).", re.DOTALL)

    def render(self, messages: Any, tools: Any, variables: Mapping[str, Any]) -> str:
        is_list = isinstance(messages, list | tuple) and len(messages) > 0
        if not (is_list and all(isinstance(m, Mapping) and "role" in m for m in messages)):
            raise ArgumentError(
                'messages must be a list such as [{"role": "user", "content": "Hello"}], '
                f"got {messages!r:.80}"
            )
        for index, message in enumerate(messages):
            if message.get("content") is None and not message.get("tool_calls"):
                raise ArgumentError(f"messages[{index}] has no content")
        messages = [{key: v for key, v in m.items() if v is not None} for m in messages]
        given = {"messages": messages, "tools": tools, "documents": None, **variables}
        names = self._tokenizer.special_tokens | {"add_generation_prompt": True}
        names |= {name: self._plain(name, value) for name, value in given.items()}
        try:
            return str(_compiled(self._template(tools is not None)).render(names))
        except (ArgumentError, ImportError):
            raise
        except Exception as error:  # A template may do anything to its variables.
            raise ArgumentError(f"the chat template failed on these messages: {error!r}") from error

    def encode(self, text: str) -> list[int]:
        backend = self._mending_backend if _BREAK in text else self._tokenizer.backend
        return backend.encode(text, add_special_tokens=False).ids

    def _template(self, has_tools: bool) -> str:
        template = self._tokenizer.settings.get("chat_template")
        if isinstance(template, list):
            named = {entry["name"]: entry["template"] for entry in template}
            template = (has_tools and named.get("tool_use")) or named.get("default")
        if not isinstance(template, str):
            raise ArgumentError(
                "this model has no chat template; load an instruction-tuned one, or call generate()"
            )
        return template

    def _plain(self, name: str, value: Any) -> Any:
        """A copy in JSON's types, since other objects have methods that a template could call."""
        if isinstance(value, str):
            return self._special_starts.sub(
                rf"\g<0>{_BREAK}", str.__str__(checked_text(name, value))
            )
        if isinstance(value, Mapping):
            return {
                self._plain(name, k): self._plain(f"{name}[{k!r}]", v) for k, v in value.items()
            }
        if isinstance(value, list | tuple):
            return [self._plain(f"{name}[{index}]", item) for index, item in enumerate(value)]
        if value is None or type(value) in (bool, int, float):
            return value
        raise ArgumentError(
            f"{name} must be a string, a number, a list or a dict, got {type(value).__name__}"
        )

    @functools.cached_property
    def _mending_backend(self) -> Any:
        backend = self._tokenizer.backend
        spec = json.loads(backend.to_str())
        mend = {"type": "Replace", "pattern": {"String": _BREAK}, "content": ""}
        steps = [mend, *filter(None, [spec["normalizer"]])]
        spec["normalizer"] = {"type": "Sequence", "normalizers": steps}
        for token in spec["added_tokens"]:  # Or it would be looked for after the mending.
            token["normalized"] &= not token["special"]
        return type(backend).from_str(json.dumps(spec))
