"""What an installed wheel must do with NumPy alone, under every Python."""

from pathlib import Path

import numpy as np

import seqfuse

x, weight = np.random.default_rng(0).standard_normal((2, 300, 200), np.float32)
for index in seqfuse.linear.implementations:
    result = seqfuse.linear(x=x, weight=weight, threads=2, implementation_index=index)
    np.testing.assert_allclose(result.y, x @ weight.T, atol=1e-3)

try:  # A C++ exception has to cross from our module to nanobind's.
    seqfuse.linear(x=x, weight=weight.T)
except seqfuse.ArgumentError:
    pass
else:
    raise AssertionError("a wrong shape was accepted")

# A process that has the library under this name shares it with PyTorch.
mapped = {Path(line.split()[-1]).name for line in Path("/proc/self/maps").read_text().splitlines()}
(openmp,) = (name for name in mapped if "gomp" in name)
assert openmp.startswith("libgomp.so.1"), openmp

assert "class PackedWeight" in Path(seqfuse.__file__).with_name("_native.pyi").read_text()
