"""Saves the model to a real file and loads that into a new instance."""

from __future__ import annotations

import tempfile
from pathlib import Path

from stillsame.backends.protocol import Loaded, StepFailed
from stillsame.causes.scene import Scene
from stillsame.checks.results import Result
from stillsame.checks.trial import Trial
from stillsame.report import Finding
from stillsame.wording import count, listing

_SCRAMBLED = (
    "No new instance with other weights could be built, so checkpoints were loaded into a copy whose saved "
    "state was scrambled. That proves less, as it misses what is never saved: pass fresh=."
)


def round_trip(trial: Trial, check: str, file_format: str) -> Result:
    if not trial.subject.is_module:
        return Result("skipped", "a plain function has no state dict; pass the module itself")
    scene = Scene(check, "reload", "the model", "the reloaded copy", "after save and load")
    fresh, is_new = trial.fresh
    with tempfile.TemporaryDirectory(prefix="stillsame-") as folder:
        path = Path(folder, "checkpoint")
        trial.subject.save(file_format, path)
        try:
            loaded = fresh.load(file_format, path, modes_of=trial.subject)
        except StepFailed as failure:
            message = f"a new instance refuses the model's own checkpoint: {failure}"
            return Result("differs", findings=[_finding(scene, "load-fails", None, message)])
    misfits = _misfit_keys(loaded, scene)
    result = Result("differs", findings=misfits) if misfits else trial.held_against(loaded.subject, scene)
    result.notes += [] if is_new else [_SCRAMBLED]
    return result


def _misfit_keys(loaded: Loaded, scene: Scene) -> list[Finding]:
    misfits = [
        ("missing-keys", loaded.missing, "the checkpoint lacks {} that a new instance needs: {}"),
        (
            "unexpected-keys",
            loaded.unexpected,
            "the checkpoint holds {} that a new instance has no place for: {}",
        ),
    ]
    return [
        _finding(scene, kind, keys[0], text.format(count(len(keys), "key"), listing(keys, limit=3)))
        for kind, keys, text in misfits
        if keys
    ]


def _finding(scene: Scene, kind: str, where: str | None, message: str) -> Finding:
    fix = "Build the new instance as the model is now, with any layers that were added, replaced or wrapped."
    return Finding(
        check=scene.check, kind=kind, where=where, message=message, evidence={"when": scene.when}, fix=fix
    )
