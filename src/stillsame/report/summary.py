"""What is in a model: plain data, with no reference to any model or tensor."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from stillsame.report.model import SCHEMA

Shapes = Literal["not-run", "inferred", "real-run"]


@dataclass(frozen=True)
class TensorForm:
    name: str
    """Its place among the arguments or results, as in `logits` or `[0]`. Empty for a lone result."""
    shape: list[int | None]
    """None for a ragged axis."""
    dtype: str


@dataclass(frozen=True, kw_only=True)
class Layer:
    name: str
    parent: str | None
    type: str
    registered: bool
    """False for a module in a plain list or dict, which its holder's totals leave out."""
    mode: Literal["train", "eval"]
    dtype: str | None
    device: str | None
    parameters: int
    """With those of the layers inside it, each once."""
    own_parameters: int
    """Held directly, and by no earlier layer."""
    trainable: int
    frozen: int
    tied_to: list[str]
    lazy: bool
    """Some of its parameters have no size yet."""
    bytes: int
    calls: int | None
    """None if the model did not run, or the layer is hidden inside TorchScript."""
    outputs: list[TensorForm]


@dataclass(frozen=True)
class Memory:
    """In bytes."""

    parameters: int
    buffers: int
    outputs: int | None
    """What the innermost layers returned, added up."""


@dataclass(frozen=True)
class Flag:
    kind: str
    where: list[str]
    message: str


@dataclass(frozen=True, kw_only=True, repr=False)
class Summary:
    """A model's layers in tree order, its totals, and what deserves a look."""

    parameters: int
    trainable: int
    frozen: int
    memory: Memory
    shapes: Shapes
    complete: bool
    """False if the model was to run, but stopped before its end."""
    inputs: list[TensorForm]
    layers: list[Layer]
    flags: list[Flag] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    weights_only: bool = False
    """It is of a checkpoint: a layer's `type` lists its tensors, and modes and `trainable` are not known."""
    depth: int | None = None
    """How many levels the text shows. None shows as many as keep it short."""

    def to_dict(self) -> dict[str, Any]:
        """The summary as strict JSON data, with every layer."""
        return {"schema": SCHEMA, **{key: value for key, value in asdict(self).items() if key != "depth"}}

    def __str__(self) -> str:
        from stillsame.report.summary_text import render

        return render(self).plain

    __repr__ = __str__

    def _repr_html_(self) -> str:
        from stillsame.report import html

        return html.summary_fragment(self)
