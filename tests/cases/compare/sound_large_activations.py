"""A user split the wide layers of a model into four shards, as tensor parallelism does, and compared
hidden states. They differ by far more than the default absolute tolerance. Nothing is wrong: a few
hidden units reach the thousands, and the shards only change the order of the sums.
"""

import torch
import torch.nn.functional as F
from torch import nn

JOB = "compare"
WHERE = []
DIM, HIDDEN, DEPTH = 64, 256, 4


def as_if_trained(model):
    """Move weights, norm parameters and running statistics away from their defaults."""
    with torch.no_grad():
        for m in model.modules():
            if isinstance(m, (nn.Linear, nn.Conv1d, nn.Conv2d)):
                m.weight.normal_(0, m.weight[0].numel() ** -0.5)
            elif "Norm" in type(m).__name__:
                m.weight.uniform_(0.7, 1.3)
                if getattr(m, "bias", None) is not None:
                    m.bias.normal_(0, 0.1)
                if getattr(m, "running_var", None) is not None:
                    m.running_mean.normal_(0, 0.2)
                    m.running_var.uniform_(0.5, 1.5)
    return model.eval()


class RMSNorm(nn.Module):
    def __init__(self, dim, eps=1e-6):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(dim))
        self.eps = eps

    def forward(self, x):
        return x / (x.square().mean(-1, keepdim=True) + self.eps).sqrt() * self.weight


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(DIM, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, DIM)

    def forward(self, x):
        return self.down(self.act(self.up(x)))


class MlpV2(Mlp):
    def forward(self, x):
        shards = zip(
            self.up.weight.chunk(4), self.up.bias.chunk(4), self.down.weight.chunk(4, 1), strict=False
        )
        return sum(F.linear(F.linear(x, w, c).relu(), v) for w, c, v in shards) + self.down.bias


class Block(nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.norm, self.mlp = RMSNorm(DIM), mlp()

    def forward(self, x):
        return x + self.mlp(self.norm(x))


class Encoder(nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(80, DIM), nn.Sequential(*(Block(mlp) for _ in range(DEPTH)))

    def forward(self, ids):
        return self.blocks(self.embed(ids))


def build(faulty: bool) -> dict:
    torch.manual_seed(0)
    a, b = as_if_trained(Encoder(Mlp)), Encoder(MlpV2).eval()
    with torch.no_grad():
        for block in a.blocks[1:]:
            block.mlp.up.weight[::16] *= 3000
    b.load_state_dict(a.state_dict())
    return {"a": a, "b": b, "inputs": (torch.randint(80, (2, 16)),)}


def witness(faulty: bool) -> bool:
    """In float64 the gap vanishes, so it was rounding."""
    case = build(faulty)
    inputs = [x.double() if x.is_floating_point() else x for x in case["inputs"]]
    with torch.no_grad():
        want, got = case["a"].double()(*inputs), case["b"].double()(*inputs)
    return bool((want - got).norm() / want.norm() > 1e-9)
