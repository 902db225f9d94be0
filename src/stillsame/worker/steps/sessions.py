"""Steps that go on over several requests, with an object that is held in between."""

from __future__ import annotations

import json
from typing import Any

from ..decoder import Decoder
from ..draws.sampler import RngWatcher
from ..stage import Runner

STEPS = ("open_sampler", "open_decoder", "go_on")


def open_sampler(runner: Runner, inputs: dict[str, Any], training: bool) -> int:
    return runner.stage.hold(RngWatcher(runner, inputs, training))


def open_decoder(runner: Runner, prompt: list[int], settings: str) -> int:
    return runner.stage.hold(Decoder(runner, prompt, json.loads(settings)))


def go_on(runner: Runner, number: int, method: str, arguments: list[Any]) -> Any:
    return getattr(runner.stage.held[number], method)(*arguments)
