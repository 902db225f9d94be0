"""Steps that go on over several requests, with an object that is held in between."""

from __future__ import annotations

import json
from typing import Any

from ..decoder import Decoder
from ..draws.sampler import Sampler
from ..stage import Subject

STEPS = ("open_sampler", "open_decoder", "go_on")


def open_sampler(subject: Subject, inputs: dict[str, Any], training: bool) -> int:
    return subject.stage.hold(Sampler(subject, inputs, training))


def open_decoder(subject: Subject, prompt: list[int], settings: str) -> int:
    return subject.stage.hold(Decoder(subject, prompt, json.loads(settings)))


def go_on(subject: Subject, number: int, method: str, arguments: list[Any]) -> Any:
    return getattr(subject.stage.held[number], method)(*arguments)
