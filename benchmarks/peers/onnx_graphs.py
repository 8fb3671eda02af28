"""The problems as ONNX graphs, written with the fused operators that the runtimes prefer."""

from typing import Any

import numpy as np
import torch
from harness.problems import Problem, lengths_of
from onnx import ModelProto, helper, numpy_helper
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence


class Graph:
    def __init__(self) -> None:
        self.feeds: dict[str, np.ndarray] = {}
        self._nodes: list[Any] = []
        self._constants: list[Any] = []

    def input(self, tensor: Tensor) -> str:
        name = f"input{len(self.feeds)}"
        self.feeds[name] = tensor.detach().contiguous().numpy()
        return name

    def add(self, operator: str, *operands: str | Tensor, **attributes: Any) -> str:
        """Tensors become constants. Returns the name of the result."""
        names = [x if isinstance(x, str) else self._constant(x) for x in operands]
        self._nodes.append(
            helper.make_node(operator, names, [f"value{len(self._nodes)}"], **attributes)
        )
        return self._nodes[-1].output[0]

    def _constant(self, tensor: Tensor) -> str:
        name = f"constant{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(tensor.detach().contiguous().numpy(), name))
        return name

    def model(self) -> ModelProto:
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in self.feeds.items()
        ]
        output = helper.make_tensor_value_info(self._nodes[-1].output[0], 1, None)
        graph = helper.make_graph(self._nodes, "problem", inputs, [output], self._constants)
        opsets = [helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=9)


# Each of ONNX's gates by its place in PyTorch's order: i, o, f, g, and z, r, n.
_GATES = {"lstm": [0, 3, 1, 2], "gru": [1, 0, 2], "rnn": [0]}


def _recurrent(graph: Graph, problem: Problem) -> None:
    gates = _GATES[problem.operator]
    module: Any = problem.stock
    (x,) = problem.inputs
    packed = isinstance(x, PackedSequence)
    y = graph.input(pad_packed_sequence(x)[0] if packed else x)
    lengths = graph.input(lengths_of(problem.row, problem.row["steps"]).int()) if packed else ""
    directions = 1 + module.bidirectional
    for layer in range(module.num_layers):
        units = module.all_weights[layer * directions : (layer + 1) * directions]
        w, r, *biases = (
            torch.stack(same).unflatten(1, (len(gates), -1))[:, gates].flatten(1, 2)
            for same in zip(*units, strict=True)
        )
        direction = "bidirectional" if directions == 2 else "forward"
        y = graph.add(
            problem.operator.upper(),
            y,
            w,
            r,
            torch.cat(biases, 1),
            lengths,
            hidden_size=module.hidden_size,
            direction=direction,
            **({"linear_before_reset": 1} if problem.operator == "gru" else {}),
        )
        if directions == 2:
            y = graph.add("Transpose", y, perm=[0, 2, 1, 3])
        y = graph.add("Reshape", y, torch.tensor([problem.row["steps"], problem.row["batch"], -1]))


def _attention(graph: Graph, problem: Problem) -> None:
    q, k, v, *mask = problem.inputs
    scores = graph.add(
        "MatMul", graph.input(q), graph.add("Transpose", graph.input(k), perm=[0, 1, 3, 2])
    )
    scores = graph.add("Mul", scores, torch.tensor(q.shape[-1] ** -0.5))
    if mask:
        scores = graph.add("Add", scores, graph.input(torch.where(mask[0], 0.0, -torch.inf)))
    if problem.row.get("causal"):
        scores = graph.add("Add", scores, torch.full((q.shape[2], k.shape[2]), -torch.inf).triu(1))
    graph.add("MatMul", graph.add("Softmax", scores, axis=-1), graph.input(v))


def fused_attention(problem: Problem) -> Graph:
    """ONNX Runtime's own operator, given its own layout: [batch, tokens, heads x width]."""
    graph = Graph()
    q, k, v, *mask = problem.inputs
    operands = [graph.input(q.transpose(1, 2).flatten(2)), graph.input(k), graph.input(v)]
    if problem.row.get("causal"):  # It takes this flag only with all three in that layout.
        graph = Graph()
        operands = [graph.input(x.transpose(1, 2).flatten(2)) for x in (q, k, v)]
    if mask:
        operands += ["", graph.input(mask[0][:, 0, 0].int())]
    causal = int(problem.row.get("causal", False))
    graph.add(
        "MultiHeadAttention",
        *operands,
        domain="com.microsoft",
        num_heads=q.shape[1],
        unidirectional=causal,
    )
    return graph


def _feed_forward(graph: Graph, problem: Problem) -> None:
    module: Any = problem.stock
    x = graph.input(problem.inputs[0][None])  # The runtimes' fusions look for three axes.
    hidden = graph.add("Add", graph.add("MatMul", x, module.first.weight.T), module.first.bias)
    hidden = graph.add(problem.row["activation"].capitalize(), hidden)
    output = graph.add(
        "Add", graph.add("MatMul", hidden, module.second.weight.T), module.second.bias
    )
    graph.add(
        "LayerNormalization", graph.add("Add", output, x), module.norm.weight, module.norm.bias
    )


def _layer_norm(graph: Graph, problem: Problem) -> None:
    graph.add("LayerNormalization", graph.input(problem.inputs[0]), *problem.stock.parameters())


def _embedding(graph: Graph, problem: Problem) -> None:
    graph.add("Gather", *problem.stock.parameters(), graph.input(problem.inputs[0]))


def standard_graph(problem: Problem) -> Graph | None:
    """None if ONNX cannot say it: its LSTM has no projection, and nothing may change a table."""
    if "projection" in problem.row or "max_norm" in problem.row:
        return None
    graph = Graph()
    builders = {f.__name__[1:]: f for f in (_attention, _feed_forward, _layer_norm, _embedding)}
    (builders | dict.fromkeys(_GATES, _recurrent))[problem.operator](graph, problem)
    return graph
