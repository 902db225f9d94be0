"""What is known here of a model in another interpreter: enough to make inputs and load weights for it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import nn

from stillsame.backends.registry import RemoteModel
from stillsame.backends.remote.runner import RemoteRunner
from stillsame.core.capabilities import state_of


class RemoteProxy(nn.Module, RemoteModel):
    runner: RemoteRunner

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        attributes = state_of(self.runner).attributes.items()
        return {
            path: attribute.handle
            for path, attribute in attributes
            if attribute.saved and attribute.handle is not None
        }

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        loaded = self.runner.with_weights(state_dict)
        assert isinstance(loaded.runner, RemoteRunner)
        self.runner = loaded.runner
        return SimpleNamespace(missing_keys=loaded.missing, unexpected_keys=loaded.unexpected)


def likeness_of(runner: RemoteRunner, loaded: dict[str, Any]) -> RemoteProxy:
    def forward(*args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("this model runs only in the other interpreter, through its subject")

    forward.__signature__ = runner.link.signature  # type: ignore[attr-defined]
    likeness: Any = type(loaded["type"], (RemoteProxy,), {})()
    likeness.runner, likeness.forward = runner, forward
    # Inputs are fitted to the dtype of the weights, and stay whole numbers for a model with an embedding.
    likeness.register_buffer("weight", torch.zeros(1, dtype=getattr(torch, runner.info.dtype or "float32")))
    if loaded["takes_indices"]:
        likeness.table = nn.Embedding.from_pretrained(likeness.weight[None])
    if described := loaded["transformers"]:
        likeness.config = json.loads(described["config"], object_hook=lambda node: SimpleNamespace(**node))
        likeness.main_input_name, likeness.generates = described["main_input_name"], described["generates"]
    result: RemoteProxy = likeness
    return result
