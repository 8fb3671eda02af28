"""A small model with every kind of module in it."""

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


def tokens(batch=3, length=7):
    return torch.randint(20, (batch, length))
