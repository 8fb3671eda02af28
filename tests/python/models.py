"""Small models that many tests share."""

import torch
from torch import nn

import seqfuse.torch as sf


class Everything(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.embedding = nn.Embedding(20, 16, padding_idx=0)
        self.lstm = nn.LSTM(16, 8, 2, batch_first=True, bidirectional=True, dropout=dropout)
        self.layer = nn.TransformerEncoderLayer(16, 2, 24, dropout, "gelu", batch_first=True)
        self.attention = nn.MultiheadAttention(16, 2, dropout, batch_first=True)
        self.block = sf.FusedFeedForward(16, 20, dropout, activation="gelu")
        self.norm = nn.LayerNorm(16)
        self.rms = nn.RMSNorm(16)
        self.cell = nn.LSTMCell(16, 5)

    def forward(self, tokens):
        x = self.layer(self.lstm(self.embedding(tokens))[0])
        x = self.rms(self.norm(self.block(self.attention(x, x, x)[0])))
        return self.cell(x.flatten(0, 1))[0]


class Tied(nn.Module):
    def __init__(self, **settings):
        super().__init__()
        self.table, self.head = nn.Embedding(20, 8, **settings), nn.Linear(8, 20, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.table(ids))


def tokens(batch=3, length=7):
    return torch.randint(20, (batch, length))


def bert(**changes):
    import transformers

    sizes = {"vocab_size": 40, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 12, "max_position_embeddings": 16, "initializer_range": 0.3}
    sizes |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return transformers.BertModel(transformers.BertConfig(**sizes | changes)).eval()


def encoder_layer(kind=nn.TransformerEncoderLayer, **changes):
    return kind(8, 2, 12, **{"dropout": 0.0, "batch_first": True} | changes)


X = torch.randn(2, 5, 8, generator=torch.Generator().manual_seed(1), device="cpu")
IDS = torch.tensor([[5, 9, 2, 31, 7, 11], [8, 3, 17, 4, 6, 20]], device="cpu")

# Each kind of module that has weights to pack, and its arguments.
PACKABLE = {
    "LSTM": (lambda: nn.LSTM(8, 6, proj_size=4), (X,)),
    "LSTMCell": (lambda: nn.LSTMCell(8, 6), (X[0],)),
    "GRU": (lambda: nn.GRU(8, 6, bidirectional=True), (X,)),
    "RNNCell": (lambda: nn.RNNCell(8, 6), (X[0],)),
    "MultiheadAttention": (lambda: nn.MultiheadAttention(8, 2), (X, X, X)),
    "encoder layer": (encoder_layer, (X,)),
    "FusedFeedForward": (lambda: sf.FusedFeedForward(8, 12, 0.0, gated=True), (X,)),
    "BERT": (bert, (IDS,)),
}
