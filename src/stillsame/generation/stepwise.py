"""Holds the logits that a loop got, step by step, against those of a full pass, and says why they differ."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stillsame.core.capabilities.decoding import LayerResult, Logits, Position, Tokens, Watch, Watched
from stillsame.core.gap import measure
from stillsame.core.values import Array
from stillsame.errors import StepFailed
from stillsame.generation.reference import ReferenceModel, errors, gap, loop_finding, token_name
from stillsame.report import Finding

_TELLING_TOKENS = 64


class StepwiseCheck:
    def __init__(self, reference: ReferenceModel, admitted: Callable[[Tokens], Tokens]) -> None:
        self._reference, self._admitted = reference, admitted
        self.texts: list[Tokens] = []

    def comparison(self, how: Watch) -> StepwiseComparison | None:
        if (watched := self._reference.decoder.watch(how)) is None:
            return None
        self.texts.append(self._admitted(watched.text))
        return _compare_steps(self._reference, watched, self.texts[-1])

    def _fixed_by(self, how: Watch) -> bool:
        again = self.comparison(how)
        return again is not None and again.step is None

    def cause(self, off: StepwiseComparison, how: Watch, *, first_call: bool) -> Finding:
        assert off.step is not None
        reference = self._reference
        mismatch = (
            f"at step {off.step + 1}, the logits are up to {off.gap:.2g} from those of a full pass, "
            f"where rounding explains {reference.rounding.most:.2g}"
        )
        sizes = {"step": off.step + 1, "logit_gap": off.gap, "logit_rounding": reference.rounding.most}

        def found(kind: str, message: str, fix: str, undone: str | None, **more: Any) -> Finding:
            evidence = {**sizes, **more, "proof": f"{undone}. Otherwise, {mismatch}" if undone else mismatch}
            return loop_finding(reference, kind, message, fix, evidence, confirmed=undone is not None)

        if (
            reference.decoder.setup.training
            and not how.own_loop
            and self._fixed_by(replace(how, in_eval_mode=True))
        ):
            message, fix = "the model decodes in training mode", "Call model.eval() before decoding."
            return replace(
                found("mode", message, fix, "in eval mode the logits are right"), where="", source=None
            )
        if not how.own_loop and (other := _other_text_fed(reference, off)):
            kind, message, fix, more = other
            return found(kind, message, fix, "the logits are right for the text that was fed", **more)

        kind, undone = "cache-mismatch", None
        message = "step-by-step decoding computes different logits than a pass over the whole text"
        fix = "Check the positions, the mask and the cached keys and values that each step uses."
        if how.padded:
            kind, undone = "left-padding", "without the padding the logits are right"
            message = "a padded prompt in a batch is decoded differently from the same prompt alone"
            fix = "Mask the padding at each step, and count positions from the first real token."
        elif how.own_loop and self._fixed_by(replace(how, cached=False)):
            undone = "with use_cache=False the logits are right"
        elif not first_call and off.step == 0:
            message = (
                "a second call starts from different logits than the first: something is left over from it"
            )
            fix = "Start each call with an empty cache."
        if (located := self._divergence(how)) is None:
            return found(kind, message, fix, undone)
        divergence, again = located
        if divergence.counts is not None:
            argument, given, right = divergence.counts
            if self._fixed_by(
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

    def _divergence(self, how: Watch) -> tuple[StepDivergence, StepwiseComparison] | None:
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
        divergence = _first_divergence(stepped.layers, full, again.row, len(stepped.logits), limit)
        return None if divergence is None else (divergence, again)


class StepwiseComparison(NamedTuple):
    watched: Watched
    text: Tokens
    gap: float
    """At the first step that is off, or else the largest."""
    step: int | None = None
    """The first that is off, from 0."""
    in_pass: int = 0
    row: int = 0


def _compare_steps(reference: ReferenceModel, watched: Watched, text: Tokens) -> StepwiseComparison | None:
    """None if the loop does not call the model for each token, so that its steps cannot be seen.

    Loops prefill in pieces, batch, guide and speculate, so each step may match any pass and position.
    """
    start = len(reference.prompt)
    passes = [found for found in watched.passes if found.logits.shape[-1] == reference.vocabulary]
    if not watched.complete:
        text = text[: start + max(0, len(passes) - start) // 2]
    if len(text) == start or len(passes) < len(text) - start or len(passes) < len(watched.passes):
        return None
    seen = [row for found in passes for row in found.logits.reshape(-1, reference.vocabulary)]
    largest = 0.0
    for step, expected in enumerate(reference.steps([text])[0].logits):
        size = gap(_nearest(seen, expected), expected)
        if size > reference.rounding.most:
            reference.measure(text[: start + step + 1])
        if size > reference.rounding.most:
            index = _pass_of(watched, start, step)
            gaps = [gap(row[-1], expected) for row in passes[index].logits]
            return StepwiseComparison(watched, text, min(gaps), step, index, int(np.argmin(gaps)))
        largest = max(largest, size)
    return StepwiseComparison(watched, text, largest)


def _nearest(seen: list[Logits], expected: Logits) -> Logits:
    best = np.argpartition(-expected, min(_TELLING_TOKENS, len(expected)) - 1)[:_TELLING_TOKENS]
    distances = np.nanmax(np.abs(errors(np.stack([row[best] for row in seen]), expected[best][None])), axis=1)
    return seen[int(distances.argmin())]


def _pass_of(watched: Watched, start: int, step: int) -> int:
    """The pass that should have given this step's logits: one a step, from the one that ends the prompt."""
    fed = 0
    for index, found in enumerate(watched.passes):
        fed += len(found.ids[0]) if found.ids else start
        if fed >= start:
            return min(index + step, len(watched.passes) - 1)
    return min(step, len(watched.passes) - 1)


