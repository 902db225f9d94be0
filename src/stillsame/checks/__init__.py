"""The checks of `check`. Each is a function from a `CheckContext` to a `Result`, named in `BATTERY`."""

from __future__ import annotations

from collections.abc import Callable

from stillsame.checks import (
    batch,
    device,
    exports,
    generation,
    in_memory,
    inputs,
    padding,
    repeat,
    replicas,
    saving,
    seeding,
    training,
)
from stillsame.checks.context import CheckContext
from stillsame.checks.quantised import apart_from_quantisation
from stillsame.comparison.result import Result

# Where one cause trips several checks, the earliest here words the finding.
BATTERY: dict[str, Callable[[CheckContext], Result]] = {
    "inputs": inputs.run,
    "repeat": repeat.run,
    "replicas": replicas.run,
    "state-dict": saving.state_dict,
    "safetensors": saving.safetensors,
    "hdf5": saving.hdf5,
    "pretrained": saving.pretrained,
    "checkpoint": saving.checkpoint,
    "state": in_memory.state,
    "pickle": saving.pickle,
    "deepcopy": in_memory.deepcopy,
    "device": device.run,
    "dtype": in_memory.dtype,
    "training": training.run,
    "batch": apart_from_quantisation(batch.run),
    "padding": apart_from_quantisation(padding.run),
    "seeding": seeding.seeding,
    "cost": seeding.cost,
    "generation": generation.run,
    "compile": exports.compile_,
    "export": exports.export,
    "torchscript": exports.torchscript,
    "onnx": exports.onnx,
}
# These are slow, so they run only when asked for by name.
OPT_IN = ("compile", "export", "torchscript", "onnx")
