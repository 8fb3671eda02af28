"""``python -m seqfuse`` says what this installation runs on."""

import seqfuse
from seqfuse import _native

implementations = list(seqfuse.linear.implementations.items())
print(f"seqfuse {seqfuse.__version__}")
print(f"instruction set: {implementations[0][1]}")
print(f"threads: {_native.default_threads()}")
print("devices: cpu")
print(f"implementations: {', '.join(f'{name} ({index})' for index, name in implementations)}")
print(f"operators: {', '.join(_native.operators)}")
