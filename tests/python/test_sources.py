"""Names on the Hub, and pickles of loaded models. The Hub here is a folder."""

import copy
import fnmatch
import functools
import pickle
import shutil
import sys

import huggingface_hub
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from saved_encoders import saved
from tiny_tokenizers import write_json, write_word_pieces

from seqfuse import ArgumentError, load_encoder, load_recurrent

NAME, COMMIT, IDS = "someone/tiny", "c0ffee" + "0" * 34, [[3, 9, 4]]


class Hub:
    def __init__(self, root):
        self.repository, self.cache, self.revisions = root / "repository", root / "cache", []
        saved(self.repository, max_shard_size=9000)
        write_word_pieces(self.repository)
        listed = [("Transformer", ""), ("Pooling", "pool[1]")]
        modules = [{"type": f"sentence_transformers.{kind}", "path": path} for kind, path in listed]
        write_json(self.repository / "modules.json", modules)
        write_json(self.repository / "pool[1]/config.json", {"pooling_mode": "max"})

    def snapshot_download(self, name, revision, allow_patterns, tqdm_class):
        assert name == NAME
        self.revisions.append(revision)
        for file in tqdm_class(files_in(self.repository), name="fetching"):
            if any(fnmatch.fnmatch(file, pattern) for pattern in allow_patterns):
                (self.cache / COMMIT / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(self.repository / file, self.cache / COMMIT / file)
        return str(self.cache / COMMIT)


def files_in(folder):
    return {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub(tmp_path)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", hub.snapshot_download)
    return hub


@pytest.mark.parametrize("has_tokenizer_json", [False, True])
def test_a_name_fetches_what_is_needed_from_one_commit(hub, capsys, has_tokenizer_json):
    unneeded = {"pytorch_model.bin", "onnx/config.json", "consolidated.safetensors"}
    for name in unneeded | ({"tokenizer.json"} if has_tokenizer_json else set()):
        write_json(hub.repository / name, {})
    capsys.readouterr()
    assert np.array_equal(load_encoder(NAME).embed(IDS), load_encoder(hub.repository).embed(IDS))
    unneeded |= {"vocab.txt"} if has_tokenizer_json else set()
    assert files_in(hub.repository) - files_in(hub.cache / COMMIT) == unneeded
    assert hub.revisions[0] is None and set(hub.revisions[1:]) == {COMMIT}
    assert capsys.readouterr() == ("", "")


def test_a_folder_wins_over_a_name_and_a_path_is_never_a_name(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert load_encoder("repository").hidden_size == 16
    for missing in ("./gone", "a/b/c", tmp_path.joinpath("gone").relative_to(tmp_path)):
        with pytest.raises(ArgumentError, match=r"cannot read .*config\.json"):
            load_encoder(missing)
    assert not hub.revisions


def test_with_no_network_the_cache_serves_or_the_error_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    offline = functools.partial(huggingface_hub.snapshot_download, local_files_only=True)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", offline)
    with pytest.raises(ArgumentError, match=f"{NAME} is not a folder.* the network"):
        load_encoder(NAME)
    saved(tmp_path / "models--someone--tiny/snapshots" / COMMIT)
    (tmp_path / "models--someone--tiny/refs").mkdir()
    (tmp_path / "models--someone--tiny/refs/main").write_text(COMMIT)
    assert load_encoder(NAME).hidden_size == 16
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ArgumentError, match=r"not a folder.* pip install 'seqfuse\[text\]'"):
        load_encoder(NAME)


def test_a_pickle_fetches_the_same_commit_on_another_machine(hub):
    model = load_encoder(NAME, "int8", normalize=True)
    pickled = pickle.dumps(model)
    shutil.rmtree(hub.cache)
    hub.cache, hub.revisions = hub.cache.with_name("other"), []
    assert np.array_equal(pickle.loads(pickled).embed(IDS), model.embed(IDS))
    assert set(hub.revisions) == {COMMIT} and len(pickled) < 4000


@pytest.mark.parametrize("name", ["model.safetensors", "vocab.txt", "modules.json"])
def test_a_pickle_never_opens_other_files(tmp_path, monkeypatch, name):
    saved(tmp_path / "model")
    write_word_pieces(tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    model = load_encoder("model")
    monkeypatch.chdir(tmp_path / "model")
    pickled = pickle.dumps(model)
    assert np.array_equal(pickle.loads(pickled)(IDS), model(IDS))
    file = tmp_path / "model" / name
    file.write_bytes(file.read_bytes()[:-1] + b"\1" if file.exists() else b"[]")
    with pytest.raises(pickle.UnpicklingError, match=f"{name} is not as it was"):
        pickle.loads(pickled)
    with pytest.raises(pickle.PicklingError, match="has changed or gone since it was loaded"):
        pickle.dumps(model)
    assert copy.deepcopy(model) is model
    monkeypatch.chdir(tmp_path)
    shutil.rmtree("model")
    with pytest.raises(pickle.UnpicklingError, match="which is not here"):
        pickle.loads(pickled)


def test_a_recurrent_model_pickles(tmp_path):
    save_file(torch.nn.RNN(4, 8).state_dict(), tmp_path / "rnn")
    model = load_recurrent(tmp_path / "rnn", nonlinearity="relu", batch_first=True)
    x = np.random.rand(2, 5, 4)
    assert np.array_equal(pickle.loads(pickle.dumps(model))(x), model(x))
