"""What deserves a look: state that is not saved, and tensors that do not match the rest."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

from stillsame.backends.torch import nested, private
from stillsame.backends.torch.arrays import dtype_name
from stillsame.backends.torch.run import calling
from stillsame.backends.torch.state import reachable
from stillsame.backends.torch.state.placement import Placement
from stillsame.backends.torch.summary.fitting import Fit
from stillsame.backends.torch.summary.inventory import identity, unregistered
from stillsame.backends.torch.summary.watch import held_by, held_in
from stillsame.core.runner import Inputs
from stillsame.core.values import join
from stillsame.report.summary import Flag
from stillsame.wording import count, listing

_MOST_NAMES = 3
_IF_REBUILT = "That is harmless only if the model rebuilds the same values; stillsame check tests that."


def of_model(modules: dict[str, nn.Module]) -> Iterator[Flag]:
    held = held_in(modules)
    known = set(map(identity, held.values()))

    def is_loose(leaf: object) -> bool:
        return isinstance(leaf, np.ndarray) or (
            isinstance(leaf, torch.Tensor) and identity(leaf) not in known
        )

    buffers = [
        join(path, name)
        for path, module in modules.items()
        for name in held_by(module)
        if name in private.registered(module)[2]
    ]
    loose = {
        join(path, name): found
        for path, module in modules.items()
        for name, value in reachable.attributes(module).items()
        if (found := [leaf for _, leaf in nested.leaves(value) if is_loose(leaf)])
    }
    if buffers:
        what = count(len(buffers), "non-persistent buffer")
        yield Flag(
            "unsaved-buffer", buffers, f"state_dict leaves out {what}: {_names(buffers)}. {_IF_REBUILT}"
        )
    if loose:
        what = count(len(loose), "plain attribute")
        message = (
            f"state_dict and .to() leave out the tensors in {what}: {_names(list(loose))}. {_IF_REBUILT}"
        )
        yield Flag("unsaved-tensor", list(loose), message)
    if paths := [path for path in unregistered(modules) if any(map(held_by, modules[path].modules()))]:
        yield Flag(
            "unregistered-module",
            paths,
            f"state_dict, .to() and the totals here leave out {count(len(paths), 'module')} "
            f"in a plain list or dict: {_names(paths)}. Use nn.ModuleList or nn.ModuleDict.",
        )
    # Any device takes a scalar from the CPU.
    left = {p: x for p, found in loose.items() for x in found if isinstance(x, torch.Tensor) and x.ndim}
    usual = Placement.of(modules.values())
    devices = {path: f"on {tensor.device}" for path, tensor in {**held, **left}.items()}
    yield from _mixed("mixed-devices", devices, f"on {usual.device}")
    dtypes = {path: dtype_name(tensor.dtype) for path, tensor in held.items() if tensor.is_floating_point()}
    yield from _mixed("mixed-dtypes", dtypes, dtype_name(usual.dtype) if usual.dtype else None)


def _mixed(kind: str, values: dict[str, str], usual: str | None) -> Iterator[Flag]:
    distinct = list(dict.fromkeys(values.values()))
    if len(distinct) < 2:
        return
    usual = usual if usual in distinct else distinct[0]
    groups = {
        other: [p for p, value in values.items() if value == other] for other in distinct if other != usual
    }
    others = "; ".join(f"{_names(paths)} {_is(paths)} {other}" for other, paths in groups.items())
    where = [path for paths in groups.values() for path in paths]
    yield Flag(kind, where, f"Most of the model is {usual}, but {others}.")


def input_tensors(model: object, inputs: Inputs) -> dict[str, torch.Tensor]:
    return {
        path: leaf
        for name, value in calling.by_name(model, inputs).items()
        for path, leaf in nested.leaves(value, name if isinstance(name, str) else f"[{name}]")
        if isinstance(leaf, torch.Tensor)
    }


def of_inputs(tensors: dict[str, torch.Tensor], modules: dict[str, nn.Module]) -> Iterator[Flag]:
    fit = Fit.of(modules)
    if elsewhere := {path: t for path, t in tensors.items() if fit.other_device(t, list(tensors.values()))}:
        devices = listing(dict.fromkeys(str(tensor.device) for tensor in elsewhere.values()))
        yield _mismatch("input-device", list(elsewhere), f"on {devices}", f"on {fit.usual.device}")
    if fit.usual.dtype and (unlike := {path: t for path, t in tensors.items() if fit.other_dtype(t)}):
        dtypes = listing(dict.fromkeys(dtype_name(tensor.dtype) for tensor in unlike.values()))
        yield _mismatch("input-dtype", list(unlike), dtypes, dtype_name(fit.usual.dtype))


def _mismatch(kind: str, paths: list[str], given: str, usual: str) -> Flag:
    return Flag(
        kind,
        paths,
        f"The input{'s' if len(paths) > 1 else ''} {_names(paths)} {_is(paths)} {given}, but the weights are "
        f"{usual}. The shapes are those for matching inputs; a real call may raise.",
    )


def _names(paths: list[str]) -> str:
    return listing(paths, limit=_MOST_NAMES)


def _is(paths: list[str]) -> str:
    return "are" if len(paths) > 1 else "is"
