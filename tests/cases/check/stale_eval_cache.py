"""The validation score logged for a weight-averaged model did not match the score of its own checkpoint.
One layer caches its position bias on the first eval call and drops it only on train(), so the averaged
copy, updated in place and never put in train mode, kept using old values: here the live model is the
wrong one.
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn

JOB = "check"
WHERE = ["encoder.layers.0.mixer"]


class Mixer(nn.Module):
    def __init__(self, width=16, heads=2):
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def attend(self, q, k, v):
        return (q @ k.transpose(-1, -2) * q.shape[-1] ** -0.5).softmax(-1) @ v

    def forward(self, x):
        b, t, w = x.shape
        q, k, v = self.qkv(x).view(b, t, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        return self.out(self.attend(q, k, v).transpose(1, 2).reshape(b, t, w))


class Layer(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.mixer = Mixer(width)
        self.norm2 = nn.LayerNorm(width)
        self.ffn = nn.Sequential(
            nn.Linear(width, 2 * width), nn.GELU(), nn.Dropout(0.1), nn.Linear(2 * width, width)
        )

    def forward(self, x):
        x = x + self.mixer(self.norm1(x))
        return x + self.ffn(self.norm2(x))


class Encoder(nn.Module):
    def __init__(self, width=16, depth=3):
        super().__init__()
        self.layers = nn.ModuleList(Layer(width) for _ in range(depth))
        self.norm = nn.LayerNorm(width)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.norm(x)


class Net(nn.Module):
    def __init__(self, vocab=40, width=16):
        super().__init__()
        self.embed = nn.Embedding(vocab, width)
        self.encoder = Encoder(width)
        self.head = nn.Linear(width, vocab)

    def forward(self, tokens):
        return self.head(self.encoder(self.embed(tokens)))


class MixerB(Mixer):
    def __init__(self, reuse):
        super().__init__()
        self.reuse = reuse
        self.table = nn.Parameter(torch.zeros(2, 32))
        self.memo = {}

    def train(self, mode=True):
        if mode:
            self.memo = {}
        return super().train(mode)

    def offsets(self, q):
        key = (q.shape[-2], str(q.device), str(q.dtype))
        if key in self.memo:
            return self.memo[key]
        steps = torch.arange(q.shape[-2], device=q.device)
        bias = self.table[:, (steps[:, None] - steps).abs()]
        if self.reuse and not self.training:
            self.memo[key] = bias.detach()
        return bias

    def attend(self, q, k, v):
        return (q @ k.transpose(-1, -2) * q.shape[-1] ** -0.5 + self.offsets(q)).softmax(-1) @ v


def fit(model, inputs, steps=5, lr=0.05, after_step=None):
    """A few gradient steps towards a fixed random target; returns the model in eval mode."""
    model.train()
    params = [p for p in model.parameters() if p.requires_grad]
    target = None
    for _ in range(steps):
        out = model(*[t.clone() for t in inputs])
        if target is None:
            target = torch.randn_like(out)
        grads = torch.autograd.grad(F.mse_loss(out, target), params, allow_unused=True)
        with torch.no_grad():
            for p, g in zip(params, grads, strict=False):
                if g is not None:
                    p.sub_(lr * g)
        if after_step:
            after_step()
    return model.eval()


def run(model, inputs):
    with torch.no_grad():
        return model(*inputs)


def gap(a, b):
    return float((a - b).abs().max() / a.abs().max())


def reloaded(case):
    other = case["fresh"]()
    other.load_state_dict(case["model"].state_dict())
    return other.eval()


def make(faulty):
    net = Net()
    net.encoder.layers[0].mixer = MixerB(reuse=faulty)
    return net


def build(faulty):
    torch.manual_seed(12)
    inputs = (torch.randint(0, 40, (4, 9)),)
    online = make(faulty)
    averaged = copy.deepcopy(online).eval()
    run(averaged, inputs)  # first validation
    fit(online, inputs, steps=20, lr=2.0)
    with torch.no_grad():
        for mean, current in zip(averaged.parameters(), online.parameters(), strict=False):
            mean.lerp_(current, 0.5)
    return {"model": averaged.eval(), "inputs": inputs, "fresh": lambda: make(faulty)}


def effect(faulty):
    case = build(faulty)
    return gap(run(case["model"], case["inputs"]), run(reloaded(case), case["inputs"]))


def witness(faulty):
    return effect(faulty) > 1e-5
