"""Draws texts from a loop, and looks at how each starts and ends."""

from __future__ import annotations

import random
from collections.abc import Iterator
from typing import Any

import numpy as np

from stillsame.core.capabilities.decoding import Tokens
from stillsame.errors import UsageError
from stillsame.generation.filters import Ranking
from stillsame.generation.reference import DecodingSteps, ReferenceModel, loop_finding, token_name
from stillsame.generation.settings import DecodingSettings
from stillsame.report import Finding
from stillsame.wording import count

_MOST_AT_ONCE = 32
_FEWEST_IN_A_BATCH = 16


class MalformedText(Exception):
    """A text is wrong whatever its tokens' probabilities are."""

    def __init__(self, found: Finding) -> None:
        super().__init__(found.message)
        self.finding = found


class TextSource:
    def __init__(
        self, reference: ReferenceModel, settings: DecodingSettings, seed: int, *, must_stop: bool
    ) -> None:
        """`must_stop`: the end token is known to be the loop's, and not just the model's."""
        self._reference, self._settings, self._must_stop = reference, settings, must_stop
        self._seeds = random.Random(seed)
        self._calibrated = False
        self.notes: list[str] = []

    def seed(self) -> int:
        return self._seeds.getrandbits(31)

    def rounds(self, tokens: int, most_texts: int, start: list[Tokens]) -> Iterator[list[Tokens]]:
        """`start`, and then ever larger groups of new texts, until there are so many new tokens."""
        decoder, texts, drawn = self._reference.decoder, 0, 0
        batched = decoder.setup.own_loop and not self._settings.greedy
        group = start
        while True:
            texts += len(group)
            drawn += sum(max(1, len(text) - len(self._reference.prompt)) for text in group)
            if group:
                yield group
            if drawn >= tokens or texts >= most_texts:
                return
            size = max(texts, _FEWEST_IN_A_BATCH if batched else 1)
            needed = -((drawn - tokens) * texts // drawn) if drawn else size
            size = min(size, needed, _MOST_AT_ONCE, most_texts - texts)
            group = [self.admitted(text) for text in decoder.generate(self.seed(), size)]

    def admitted(self, text: Tokens) -> Tokens:
        """The part of a text that can be scored."""
        self._require_prompt(text)
        text = self.known_tokens(self._until_end(text))
        if not self._settings.max_new_tokens and text[-1] in self._settings.forced_eos_token_id:
            text = text[: max(len(text) - 1, len(self._reference.prompt))]  # it may be the forced one
        return text

    def known_tokens(self, text: Tokens) -> Tokens:
        reference = self._reference
        for index, token in enumerate(text[len(reference.prompt) :]):
            if not 0 <= token < reference.vocabulary:
                self._refuse(
                    "impossible-token",
                    f"step {index + 1} gave the id {token}, but the last is {reference.vocabulary - 1}",
                    "Check that the loop and the model share one vocabulary, and that no filler is returned.",
                    step=index + 1,
                    token=token,
                )
        if not self._calibrated and len(text) > len(reference.prompt):
            reference.calibrate(text)
            self._calibrated = True
        return reference.scorable(text)

    def _require_prompt(self, text: Tokens) -> None:
        prompt = self._reference.prompt
        if text[: len(prompt)] == prompt:
            return
        half = max(2, len(prompt) // 2)
        pieces = {prompt[start : start + half] for start in range(len(prompt) - half + 1)}
        if not any(text[start : start + half] in pieces for start in range(3)):
            raise UsageError(
                f"generate returned {list(text[:8])}{'...' * (len(text) > 8)}, which does not start with the "
                "prompt. Return the prompt's ids and then the new ones."
            )
        index = next(i for i, token in enumerate(prompt) if text[i : i + 1] != (token,))
        self._refuse(
            "prompt-changed",
            f"the text does not start with the whole prompt: position {index + 1} should hold "
            f"{token_name(self._reference, prompt[index])}",
            "Return the prompt as it was given, and then the new tokens.",
            position=index + 1,
        )

    def _until_end(self, text: Tokens) -> Tokens:
        settings, start = self._settings, len(self._reference.prompt)
        end = next((i + 1 for i in range(start, len(text)) if text[i] in settings.eos_token_id), None)
        if end is None:
            self._require_length(text)
            return text
        fillers = {*settings.eos_token_id, *settings.pad_token_id}
        # Any one token may serve as padding, unless the settings name it.
        if set(text[end:]) - fillers and (settings.pad_token_id or len(set(text[end:])) > 1):
            what = f"goes on after the end token, {token_name(self._reference, text[end - 1])}"
            if self._must_stop:
                message = f"the text {what}, at step {end - start}"
                self._refuse("runs-past-end", message, "Stop at every end token.", step=end - start)
            self.notes.append(f"The loop {what}. What follows it was not checked.")
        return text[:end]

    def _require_length(self, text: Tokens) -> None:
        new, wanted = len(text) - len(self._reference.prompt), self._settings.max_new_tokens
        if not wanted or new == wanted or (new < wanted and self._could_end(text)):
            return
        self._refuse(
            "text-length",
            f"a text has {count(new, 'new token')} and no end token, though max_new_tokens is {wanted}",
            "Count the new tokens alone, and stop early only at a token in eos_token_id.",
        )

    def _could_end(self, text: Tokens) -> bool:
        """Many loops leave the end token out of what they return."""
        reference, text = self._reference, self.known_tokens(text)
        for end in (token for token in self._settings.eos_token_id if token < reference.vocabulary):
            step = DecodingSteps.of(
                (*text, end), len(text), reference.after([text]), len(text) - len(reference.prompt)
            )
            if Ranking(step, self._settings).possible(self._settings, reference.rounding).all():
                return True
        return False

    def _refuse(self, kind: str, message: str, fix: str, **evidence: Any) -> None:
        raise MalformedText(loop_finding(self._reference, kind, message, fix, evidence))


def unseen_end(reference: ReferenceModel, settings: DecodingSettings, texts: list[Tokens]) -> int | None:
    """The token that most likely ended the short texts, if the loop does not return it."""
    longest, start = max(map(len, texts)), len(reference.prompt)
    short = [text for text in texts if len(text) < longest and text[-1] not in settings.eos_token_id]
    if not short or (len(set(short)) > 2 and len({text[-1] for text in short}) == 1):
        return None
    logits = reference.after(short[:_MOST_AT_ONCE]).astype(np.float64)
    logits -= logits.max(axis=1, keepdims=True)
    chance = (np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)).mean(axis=0)
    chance[[*{token for text in texts for token in text[start:]}, *settings.unseen]] = 0
    return int(chance.argmax()) if chance.any() else None
