"""Plants faults in the small architectures, and counts those that each tool finds and locates.

In each dtype, each architecture gets one fault in a layer's code and one in its weights, of a size between
1e-5 and 1e-1. In float32 it also gets one in the code of a module with children, and one in a renamed port.
usage: python scripts/dev.py bench planted [MODEL_TYPE ...]
"""

import copy
import operator
import random
import sys
from collections import Counter, defaultdict
from functools import partial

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


def before_its_children(parent, size):
    class Changed(type(parent)):
        def forward(self, x, *args, **kwargs):
            return super().forward(x + noise_like(x, size), *args, **kwargs)

    parent.__class__ = Changed


def rename(model):
    """As a port by another author: no attribute or class keeps its name, but for PyTorch's own classes."""
    for module in list(model.modules()):
        if type(module).__module__.startswith("torch."):
            continue
        if isinstance(module, torch.nn.Sequential | torch.nn.ModuleList | torch.nn.ModuleDict):
            continue
        names = {old: f"part{place}" for place, old in enumerate(module._modules)}
        module._modules = {names[old]: child for old, child in module._modules.items()}
        aliases = {old: property(operator.attrgetter(new)) for old, new in names.items()}
        module.__class__ = type("Ported", (type(module),), aliases)


def called_modules(model, inputs):
    """Those that ran and gave one tensor: layers with a weight, and parents that were given floats."""
    layers, parents, probe = [], [], copy.deepcopy(model)

    def note(path, module, args, result):
        if not torch.is_tensor(result):
            return
        if not list(module.children()):
            layers.extend([path] * ("weight" in dict(module.named_parameters(recurse=False))))
        elif args and torch.is_tensor(args[0]) and args[0].is_floating_point():
            parents.append(path)

    for path, module in probe.named_modules():
        module.register_forward_hook(partial(note, path))
    probe(**inputs)
    return list(dict.fromkeys(layers)), list(dict.fromkeys(parents))


def faulty_copies(name, dtype):
    draws, (model, inputs) = random.Random(name), example(name)
    layers, parents = called_modules(model, inputs)
    model, inputs = model.to(dtype), cast(inputs, dtype)
    try:
        model(**inputs)
    except RuntimeError as error:
        print(f"{name} does not run in {dtype}: {error}")
        return
    plans = [("Layer", in_code, layers), ("Layer", in_weights, layers)]
    if dtype == torch.float32:
        either = random.Random(f"{name} again").choice
        plans += [("Parent", either([in_code, before_its_children]), parents)] * bool(parents)
        plans += [("Renamed port", either([in_code, in_weights]), layers)]
    for place, plant, paths in plans:
        other, size, path = copy.deepcopy(model), draws.choice(SIZES), draws.choice(paths)
        plant(other.get_submodule(path), size)
        if place == "Renamed port":
            rename(other)
        yield place, f"{plant.__name__} {size:g}", path, (model, other, inputs)


def main(names):
    quietly()
    totals = defaultdict(Counter)
    for dtype in ("float32", "bfloat16"):
        for name in names:
            for place, fault, path, work in faulty_copies(name, getattr(torch, dtype)):
                report = stillsame.compare(*work)
                where = report.findings[0].where if report.findings else None
                located = where in (path, f"{path}.weight")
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
                totals[dtype, place].update({column: int(count) for column, count in counts.items()})
                if not located and (shows or dtype == "float32"):
                    print(
                        f"{name}, {dtype}, {place}: {fault} at {path}: {report.checks[0].status}, at {where}",
                        flush=True,
                    )
    print_table(["Dtype", "Planted in", *counts], ([*key, *row.values()] for key, row in totals.items()))


if __name__ == "__main__":
    main(sys.argv[1:] or list(ARCHITECTURES))
