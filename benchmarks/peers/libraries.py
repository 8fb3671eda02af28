"""The other libraries. Each gives its ways of running a problem, which may be none."""

import ctypes
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import torch
from harness.problems import Problem, incoming_gradient, lengths_of
from harness.timing import Call, NativeLoop, native_library
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence


@dataclass(frozen=True)
class Way:
    call: Call
    # Brings a result into PyTorch's layout, for checking. It is not timed.
    arrange: Callable[[Tensor], Tensor] = lambda y: y


def _pytorch(problem: Problem, mode: str) -> list[Way]:
    return [Way(problem.call(problem.stock, mode))]


def _compiled(problem: Problem, mode: str) -> list[Way]:
    if problem.operator == "lstm":
        return []  # Dynamo hands nn.LSTM back to eager.
    torch.compiler.reset()
    options = {"freezing": mode == "infer" and "max_norm" not in problem.row}
    return [
        Way(
            problem.call(
                problem.stock, mode, torch.compile(problem.stock, dynamic=False, options=options)
            )
        )
    ]


def _like_pytorch(problem: Problem) -> Callable[[Tensor], Tensor]:
    if isinstance(problem.inputs[0], PackedSequence):
        lengths = lengths_of(problem.row, problem.row["steps"])
        return lambda y: pack_padded_sequence(y, lengths, enforce_sorted=False).data
    return lambda y: y[0] if problem.operator == "feed_forward" else y


def onnx_session(model: Any) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def openvino_request(model: Any, precision: str = "f32") -> Any:
    import openvino

    settings = {
        "INFERENCE_PRECISION_HINT": precision,
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_CPU_PINNING": False,  # It would pin the thread that the others run on too.
    }
    return openvino.Core().compile_model(model, "CPU", settings).create_infer_request()


def _onnx_runtime(problem: Problem, _mode: str) -> list[Way]:
    from peers import onnx_graphs

    def run(graph: onnx_graphs.Graph) -> Call:
        session = onnx_session(graph.model())
        return lambda: session.run(None, graph.feeds)

    graph = onnx_graphs.standard_graph(problem)
    if graph is None:
        return []
    ways = [Way(run(graph), _like_pytorch(problem))]
    if problem.operator == "attention":
        heads = problem.row["heads"]
        ways.append(
            Way(
                run(onnx_graphs.fused_attention(problem)),
                lambda y: y.unflatten(2, (heads, -1)).transpose(1, 2),
            )
        )
    return ways


def _openvino(problem: Problem, _mode: str) -> list[Way]:
    import openvino
    from peers import onnx_graphs

    def run(model: Any, feeds: list[Any]) -> Call:
        request = openvino_request(model)
        return lambda: request.infer(feeds, share_inputs=True, share_outputs=True).to_tuple()

    graph = onnx_graphs.standard_graph(problem)
    if graph is None:
        return []
    model = openvino.Core().read_model(graph.model().SerializeToString())
    ways = [Way(run(model, list(graph.feeds.values())), _like_pytorch(problem))]
    if problem.operator == "attention":
        feeds = [x.numpy() for x in problem.inputs]
        inputs = [openvino.opset13.parameter(x.shape, x.dtype) for x in feeds]
        fused = openvino.opset13.scaled_dot_product_attention(
            *inputs, causal=problem.row.get("causal", False)
        )
        ways.append(Way(run(openvino.Model([fused], inputs), feeds)))
    return ways


class _OneDnnProgram:
    def __init__(self) -> None:
        self._library = native_library("onednn_peer")
        self._library.peer_new.restype = ctypes.c_void_p
        self._program = ctypes.c_void_p(self._library.peer_new())
        self._operands: list[Any] = []
        weakref.finalize(self, self._library.peer_delete, self._program)

    def add(self, what: str, *operands: Tensor | int | None) -> None:
        self._operands += operands
        words = (
            ctypes.c_int64(x.data_ptr() if isinstance(x, Tensor) else x or 0) for x in operands
        )
        getattr(self._library, f"peer_add_{what}")(self._program, *words)

    def run(self, count: int) -> None:
        self._library.peer_run(self._program, count)


def _onednn(problem: Problem, mode: str) -> list[Way]:
    """Its LSTM has no lengths, and on padding its reverse direction would give other results."""
    if problem.operator not in ("lstm", "layer_norm") or "shortest" in problem.row:
        return []
    module: Any = problem.stock
    program, (x,) = _OneDnnProgram(), problem.inputs
    with torch.no_grad():
        y = module(x)[0] if problem.operator == "lstm" else module(x)
    values = [x, *(torch.empty_like(y) for _ in range(problem.row.get("layers", 1)))]
    gradients: list[Any] = [None] * len(values)
    if mode == "train":
        gradients = [*map(torch.empty_like, values[:-1]), incoming_gradient(y)]
    results = (values[-1], gradients[0]) if mode == "train" else (values[-1],)
    ways = [Way(NativeLoop(program.run, results))]
    if problem.operator == "layer_norm":
        program.add(
            "layer_norm",
            *x.shape,
            x,
            module.weight,
            module.bias,
            values[1],
            gradients[1],
            gradients[0],
        )
        return ways
    directions = 1 + module.bidirectional
    for layer in range(module.num_layers):
        units = module.all_weights[layer * directions : (layer + 1) * directions]
        ih, hh, bias_ih, bias_hh, *hr = (torch.stack(same) for same in zip(*units, strict=True))
        sizes = *values[layer].shape, module.hidden_size, hh.shape[2], directions
        weights = ih, hh, hr[0] if hr else None, bias_ih + bias_hh
        program.add(
            "lstm_layer",
            *sizes,
            values[layer],
            *weights,
            values[layer + 1],
            gradients[layer + 1],
            gradients[layer],
        )
    return ways


def _onednn_version() -> str:
    function = native_library("onednn_peer").peer_version
    function.restype = ctypes.c_char_p
    return function().decode()


@dataclass(frozen=True)
class Peer:
    title: str
    ways: Callable[[Problem, str], list[Way]]
    version: Callable[[], str]
    caller: str = "Python"  # It stands beside our call from the same language.
    trains: bool = True
    own_threads: bool = False  # The others run on OpenMP's pool, as we do.


_RUNTIME = {"trains": False, "own_threads": True}
PEERS = {
    "pytorch": Peer("PyTorch", _pytorch, lambda: version("torch")),
    "compile": Peer("torch.compile", _compiled, lambda: version("torch")),
    "onnxruntime": Peer("ONNX Runtime", _onnx_runtime, lambda: version("onnxruntime"), **_RUNTIME),
    "openvino": Peer("OpenVINO", _openvino, lambda: version("openvino"), **_RUNTIME),
    "onednn": Peer("oneDNN", _onednn, _onednn_version, caller="C++"),
}
