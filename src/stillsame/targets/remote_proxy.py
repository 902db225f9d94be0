"""`--python`: builds the target in another interpreter, and gives a proxy for it here.

The proxy knows enough of the model to make inputs and load weights for it.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import nn

from stillsame.backends.registry import RemoteModel
from stillsame.backends.remote.link import HERE, WorkerLink
from stillsame.backends.remote.process import WorkerProcess
from stillsame.backends.remote.runner import RemoteRunner
from stillsame.core.capabilities import state_of
from stillsame.errors import StepFailed, UsageError
from stillsame.portable import parcels
from stillsame.targets.pretrained import REPOSITORY_OPTIONS, options_in
from stillsame.targets.seeding import BUILD_SEED
from stillsame.targets.spec import TargetSpec
from stillsame.targets.target import Repository, Target, Trust
from stillsame.targets.weights import load_weights


def load_remote(spec: TargetSpec, trust: Trust, device: str | None, python: str | Path) -> Target:
    if spec.kind == "exported":
        raise UsageError(
            f"{spec.label} is an exported file, which runs here. Give --python - for it, or none."
        )
    process = WorkerProcess(python)
    wanted = json.dumps({**asdict(spec), "label": spec.label})
    try:
        arguments = {"spec": wanted, "seed": BUILD_SEED, "device": device, "trust": asdict(trust)}
        loaded = process.ask(f"loading {spec.label}", "load", None, arguments)
    except StepFailed as failure:
        raise UsageError(f"{spec.label} could not be loaded with {process.python} ({failure}).") from None
    link = WorkerLink(process, loaded)
    target = Target(spec, _proxy_for(RemoteRunner.of(link, loaded["state"]), loaded), notes=loaded["notes"])
    target.loaded = loaded["loaded"]
    if loaded["inputs"] is not None:
        inputs = link.received(loaded["inputs"])
        target.inputs = inputs.kwargs or inputs.args
    for name in {"save", "load", "generate"}.intersection(loaded["functions"]):
        setattr(target, name, _in_the_worker)
    decoding = parcels.unpacked(HERE, loaded["decoding"])
    target.prompt, target.settings = decoding["prompt"], decoding["settings"]
    if origin := (loaded["transformers"] or {}).get("name"):
        options = options_in(spec.arguments, REPOSITORY_OPTIONS) if spec.kind == "pretrained" else {}
        target.repository = Repository(origin, {**options, "trust_remote_code": trust.remote_code})
    if spec.weights is not None:
        load_weights(target, spec.weights, trust)
    return target


def _in_the_worker(*_: Any) -> NoReturn:
    """Tells the checks that the target has this function. The runner has the worker call it."""
    raise TypeError("this function exists only in the other interpreter")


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


def _proxy_for(runner: RemoteRunner, loaded: dict[str, Any]) -> RemoteProxy:
    def forward(*args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("this model runs only in the other interpreter, through its runner")

    forward.__signature__ = runner.link.signature  # type: ignore[attr-defined]
    proxy: Any = type(loaded["type"], (RemoteProxy,), {})()
    proxy.runner, proxy.forward = runner, forward
    # Inputs are fitted to the dtype of the weights, and stay whole numbers for a model with an embedding.
    proxy.register_buffer("weight", torch.zeros(1, dtype=getattr(torch, runner.info.dtype or "float32")))
    if loaded["takes_indices"]:
        proxy.table = nn.Embedding.from_pretrained(proxy.weight[None])
    if described := loaded["transformers"]:
        proxy.config = json.loads(described["config"], object_hook=lambda node: SimpleNamespace(**node))
        proxy.main_input_name, proxy.generates = described["main_input_name"], described["generates"]
    result: RemoteProxy = proxy
    return result
