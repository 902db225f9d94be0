"""A loop that runs a copy of the model in another engine, whose logits have a noise of their own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from stillsame.core.capabilities.decoding import Tokens
from stillsame.errors import NotApplicable, StepFailed
from stillsame.generation.choices import USUAL_QUANTISERS, Choices
from stillsame.generation.reference import DecodingSteps, ReferenceModel, loop_finding
from stillsame.generation.sampling import SampleTest, run_sample_test
from stillsame.generation.scoring import Scored, Scorer
from stillsame.generation.settings import DecodingSettings
from stillsame.generation.texts import TextSource
from stillsame.report import Finding

_NAMES = {"ours": "the model", "theirs": "the loop's engine"}
# Each experiment runs them all once.
_MOST_TOKENS = 512


@dataclass(frozen=True)
class Engine:
    scorer: Callable[[], Scorer]
    precision: str | None

    def _choices(
        self, reference: ReferenceModel, settings: DecodingSettings, texts: Sequence[Tokens]
    ) -> Choices:
        start = len(reference.prompt)
        own = [text for text in dict.fromkeys(texts) if len(text) > start]
        if not own:
            raise StepFailed("generate returned no new token")
        own = own[: max(1, int(np.searchsorted(np.cumsum(list(map(len, own))), _MOST_TOKENS)))]
        scored = Scored(self.scorer(), [(text, start) for text in own])
        return Choices(DecodingSteps.joined(reference.steps(own)), settings, scored)

    def allow_for(
        self, reference: ReferenceModel, settings: DecodingSettings, texts: Sequence[Tokens]
    ) -> None:
        try:
            reference.allow(self._choices(reference, settings, texts).noise(str(self.precision)))
        except (StepFailed, NotApplicable) as failure:
            raise StepFailed(f"the noise of {self.precision} could not be measured ({failure})") from None

    def beyond_its_noise(self, test: SampleTest) -> Finding | None:
        """Each token may be within reach of the noise, while all of them together are not."""
        reference = test.reference
        if not test.tokens:
            return None
        choices, noise = self._choices(reference, test.settings, test.texts), reference.rounding.typical
        if slip := _slip(choices, noise):
            return slip
        if test.rejected or choices.fit(noise):
            return None
        kind, limit = (
            ("unexplained", self.precision) if self.precision else ("over-tolerance", "the tolerance")
        )
        fix = "Check that the engine has this model's weights and settings, and the loop's filters."
        return loop_finding(reference, kind, f"{choices.in_words()}: more than {limit} explains", fix, {})

    def explanation(self, test: SampleTest, source: TextSource) -> Finding | str | None:
        """For tokens that the model rules out: a known slip, or why a quantised copy may be all there is."""
        reference = test.reference
        if any(token.banned for token in test.impossible):
            return None
        try:
            choices = self._choices(reference, test.settings, test.texts)
            for precision in USUAL_QUANTISERS:
                if fits := choices.fit(noise := choices.noise(precision)):
                    break
        except (StepFailed, NotApplicable):
            return None
        if (slip := _slip(choices, noise)) or not fits:
            return slip
        reference.allow(noise)
        if run_sample_test(reference, source, test.settings, 0, test.texts).rejected:
            return None
        return (
            f"{choices.in_words()}, as from a copy in {precision} or a wider type. If the loop runs one, "
            "give that as precision=; if it runs the model itself, this is a fault in the loop"
        )


def _slip(choices: Choices, noise: float) -> Finding | None:
    found = choices.slip(noise, "generation", _NAMES)
    more = {"when": "in decoding", "effect": choices.in_words()}
    return found and replace(found, evidence={**more, **found.evidence})
