"""Tiny models of transformers' architectures match stock through accelerate, freeze and restore.

SEQFUSE_TEST_ARCHITECTURES=all takes every architecture in the auto mappings. A list, such as
"llama,t5", takes those. Either runs under both routings, and `-k default` or `-k any_size`
picks one.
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
import torch
import transformers
from architecture_sweep import ROUTINGS, Outcome, compare
from tiny_models import MODEL_CLASSES

# These run by default, and may skip nothing and have nothing excused.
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
CHOSEN = os.environ.get("SEQFUSE_TEST_ARCHITECTURES")
ARCHITECTURES = list(MODEL_CLASSES) if CHOSEN == "all" else CHOSEN.split(",") if CHOSEN else CORE

SCENARIOS_PER_EXCUSE = 100
MOST_BYTES = 6 << 30


def _prepare_process():
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    faulthandler.enable()
    warnings.simplefilter("ignore")
    # transformers 5.0 can hide all keys from a padded query with a finite mask. The gradient of
    # PyTorch's flash attention is then far from the true one, so its plain attention is the oracle.
    torch.backends.cuda.enable_flash_sdp(not transformers.__version__.startswith("5.0."))
    gc.freeze()  # Collections would otherwise walk all of PyTorch and transformers.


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
                return self.pool.submit(compare, *arguments).result()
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


@pytest.fixture(scope="module", params=ROUTINGS if CHOSEN else ["any_size"])
def routing(request):
    return request.param


@pytest.fixture(scope="module")
def outcomes(request, routing):
    """Each architecture's outcome. At the end it prints the totals, and what was let pass."""
    outcomes = {}
    yield outcomes
    compared = {name: outcome for name, outcome in outcomes.items() if outcome.compared}
    skips = [f"{name}, {why}" for name, outcome in compared.items() for why in outcome.skipped]
    excuses = [f"{name}, {why}" for name, outcome in compared.items() for why in outcome.excused]
    skipped = sum(not (outcome.compared or outcome.failed) for outcome in outcomes.values())
    scenarios = sum(outcome.compared for outcome in compared.values())
    with request.config.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled():
        print("", *(f"Skipped {skip}" for skip in skips), sep="\n")
        print(*(f"Excused {excuse}" for excuse in excuses), sep="\n")
        print(
            f"With routing {routing}, architectures: {len(compared)} compared, {skipped} skipped.",
            f"Their scenarios: {scenarios} compared, {len(skips)} skipped, {len(excuses)} excused.",
        )


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_converted_model_matches_stock(architecture, routing, worker, outcomes):
    outcome = worker.compare(architecture, routing, architecture not in CORE)
    if outcome is None and worker.compare(architecture, routing, False, ()) is None:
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


def test_few_scenarios_are_excused(outcomes):
    excused = sum(len(outcome.excused) for outcome in outcomes.values())
    compared = sum(outcome.compared for outcome in outcomes.values())
    assert excused * SCENARIOS_PER_EXCUSE <= compared, f"{excused} of {compared} were excused"
