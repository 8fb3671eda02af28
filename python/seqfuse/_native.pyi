from collections.abc import Callable
from typing import Any, Literal

PLAIN: int
NEEDS_GRADIENT: int

class ArgumentError(ValueError, RuntimeError): ...

class AddTo:
    def __init__(self, array: Any) -> None: ...
    @property
    def array(self) -> Any: ...

class WeightFormat:
    @property
    def precision(self) -> str: ...
    @property
    def layout(self) -> str: ...
    @property
    def scales(self) -> str: ...

class PackedWeight:
    def __init__(self, weight: Any, precision: str = "exact") -> None: ...
    @property
    def shape(self) -> tuple[int, int]: ...
    @property
    def dtype(self) -> Any: ...
    @property
    def format(self) -> WeightFormat: ...
    def unpack_into(self, array: Any) -> None: ...

class Allocator:
    def __init__(
        self,
        like: Callable[[Any], Any],
        make: Callable[[tuple[int, ...], int, Any, Any], Any],
        gpu_resources: Callable[[int, int, bool], tuple[int, Any, bool, bool]] | None = None,
    ) -> None: ...

class Slot:
    name: str
    pattern: str
    is_list: bool
    role: Literal["input", "output", "saved"]
    kind: Literal["data", "data_or_float32", "accumulator", "index", "int64", "bool", "flag"]
    broadcasts: bool
    optional: bool
    is_seed: bool
    is_lengths: bool
    is_cache: bool
    is_of_norm: bool
    cpu_only: bool
    packable: bool

class Option:
    name: str
    type: Literal["bool", "int", "float", "str"]
    choices: list[str]
    low: float
    high: float
    cpu_only: list[Any]

class Operator:
    slots: list[Slot]
    options: list[Option]
    defaults: dict[str, Any]
    backward: str | None
    implementations: dict[int, str]
    def call(
        self,
        tensors: dict[str, Any],
        options: dict[str, Any],
        wanted: tuple[str, ...],
        save: bool,
        allocator: Allocator,
        threads: int,
        implementation: int | None,
    ) -> list[Any]: ...
    def allocate(
        self,
        tensors: dict[str, Any],
        options: dict[str, Any],
        wanted: tuple[str, ...],
        save: bool,
        allocator: Allocator,
        dtype_of: Callable[[Any], int],
    ) -> list[Any]: ...
    def check(
        self,
        tensors: dict[str, Any],
        options: dict[str, Any],
        wanted: tuple[str, ...],
        dtype_of: Callable[[Any], int],
    ) -> None: ...

class Replay:
    def __init__(self, operator: Operator, recording: Any, library: Any) -> None: ...
    def run(self, module: Any, arguments: tuple[Any, ...]) -> Any: ...

class EncoderModel:
    hidden_size: int
    vocabulary_size: int
    max_tokens: int
    def __init__(
        self, folder: bytes, precision: str, pooling: str | None, normalize: bool | None
    ) -> None: ...
    def run(self, arrays: dict[str, Any], pooled: bool, threads: int) -> None: ...

class RecurrentModel:
    kind: str
    input_size: int
    hidden_size: int
    h_size: int
    num_layers: int
    directions: int
    def __init__(
        self, file: bytes, prefix: str | None, precision: str, nonlinearity: str
    ) -> None: ...
    def run(self, arrays: dict[str, Any], threads: int) -> None: ...

class RecurrentStream:
    def __init__(self, model: RecurrentModel, max_steps: int, batch: int) -> None: ...
    def run(self, x: Any, y: Any) -> None: ...
    def reset(self) -> None: ...
    def copy_state(self, arrays: dict[str, Any]) -> None: ...

operators: dict[str, Operator]

def flat_lstm_layout(
    size: int,
    input_size: int,
    state_size: int,
    num_layers: int,
    bidirectional: bool,
    projection_size: int | None,
) -> dict[str, list[tuple[int, list[int]]]]: ...
def survey(
    tensors: dict[str, Any],
    known: tuple[Any, ...],
    is_packable: dict[str, bool],
    grad_enabled: bool,
) -> int: ...
def unchanged(
    objects: tuple[Any, ...], tables: tuple[dict[Any, Any], ...], held: tuple[Any, ...]
) -> bool: ...
def attributes_unchanged(attributes: tuple[tuple[Any, str, Any], ...]) -> bool: ...
def is_dense_on_cpu(data: Any, known: tuple[Any, ...]) -> bool: ...
def is_usual_call(module: Any, attachment: str, code: tuple[Any, Any]) -> bool: ...
def fingerprint(array: Any, threads: int) -> int: ...
def default_threads() -> int: ...
def register_ring(ring_id: int, group: Any) -> None: ...
def runs_on_gpu_by_default(name: str) -> bool: ...
def why_no_gpu() -> str: ...
def check_gpu(device: int, stream: int) -> None: ...
def clear_cache() -> None: ...
def cached_plan_count() -> int: ...
