"""Hides pretrained models behind their outputs, in three precisions, and plants slips of known size.

usage: python benchmarks/black_box.py [PART ...] [PRECISION ...]

The parts are healthy, distilgpt2, more_tokens, resnet, smollm2 and cost. Each outcome goes to stderr.
"""

import copy
import functools
import statistics
import sys
import time
from collections import Counter, defaultdict
from contextlib import contextmanager
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import torch
import torch.nn.functional as F
import transformers
from torch import nn

import stillsame
from stillsame.backends.torch.runner import TorchRunner
from stillsame.core.runner import NATIVE

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from compare.black_boxes import Decoder, hidden, prompts

GPT2, SMOL, RESNET = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "microsoft/resnet-50"
PRECISIONS = ("float16", "bfloat16", "int8")
# Fewer logits make slips harder to see, and the runs cheaper.
SHOWN_LOGITS = 4096
MODELS = {
    "distilgpt2": (GPT2, ("scale", "epsilon")),
    "more_tokens": (GPT2, ("scale", "epsilon"), 64),
    "resnet": (RESNET, ("epsilon",)),
    "smollm2": (SMOL, ("base", "scale")),
}
HEALTHY_RUNS = 300
FEW_TEXTS = 4
# How far along the model's layers each unknown slip is.
DEPTHS = (0.25, 0.5, 0.8)
KINDS = {"epsilon": "norm-epsilon", "scale": "constant-factor", "base": "rotary-base"}


class Logits(nn.Module):
    def __init__(self, name, shown=None):
        super().__init__()
        self.options = {} if name == RESNET else {"use_cache": False}
        kind = (
            transformers.AutoModelForCausalLM
            if self.options
            else transformers.AutoModelForImageClassification
        )
        self.net = kind.from_pretrained(name, dtype=torch.float32)
        if shown and self.options:
            self.net.lm_head.weight = nn.Parameter(self.net.lm_head.weight[:shown].detach().clone())
        self.eval()

    def forward(self, x):
        return self.net(x, **self.options).logits


def batches(name, texts=FEW_TEXTS):
    """Three of some texts of 32 tokens, or of 8 images of 112 x 112 with a spectrum like a photograph's."""
    if name == RESNET:
        torch.manual_seed(0)
        octaves = (
            F.interpolate(torch.randn(24, 3, n, n), 112, mode="bicubic") for n in (2, 4, 8, 16, 32, 64)
        )
        return (sum(octaves) / 2.5).chunk(3)
    text = " ".join(" ".join(topics[name] for name in ("assignment", "comparisons", "types")).split())
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids
    return torch.tensor(ids[: 3 * texts * 32]).view(3, texts, 32)


def in_int8(model):
    """Weights have a scale for each channel. Activations have one for each token, or for each feature map."""

    def on_grid(values, axes):
        step = values.abs().amax(axes, keepdim=True).clamp_min(1e-12) / 127
        return (values / step).round() * step

    def activations(layer, args):
        if args[0].ndim < 4:
            return on_grid(args[0], -1)
        low, high = min(float(args[0].min()), 0), float(args[0].max())
        step = (high - low) / 255
        return torch.fake_quantize_per_tensor_affine(args[0], step, round(-low / step), 0, 255)

    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d | transformers.Conv1D):
            axes = 0 if isinstance(layer, transformers.Conv1D) else tuple(range(1, layer.weight.ndim))
            layer.weight = nn.Parameter(on_grid(layer.weight, axes))
            layer.register_forward_pre_hook(activations)
    return model


def narrowed(model, precision):
    side = copy.deepcopy(model)
    if precision == "int8":
        return in_int8(side)
    tables = {layer: layer.inv_freq for layer in side.modules() if hasattr(layer, "inv_freq")}
    side.to(getattr(torch, precision))
    for layer, table in tables.items():  # as from_pretrained leaves them
        layer.inv_freq = table
    return side


