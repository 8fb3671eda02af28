"""A folder's tokenizer, set up in the ``tokenizers`` package as transformers sets it up."""

import functools
import io
import json
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from seqfuse._models._inputs import checked_text
from seqfuse._models._source import INSTALL_TEXT, TOKENIZER_FILES, VOCABULARY_FILES
from seqfuse._native import ArgumentError

Parsed = TypeVar("Parsed")

_BERT = {"unk": "[UNK]", "sep": "[SEP]", "pad": "[PAD]", "cls": "[CLS]", "mask": "[MASK]"}
_ROBERTA = {"bos": "<s>", "eos": "</s>", "sep": "</s>", "cls": "<s>", "pad": "<pad>"}
_ROBERTA |= {"unk": "<unk>", "mask": "<mask>"}
_GPT2 = dict.fromkeys(("unk", "bos", "eos"), "<|endoftext|>")
# The classes of transformers that a vocabulary and some settings define: the file that holds the
# vocabulary, and the special tokens that a folder need not name. Any other needs tokenizer.json.
_CLASSES = {
    "bert": ("vocab.txt", _BERT),
    "distilbert": ("vocab.txt", _BERT),
    "electra": ("vocab.txt", _BERT),
    "nomicbert": ("vocab.txt", _BERT),
    "mpnet": ("vocab.txt", _ROBERTA | {"unk": "[UNK]"}),
    "roberta": ("vocab.json", _ROBERTA),
    "gpt2": ("vocab.json", _GPT2),
}
_WITH_TOKEN_TYPES = ("bert", "electra", "nomicbert", "deberta", "debertav2")
_TOKEN_FLAGS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")


def _package() -> Any:
    try:
        import tokenizers
    except ImportError as error:
        raise ImportError(f"text needs the tokenizers package: {INSTALL_TEXT}") from error
    return tokenizers


def _lines(text: str) -> list[str]:
    return text.removesuffix("\n").split("\n")  # A token may hold Unicode's other line breaks.


def _content(token: Any) -> str:
    return token["content"] if isinstance(token, dict) else token


def _lower_cases(normalizer: dict[str, Any]) -> bool:
    parts = normalizer.get("normalizers", [])
    is_own = normalizer["type"] == "Lowercase" or normalizer.get("lowercase", False)
    return is_own or any(map(_lower_cases, parts))


