"""One side's stages as the judge sees them: settings, and answers to questions.

A live model, a trace, a GGUF file and a server are all sources. Each answers what it can.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from stillsame.portable.stages.stage import digest

Answer = dict[str, Any]
"""JSON data. `{"error": why}` if the side refuses the input. Only keys that both sides give are compared."""
Settings = Mapping[str, Any]

_LONGEST_SETTING = 600


@dataclass(frozen=True)
class Question:
    key: str
    """JSON: the kind, then its arguments."""
    data: Any = field(default=None, compare=False)
    """Arrays that go with it, such as the pixels of the user's picture."""

    @classmethod
    def of(cls, kind: str, *arguments: Any, data: Any = None) -> Question:
        return cls(json.dumps([kind, *arguments], separators=(",", ":")), data)

    @property
    def kind(self) -> str:
        return str(json.loads(self.key)[0])

    @property
    def arguments(self) -> list[Any]:
        return list(json.loads(self.key)[1:])


@dataclass(frozen=True)
class Description:
    """What a side says of one of its stages."""

    settings: Settings = field(default_factory=dict)
    library: str | None = None
    """With its version. Unless both sides name the same, a setting that one lacks is unknown, not unset."""
    problem: str | None = None
    """Why the stage, which is there, cannot be run."""
    saved_with: str | None = None
    """The library, with its version, that wrote the model's files. A trace does not keep it."""


class Source:
    editable = False
    """It can answer with other settings put in, which proves a cause."""
    reads_clock = False
    """It renders templates with today's date, and cannot be kept from it."""

    def describe(self, stage: str) -> Description | None:
        """None if this side has no such stage."""
        raise NotImplementedError

    def ask(
        self, stage: str, questions: Sequence[Question], settings: Settings | None = None
    ) -> list[Answer | None]:
        """None for each that it cannot answer. Raises `StepFailed` if the stage breaks down."""
        raise NotImplementedError

    def recorded(self, stage: str) -> list[Question]:
        """The questions that it already holds answers to."""
        return []


@dataclass(frozen=True)
class PartialSource(Source):
    """A side that shows only some of its stages, such as a server. Each function may return None."""

    split: Callable[[str], list[int] | None] | None = None
    """Token ids, with no special tokens added. Those written in the text count as special."""
    encode: Callable[[str], list[int] | None] | None = None
    """Token ids, with the special tokens that the side adds by default."""
    decode: Callable[[list[int]], str | None] | None = None
    tokens: Callable[[list[int]], list[str]] | None = None
    """How ids are shown in a finding."""
    chat: Callable[[dict[str, Any]], Answer | None] | None = None
    """From `messages`, `add_generation_prompt` and perhaps `tools` or variables of the template, to
    `{"text": rendered}`, with `"ids"` if it is known what the network is given."""
    special: Mapping[str, int] = field(default_factory=dict)
    """Such as `{"bos_token": 1}`."""
    settings: Mapping[str, Settings] = field(default_factory=dict)
    """By stage and under transformers' names, as in `{"chat-template": {"chat_template": text}}`."""
    reads_clock: bool = True

    def describe(self, stage: str) -> Description | None:
        shown = {"tokenizer": self.split or self.encode, "chat-template": self.chat}.get(stage)
        return Description(self.settings.get(stage, {})) if shown or stage in self.settings else None

    def ask(
        self, stage: str, questions: Sequence[Question], settings: Settings | None = None
    ) -> list[Answer | None]:
        return [self._answer(question.kind, *question.arguments) for question in questions]

    def _answer(self, kind: str, given: Any = None, *_: Any) -> Answer | None:
        if kind == "chat" and self.chat:
            return self.chat(given)
        if kind == "decode" and self.split and self.decode:
            text = None if (ids := self.split(given)) is None else self.decode(ids)
            return None if text is None else {"text": text}
        if kind == "special":
            ids = [self.special[given]] if given in self.special else None
        else:
            function = {"split": self.split, "encode": self.encode}.get(kind)
            ids = function(given) if function else None
        if ids is None:
            return None
        return {"ids": list(ids), **({"tokens": self.tokens(ids)} if self.tokens else {})}


@dataclass(frozen=True)
class Record(Source):
    """The answers that a side once gave, as a trace keeps them."""

    descriptions: Mapping[str, Description]
    answers: Mapping[str, Mapping[str, Answer]]

    def describe(self, stage: str) -> Description | None:
        return self.descriptions.get(stage)

    def ask(
        self, stage: str, questions: Sequence[Question], settings: Settings | None = None
    ) -> list[Answer | None]:
        return [self.answers.get(stage, {}).get(question.key) for question in questions]

    def recorded(self, stage: str) -> list[Question]:
        return [Question(key) for key in self.answers.get(stage, {})]


def brief(value: Any) -> Any:
    """A setting as a report or a trace holds it: a vocabulary would fill either."""
    return value if len(json.dumps(value)) <= _LONGEST_SETTING else f"(long, with hash {digest(value)})"