class QuickFloat16(torch.overrides.TorchFunctionMode):
    """Products add up in float32 either way, and many processors have no quick kernel for float16."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func not in (F.linear, F.conv2d, torch.addmm) or args[0].dtype != torch.float16:
            return func(*args, **(kwargs or {}))
        return func(*(x.float() if torch.is_tensor(x) else x for x in args), **(kwargs or {})).half()


def outputs(model, x):
    with QuickFloat16():
        return model(x.to(next(model.parameters()).dtype) if x.is_floating_point() else x).float()


@contextmanager
def planted(model, slip, amount):
    """An unknown slip adds a fixed random share to one layer's result, channel by channel."""
    if slip in DEPTHS:
        layers = [m for m in model.modules() if isinstance(m, nn.Linear | nn.Conv2d | transformers.Conv1D)]

        def moved(layer, args, y):
            shape = (y.shape[1], 1, 1) if y.ndim == 4 else y.shape[-1:]
            return (y * (1 + amount * torch.randn(shape, generator=torch.Generator().manual_seed(0)))).to(y)

        with layers[int(len(layers) * slip)].register_forward_hook(moved):
            yield
        return
    names = {"epsilon": ("eps", "variance_epsilon"), "scale": ("scaling",), "base": ("inv_freq",)}[slip]
    old = {(m, name): getattr(m, name) for m in model.modules() for name in names if hasattr(m, name)}
    assert old, slip
    for (layer, name), value in old.items():
        setattr(layer, name, value ** (1 + amount) if slip == "base" else value * (1 + amount))
    yield
    for (layer, name), value in old.items():
        setattr(layer, name, value)


def amount_for(model, x, exact, slip, gap, probes):
    """By the nearest probe so far, with new probes until a large slip is within 10% of its size."""
    while True:
        if probes:
            amount, moved = min(probes, key=lambda probe: max(probe[1] / gap, gap / probe[1]))
            if 0.9 < moved / gap < 1.1 or (gap < moved and amount <= probes[0][0]) or len(probes) > 12:
                return amount * gap / moved
        amount = amount * gap / moved if probes else 1.0 if slip == "epsilon" else 0.01
        with planted(model, slip, amount):
            probes.append((amount, float((model(x) - exact).norm())))


def distances(exact, other):
    """What `assert_close` and cosine similarity go by."""
    cosine = F.cosine_similarity(exact.double().flatten(), other.double().flatten(), 0)
    return float((exact - other).abs().max()), 1 - float(cosine)


@contextmanager
def sharing_reference_runs():
    """They depend on the reference and the inputs alone, so all the sides of one model can share them."""
    runs, emulated, run = {}, TorchRunner.emulated, TorchRunner.run

    def shared_run(runner, inputs, plan):
        if plan != NATIVE or not runner.info.is_module:
            return run(runner, inputs, plan)
        if "native" not in runs:
            runs["native"] = run(runner, inputs, plan)
        return runs["native"]

    def shared(runner, inputs, emulation):
        if (key := (emulation.rounding, emulation.change)) not in runs:
            runs[key] = emulated(runner, inputs, emulation)
        return runs[key]

    with mock.patch.multiple(TorchRunner, emulated=shared, run=shared_run):
        yield


def judged(model, x, observed, precision):
    recorded = observed.numpy()
    report = stillsame.compare(
        model, lambda _: torch.from_numpy(recorded), x, precision=precision, accept=["quantisation"]
    )
    return report, [finding for finding in report.findings if not finding.accepted]


def plan(known, precision, texts):
    """Many texts are costly, and only the small slips need them."""
    if texts > FEW_TEXTS:
        return [(slip, 0.1) for slip in known]
    sizes = (0.1, 3) if precision == "int8" else (0.01, 0.1, 3, 10)
    return [
        *((known[0], size) for size in sizes),
        *((slip, 0.1) for slip in known[1:]),
        *((d, 3) for d in DEPTHS),
    ]


