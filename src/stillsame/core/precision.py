"""The precisions that a side may work in, and how each rounds weights and activations."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from stillsame.core.values import unit_roundoff
from stillsame.errors import UsageError


@dataclass(frozen=True)
class Grid:
    """Values are stored as integers, with one scale for a block, a row or the whole tensor."""

    bits: int
    block: int | Literal["row", "tensor"]
    form: Literal["symmetric", "half-step", "signed", "offset"] = "symmetric"
    """For 8 bits: the largest value becomes 127, 127.5 or -128, or else the range becomes 0 to 255."""
    narrow: Grid | None = None
    """In its place where rows are no multiple of 256 long, as llama.cpp's K-quants need."""
    head: Grid | None = None
    """In its place for the matrix that gives the logits."""


Format = str | Grid
"""A text is the name of a float type."""


@dataclass(frozen=True)
class Precision:
    """Where runtimes differ under one name, each way is listed, and the coarsest comes last."""

    name: str
    weights: tuple[Format, ...] = ()
    operands: tuple[Format, ...] = ()
    """Of the activations that go into a matrix product or a convolution."""
    results: str | None = None
    """Of every operator."""

    @property
    def quantised(self) -> bool:
        return any(isinstance(held, Grid) for held in self.weights)

    @property
    def unit(self) -> float:
        """About one rounding."""
        held = self.weights[-1] if self.weights else "float32"
        return 2.0 ** (2 - held.bits) if isinstance(held, Grid) else unit_roundoff(held)


def _llama_cpp(name: str) -> Precision:
    """Its kernels round activations to 8-bit blocks, and its attention works in float16."""
    bits, variant = int(name.lstrip("iq")[0]), name.partition("_")[2]
    q8_0, weights = Grid(8, 32), Grid(bits, 32, "signed" if variant == "0" else "offset")
    narrow = {4: Grid(5, 32, "signed"), 6: q8_0}.get(bits) if variant.startswith("k") else None
    head = Grid(6 if name[0] == "q" or bits > 3 else 5, 32, "signed", narrow=q8_0)
    weights = q8_0 if bits == 8 else replace(weights, narrow=narrow, head=head)
    return Precision(name, (weights,), (Grid(8, 32 if variant in ("0", "1") else 256),), "float16")


_GGUF_TYPES = (
    "q8_0 q6_k q5_k_m q5_k_s q5_k q5_1 q5_0 q4_k_m q4_k_s q4_k q4_1 q4_0 q3_k_l q3_k_m q3_k_s q3_k q2_k_s "
    "q2_k iq4_nl iq4_xs iq3_m iq3_s iq3_xs iq3_xxs iq2_m iq2_s iq2_xs iq2_xxs"
)
_INT8_WEIGHTS = (
    Grid(8, "row"),
    Grid(8, "row", "half-step"),
    Grid(8, "tensor", "half-step"),
    Grid(8, "tensor"),
)

PRECISIONS = {
    precision.name: precision
    for precision in (
        Precision("float32", results="float32"),
        Precision("tf32", ("tf32",), ("tf32",)),
        Precision("float16", ("float16",), results="float16"),
        Precision("bfloat16", ("bfloat16",), results="bfloat16"),
        # Kernels for processors with no VNNI give up one bit of each activation.
        Precision(
            "int8", _INT8_WEIGHTS, (Grid(8, "row"), Grid(8, "tensor", "offset"), Grid(7, "tensor", "offset"))
        ),
        Precision("f32", results="float16"),
        Precision("f16", ("float16",), results="float16"),
        Precision("bf16", ("bfloat16",), results="bfloat16"),
        *map(_llama_cpp, _GGUF_TYPES.split()),
    )
}


def precision_named(name: object) -> Precision:
    """GGUF types are written in either case."""
    if not isinstance(name, str) or name.lower() not in PRECISIONS:
        raise UsageError(f"{name!r} is not a known precision. Give one of {', '.join(PRECISIONS)}.")
    return PRECISIONS[name.lower()]
