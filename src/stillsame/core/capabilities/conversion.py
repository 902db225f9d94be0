"""Compiling and exporting: steps that only some back ends have."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol, runtime_checkable

from stillsame.core.capabilities import Capability
from stillsame.core.runner import Inputs, Runner
from stillsame.errors import StepFailed

Format = Literal["export", "torchscript", "onnx"]
Stage = Literal["eager", "aot_eager", "inductor"]
Axes = Mapping[str, tuple[int, ...]]
"""By the path of an array in a run's recorded inputs: the axes whose size may change."""


@dataclass(frozen=True)
class Compilation:
    last_stage: Stage | None = None
    """None is the compiler that the model came with, or else the default one."""
    only: str | None = None
    """The one module to compile. None is whatever came compiled, or else all of the model."""
    without: tuple[str, ...] = ()
    """Modules to leave uncompiled."""


@dataclass(frozen=True)
class Export:
    afterwards: Runner
    """The original as the exporter left it, which even a refusal may have harmed."""
    fakes: list[str]
    """Where it was left holding the tracer's tensors, which have no values. Then it cannot be run."""
    artefact: Runner | None
    """Loaded from its file. It takes the original's inputs and names its outputs alike."""
    refusal: str | None = None


class NothingCompiled(StepFailed):
    """The run was eager from end to end, so it says nothing of the compiler."""


class Converter(Protocol):
    @property
    def is_compiled(self) -> bool:
        """The model came compiled, as a whole or in part."""

    def uncompiled(self) -> Runner: ...

    def compiled(self, how: Compilation) -> AbstractContextManager[Runner]:
        """A run of it raises `StepFailed` if the compiler fails, or compiles nothing."""

    def after_compiled_call(self, compiled: Runner, inputs: Inputs) -> Runner:
        """The original, as one call of its compiled form leaves it."""

    def exported(self, file_format: Format, inputs: Inputs, axes: Axes, folder: Path) -> Export: ...

    def input_names(self, inputs: Inputs) -> Sequence[str]:
        """The path of each argument in a run's recorded inputs, in the order given."""


@runtime_checkable
class OneStepCompiler(Protocol):
    """A converter whose compiler has no stages to stop at, and cannot leave a module out."""

    @property
    def compiler(self) -> str:
        """Its name, as users write it."""


class Convertible(Capability):
    missing = "cannot be compiled or exported"

    @abstractmethod
    def converter(self) -> Converter: ...
