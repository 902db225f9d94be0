"""A user traced a speech model on a batch of equally long clips, and the trace passed its own check. In
service, batches with shorter clips gave different scores. The model clears padded frames only if it
finds some, and the trace recorded the path on which it found none.
"""

import warnings

import torch
from torch import nn

JOB = "compare"
WHERE = ["encoder.blocks.0.conv.prepare"]
BINS, DIM, DEPTH = 20, 32, 3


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


class Mlp(nn.Module):
    def __init__(self, dim, hidden):
        super().__init__()
        self.fc1 = nn.Linear(dim, hidden)
        self.act = nn.GELU()
        self.fc2 = nn.Linear(hidden, dim)

    def forward(self, x):
        return self.fc2(self.act(self.fc1(x)))


class Prepare(nn.Module):
    def forward(self, x, lengths):
        if lengths.min() < x.shape[1]:
            x = x.masked_fill((torch.arange(x.shape[1]) >= lengths[:, None])[..., None], 0.0)
        return x.transpose(1, 2)


class PrepareV2(nn.Module):
    def forward(self, x, lengths):
        return (x * (torch.arange(x.shape[1]) < lengths[:, None])[..., None]).transpose(1, 2)


class NormV2(nn.LayerNorm):
    def forward(self, x):
        x = x - x.mean(-1, keepdim=True)
        return x / (x.square().mean(-1, keepdim=True) + self.eps).sqrt() * self.weight + self.bias


class ConvModule(nn.Module):
    def __init__(self, norm, prepare):
        super().__init__()
        self.norm, self.prepare = norm(DIM), prepare()
        self.depthwise = nn.Conv1d(DIM, DIM, 5, padding=2, groups=DIM)
        self.act, self.pointwise = nn.SiLU(), nn.Conv1d(DIM, DIM, 1)

    def forward(self, x, lengths):
        return self.pointwise(self.act(self.depthwise(self.prepare(self.norm(x), lengths)))).transpose(1, 2)


class Block(nn.Module):
    def __init__(self, norm, prepare):
        super().__init__()
        self.norm, self.mlp, self.conv = norm(DIM), Mlp(DIM, 2 * DIM), ConvModule(norm, prepare)

    def forward(self, x, lengths):
        x = x + self.mlp(self.norm(x))
        return x + self.conv(x, lengths)


class Encoder(nn.Module):
    def __init__(self, *kit):
        super().__init__()
        self.project, self.blocks = nn.Linear(BINS, DIM), nn.ModuleList(Block(*kit) for _ in range(DEPTH))

    def forward(self, x, lengths):
        x = self.project(x)
        for block in self.blocks:
            x = block(x, lengths)
        return x


class Spotter(nn.Module):
    def __init__(self, *kit):
        super().__init__()
        self.encoder, self.head = Encoder(*kit), nn.Linear(DIM, 12)

    def forward(self, x, lengths):
        real = (torch.arange(x.shape[1]) < lengths[:, None])[..., None]
        return self.head((self.encoder(x, lengths) * real).sum(1) / lengths[:, None])


def build(faulty: bool) -> dict:
    torch.manual_seed(0)
    a = as_if_trained(Spotter(nn.LayerNorm, Prepare))
    exportable = Spotter(NormV2, Prepare if faulty else PrepareV2).eval()
    exportable.load_state_dict(a.state_dict())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        b = torch.jit.trace(exportable, (torch.randn(3, 24, BINS), torch.tensor([24, 24, 24])))
    lengths = torch.tensor([24, 19, 13])
    x = torch.randn(3, 24, BINS) * (torch.arange(24) < lengths[:, None])[..., None]
    return {"a": a, "b": b, "inputs": (x, lengths)}


def witness(faulty: bool) -> bool:
    case = build(faulty)
    with torch.no_grad():
        want, got = case["a"](*case["inputs"]), case["b"](*case["inputs"])
    return bool((want - got).norm() / want.norm() > 1e-5)
