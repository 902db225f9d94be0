"""Training crashed on the first step after a validation on longer sequences, though weights and
predictions were intact. A position table grew while inference_mode was on, and autograd refuses to use
tensors made there. The sound twin validates under no_grad, where the table also grows, harmlessly.
"""

import torch
import torch.nn.functional as F
from torch import nn

JOB = "unchanged"
WHERE = ["encoder.layers.2.mixer"]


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
    def __init__(self):
        super().__init__()
        self.table = None

    def attend(self, q, k, v):
        length, size = q.shape[-2:]
        table = self.table
        if table is None or len(table) < length or (table.device, table.dtype) != (q.device, q.dtype):
            steps = torch.arange(length, device=q.device, dtype=q.dtype)
            rates = torch.arange(1, size + 1, device=q.device, dtype=q.dtype)
            table = self.table = 1 / (1 + steps[:, None] * rates / 64)
        return super().attend(q * table[:length], k * table[:length], v)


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


def build(faulty):
    torch.manual_seed(21)
    inputs = (torch.randint(0, 40, (4, 9)),)
    held_out = torch.randint(0, 40, (3, 20))
    model = Net()
    model.encoder.layers[2].mixer = MixerB()
    fit(model, inputs)

    def validate():
        with torch.inference_mode() if faulty else torch.no_grad():
            return float(model(held_out).square().mean())

    return {"model": model, "inputs": inputs, "operation": validate}


def witness(faulty):
    case = build(faulty)
    case["operation"]()
    try:
        fit(case["model"], case["inputs"], steps=1)
    except RuntimeError as error:
        return "Inference tensors" in str(error)
    return False
