"""What is known here of a model in another interpreter: enough to make inputs and load weights for it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import nn

from stillsame.backends import Elsewhere
from stillsame.backends.foreign.subject import ForeignSubject


class Likeness(nn.Module, Elsewhere):
    subject: ForeignSubject

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        slots = self.subject.census().slots.items()
        return {path: slot.handle for path, slot in slots if slot.saved and slot.handle is not None}

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        loaded = self.subject.with_weights(state_dict)
        assert isinstance(loaded.subject, ForeignSubject)
        self.subject = loaded.subject
        return SimpleNamespace(missing_keys=loaded.missing, unexpected_keys=loaded.unexpected)


def likeness_of(subject: ForeignSubject, loaded: dict[str, Any]) -> Likeness:
    def forward(*args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("this model runs only in the other interpreter, through its subject")

    forward.__signature__ = subject.link.signature  # type: ignore[attr-defined]
    likeness: Any = type(loaded["type"], (Likeness,), {})()
    likeness.subject, likeness.forward = subject, forward
    # Inputs are fitted to the dtype of the weights, and stay whole numbers for a model with an embedding.
    likeness.register_buffer("weight", torch.zeros(1, dtype=getattr(torch, subject.dtype or "float32")))
    if loaded["takes_indices"]:
        likeness.table = nn.Embedding.from_pretrained(likeness.weight[None])
    if described := loaded["transformers"]:
        likeness.config = json.loads(described["config"], object_hook=lambda node: SimpleNamespace(**node))
        likeness.main_input_name, likeness.generates = described["main_input_name"], described["generates"]
    result: Likeness = likeness
    return result