class StepDivergence(NamedTuple):
    layer: LayerResult
    counts: tuple[int, int, int] | None = None
    """If it was given other whole numbers: the argument, its last value, and the full pass's."""


def _first_divergence(
    stepped: list[LayerResult], full: list[LayerResult], row: int, rows: int, limit: float
) -> StepDivergence | None:
    """The first layer of a cached step that is off from the full pass by more than `limit`, a relative gap.

    `align_by_name` does not serve: the layers are flat lists, and share only their last positions.
    """

    def differ(a: NDArray[Any], b: NDArray[Any]) -> bool:
        if (pair := _last_position(a, b, row, rows)) is None:
            return False
        a, b = (side.astype(np.float64) for side in pair)
        return measure(Array(a, "float64"), Array(b, "float64")).relative > limit

    waiting: dict[str, list[LayerResult]] = {}
    for layer in full:
        waiting.setdefault(layer.path, []).append(layer)
    for layer in stepped:
        if not waiting.get(layer.path) or not differ(
            layer.output, (twin := waiting[layer.path].pop(0)).output
        ):
            continue
        arguments = list(zip(layer.given, twin.given, strict=False))
        for index, (a, b) in enumerate(arguments):
            pair = _last_position(a, b, row, rows) if a.dtype.kind == b.dtype.kind == "i" else None
            if pair is not None and pair[0].flat[-1] != pair[1].flat[-1]:
                return StepDivergence(layer, (index, int(pair[0].flat[-1]), int(pair[1].flat[-1])))
        # If its input was off already, the code that called it is to blame.
        if arguments and arguments[0][0].dtype.kind == "f" and differ(*arguments[0]):
            return StepDivergence(next((other for other in stepped if other.path == layer.parent), layer))
        return StepDivergence(layer)
    return None


