"""Writes a flat model to a file with each of torch's exporters, and finds the fake tensors they leave."""

from __future__ import annotations

import importlib.util
import io
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from stillsame.backends.torch import nested
from stillsame.backends.torch.private import is_fake
from stillsame.backends.torch.quiet import quiet
from stillsame.backends.torch.state.reachable import attributes, everything, named_modules
from stillsame.core.capabilities.conversion import Format
from stillsame.core.values import join
from stillsame.errors import StepFailed, raise_if_out_of_resources
from stillsame.wording import listing

Example = tuple[torch.Tensor, ...]
AxesByInput = list[tuple[int, ...]]


@dataclass(frozen=True)
class Exporter:
    name: str
    file_name: str
    write: Callable[[nn.Module, Example, AxesByInput, Path], None]
    packages: tuple[str, ...] = ()

    def require_packages(self) -> None:
        if missing := [name for name in self.packages if importlib.util.find_spec(name) is None]:
            raise StepFailed(f"{self.name} needs {listing(missing)}. Run: pip install 'stillsame[onnx]'")


def _shapes(axes: AxesByInput) -> Any:
    # DYNAMIC, unlike AUTO, refuses a model that fixes the size; unlike a named Dim, it needs no range.
    return (tuple(dict.fromkeys(own, torch.export.Dim.DYNAMIC) for own in axes),) if any(axes) else None


def _save(save: Callable[[Any, io.BytesIO], object], program: object, path: Path) -> None:
    """Through memory: on a full disk, torch's archive writer aborts the process."""
    save(program, content := io.BytesIO())
    path.write_bytes(content.getbuffer())


def _write_program(model: nn.Module, example: Example, axes: AxesByInput, path: Path) -> None:
    # It takes a size of 1 for a constant.
    example = tuple(
        tensor.repeat([2 if axis in own and size == 1 else 1 for axis, size in enumerate(tensor.shape)])
        if any(tensor.shape[axis] == 1 for axis in own)
        else tensor
        for tensor, own in zip(example, axes, strict=True)
    )
    _save(
        torch.export.save,
        torch.export.export(model, example, dynamic_shapes=_shapes(axes), strict=False),
        path,
    )


def _write_trace(model: nn.Module, example: Example, axes: AxesByInput, path: Path) -> None:
    # A trace takes any size. Its own check would only run the same inputs again.
    _save(torch.jit.save, torch.jit.trace(model, example, check_trace=False), path)


def _write_onnx(model: nn.Module, example: Example, axes: AxesByInput, path: Path) -> None:
    program = torch.onnx.export(model, example, dynamic_shapes=_shapes(axes), dynamo=True, verbose=False)
    assert program is not None
    # Numbered, so that their order survives any runtime.
    for number, output in enumerate(program.model.graph.outputs):
        output.name = f"flat_output_{number}"
    program.save(path)


EXPORTERS: dict[Format, Exporter] = {
    "export": Exporter("torch.export", "model.pt2", _write_program),
    "torchscript": Exporter("torch.jit.trace", "model.pt", _write_trace),
    "onnx": Exporter("torch.onnx.export", "model.onnx", _write_onnx, ("onnx", "onnxscript", "onnxruntime")),
}


def lasting_fakes(model: Any, call: Callable[[], object]) -> list[str]:
    """Their paths. Those that the next call overwrites unread do no harm, and do not count."""
    found = _fakes(model)
    if not found:
        return []
    try:
        with quiet(), torch.no_grad():
            outputs = nested.tensors(call())
    except Exception as error:  # it tripped over them
        raise_if_out_of_resources(error)
        return found
    return found if any(map(is_fake, outputs.values())) else _fakes(model)


def _fakes(model: Any) -> list[str]:
    modules = named_modules(model)
    if not any(map(is_fake, everything([model, *modules.values()]))):
        return []
    return [
        join(path, name)
        for path, module in modules.items()
        for name, leaf in nested.leaves({**attributes(module), **dict(module.named_buffers(recurse=False))})
        if is_fake(leaf)
    ] or [""]
