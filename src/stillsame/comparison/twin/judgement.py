"""What the twin and the search for slips found, as a result."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from stillsame.comparison.causes.labels import A_AND_B, SideLabels
from stillsame.comparison.evidence import SideName
from stillsame.comparison.noise import MEANINGLESS
from stillsame.comparison.result import Result
from stillsame.comparison.twin.observation import Observation
from stillsame.comparison.twin.reference import Reference
from stillsame.comparison.twin.search import Named, Search, search
from stillsame.comparison.twin.twin import Sizes, Twin
from stillsame.core.runner import Runner
from stillsame.report import Finding
from stillsame.report.prose import sizes
from stillsame.wording import count, listing, scientific


def judge_by_twin(
    reference: Runner,
    observations: Sequence[Observation],
    precision: str,
    weights: Mapping[str, NDArray[Any]] | None = None,
) -> Judgement:
    """Raises `NotApplicable` for a reference that cannot be a twin, and `StepFailed` if that does not run."""
    return Judgement.of(Twin(Reference(reference, observations, weights), precision))


@dataclass(frozen=True)
class Judgement:
    precision: str
    sizes: Sizes
    resolution: float
    search: Search

    @classmethod
    def of(cls, twin: Twin) -> Judgement:
        return cls(twin.precision.name, twin.sizes, twin.resolution, search(twin))

    @property
    def gap(self) -> float:
        return self.sizes.gap

    @property
    def residual(self) -> float:
        return self.sizes.residual

    @property
    def noise(self) -> float:
        return self.sizes.noise

    @property
    def allowed(self) -> float:
        return self.sizes.allowed

    @property
    def slip(self) -> Named | None:
        return self.search.named

    @property
    def healthy(self) -> bool:
        return self.sizes.healthy and self.slip is None

    @property
    def explains_all(self) -> bool:
        """Rounding does, with the slip if one was named."""
        return (self.slip.left if self.slip else self.sizes).healthy

    @property
    def figures(self) -> dict[str, Any]:
        own = self.sizes
        figures = {"output": own.output, "gap": own.gap, "noise": own.noise, "precision": self.precision}
        return figures if own.residual == own.gap else {**figures, "residual": own.residual}

    def result(self, labels: SideLabels = A_AND_B, side: SideName = "b") -> Result:
        """`side` is the one that was observed."""
        names = {"ours": labels.name("a" if side == "b" else "b"), "theirs": labels.name(side)}
        if self.slip is not None:
            findings = [self._slip_finding(self.slip, labels.check, names)]
            if not self.slip.left.healthy:  # so that accepting the slip does not accept the rest
                findings.append(
                    self._excess(self.slip.left, labels.check, names, "apart from that mistake, ")
                )
            return Result("differs", findings=findings, resolution=self.resolution)
        if not self.sizes.healthy:
            findings = [self._excess(self.sizes, labels.check, names, "")]
            return Result("differs", findings=findings, resolution=self.resolution)
        size = "; ".join(sizes(self.figures))
        if self.allowed > MEANINGLESS:
            why = f"{size}; that much noise would hide any change"
            return Result("inconclusive", f"{why}. Compare a build in a wider type, or one that shows layers")
        return Result("rounding", size, notes=self._notes(names["theirs"]), resolution=self.resolution)

    def _slip_finding(self, named: Named, check: str, names: dict[str, str]) -> Finding:
        kind, message, fix = named.slip.in_words()
        if named.rivals:
            message += f" ({listing(slip.title for slip in named.rivals)} would fit nearly as well)"
        share, error = named.estimate.share, named.estimate.error
        outcome = "what is left is rounding" if named.left.healthy else "more than rounding is left"
        proof = (
            f"making this mistake in {{ours}} moves the outputs by {scientific(named.size)}; {{theirs}} "
            f"matches it with a score of {share:.2f} ± {max(error, 0.01):.2f} (1 has the mistake, 0 does "
            f"not); {outcome}"
        )
        where, *also_at = named.slip.paths
        evidence = {**self.figures, "estimate": share, "estimate_error": error, "slip_gap": named.size}
        return Finding(
            check=check,
            kind=kind,
            where=where,
            message=message.format(**names),
            confirmed=named.left.healthy,
            evidence=evidence | ({"also_at": also_at} if also_at else {}) | {"proof": proof.format(**names)},
            fix=fix.format(**names),
        )

    def _excess(self, left: Sizes, check: str, names: dict[str, str], when: str) -> Finding:
        far = f"{left.residual / left.noise:,.1f} times as far off as" if left.noise else "further off than"
        if left.residual <= left.allowed:
            far = "further off in parts of its outputs than"
        return Finding(
            check=check,
            kind="unexplained",
            where=None,
            message=f"{when}{names['theirs']} is {far} {self.precision} explains, and no "
            f"{'other ' * bool(when)}common mistake explains it",
            evidence=self.figures,
            fix=f"See that {names['theirs']} holds the same weights. If it works in a narrower type than "
            f"{self.precision}, give that as its precision. To find the layer, compare a form of it that "
            "shows its layers, such as an ONNX file.",
        )

    def _notes(self, name: str) -> list[str]:
        ruled_out, untested = self.search.ruled_out, self.search.untested
        note = (
            f"{name} shows only its outputs, "
            f"so their gap was compared with the noise expected from {self.precision}."
        )
        if ruled_out:
            note += f" They show none of {count(len(ruled_out), 'common mistake')}."
        if untested:
            titles = listing(dict.fromkeys(slip.title for slip in untested), limit=4)
            note += f" Not tested, as it would take more inputs or runs: {titles}."
        return [note]