def _last_position(
    a: NDArray[Any], b: NDArray[Any], row: int, rows: int
) -> tuple[NDArray[Any], NDArray[Any]] | None:
    """The parts that both have: along each axis, the end of the longer."""
    if a.ndim != b.ndim or not a.size or not b.size:
        return None
    if rows > 1 and a.ndim > 1 and len(a) == rows and len(b) == 1:
        a = a[row : row + 1]
    ends = tuple(slice(-min(sizes), None) for sizes in zip(a.shape, b.shape, strict=True))
    return np.asarray(a[ends]), np.asarray(b[ends])


def _other_text_fed(
    reference: ReferenceModel, off: StepwiseComparison
) -> tuple[str, str, str, dict[str, int]] | None:
    """Kind, message, fix and evidence, if a full pass over what was fed gives the loop's logits."""
    assert off.step is not None
    passes, prompt = off.watched.passes, reference.prompt
    if any(found.ids is None or len(found.ids) != 1 for found in passes):
        return None
    pieces = [found.ids[0] for found in passes if found.ids]
    wanted = off.text[: len(prompt) + off.step]

    def explains(fed: Tokens, index: int) -> bool:
        try:
            return gap(passes[index].logits[0, -1], reference.after([fed])[0]) <= reference.rounding.most
        except StepFailed:
            return False

    piece = pieces[off.in_pass]
    if len(piece) < len(wanted) and wanted[-len(piece) :] == piece and explains(piece, off.in_pass):
        message = (
            f"at step {off.step + 1}, the model reads only the last {len(piece)} of {len(wanted)} tokens"
        )
        return "context-lost", message, "Pass the cache on from step to step, or feed the whole text.", {}
    fed: Tokens = ()
    for piece in pieces:
        fed = piece if len(piece) > len(fed) and piece[: len(fed)] == fed else fed + piece
    text = off.watched.text
    index = next((i for i, (a, b) in enumerate(zip(fed, text, strict=False)) if a != b), None)
    if index is None or not explains(fed, len(passes) - 1):
        return None
    return _difference(reference, fed, text, index)


def _difference(
    reference: ReferenceModel, fed: Tokens, text: Tokens, index: int
) -> tuple[str, str, str, dict[str, int]]:
    def agree(a: Tokens, b: Tokens) -> bool:
        return bool(a and b) and a[: len(b)] == b[: len(a)]

    start = len(reference.prompt)
    place = f"at step {index - start + 1}" if index >= start else f"at position {index + 1} of the prompt"
    extra, missing = token_name(reference, fed[index]), token_name(reference, text[index])
    if index < start and (
        lead := next((n for n in range(1, len(fed)) if fed[n : n + start] == text[:start]), 0)
    ):
        message = (
            f"the model reads {lead} more before the prompt, starting with {token_name(reference, fed[0])}"
        )
        return "left-padding", message, "Mask the padding, and count positions from the first real token.", {}
    if agree(fed[index + 1 :], text[index:]):
        evidence = {"token": fed[index]}
        if fed[index] == fed[index - 1] and index:
            message = (
                f"the model reads {extra} twice, but the text holds it once: the second is left out {place}"
            )
            return (
                "repeated-token",
                message,
                "Feed each token once, and add each new one to the result.",
                evidence,
            )
        which = "the first new token" if index == start else "a token"
        message = f"{which} is fed to the model but left out of the text: {extra}, {place}"
        return "dropped-token", message, "Add each token that is chosen to the result.", evidence
    evidence = {"token": text[index]}
    if agree(text[index + 1 :], fed[index:]):
        if text[index] == text[index - 1] and index:
            message = f"{missing} is returned twice {place}, though the model reads it once"
            return "repeated-token", message, "Add each token to the result once.", evidence
        message = f"the model never reads {missing}, which the text holds {place}"
        return "dropped-token", message, "Feed every token of the text to the model.", evidence
    message = f"{place}, the model reads {extra} where the text holds {missing}"
    return "other-context", message, "Feed the model the very tokens that are returned.", evidence
