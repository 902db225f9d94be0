"""A strict load succeeded and yet the logits were a little off. The embedding and output weights are two
Parameters over one storage: moving the model before training (a dtype round trip here, a GPU in the
report) separated them, and in the unmoved model used for loading the second overwrites the first.
"""

import io

import torch
import torch.nn.functional as F
from torch import nn

JOB = "compare"
WHERE = ["embed", "head"]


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


def make(faulty):
    net = Net()
    net.embed.weight = nn.Parameter(net.head.weight.data) if faulty else net.head.weight
    return net


def build(faulty):
    torch.manual_seed(26)
    inputs = (torch.randint(0, 40, (4, 9)),)
    a = fit(make(faulty).double().float(), inputs, steps=3, lr=0.01)
    file = io.BytesIO()
    torch.save(a.state_dict(), file)
    file.seek(0)
    b = make(faulty)
    b.load_state_dict(torch.load(file))
    return {"a": a, "b": b.eval(), "inputs": inputs}


def effect(faulty):
    case = build(faulty)
    return gap(run(case["a"], case["inputs"]), run(case["b"], case["inputs"]))


def witness(faulty):
    return effect(faulty) > 1e-5
