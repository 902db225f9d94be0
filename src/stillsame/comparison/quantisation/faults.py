"""Faults in the quantised parts themselves: other weights, kernels that are off, and unfit ranges."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

from stillsame.comparison.causes.labels import SideLabels
from stillsame.comparison.noise import FEW_VALUES
from stillsame.comparison.quantisation.sources import Source
from stillsame.comparison.quantisation.tensors import fit, misfit_in_words
from stillsame.core.capabilities.quantisation import KernelError, Quantisers, RangeUse
from stillsame.report import Finding
from stillsame.wording import scientific

# Rounding is chaotic: a simulation gives the size of its error, never the values.
SIMULATION_SLACK = 3
# The calibration data is not known, and other inputs always pass its range a little.
_MOST_CLIPPED = 0.05
_CLIPPED_BY_CHANCE = 3
_HARMFUL = 0.1
_LEAST_USED = 1 / 8


def other_weights(
    misfits: Mapping[str, Source], quantisers: Quantisers, labels: SideLabels, *, confirmed: bool
) -> list[Finding]:
    """Here and below, `labels.b` is the quantised side."""
    findings = []
    for name, source in misfits.items():
        tensor = quantisers.tensors[name]()
        folded = f" with {source.folded} folded in" if source.folded else ""
        words = misfit_in_words(source.values, tensor)
        left = "nothing else unexplained is left" if confirmed else "the outputs still differ"
        findings.append(
            Finding(
                check=labels.check,
                kind="parameter",
                where=source.name,
                message=f"{labels.b} does not hold {source.name} of {labels.a}{folded}, quantised: {words}",
                confirmed=confirmed,
                evidence={
                    "layer_gap": fit(source.values, tensor).error,
                    "proof": f"with the value from {labels.a} put in here, {left}",
                },
                fix="Quantise from the same weights, and keep each tensor with its own scale and zero point.",
            )
        )
    return _as_one(findings)


def wrong_kernels(kernels: Iterable[KernelError], labels: SideLabels) -> list[Finding]:
    return _as_one(
        Finding(
            check=labels.check,
            kind="computation",
            where=kernel.where,
            message=f"the quantised kernel of {labels.b} is {scientific(kernel.found)} from float arithmetic "
            f"on its own weights and input, where rounding explains {scientific(kernel.due)}",
            evidence={"layer_gap": kernel.found, "due": kernel.due},
            fix="Look at the kernel, and at the scales that it is given. On x86 without VNNI, 8-bit products "
            "can overflow: quantise with reduce_range=True.",
        )
        for kernel in kernels
        if not kernel.found <= SIMULATION_SLACK * kernel.due * (1 if kernel.size >= FEW_VALUES else 4)
    )


def unfit_ranges(ranges: Iterable[RangeUse], labels: SideLabels) -> list[Finding]:
    return _as_one(
        Finding(
            check=labels.check,
            kind="activation-range",
            where=use.where,
            message=f"{labels.b} quantises activations here to the range {use.limits[0]:.3g} to "
            f"{use.limits[1]:.3g}, but they run from {use.seen[0]:.3g} to {use.seen[1]:.3g}, so {harm}",
            evidence={"layer_gap": use.error, "clipped": use.clipped / use.size},
            fix="Calibrate on inputs like these, and check this activation's scale and zero point.",
        )
        for use in ranges
        if (harm := _harm(use))
    )


def _harm(use: RangeUse) -> str | None:
    if use.error <= _HARMFUL:
        return None
    if use.clipped > _MOST_CLIPPED * use.size + _CLIPPED_BY_CHANCE:
        return f"{use.clipped / use.size:.0%} of them are clipped"
    used = max(map(abs, use.seen)) / max(map(abs, use.limits))
    return "they use very few of its levels" if used < _LEAST_USED and use.size >= FEW_VALUES else None


def _as_one(findings: Iterable[Finding]) -> list[Finding]:
    found = list(findings)
    places = list(dict.fromkeys(finding.where for finding in found))
    also = {"also_at": places[1:]} if places[1:] else {}
    return [replace(first, evidence={**first.evidence, **also}) for first in found[:1]]
