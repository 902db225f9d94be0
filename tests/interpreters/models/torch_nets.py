"""Targets for any torch from 1.4 on, and any Python from 3.7 on."""

import math

import torch
from torch import nn
from torch.nn import functional as F


class ContractNet(nn.Module):
    def __init__(self, epsilon):
        super().__init__()
        self.fc1, self.norm = nn.Linear(4, 6), nn.LayerNorm(6, eps=epsilon)
        self.drop, self.fc2 = nn.Dropout(0.5), nn.Linear(6, 3)

    def forward(self, x):
        return self.fc2(self.drop(torch.tanh(self.norm(self.fc1(x)))))


def contract_net(weights, epsilon):
    model = ContractNet(epsilon)
    for name, (weight, bias) in weights.items():
        getattr(model, name).load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})
    return model.eval()


class Mix(nn.Module):
    def __init__(self, saved):
        super().__init__()
        if saved:
            self.register_buffer("basis", torch.randn(8, 8))
        else:
            self.basis = torch.randn(8, 8)

    def forward(self, x):
        return x.float() @ self.basis + torch.ones(8, dtype=x.dtype)


class Gelu(nn.Module):
    def forward(self, x):
        return F.gelu(x)


class TanhGelu(nn.Module):
    def forward(self, x):
        return x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


class Noise(nn.Module):
    def __init__(self, own_generator):
        super().__init__()
        self.generator = torch.Generator() if own_generator else None

    def forward(self, x):
        if not self.training:
            return x
        return x + torch.empty(x.shape).uniform_(generator=self.generator)


class Net(nn.Module):
    def __init__(self, faulty, tanh_form):
        super().__init__()
        self.embed, self.mix, self.act = (
            nn.Embedding(20, 8),
            Mix(not faulty),
            TanhGelu() if tanh_form else Gelu(),
        )
        self.noise, self.drop = Noise(faulty), nn.Dropout(0.1)
        self.gru = nn.GRU(8, 8, num_layers=1 if faulty else 2, dropout=0.2, batch_first=True)
        self.head = nn.Linear(8, 20, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        hidden = self.drop(self.noise(self.act(self.mix(self.embed(tokens)))))
        return {"logits": self.head(self.gru(hidden)[0])}


def build(faulty=False, tanh_form=False):
    tokens = torch.arange(24).view(4, 6) * 7 % 20
    return Net(faulty, tanh_form).eval(), {"tokens": tokens}


def mismatched():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    model[2].weight, model[0].table = model[0].weight, torch.ones(3)
    return model, torch.randn(3, 4).double()
