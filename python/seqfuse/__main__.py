"""``python -m seqfuse`` says what this installation runs on."""

import seqfuse
from seqfuse import _native

implementations = list(seqfuse.linear.implementations.items())
print(f"seqfuse {seqfuse.__version__}")
print(f"instruction set: {implementations[0][1]}")
print(f"threads: {_native.default_threads()}")
on_gpu = [name for name in _native.operators if _native.runs_on_gpu_by_default(name)]
why_not = _native.why_no_gpu()
cuda = f"no cuda ({why_not})" if why_not else f"cuda ({', '.join(on_gpu) or 'only when forced'})"
print(f"devices: cpu, {cuda}")
print(f"implementations: {', '.join(f'{name} ({index})' for index, name in implementations)}")
print(f"operators: {', '.join(_native.operators)}")
