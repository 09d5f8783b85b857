"""A small character-level recurrent language model. Nothing in it knows about gradsift."""

from __future__ import annotations

from torch import Tensor, nn


class RecurrentLM(nn.Module):
    """Predicts the next character with a GRU or an LSTM."""

    def __init__(self, vocabulary: int, width: int, depth: int, kind: str = "gru") -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.rnn = {"gru": nn.GRU, "lstm": nn.LSTM}[kind](width, width, depth, batch_first=True)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.rnn(self.tokens(ids))[0])
