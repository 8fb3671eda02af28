"""The encoder families whose layers we fuse, as data: where each part of a post-norm layer is."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    """Dotted paths from the layer."""

    core: str  # Holds the three projections, the weights' dropout, and `scaling`.
    query: str
    key: str
    value: str
    weight_dropout: str
    output: str
    output_dropout: str | None
    attention_norm: str
    first: str
    activation: str
    second: str
    dropout: str
    norm: str

    @property
    def linears(self) -> tuple[str, ...]:
        return self.query, self.key, self.value, self.output, self.first, self.second


_BERT = Layout(
    core="attention.self",
    query="attention.self.query",
    key="attention.self.key",
    value="attention.self.value",
    weight_dropout="attention.self.dropout",
    output="attention.output.dense",
    output_dropout="attention.output.dropout",
    attention_norm="attention.output.LayerNorm",
    first="intermediate.dense",
    activation="intermediate.intermediate_act_fn",
    second="output.dense",
    dropout="output.dropout",
    norm="output.LayerNorm",
)
_DISTILBERT = Layout(
    core="attention",
    query="attention.q_lin",
    key="attention.k_lin",
    value="attention.v_lin",
    weight_dropout="attention.dropout",
    output="attention.out_lin",
    output_dropout=None,
    attention_norm="sa_layer_norm",
    first="ffn.lin1",
    activation="ffn.activation",
    second="ffn.lin2",
    dropout="ffn.dropout",
    norm="output_layer_norm",
)


@dataclass(frozen=True)
class Family:
    name: str  # Its package in transformers.models.
    layer: str
    stack: str  # Runs the layers, which it holds as `layer`.
    model: str  # Holds `embeddings`, the stack and perhaps a `pooler`.
    output: str  # What the model returns, in transformers.modeling_outputs.
    layout: Layout = _BERT

    @property
    def module(self) -> str:
        return f"transformers.models.{self.name}.modeling_{self.name}"


_POOLED = "BaseModelOutputWithPoolingAndCrossAttentions"
_UNPOOLED = "BaseModelOutputWithPastAndCrossAttentions"
FAMILIES = (
    Family("bert", "BertLayer", "BertEncoder", "BertModel", _POOLED),
    Family("roberta", "RobertaLayer", "RobertaEncoder", "RobertaModel", _POOLED),
    Family("xlm_roberta", "XLMRobertaLayer", "XLMRobertaEncoder", "XLMRobertaModel", _POOLED),
    Family("electra", "ElectraLayer", "ElectraEncoder", "ElectraModel", _UNPOOLED),
    Family(
        "distilbert",
        "TransformerBlock",
        "Transformer",
        "DistilBertModel",
        "BaseModelOutput",
        _DISTILBERT,
    ),
)

# The classes in transformers.activations that the operators have.
ACTIVATIONS = {
    "GELUActivation": "gelu",
    "NewGELUActivation": "gelu_tanh",
    "GELUTanh": "gelu_tanh",
    "SiLUActivation": "silu",
}

_BY_MODULE = {family.module: family for family in FAMILIES}


def family_of(kind: type) -> Family | None:
    """The family that defines this very class."""
    return _BY_MODULE.get(kind.__module__)
