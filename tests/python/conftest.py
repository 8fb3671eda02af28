import os

import pytest
import torch

pytest.register_assert_rewrite("support")

# The files that --device runs. The others are about the CPU, or about no device at all.
ON_ANY_DEVICE = {
    "test_attention.py",
    "test_cuda.py",
    "test_embedding.py",
    "test_feed_forward.py",
    "test_layer_norm.py",
    "test_lstm.py",
    "test_multihead_attention.py",
    "test_transformer.py",
}


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "cuda"], help="for new tensors; join it with =")


def pytest_configure(config):
    config.addinivalue_line("markers", "cpu_only: what it checks is promised only on the CPU")
    config.addinivalue_line("markers", "default_routing: calls go to stock where that is quicker")
    if config.getoption("device") == "cuda":
        os.environ.setdefault("SEQFUSE_FORCE_CUDA", "1")  # Before seqfuse is imported.
        import seqfuse.torch as sf

        if not sf.cuda.OPERATORS:  # Stock PyTorch would be compared with itself.
            raise pytest.UsageError("--device=cuda needs seqfuse built with its CUDA back end")
        torch.set_default_device("cuda")
        torch.backends.cudnn.allow_tf32 = False  # Stock PyTorch is the oracle.


def pytest_ignore_collect(collection_path, config):
    if config.getoption("device") and collection_path.name.startswith("test_"):
        return collection_path.name not in ON_ANY_DEVICE or None
    return None


def pytest_runtest_setup(item):
    if item.config.getoption("device") == "cuda" and item.get_closest_marker("cpu_only"):
        pytest.skip("promised only on the CPU")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _kernels_at_any_size(request):
    """Most tests are tiny, and would otherwise compare stock with itself."""
    if request.node.get_closest_marker("default_routing"):
        yield
    else:
        from support import kernels_at_any_size

        with kernels_at_any_size():
            yield


@pytest.fixture
def compiler_traces_rnns():
    with torch._dynamo.config.patch(allow_rnn=True):
        yield


@pytest.fixture(params=["float64", "float32", "bfloat16", "float16"])
def dtype(request):
    return getattr(torch, request.param)


@pytest.fixture(params=["accelerate", "freeze"])
def convert(request):
    import seqfuse.torch

    return getattr(seqfuse.torch, request.param)
