"""A healthy tagger that takes a PackedSequence and returns a dict holding another one. The first axis of
the packed data is not a batch axis, and batch_sizes is meant to stay on the CPU whatever device the
model is on.
"""

import torch
from torch import nn

JOB = "check"
WHERE = []


class Core(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.pre = nn.Sequential(nn.Linear(5, width), nn.LayerNorm(width), nn.GELU(), nn.Dropout(0.1))
        self.rnn = nn.LSTM(width, width, bidirectional=True)

    def forward(self, packed):
        out, (state, _) = self.rnn(packed._replace(data=self.pre(packed.data)))
        return out, torch.cat([state[0], state[1]], -1)


class Net(nn.Module):
    def __init__(self, width=12):
        super().__init__()
        self.core = Core(width)
        self.heads = nn.ModuleDict(
            {
                "steps": nn.Sequential(nn.Linear(2 * width, width), nn.Tanh(), nn.Linear(width, 4)),
                "whole": nn.Sequential(nn.LayerNorm(2 * width), nn.Linear(2 * width, 2)),
            }
        )

    def forward(self, packed):
        out, state = self.core(packed)
        return {"tags": out._replace(data=self.heads["steps"](out.data)), "label": self.heads["whole"](state)}


def build(faulty):
    torch.manual_seed(30)
    packed = nn.utils.rnn.pack_sequence([torch.randn(n, 5) for n in (3, 7, 2, 5)], enforce_sorted=False)
    model = Net()
    for _ in range(4):
        out = model(packed)
        (
            (out["tags"].data - packed.data[:, :4]).square().mean() + (out["label"] - 1).square().mean()
        ).backward()
        with torch.no_grad():
            for p in model.parameters():
                p.sub_(0.05 * p.grad)
        model.zero_grad()
    return {"model": model.eval(), "inputs": (packed,), "fresh": Net}


def witness(faulty):
    return False
