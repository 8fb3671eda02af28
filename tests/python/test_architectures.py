"""Tiny models of transformers' architectures match stock through accelerate, freeze and restore.

SEQFUSE_TEST_ARCHITECTURES=all takes every architecture in the auto mappings. A list, such as
"llama,t5", takes those.
"""

import faulthandler
import gc
import multiprocessing
import os
import resource
import warnings
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import pytest
from architecture_sweep import Outcome, compare
from tiny_models import MODEL_CLASSES

# These run by default, and may skip nothing.
CORE = [
    *("bert", "roberta", "xlm-roberta", "electra", "distilbert"),
    *("modernbert", "deberta-v2", "mpnet"),
    *("gpt2", "llama", "qwen3", "gemma2", "gemma4"),
    "mixtral",  # A mixture of experts.
    "gpt_oss",  # Attention sinks.
    *("t5", "bart", "whisper", "wav2vec2", "vit", "clip", "llava"),
    "siglip_vision_model",  # nn.MultiheadAttention.
    "encodec",  # nn.LSTM.
]
CHOSEN = os.environ.get("SEQFUSE_TEST_ARCHITECTURES") or ",".join(CORE)
ARCHITECTURES = list(MODEL_CLASSES) if CHOSEN == "all" else CHOSEN.split(",")

MOST_SECONDS = 120
MOST_BYTES = 6 << 30


def _prepare_process():
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    faulthandler.enable()
    warnings.simplefilter("ignore")
    gc.freeze()  # Collections would otherwise walk all of PyTorch and transformers.


def _compare_in_time(*arguments):
    faulthandler.dump_traceback_later(MOST_SECONDS, exit=True)
    try:
        return compare(*arguments)
    finally:
        faulthandler.cancel_dump_traceback_later()


class Worker:
    """A process with one thread and no hub, which is replaced when a model crashes or hangs it."""

    def __init__(self, empty_folder):
        self.environment = {
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_CACHE": str(empty_folder),
            "OMP_NUM_THREADS": "1",
            "MKL_NUM_THREADS": "1",
            "TRANSFORMERS_VERBOSITY": "error",
        }
        self.pool = None

    def compare(self, *arguments):
        """None if the process died."""
        with pytest.MonkeyPatch.context() as patch:
            for name, value in self.environment.items():
                patch.setenv(name, value)
            spawn = multiprocessing.get_context("spawn")
            self.pool = self.pool or ProcessPoolExecutor(1, spawn, _prepare_process)
            try:
                return self.pool.submit(_compare_in_time, *arguments).result()
            except BrokenProcessPool:
                self.close()
                return None

    def close(self):
        if self.pool:
            self.pool.shutdown()
        self.pool = None


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    worker = Worker(tmp_path_factory.mktemp("hub"))
    yield worker
    worker.close()


@pytest.fixture(scope="module")
def outcomes(request):
    """Each architecture's outcome. At the end it prints the totals, and the scenarios skipped."""
    outcomes = {}
    yield outcomes
    compared = {name: outcome for name, outcome in outcomes.items() if outcome.compared}
    skips = [f"{name}, {why}" for name, outcome in compared.items() for why in outcome.skipped]
    skipped = sum(not (outcome.compared or outcome.failed) for outcome in outcomes.values())
    scenarios = sum(outcome.compared for outcome in compared.values())
    with request.config.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled():
        print("", *(f"Skipped {skip}" for skip in skips), sep="\n")
        print(
            f"Architectures: {len(compared)} compared, {skipped} skipped.",
            f"Their scenarios: {scenarios} compared, {len(skips)} skipped.",
        )


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_converted_model_matches_stock(architecture, worker, outcomes):
    outcome = worker.compare(architecture)
    if outcome is None and worker.compare(architecture, ()) is None:
        outcome = Outcome(skipped=["stock crashes or hangs"])
    elif outcome is None:
        outcome = Outcome(failed=["it crashes or hangs, and stock does not"])
    outcomes[architecture] = outcome
    if outcome.failed:
        pytest.fail("\n".join(outcome.failed), pytrace=False)
    if architecture in CORE:
        assert not outcome.skipped
        assert outcome.fused, "nothing ran in seqfuse"
    elif not outcome.compared:
        pytest.skip(f"{architecture}, {outcome.skipped[0]}")
