"""Generated tokens beside the logits that they should have been drawn from."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stillsame.core.capabilities.decoding import Logits, Tokens

_VALUES_AT_ONCE = 2**21


@dataclass(frozen=True)
class Steps:
    logits: Logits
    tokens: NDArray[np.int64]
    number: NDArray[np.int64]
    """How many new tokens came before each."""
    before: list[Tokens]
    """The text before each, prompt included."""
    hidden_cost: float = 0.0
    """The log-probability of whatever had to be assumed to read the text in this way."""

    @classmethod
    def of(cls, text: Tokens, start: int, logits: Logits, first_number: int = 0) -> Steps:
        tokens = np.array(text[start:], dtype=np.int64)
        before = [text[:end] for end in range(start, len(text))]
        return cls(logits, tokens, np.arange(len(tokens)) + first_number, before)

    @classmethod
    def joined(cls, parts: Sequence[Steps]) -> Steps:
        if len(parts) == 1:
            return parts[0]
        return cls(
            np.concatenate([part.logits for part in parts]),
            np.concatenate([part.tokens for part in parts]),
            np.concatenate([part.number for part in parts]),
            [text for part in parts for text in part.before],
            sum(part.hidden_cost for part in parts),
        )

    def __len__(self) -> int:
        return len(self.tokens)

    def pieces(self) -> Iterator[Steps]:
        """Small enough that a large vocabulary does not fill the memory."""
        size = max(1, _VALUES_AT_ONCE // self.logits.shape[1])
        for start in range(0, len(self), size):
            rows = slice(start, start + size)
            yield Steps(self.logits[rows], self.tokens[rows], self.number[rows], self.before[rows])
