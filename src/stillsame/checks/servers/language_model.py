"""Judges what a server generates against its source model: the server writes, and the model scores."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import starmap

import numpy as np

from stillsame.backends.servers.server import Completion, Prompt, Server, Step
from stillsame.checks.servers.agreement import (
    NOISE_SLACK,
    Agreement,
    arithmetic_unit,
    of_steps,
    shared_tokens,
)
from stillsame.checks.servers.by_twin import Served, judge_observation
from stillsame.checks.servers.own_checks import judge_batch, judge_repeat
from stillsame.checks.servers.prompts import Translator, Written
from stillsame.checks.servers.session import at_once, one_by_one, own_noise, reread
from stillsame.checks.servers.stages import by_counts
from stillsame.checks.servers.text_alone import judge_choices, judge_draws
from stillsame.comparison.result import Result
from stillsame.comparison.twin import Observation
from stillsame.core.progress import announce
from stillsame.generation.scoring import Scored, Scorer
from stillsame.report import Finding
from stillsame.wording import count

NEW_TOKENS = 40
AFTER_A_LONG_PROMPT = 16
# A text that was written in unusual tokens is lost whole, so text alone comes in more and shorter pieces.
_PIECES, _NEW_IN_A_PIECE = 4, 10
_FEWEST_STEPS = 16
_AS_FAR_OFF, _LONG_GROWTH = 2, 8


@dataclass
class LanguageModelCheck:
    server: Server
    translator: Translator
    scorer: Scorer
    served: Served
    wants: Callable[[str], bool]
    samples: bool
    """The model's generation config has `do_sample`."""
    _shows_scores: bool = False
    _gap: float = 0.0
    """On short prompts, as is the noise that is due there."""
    _due: float = 0.0
    _unit: float | None = None

    def run(self, rows: Sequence[Sequence[int]], long_row: Sequence[int] | None) -> dict[str, Result]:
        """`tokenizer` is among them for a server that takes text, and goes by its counts of tokens."""
        prompts = [self.translator.prompt(row) for row in rows]
        self._shows_scores, new = any(self.server.complete(p, 2).steps for p in prompts), NEW_TOKENS
        if not self._shows_scores:
            cuts = (row[: -(-len(row) * n // _PIECES)] for row in rows for n in range(1, _PIECES + 1))
            prompts, new = list(filter(None, map(self.translator.prompt, cuts))), _NEW_IN_A_PIECE
        answers = one_by_one(self.server, prompts, new, "asking the server")
        name = self.served.name
        results = {"outputs": (outputs := self._outputs(prompts, answers, _FEWEST_STEPS))}
        if self.wants("repeat"):
            results |= self._with_itself(prompts, answers, new)
        kinds = [finding.kind for finding in outputs.findings]
        healthy = outputs.agrees or (outputs.status == "differs" and kinds == ["quantisation"])
        after = Result("skipped", "short prompts, sent singly, have to agree first")
        if not self._shows_scores:
            outputs.notes.append(
                f"{name} gives no log-probabilities, so only a change that alters its tokens can be seen."
            )
            results["generation"] = self._draws(prompts, answers, new) if healthy else after
            if self.wants("batch"):
                results["batch"] = self._texts_at_once(prompts, answers, new) if healthy else after
        if long_row is not None:
            results["length"] = self._length(self.translator.prompt(long_row)) if healthy else after
        if not self.server.takes_ids:
            counts = [
                (len(self.translator.ids(p)), answer.read) for p, answer in zip(prompts, answers, strict=True)
            ]
            results["tokenizer"] = by_counts(
                counts, list(map(str, prompts)), list(self.served.names.values())
            )
        return results

    def _with_itself(
        self, prompts: Sequence[Prompt], answers: Sequence[Completion], new: int
    ) -> dict[str, Result]:
        # The twin has given the size of the noise, so one text read again is enough.
        noise = own_noise(self.server, prompts, answers, new, concurrent=self._shows_scores, rereads=1)
        unit, name = arithmetic_unit(self.served.precisions) or self._unit, self.served.name
        batch = {"batch": judge_batch(noise, unit, name, self._due)} if self._shows_scores else {}
        return {"repeat": judge_repeat(noise, unit, name), **batch}

    def _written(self, prompts: Sequence[Prompt], answers: Sequence[Completion]) -> list[Written]:
        pairs = (
            pair for pair in zip(prompts, answers, strict=True) if pair[1].steps or not self._shows_scores
        )
        return list(filter(None, starmap(self.translator.written, pairs)))

    def _outputs(
        self, prompts: Sequence[Prompt], answers: Sequence[Completion], fewest: int, *, long: bool = False
    ) -> Result:
        written = self._written(prompts, answers)
        if (steps := sum(len(one.steps) for one in written)) < fewest:
            why = f"too little of what {self.served.name} wrote could be read as the model's tokens ({steps})"
            return Result("inconclusive", f"{why}. Check the tokenizer, or give other inputs")
        announce("scoring the server's texts")
        if not self._shows_scores:
            result, self._due = judge_choices(self.scorer, written, self.served)
            return result
        observation, found = self._observed(written)
        if long and self._as_near_as_ever(found.gap or 0, prompts, answers):
            return Result("rounding", str(found))
        result, judgement = judge_observation(self.scorer.runner, observation, self.served, found.evidence)
        self._gap, self._due = found.gap or 0, judgement.noise
        self._unit = arithmetic_unit([judgement.precision])
        if result.agrees:  # so no coarser precision excuses the long prompt
            self.served = replace(self.served, precisions=[judgement.precision])
        return result

    def _as_near_as_ever(self, gap: float, prompts: Sequence[Prompt], answers: Sequence[Completion]) -> bool:
        """An engine that sums its attention in 16 bits has more noise on a long prompt than the twin."""
        if gap <= _AS_FAR_OFF * self._gap:
            return True
        again = reread(self.server, prompts, answers)
        limit = _LONG_GROWTH * max(self._gap, self._due)
        return again is not None and gap <= min(NOISE_SLACK * again.typical, limit)

    def _observed(self, written: Sequence[Written]) -> tuple[Observation, Agreement]:
        scored, pairs = Scored(self.scorer, [one.text for one in written]), []
        for logits, theirs in zip(
            scored.logits, (step for one in written for step in one.steps), strict=True
        ):
            own = logits - np.float64(logits.max())
            own = own - np.log(np.exp(own, dtype=np.float64).sum())
            best = int(own.argmax())
            pairs.append((Step(best, {t: float(own[int(t)]) for t in (best, *theirs.top)}), theirs))
        tokens = [list(map(int, shared_tokens(*pair))) for pair in pairs]
        values = [
            [theirs.top[token] for token in own] for own, (_, theirs) in zip(tokens, pairs, strict=True)
        ]
        return scored.observed(tokens, values), of_steps(pairs)

    def _draws(self, prompts: Sequence[Prompt], greedy: Sequence[Completion], new: int) -> Result:
        drawn = one_by_one(self.server, prompts, new, "asking for sampled texts", drawn=True)
        if not self.samples and [answer.text for answer in drawn] == [answer.text for answer in greedy]:
            why = "as transformers does for a model without do_sample"
            return Result("skipped", f"{self.served.name} stays greedy at temperature 1, {why}")
        return judge_draws(self.scorer, self._written(prompts, drawn), self.served, self._due)

    def _texts_at_once(self, prompts: Sequence[Prompt], singly: Sequence[Completion], new: int) -> Result:
        together = at_once(self.server, prompts, new)
        if [answer.text for answer in together] == [answer.text for answer in singly]:
            return Result("identical")
        return _as("batch", self._outputs(prompts, together, _FEWEST_STEPS), "with several requests at once")

    def _length(self, prompt: Prompt) -> Result:
        length = len(self.translator.ids(prompt))
        announce(f"sending a prompt of {count(length, 'token')}")
        answer = self.server.complete(prompt, AFTER_A_LONG_PROMPT)
        if answer.read is not None and answer.read < 0.9 * length:
            return Result("differs", findings=[context_lost(self.served.name, answer.read, length)])
        return _as(
            "length", self._outputs([prompt], [answer], 1, long=True), f"after {count(length, 'token')}"
        )


def context_lost(name: str, read: int, length: int) -> Finding:
    return Finding(
        check="length",
        kind="context-lost",
        where=None,
        message=f"{name} reads only {read:,} of a prompt's {count(length, 'token')}, and gives no error",
        evidence={"when": f"at {count(length, 'token')}"},
        fix="Give the server a longer context. In Ollama that is num_ctx, or OLLAMA_CONTEXT_LENGTH.",
    )


def _as(check: str, result: Result, when: str) -> Result:
    """A second judgement of the outputs, in which quantisation is no news."""
    findings = [
        replace(f, check=check, evidence={**f.evidence, "when": when})
        for f in result.findings
        if f.kind != "quantisation"
    ]
    status = "rounding" if result.status == "differs" and not findings else result.status
    return Result(status, None if findings else ", ".join(filter(None, [when, result.reason])), findings)