class Tokenizer:
    """It reads its files at once, and parses them at the first text. So a model on ids needs
    neither the files nor the package. Any threads may call it.

    It neither pads nor truncates, whatever tokenizer.json says.

    overrides: of tokenizer_config.json.
    lower_case: before the tokenizer's own normaliser, if that keeps case.
    """

    def __init__(
        self, folder: Path, overrides: dict[str, Any] | None = None, lower_case: bool = False
    ) -> None:
        self._folder = folder
        self._overrides = overrides or {}
        self._lower_case = lower_case
        self._own_truncation: dict[str, Any] = {}
        names = ["config.json", *TOKENIZER_FILES]
        names += [] if os.path.lexists(folder / "tokenizer.json") else VOCABULARY_FILES
        self._files = {  # None for one that is there, but is no file, such as a broken link.
            name: (folder / name).read_bytes() if (folder / name).is_file() else None
            for name in names
            if os.path.lexists(folder / name)
        }

    def encode(self, text: str, add_special_tokens: bool = True, name: str = "text") -> list[int]:
        text = checked_text(name, text)
        return self.backend.encode(text, add_special_tokens=add_special_tokens).ids

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return self.backend.decode(ids, skip_special_tokens=skip_special_tokens)

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """tokenizer_config.json, with what older folders keep in files of their own."""
        settings = self._object("tokenizer_config.json")
        if "added_tokens_decoder" not in settings:
            settings |= self._object("special_tokens_map.json")
        if "chat_template.jinja" in self._files:
            settings["chat_template"] = self._parsed("chat_template.jinja", str)
        settings |= self._overrides
        config = self._object("config.json")
        named = settings.get("tokenizer_class") or config.get("tokenizer_class")
        settings["tokenizer_class"] = str(named or config.get("model_type"))
        _, special = _CLASSES.get(self._class_of(settings), ("", {}))
        return {f"{role}_token": token for role, token in special.items()} | settings

    @functools.cached_property
    def special_tokens(self) -> dict[str, str]:
        """By names such as ``eos_token``, as a chat template takes them."""
        return {
            name: _content(token)
            for name, token in self.settings.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }

    @functools.cached_property
    def gives_token_types(self) -> bool:
        names = self.settings.get("model_input_names")
        if isinstance(names, list):
            return "token_type_ids" in names
        return self._class_of(self.settings) in _WITH_TOKEN_TYPES

    @functools.cached_property
    def truncates_left(self) -> bool:
        own = self.backend and self._own_truncation.get("direction")
        return (self.settings.get("truncation_side") or own) == "left"

    @functools.cached_property
    def backend(self) -> Any:
        """The ``tokenizers.Tokenizer``. Threads share it, so nothing may change it."""
        return self.new_backend()

    def new_backend(self) -> Any:
        package = _package()
        try:
            if "tokenizer.json" in self._files:
                backend = self._parsed("tokenizer.json", package.Tokenizer.from_str)
                self._add_tokens(backend)
            else:
                backend = self._from_vocabulary()
            self._apply_settings(backend)
        except (ArgumentError, NotImplementedError):
            raise
        except Exception as error:  # The package raises plain Exceptions.
            raise ArgumentError(
                f"the tokenizer's files in {self._folder} have a bad field ({error!r}); "
                "download or save them again"
            ) from error
        return backend

    @staticmethod
    def _class_of(settings: dict[str, Any]) -> str:
        return re.sub("Tokenizer(Fast)?$|[-_]", "", settings["tokenizer_class"]).lower()

    def _parsed(self, name: str, parse: Callable[[str], Parsed]) -> Parsed:
        try:
            data = self._files.get(name)
            if data is None:
                raise OSError("there is no such file")
            return parse(io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read())
        except Exception as error:
            raise ArgumentError(
                f"cannot read {self._folder / name}: {error}; download or save it again"
            ) from error

    def _object(self, name: str) -> dict[str, Any]:
        return self._parsed(name, lambda text: {**json.loads(text)}) if name in self._files else {}

    def _from_vocabulary(self) -> Any:
        package, kind = _package(), self._class_of(self.settings)
        file, _ = _CLASSES.get(kind, ("", {}))
        if file not in self._files:
            raise ArgumentError(
                f"{self._folder} has no tokenizer.json{file and ', nor ' + file}. Pass token ids, "
                "or write one with transformers: AutoTokenizer.from_pretrained(name)"
                ".save_pretrained(folder)"
            )
        if file == "vocab.txt":
            vocabulary = {token: i for i, token in enumerate(self._parsed(file, _lines))}
            unknown = self.special_tokens["unk_token"]
            if unknown not in vocabulary:
                raise ArgumentError(f"{self._folder / file} lacks {unknown}; download it again")
            backend = package.Tokenizer(package.models.WordPiece(vocabulary, unk_token=unknown))
            backend.normalizer = package.normalizers.BertNormalizer()
            backend.pre_tokenizer = package.pre_tokenizers.BertPreTokenizer()
            backend.decoder = package.decoders.WordPiece()
        else:
            lines = self._parsed("merges.txt", _lines)
            merges = [tuple(line.split(" ")) for line in lines if line and line[:8] != "#version"]
            backend = package.Tokenizer(package.models.BPE(self._object(file), merges))
            backend.pre_tokenizer = package.pre_tokenizers.ByteLevel()
            backend.decoder = package.decoders.ByteLevel()
        self._add_tokens(backend)

        def with_id(name: str) -> tuple[str, int]:
            return self.special_tokens[name], backend.token_to_id(self.special_tokens[name])

        processors = package.processors
        if kind != "gpt2":
            framing = processors.RobertaProcessing
            framing = framing if kind in ("roberta", "mpnet") else processors.BertProcessing
            backend.post_processor = framing(with_id("sep_token"), with_id("cls_token"))
        elif self.settings.get("add_bos_token"):
            first = with_id("bos_token")
            backend.post_processor = processors.TemplateProcessing(
                single=[first[0], "$A"], special_tokens=[first]
            )
        return backend

    def _add_tokens(self, backend: Any) -> None:
        """New ones get the next ids, so their order matters."""
        settings = self.settings
        extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
        named = [settings[name] for name in self.special_tokens]
        named += extra.values() if isinstance(extra, dict) else extra or []
        special = set(map(_content, named))
        by_id = settings.get("added_tokens_decoder")
        if by_id is None:
            by_id = {i: token for token, i in self._object("added_tokens.json").items()}
        known = {token.content for token in backend.get_added_tokens_decoder().values()}
        for token in [*(by_id[i] for i in sorted(by_id, key=int)), *named]:
            content = _content(token)
            if content not in known:
                known.add(content)
                given = token if isinstance(token, dict) else {"content": content}
                flags: dict[str, Any] = {"special": content in special}
                flags["normalized"] = content not in special
                flags |= {flag: given[flag] for flag in _TOKEN_FLAGS if flag in given}
                backend.add_tokens([_package().AddedToken(**flags)])

    def _apply_settings(self, backend: Any) -> None:
        package, settings = _package(), self.settings
        if self._class_of(settings) in _CLASSES:
            if isinstance(backend.normalizer, package.normalizers.BertNormalizer):
                backend.normalizer = package.normalizers.BertNormalizer(
                    handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
                    strip_accents=settings.get("strip_accents"),
                    lowercase=settings.get("do_lower_case", True),
                )
            if isinstance(backend.pre_tokenizer, package.pre_tokenizers.ByteLevel):
                spaced = bool(settings.get("add_prefix_space"))
                backend.pre_tokenizer = package.pre_tokenizers.ByteLevel(add_prefix_space=spaced)
                if isinstance(backend.post_processor, package.processors.RobertaProcessing):
                    backend.post_processor.add_prefix_space = spaced
                    backend.post_processor.trim_offsets = settings.get("trim_offsets", True)
        own = [] if backend.normalizer is None else [backend.normalizer]
        if self._lower_case and not any(_lower_cases(json.loads(n.__getstate__())) for n in own):
            lower = package.normalizers.Lowercase()
            backend.normalizer = package.normalizers.Sequence([lower, *own])
        backend.encode_special_tokens = bool(settings.get("split_special_tokens"))
        self._own_truncation = backend.truncation or {}
        backend.no_padding()
        backend.no_truncation()
