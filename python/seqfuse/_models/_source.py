"""Where a model's files are, and how a pickle finds the same ones again."""

import contextlib
import functools
import glob
import hashlib
import json
import os
import pickle
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from seqfuse._native import ArgumentError

INSTALL_TEXT = "pip install 'seqfuse[text]'"
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
VOCABULARY_FILES = ("vocab.txt", "vocab.json", "merges.txt")  # In the place of tokenizer.json.
_MODEL_FILES = (
    "config.json",
    "generation_config.json",
    "adapter_config.json",
    "modules.json",
    "config_sentence_transformers.json",
    "sentence_*_config.json",
    "model.safetensors",
    "model.safetensors.index.json",
)
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def _named_in(file: Path, names: Callable[[Any], Any]) -> list[str]:
    """What a file names within its folder. The loader says what is wrong with a damaged one."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        given = names(json.loads(file.read_bytes())) if file.is_file() else []
        return [name for name in given if re.fullmatch(r"[^/\0]+", name) and name.strip(".")]
    return []


def _needed(folder: Path, is_fetched: Callable[[str], bool] = lambda _: True) -> set[str]:
    """Patterns for the files that loading reads, as far as those in the folder tell."""
    modules = _named_in(folder / "modules.json", lambda listed: [m["path"] for m in listed])
    patterns = set()
    for part in ("", *modules):
        index = folder / part / "model.safetensors.index.json"
        shards = _named_in(index, lambda listing: listing["weight_map"].values())
        names = [*_MODEL_FILES, *TOKENIZER_FILES, *map(glob.escape, shards)]
        prefix = glob.escape(part) + "/" if part else ""
        whole = folder / part / "tokenizer.json"
        if is_fetched(prefix + whole.name) and not whole.exists():
            names += VOCABULARY_FILES
        patterns |= {prefix + name for name in names}
    return patterns


def _download(name: str, commit: str | None) -> Path:
    """The snapshot in huggingface_hub's cache. It is named after its commit."""
    try:
        import huggingface_hub
        from huggingface_hub import errors
        from huggingface_hub.utils.tqdm import tqdm
    except ImportError as error:
        raise ArgumentError(
            f"{name} is not a folder. To take it from the Hugging Face Hub, {INSTALL_TEXT}"
        ) from error

    class LateBar(tqdm):
        """Says nothing of files that are already there."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            options |= {"disable": not is_at_terminal(), "leave": False, "delay": 1}
            super().__init__(*arguments, **options)

    spelling = "the name" if "/" in name else 'the name, which starts with its owner and a "/"'
    fetched: set[str] = set()
    wanted = {*_MODEL_FILES, *TOKENIZER_FILES}
    try:
        while wanted - fetched:
            snapshot = huggingface_hub.snapshot_download(
                name, revision=commit, allow_patterns=sorted(wanted), tqdm_class=LateBar
            )
            folder = Path(snapshot)
            commit, fetched = folder.name, wanted
            wanted = fetched | _needed(folder, fetched.__contains__)
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise ArgumentError(
            f"{name} is neither a folder nor a model that the Hugging Face Hub will give you. "
            f"Check {spelling}; a private or gated model needs `hf auth login`"
        ) from error
    except Exception as error:  # Each release has its own HTTP client, and that client's errors.
        raise ArgumentError(
            f"{name} is not a folder, and fetching it from the Hugging Face Hub failed. Check "
            f"{spelling}, the network and HF_HUB_OFFLINE, or pass a folder. The cause: {error}"
        ) from error
    return folder


def is_at_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


class Source:
    """A folder, a name on the Hub or a single file, as it was when a model was loaded from it.

    It pickles as its path, or its name and commit, and a digest of the files. So a worker needs to
    reach the same files, and is never given others.
    """

    def __init__(self, path: Path, hub_name: str | None = None) -> None:
        self.path = path
        self._absolute = path.absolute()
        self._hub_name = hub_name
        self._stamps = self._read_stamps()

    @classmethod
    def of_folder(cls, given: "SourceLike") -> "Source":
        if isinstance(given, str) and _HUB_NAME.fullmatch(given) and not os.path.lexists(given):
            return cls(_download(given, None), given)
        return cls.of_file(given)

    @classmethod
    def of_file(cls, given: "SourceLike") -> "Source":
        if isinstance(given, Source):
            return given
        if not isinstance(given, str | bytes | os.PathLike):
            raise ArgumentError(f"the source must be a path or a name, got {type(given).__name__}")
        return cls(Path(os.fsdecode(given)))

    def __bytes__(self) -> bytes:
        return bytes(self.path)

    def _read_stamps(self) -> dict[str, tuple[int, ...]]:
        """Enough to tell that a file was written, without reading it. A single file is ``"."``."""
        root = self._absolute
        is_folder = os.path.isdir(root)
        found = (glob.glob(p, root_dir=root) for p in _needed(root)) if is_folder else [["."]]
        stamps: dict[str, tuple[int, ...]] = {}
        for name in sorted(name for names in found for name in names):
            if os.path.isfile(root / name):
                status = (root / name).stat()
                stamps[name] = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return stamps

    @functools.cached_property
    def _digests(self) -> dict[str, bytes]:
        digests = {}
        for name in self._stamps:
            digest = hashlib.sha256()
            with (self._absolute / name).open("rb") as file:
                while piece := file.read(1 << 20):
                    digest.update(piece)
            digests[name] = digest.digest()
        return digests

    def __reduce__(self) -> tuple[Any, ...]:
        if self._read_stamps() != self._stamps:
            raise pickle.PicklingError(
                f"a model pickles as a reference to its files, and {self._absolute} has changed or "
                "gone since it was loaded; keep the files, or load it again"
            )
        return _found_again, (str(self._absolute), self._hub_name, self._digests)


SourceLike = str | os.PathLike[str] | Source


def _found_again(path: str, hub_name: str | None, digests: dict[str, bytes]) -> Source:
    source = Source(Path(path), hub_name)
    if hub_name and source._stamps.keys() != digests.keys():  # Another machine, with another cache.
        source = Source(_download(hub_name, Path(path).name), hub_name)
    if not source._stamps:
        raise pickle.UnpicklingError(
            f"this model was loaded from {path}, which is not here; put its files at that path on "
            "every machine, or load it by its name on the Hub"
        )
    if differing := {name for name, _ in source._digests.items() ^ digests.items()}:
        raise pickle.UnpicklingError(
            f"{source.path / min(differing)} is not as it was when this model was pickled; "
            "restore it, or load the model again"
        )
    return source


class LoadedModel:
    """Pickles as the call that loaded it: ``load(source, **options)``."""

    def __init__(self, load: Callable[..., Any], source: Source, **options: Any) -> None:
        self._reduced = functools.partial(load, **options), (source,)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: Any) -> Any:
        return self
