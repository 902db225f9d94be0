"""Watches a loop, and says why its logits are not those of a full pass."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from stillsame.core.capabilities.decoding import Position, Tokens, Watch
from stillsame.generation import feeding
from stillsame.generation.divergence import Divergence, first_divergence
from stillsame.generation.reference import Reference
from stillsame.generation.stepwise import Comparison, compared
from stillsame.generation.words import finding
from stillsame.report import Finding


class Watcher:
    def __init__(self, reference: Reference, admitted: Callable[[Tokens], Tokens]) -> None:
        self._reference, self._admitted = reference, admitted
        self.texts: list[Tokens] = []

    def comparison(self, how: Watch) -> Comparison | None:
        if (watched := self._reference.decoder.watch(how)) is None:
            return None
        self.texts.append(self._admitted(watched.text))
        return compared(self._reference, watched, self.texts[-1])

    def _mended_by(self, how: Watch) -> bool:
        again = self.comparison(how)
        return again is not None and again.step is None

    def cause(self, off: Comparison, how: Watch, *, first_call: bool) -> Finding:
        assert off.step is not None
        reference = self._reference
        symptom = (
            f"at step {off.step + 1}, the logits are up to {off.gap:.2g} from those of a full pass, "
            f"where rounding explains {reference.rounding.most:.2g}"
        )
        sizes = {"step": off.step + 1, "logit_gap": off.gap, "logit_rounding": reference.rounding.most}

        def found(kind: str, message: str, fix: str, undone: str | None, **more: Any) -> Finding:
            evidence = {**sizes, **more, "proof": f"{undone}. Otherwise, {symptom}" if undone else symptom}
            return finding(reference, kind, message, fix, evidence, confirmed=undone is not None)

        if (
            reference.decoder.setup.training
            and not how.own_loop
            and self._mended_by(replace(how, in_eval_mode=True))
        ):
            message, fix = "the model decodes in training mode", "Call model.eval() before decoding."
            return replace(
                found("mode", message, fix, "in eval mode the logits are right"), where="", source=None
            )
        if not how.own_loop and (other := feeding.other_text(reference, off)):
            kind, message, fix, more = other
            return found(kind, message, fix, "the logits are right for the text that was fed", **more)

        kind, undone = "cache-mismatch", None
        message = "step-by-step decoding computes other logits than a pass over the whole text"
        fix = "Check the positions, the mask and the cached keys and values that each step uses."
        if how.padded:
            kind, undone = "left-padding", "without the padding the logits are right"
            message = "a padded prompt in a batch is decoded otherwise than the same prompt alone"
            fix = "Mask the padding at each step, and count positions from the first real token."
        elif how.own_loop and self._mended_by(replace(how, cached=False)):
            undone = "with use_cache=False the logits are right"
        elif not first_call and off.step == 0:
            message = "a second call starts from other logits than the first: something is left over from it"
            fix = "Start each call with an empty cache."
        if (located := self._divergence(how)) is None:
            return found(kind, message, fix, undone)
        divergence, again = located
        if divergence.counts is not None:
            argument, given, right = divergence.counts
            if self._mended_by(
                replace(how, position=Position(divergence.layer.path, argument, again.in_pass, right))
            ):
                undone = "with a full pass's positions put in, the logits are right"
                message = f"the newest token is given position {given}, where a full pass gives it {right}"
                if how.padded:
                    message = f"in a padded batch, {message}"
                else:
                    kind, fix = "shifted-position", "Give each token the number of real tokens before it."
        layer = divergence.layer
        placed = found(kind, message, fix, undone, layer_type=layer.layer_type)
        return replace(placed, where=layer.path, source=layer.source)

    def _divergence(self, how: Watch) -> tuple[Divergence, Comparison] | None:
        """A loop with its own generator writes another text each time, so the pass is looked for anew."""
        off = self.comparison(how)
        if off is None or off.step is None:
            return None
        again = self.comparison(replace(how, layers_of_pass=off.in_pass))
        if again is None or again.step is None or again.in_pass != off.in_pass:
            return None
        reference, stepped = self._reference, again.watched.passes[again.in_pass]
        before = again.text[: len(reference.prompt) + again.step]
        limit = reference.rounding.most / max(float(np.abs(reference.after([before]).max())), 1.0)
        full = reference.decoder.layers(before)
        divergence = first_divergence(stepped.layers, full, again.row, len(stepped.logits), limit)
        return None if divergence is None else (divergence, again)
