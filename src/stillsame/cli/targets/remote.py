"""`--python`: builds the target in another interpreter, and gives a stand-in for it here."""

from __future__ import annotations

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

from stillsame.backends.remote.link import HERE, Link
from stillsame.backends.remote.process import WorkerProcess
from stillsame.backends.remote.runner import RemoteRunner
from stillsame.cli.targets.pretrained.arguments import REPOSITORY_OPTIONS, options_in
from stillsame.cli.targets.remote_proxy import likeness_of
from stillsame.cli.targets.seeding import BUILD_SEED
from stillsame.cli.targets.spec import TargetSpec
from stillsame.cli.targets.target import Repository, Target, Trust
from stillsame.cli.targets.weights import load_weights
from stillsame.errors import StepFailed, UsageError
from stillsame.portable import parcels


def load_foreign(spec: TargetSpec, trust: Trust, device: str | None, python: str | Path) -> Target:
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
    link = Link(process, loaded)
    target = Target(spec, likeness_of(RemoteRunner.of(link, loaded["state"]), loaded), notes=loaded["notes"])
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
    """Tells the checks that the target has this function. The subject has the worker call it."""
    raise TypeError("this function exists only in the other interpreter")
