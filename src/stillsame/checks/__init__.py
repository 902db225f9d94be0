"""The checks of `check`. Each is a function from a `CheckContext` to a `Result`, named in `BATTERY`."""

from __future__ import annotations

from collections.abc import Callable

from stillsame.checks import (
    batch,
    cost,
    deepcopy,
    device,
    dtype,
    exports,
    files,
    generation,
    inputs,
    padding,
    repeat,
    replicas,
    seeding,
    state,
    training,
)
from stillsame.checks.context import CheckContext
from stillsame.comparison.result import Result

# Where one cause trips several checks, the earliest here words the finding.
BATTERY: dict[str, Callable[[CheckContext], Result]] = {
    "inputs": inputs.run,
    "repeat": repeat.run,
    "replicas": replicas.run,
    "state-dict": files.state_dict,
    "safetensors": files.safetensors,
    "hdf5": files.hdf5,
    "pretrained": files.pretrained,
    "checkpoint": files.checkpoint,
    "state": state.run,
    "pickle": files.pickle,
    "deepcopy": deepcopy.run,
    "device": device.run,
    "dtype": dtype.run,
    "training": training.run,
    "batch": batch.run,
    "padding": padding.run,
    "seeding": seeding.run,
    "cost": cost.run,
    "generation": generation.run,
    "compile": exports.compile_,
    "export": exports.export,
    "torchscript": exports.torchscript,
    "onnx": exports.onnx,
}
# These are slow, so they run only when asked for by name.
OPT_IN = ("compile", "export", "torchscript", "onnx")
