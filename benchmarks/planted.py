"""Plants faults in the architectures of architectures.py, and counts those found and located, in float32.

Each architecture gets one fault in a layer's code and one in its weights, of a size between 1e-5 and 1e-1.
usage: python benchmarks/planted.py [MODEL_TYPE ...]
"""

import copy
import random
import sys
import warnings
from collections import Counter, defaultdict

import torch
import transformers
from architectures import ARCHITECTURES, build, inputs_for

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


def main(names):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    totals = defaultdict(Counter)
    for name in names:
        draws, model = random.Random(name), build(name)
        inputs = inputs_for(model)
        for plant in (in_code, in_weights):
            other, size, path = (
                copy.deepcopy(model),
                draws.choice(SIZES),
                draws.choice(called_layers(model, inputs)),
            )
            plant(other.get_submodule(path), size)
            report = stillsame.compare(model, other, inputs)
            where = report.findings[0].where if report.findings else None
            located = where is not None and path in (where, where.rpartition(".")[0])
            totals[size].update(planted=1, found=report.verdict == "differs", located=located)
            if not located:
                print(
                    f"{name}: {plant.__name__} {size:g} at {path}: {report.checks[0].status}, at {where}",
                    flush=True,
                )
    print("\n| Size | Planted | Found | Located |\n|---|---|---|---|")
    for size, count in sorted(totals.items()):
        print(
            f"| {size:.0e} | {count['planted']} | {count['found']} | {count['located']} |".replace(
                "e-0", "e-"
            )
        )


if __name__ == "__main__":
    main(sys.argv[1:] or list(ARCHITECTURES))
