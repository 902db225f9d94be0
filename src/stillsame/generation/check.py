"""The whole check of one decoding loop."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from stillsame.comparison.result import Result
from stillsame.core.capabilities.decoding import Decoder, LoopFailed, Tokens, Watch
from stillsame.core.progress import announce
from stillsame.errors import NothingToCheck
from stillsame.generation.diagnosis import diagnose
from stillsame.generation.engine import Engine
from stillsame.generation.reference import ReferenceModel, loop_finding, token_name
from stillsame.generation.sampling import SampleTest, run_sample_test
from stillsame.generation.sequential_test import ALARM_ODDS
from stillsame.generation.settings import FILTERS, effective
from stillsame.generation.stepwise import StepwiseCheck
from stillsame.generation.texts import MalformedText, TextSource, unseen_end
from stillsame.report import Finding
from stillsame.wording import count, listing

# The tokens to draw follow from sizes, not from the clock, so that a call gives one answer everywhere.
_FEWEST_TOKENS, _MOST_TOKENS = 256, 2048
_PARAMETER_PASSES = 2 * 10**10
_SCORED_VALUES = 2**25
_MOST_UNSEEN_ENDS = 3
# Fewer than this share of tokens clear of every near-tie is no basis for a verdict.
_LEAST_JUDGED = 0.25
# A filter that keeps one token too few goes unnoticed unless that token was due about this often.
_EDGE_SHOWS = 12


class GenerationCheck:
    def __init__(
        self,
        decoder: Decoder,
        given: Mapping[str, Any],
        samples: int | None,
        seed: int,
        tolerance: float | None,
        engine: Engine,
    ) -> None:
        self._engine = engine
        self._setup, self._given = decoder.setup, given
        settings, self._not_modelled = effective(self._setup.config, given)
        if not settings.max_new_tokens:
            settings = replace(settings, unseen=settings.forced_eos_token_id)
        self._settings = settings
        self._reference = ReferenceModel(decoder, tolerance)
        must_stop = self._setup.own_loop or "eos_token_id" in given
        self._source = TextSource(self._reference, settings, seed, must_stop=must_stop)
        affordable = min(
            _PARAMETER_PASSES // max(self._setup.parameters, 1), _SCORED_VALUES // self._reference.vocabulary
        )
        self._budget = samples or min(max(affordable, _FEWEST_TOKENS), _MOST_TOKENS)
        self._result = Result("identical")
        self._gaps: dict[str, float] = {}
        """For each way of decoding whose logits agree with a full pass: how nearly."""
        self._logits_are_off = False

    def run(self) -> Result:
        result = self._result
        try:
            announce("decoding step by step")
            texts = [] if self._setup.own_loop else self._watch_users_loop()
            self._watch_own_loop()
            announce("scoring generated text")
            self._judge_texts(texts)
        except MalformedText as malformed:
            result.findings.append(malformed.finding)
        except LoopFailed as failed:
            result.findings.append(self._raised(failed))
        if result.findings and result.status != "inconclusive":
            result.status, result.reason = "differs", None
        notes = [*self._setup.notes, *self._reference.notes, *self._source.notes, *result.notes]
        return replace(result, notes=list(dict.fromkeys(notes)))

    def _watch_users_loop(self) -> list[Tokens]:
        """Twice: a cache may be left over from the first call. Returns texts that can be judged too."""
        stepwise = StepwiseCheck(self._reference, self._source.admitted)
        for call in range(2):
            how = Watch(self._source.seed())
            if (comparison := stepwise.comparison(how)) is None:
                break
            if comparison.step is not None:
                texts, self._logits_are_off = list(stepwise.texts), True
                self._gaps.clear()
                self._result.findings.append(stepwise.cause(comparison, how, first_call=not call))
                return texts
            self._gaps["the loop's"] = max(comparison.gap, self._gaps.get("the loop's", 0))
        if not self._gaps:
            self._result.notes.append(
                "The loop's calls of the model could not be watched, so only its text was checked."
            )
        return stepwise.texts

    def _watch_own_loop(self) -> None:
        if self._logits_are_off:
            return
        stepwise = StepwiseCheck(self._reference, self._source.known_tokens)
        for name, padded in (("cached", False), ("padded", True)):
            how = Watch(self._source.seed(), own_loop=True, padded=padded)
            if (comparison := stepwise.comparison(how)) is None:
                continue
            fed, prompt = comparison.watched.passes[0].ids, self._reference.prompt
            if not self._reference.causal and not padded and fed != [prompt]:
                if self._setup.own_loop:
                    raise NothingToCheck("the model is not causal, and decodes by filling in a blank")
                return
            if comparison.step is not None:
                self._result.findings.append(stepwise.cause(comparison, how, first_call=True))
                self._logits_are_off = self._setup.own_loop and not padded
                return
            self._gaps[name] = comparison.gap

    def _judge_texts(self, texts: list[Tokens]) -> None:
        if self._not_modelled:
            shown = listing(f"{name}={value!r}" for name, value in self._not_modelled.items())
            self._undecided(f"{shown} cannot be modelled, so the choice of tokens was not checked")
            return
        reference, engine = self._reference, self._engine
        if engine.precision is not None:
            texts = texts or next(self._source.rounds(1, 1, []))
            engine.allow_for(reference, self._settings, texts)
        test = self._tested(texts)
        if self._logits_are_off and test.rejected:  # which would be the cause
            return
        if reference.noise and (finding := engine.beyond_its_noise(test)):
            self._result.findings.append(finding)
        elif test.rejected:
            self._rejected(test)
        else:
            self._passed(test)

    def _rejected(self, test: SampleTest) -> None:
        announce("looking for settings that fit")
        finding = diagnose(test, self._source, self._budget)
        unseen = not self._setup.own_loop and "the loop's" not in self._gaps
        if unseen and test.impossible and not finding.confirmed and not self._reference.noise:
            explanation = self._engine.explanation(test, self._source)
            if isinstance(explanation, str):
                self._undecided(explanation)
                return
            finding = explanation or finding
        self._result.findings.append(finding)
        self._note_inherited_settings()

    def _tested(self, texts: list[Tokens]) -> SampleTest:
        """A loop that keeps its end token to itself looks as if it never drew that token."""
        reference, settings = self._reference, self._settings
        tests = [run_sample_test(reference, self._source, settings, self._budget, texts)]
        while (last := tests[-1]).rejected and not last.impossible and len(tests) <= _MOST_UNSEEN_ENDS:
            if (end := unseen_end(reference, last.settings, last.texts)) is None:
                break
            wider = replace(last.settings, unseen=(*last.settings.unseen, end))
            tests.append(run_sample_test(reference, self._source, wider, self._budget, last.texts))
        # If no more end tokens help, the first is still needed to account for the short texts.
        test = tests[:2][-1] if last.rejected and not last.impossible else last
        self._result.notes += [
            f"Texts seem to end at {token_name(reference, end)}, which the loop does not return."
            for end in test.settings.unseen[len(settings.unseen) :]
        ]
        return test

    def _undecided(self, reason: str) -> None:
        self._result.status, self._result.reason = "inconclusive", reason

    def _passed(self, test: SampleTest) -> None:
        result, settings, sequential = self._result, self._settings, test.sequential
        rounding = self._reference.rounding
        if not test.tokens:
            self._undecided("generate returned no new token")
            return
        if not settings.greedy and sequential.judged < _LEAST_JUDGED * test.tokens:
            self._undecided(
                f"only {sequential.judged:,} of {count(test.tokens, 'token')} are clear of near-ties at a "
                f"filter's boundary; {rounding.dtype} rounding moves logits by {rounding.most:.2g}"
            )
            return
        parts = [f"{count(test.tokens, 'token')} of {count(len(test.texts), 'text')} fit {settings}"]
        if self._gaps:
            parts.append(f"{listing(self._gaps)} logits match a full pass")
        exact = settings.greedy and not test.near_ties and not any(self._gaps.values())
        result.status, result.reason = "identical" if exact else "rounding", "; ".join(parts)
        if test.near_ties and self._reference.noise:
            result.notes.append(
                f"{count(test.near_ties, 'token')} lie outside the settings, no more often and no further "
                f"than an error of {self._reference.noise:.2g} in each logit explains."
            )
        elif test.near_ties:
            result.notes.append(
                f"{count(test.near_ties, 'token')} won a near-tie, within the {rounding.most:.2g} "
                f"by which {rounding.dtype} rounding can move two logits apart."
            )
        if not settings.greedy:
            result.notes.append(_power(test))

    def _note_inherited_settings(self) -> None:
        """A user who wrote the loop may not know that these count as promised."""
        settings, config = self._settings, self._setup.config
        names = [name for name in settings.active() if name not in self._given and name in config]
        shown = [f"{name}={config[name]}" if name in FILTERS else name for name in names]
        if settings.greedy and "do_sample" not in self._given:
            shown.insert(0, "greedy decoding")
        if shown and not self._setup.own_loop:
            self._result.notes.append(
                f"The model's generation config supplied {listing(shown)}. If the loop is not meant to "
                "follow it, give each setting yourself; top_k=0, for one, is off."
            )

    def _raised(self, failed: LoopFailed) -> Finding:
        failure = failed.failure
        evidence = {"traceback": failure.frames, "layer_type": failure.layer_type}
        fix = "Fix the error above, or pass a prompt and settings that the loop accepts."
        found = loop_finding(self._reference, "raises", f"generate raises {failure.error}", fix, evidence)
        return replace(found, where=failure.where, source=failure.source or found.source)


def _power(test: SampleTest) -> str:
    sequential = test.sequential
    shows = []
    if sequential.resolution < 1:
        shows.append(f"a temperature that is off by {math.ceil(sequential.resolution * 100)}%")
    if test.filtered and sequential.edge_due >= _EDGE_SHOWS:
        shows.append("a filter that keeps one token too few")
    note = (
        f"The samples are enough to show {listing(shows)}" if shows else "The samples can show gross faults"
    )
    if test.filtered and sequential.edge_due < _EDGE_SHOWS:
        note += ", but not a filter's boundary that is off by one"
    more = "" if test.settled else " check_generation(samples=...) draws more."
    return f"{note}. A correct sampler fails this test at most once in {ALARM_ODDS:,} calls.{more}"