def sides_of(precisions, name, known, texts=FEW_TEXTS):
    model, (x, *others), probes = Logits(name, SHOWN_LOGITS), batches(name, texts), defaultdict(list)
    exact, *exact_others = map(model, (x, *others))
    for precision in precisions:
        if precision == "int8" and texts > FEW_TEXTS:
            continue
        side = narrowed(model, precision)
        healthy = outputs(side, x)
        pairs = [
            (exact, healthy),
            *((y, outputs(side, z)) for y, z in zip(exact_others, others, strict=True)),
        ]
        limits = [max(own) for own in zip(*(distances(*pair) for pair in pairs), strict=True)]
        report, _ = judged(model, x, healthy, precision)
        print(name, precision, "healthy:", report, file=sys.stderr)
        yield precision, "none", 0, (report.verdict != "same", False, False, False)
        for slip, size in plan(known, precision, texts):
            amount = amount_for(model, x, exact, slip, size * float((healthy - exact).norm()), probes[slip])
            with planted(side, slip, amount):
                observed = outputs(side, x)
            report, found = judged(model, x, observed, precision)
            peers = (own > limit for own, limit in zip(distances(exact, observed), limits, strict=True))
            named = bool(found) and found[0].kind == KINDS.get(slip)
            outcome = bool(found), named, *peers
            said = [finding.message for finding in found]
            print(" ", slip, size, f"({amount:.2g})", report.verdict, outcome, said, file=sys.stderr)
            yield precision, "unknown" if slip in DEPTHS else "known", size, outcome


def slips(precisions, name, *arguments):
    table = defaultdict(list)
    with sharing_reference_runs():
        for precision, sort, size, outcome in sides_of(precisions, name, *arguments):
            table["int8" if precision == "int8" else "16-bit", size, sort].append(outcome)
    print(name)
    print(
        "| Precision | Size | Slip | Planted | Found | Named | `assert_close` | Cosine |\n" + "|---" * 8 + "|"
    )
    for key, outcomes in sorted(table.items()):
        print("", *key, len(outcomes), *map(sum, zip(*outcomes, strict=True)), "", sep=" | ")


def small_model(seed):
    torch.manual_seed(seed)
    if seed % 10 == 0:
        return Decoder(seed, width=32), Decoder(seed, width=32, fused=seed % 20 == 0), prompts(seed, (4, 16))
    if seed % 10 < 7:
        layers = nn.Linear(32, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, (1, 10, 100)[seed // 10 % 3])
        return (model := nn.Sequential(*layers).eval()), model, torch.randn((1, 8, 256)[seed % 10 % 3], 32)
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.SiLU(), nn.Conv2d(16, 8, 3)).eval()
    model[1].running_var.uniform_(0.5, 2)
    folded = nn.Sequential(nn.utils.fuse_conv_bn_eval(model[0], model[1]), *model[2:])
    return model, folded if seed % 10 > 7 else model, torch.randn(4, 3, 12, 12)


def healthy():
    verdicts = Counter()
    for seed in range(HEALTHY_RUNS):
        model, other, x = small_model(seed)
        precision = PRECISIONS[seed // 30 % 3]
        report, _ = judged(model, x, outputs(narrowed(other, precision), x), precision)
        verdicts[precision, report.verdict] += 1
        if report.verdict != "same":
            print(seed, precision, report, file=sys.stderr)
    print(dict(verdicts))


def cost():
    def seconds(work):
        start = time.process_time()
        work()
        return time.process_time() - start

    model, x = Logits(GPT2), batches(GPT2, texts=8)[0]
    forward = statistics.median(seconds(lambda: model(x)) for _ in range(3))
    print(f"One forward pass takes {forward:.2f} s.")
    model.net.set_attn_implementation("eager")
    sides = {precision: hidden(model, getattr(torch, precision)) for precision in ("float32", "bfloat16")}
    model.net.set_attn_implementation("sdpa")
    # The first call pays for imports.
    stillsame.compare(Decoder(), hidden(Decoder(), torch.float16), prompts(), precision="float16")
    for precision, side in sides.items():
        reports = []
        compare = functools.partial(stillsame.compare, model, side, x, precision=precision)
        passes = seconds(lambda: reports.append(compare())) / forward  # noqa: B023
        print(f"{precision}: {passes:.1f} forward passes\n{reports[0]}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    with torch.no_grad():
        precisions = [name for name in PRECISIONS if name in sys.argv] or PRECISIONS
        models = {part: functools.partial(slips, precisions, *model) for part, model in MODELS.items()}
        parts = {"healthy": healthy, **models, "cost": cost}
        for part in [name for name in sys.argv[1:] if name not in PRECISIONS] or parts:
            parts[part]()
            print(f"After {part}: {time.process_time():.0f} s of CPU time.", flush=True)
