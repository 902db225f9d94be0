"""A healthy model that takes (time, batch, features) and returns the sequence and the final recurrent
state, both with the batch on axis 1. Slicing axis 0 changes the answers, as it should, because that
axis is time.
"""

import torch
from torch import nn

JOB = "check"
WHERE = []


class Core(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.rnn = nn.GRU(width, width, num_layers=2, dropout=0.1)
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(width, 2, 32, dropout=0.1) for _ in range(2))

    def forward(self, x):
        x, state = self.rnn(x)
        for layer in self.layers:
            x = layer(x)
        return x, state


class Net(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(5, width), nn.Tanh())
        self.core = Core(width)
        self.head = nn.Linear(width, 3)

    def forward(self, x):
        x, state = self.core(self.stem(x))
        return self.head(x), state


def build(faulty):
    torch.manual_seed(29)
    inputs = (torch.randn(7, 4, 5),)
    model = Net()
    for _ in range(4):
        (model(*inputs)[0] - inputs[0][..., :3]).square().mean().backward()
        with torch.no_grad():
            for p in model.parameters():
                p.sub_(0.05 * p.grad)
        model.zero_grad()
    return {"model": model.eval(), "inputs": inputs, "fresh": Net}


def witness(faulty):
    return False
