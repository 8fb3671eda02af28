"""Signals during a long native call."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import seqfuse

LAYERS, WIDTH = 120, 64


def encode(samples, threads=1):
    random = np.random.default_rng(0)
    weight = random.standard_normal((WIDTH, WIDTH), np.float32) / 8
    names = ("query_weight", "key_weight", "value_weight", "output_weight", "weight1", "weight2")
    return seqfuse.encoder(
        ids=[random.integers(2048, size=(samples, 256))],
        tables=[random.standard_normal((2048, WIDTH), np.float32)],
        **{name: [weight] * LAYERS for name in names},
        num_layers=LAYERS,
        d_model=WIDTH,
        n_heads=4,
        threads=threads,
    ).y


@pytest.fixture
def on_signal():
    """Sends signals by the process's CPU time, so that a busy machine does not matter."""

    def start(handler):
        signal.signal(signal.SIGPROF, handler)
        signal.setitimer(signal.ITIMER_PROF, 0.05)

    before = signal.getsignal(signal.SIGPROF)
    yield start
    signal.setitimer(signal.ITIMER_PROF, 0)
    signal.signal(signal.SIGPROF, before)


def is_interrupted_soon(on_signal, threads):
    on_signal(signal.default_int_handler)
    start = time.process_time()
    with pytest.raises(KeyboardInterrupt):
        encode(256, threads)  # 500 GFLOP.
    return time.process_time() - start < 1


@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_ends_a_call_and_the_next_one_is_right(on_signal, threads):
    expected = encode(1)
    assert is_interrupted_soon(on_signal, threads)
    np.testing.assert_array_equal(encode(1, threads), expected)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_the_thread_that_forks_is_the_childs_main_one(on_signal):
    def in_a_child():
        if not (pid := os.fork()):
            try:
                os._exit(0 if is_interrupted_soon(on_signal, 1) else 1)
            finally:
                os._exit(2)
        return os.waitpid(pid, 0)[1]

    with ThreadPoolExecutor() as pool:
        assert pool.submit(in_a_child).result() == 0


@pytest.mark.parametrize("threads", [1, 2])
def test_a_handler_may_call_seqfuse(on_signal, threads):
    short, long, results = encode(1), encode(16), []

    def handler(*_):
        if len(results) < 2:
            results.append(encode(1, threads))
            on_signal(handler)

    on_signal(handler)
    np.testing.assert_array_equal(encode(16, threads), long)
    assert len(results) == 2  # Had the first waited for the call's end, there would be one.
    np.testing.assert_array_equal(results, [short, short])
