"""Plants faults in the small architectures, and counts those that each tool finds and locates.

In each dtype, each architecture gets one fault in a layer's code and one in its weights, of a size between
1e-5 and 1e-1.
usage: python scripts/dev.py bench planted [MODEL_TYPE ...]
"""

import copy
import random
import sys
from collections import Counter, defaultdict

import peers
import torch
from zoo import ARCHITECTURES, cast, example, print_table, quietly

import stillsame

SIZES = (1e-5, 1e-4, 1e-3, 1e-2, 1e-1)


def noise_like(tensor, size):
    pattern = torch.sin(12.9898 * torch.arange(tensor.numel(), dtype=torch.float64)).view(tensor.shape)
    return size * tensor.square().mean().sqrt() * pattern.to(tensor.dtype)


def in_code(layer, size):
    class Changed(type(layer)):
        def forward(self, *args, **kwargs):
            result = super().forward(*args, **kwargs)
            return result + noise_like(result, size)

    layer.__class__ = Changed


def in_weights(layer, size):
    layer.weight = torch.nn.Parameter(layer.weight.detach() + noise_like(layer.weight.detach(), size))


def called_layers(model, inputs):
    """Those with a weight that ran, and gave one tensor."""
    ran, probe = [], copy.deepcopy(model)
    for path, layer in probe.named_modules():
        if "weight" in dict(layer.named_parameters(recurse=False)) and not list(layer.children()):
            layer.register_forward_hook(
                lambda _, __, y, path=path: ran.append(path) if torch.is_tensor(y) else None
            )
    probe(**inputs)
    return list(dict.fromkeys(ran))


def faulty_copies(name, dtype):
    draws, (model, inputs) = random.Random(name), example(name)
    layers = called_layers(model, inputs)
    model, inputs = model.to(dtype), cast(inputs, dtype)
    try:
        model(**inputs)
    except RuntimeError as error:
        print(f"{name} does not run in {dtype}: {error}")
        return
    for plant in (in_code, in_weights):
        other, size, path = copy.deepcopy(model), draws.choice(SIZES), draws.choice(layers)
        plant(other.get_submodule(path), size)
        yield f"{plant.__name__} {size:g}", size, path, (model, other, inputs)


def main(names):
    quietly()
    totals = defaultdict(Counter)
    for dtype in ("float32", "bfloat16"):
        for name in names:
            for fault, size, path, work in faulty_copies(name, getattr(torch, dtype)):
                report = stillsame.compare(*work)
                where = report.findings[0].where if report.findings else None
                located = where is not None and path in (where, where.rpartition(".")[0])
                shows = peers.bits_differ(*work)
                counts = {
                    "Planted": 1,
                    "Outputs move": shows,
                    "Found": report.verdict == "differs",
                    "Located": located,
                    "pytest-torch finds": (theirs := peers.first_divergence(*work)) is not None,
                    "pytest-torch locates": theirs == path,
                    "`assert_close` finds": not peers.all_close(*work),
                }
                for row in (f"{size:.0e}".replace("e-0", "e-"), "all"):
                    totals[dtype, row].update({column: int(count) for column, count in counts.items()})
                if not located and (shows or dtype == "float32"):
                    print(
                        f"{name}, {dtype}: {fault} at {path}: {report.checks[0].status}, at {where}",
                        flush=True,
                    )
    order = sorted(totals, key=lambda key: (key[0] != "float32", float(key[1].replace("all", "inf"))))
    print_table(["Dtype", "Size", *counts], ([*key, *totals[key].values()] for key in order))


if __name__ == "__main__":
    main(sys.argv[1:] or list(ARCHITECTURES))
