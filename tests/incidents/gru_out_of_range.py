"""PyTorch issue 4333: the report's tokens run 1..128 for a 128-row embedding.

build():               valid tokens; save/load is exact.
build(bad_tokens=True): the report's tokens; a CPU raises IndexError.
build(bad_tokens=True, unchecked=True): an analogue of a lookup without a bounds check. It reads
    one row past the table, from memory that is in no state_dict.
"""

import random

import torch
from torch import nn

ROWS = 128


class UncheckedEmbedding(nn.Module):
    def __init__(self):
        super().__init__()
        self._memory = torch.randn(ROWS + 1, 128)
        self.weight = nn.Parameter(self._memory[:ROWS])

    def forward(self, tokens):
        return self._memory[tokens]


class Encoder(nn.Module):
    def __init__(self, unchecked):
        super().__init__()
        self.lookup = UncheckedEmbedding() if unchecked else nn.Embedding(ROWS, 128, padding_idx=0)
        self.gru = nn.GRU(128, 128, bidirectional=True)

    def forward(self, tokens, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(self.lookup(tokens), lengths, enforce_sorted=False)
        return self.gru(packed)[1]


def build(bad_tokens=False, unchecked=False, seed=0):
    draw = random.Random(12345)  # the report's seed and order of draws
    tokens, lengths = torch.zeros(100, 64, dtype=torch.long), []
    for column in range(64):
        lengths.append(draw.randint(60, 100))
        tokens[: lengths[-1], column] = torch.tensor([draw.randint(1, ROWS) for _ in range(lengths[-1])])
    torch.manual_seed(seed)
    return Encoder(unchecked).eval(), (
        tokens if bad_tokens else tokens.clamp(max=ROWS - 1),
        torch.tensor(lengths),
    )
