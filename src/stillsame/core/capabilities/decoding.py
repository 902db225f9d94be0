"""What the core may ask of a back end about decoding. Questions and answers are plain data."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from stillsame.core.run import Failure

Tokens = tuple[int, ...]
Logits = NDArray[np.float32]
"""One row a position."""


@dataclass(frozen=True)
class Request:
    """What the user asks to have checked."""

    model: Any
    prompt: Any
    """Token ids or text, or `Inputs` to take a prompt from."""
    generate: Callable[[list[int]], object] | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Under the names that transformers gives them."""
    tokenizer: Any = None
    reset: Callable[[Any], object] | None = None


@dataclass(frozen=True)
class Setup:
    prompt: Tokens
    """What each text starts with. For an encoder-decoder model, that is the decoder's start."""
    config: Mapping[str, Any] = field(default_factory=dict)
    """The model's effective generation config."""
    own_loop: bool = False
    """The model's own `generate` writes the texts, so every setting is known to apply."""
    source: str | None = None
    parameters: int = 0
    training: bool = False
    notes: tuple[str, ...] = ()


class Rounded(NamedTuple):
    """The same logits twice, to measure rounding by."""

    coarse: Logits
    exact: Logits | None
    """From a run in float64, if there can be one."""
    dtype: str
    """The narrowest that the model or the loop computes in."""


class LayerResult(NamedTuple):
    path: str
    parent: str
    layer_type: str
    source: str | None
    given: list[NDArray[Any]]
    output: NDArray[Any]


class Pass(NamedTuple):
    """One call of the model by a decoding loop."""

    ids: list[Tokens] | None
    logits: NDArray[np.float32]
    """By row, for the last few positions."""
    layers: list[LayerResult]


class Position(NamedTuple):
    """From this pass on, the module gets positions that count on from `value`."""

    path: str
    argument: int
    from_pass: int
    value: int


@dataclass(frozen=True)
class Watch:
    """How to run a loop while its calls of the model are recorded."""

    seed: int
    own_loop: bool = False
    """The model's own `generate`, even if the user gave one."""
    padded: bool = False
    """With the prompt padded, as the first row of a batch. This needs `own_loop`."""
    cached: bool = True
    in_eval_mode: bool = False
    layers_of_pass: int | None = None
    position: Position | None = None


class Watched(NamedTuple):
    text: Tokens
    passes: list[Pass]
    complete: bool
    """False if the recording was cut short to save memory."""


class LoopFailed(Exception):
    """The decoding loop raised."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.error)
        self.failure = failure


class Decoder(Protocol):
    """A language model and a loop that decodes from it."""

    @property
    def setup(self) -> Setup: ...

    def generate(self, seed: int, count: int) -> list[Tokens]:
        """So many texts, prompt included."""

    def logits(self, texts: Sequence[Tokens], last: Sequence[int]) -> list[Logits]:
        """With no cache, for each text's last positions. Some models give the very last alone."""

    def rounded(self, text: Tokens, last: int) -> Rounded: ...

    def watch(self, how: Watch) -> Watched | None:
        """None if this back end or model has no such run."""

    def layers(self, text: Tokens) -> list[LayerResult]:
        """Of a pass with no cache, in the order in which they return."""

    def spelling(self, token: int) -> str | None: ...
