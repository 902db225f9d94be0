"""Saves the model to a real file and loads that again, looking at the original as well as the copy."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from stillsame.backends.conversion import SavesItsOwnWay
from stillsame.backends.protocol import Loaded, StepFailed
from stillsame.causes.scene import Relation, Scene
from stillsame.checks.damage import damage, with_outputs
from stillsame.checks.results import Result
from stillsame.checks.trial import Trial
from stillsame.report import Finding
from stillsame.wording import count, listing

_SCRAMBLED = (
    "No new instance with other weights could be built, so checkpoints were loaded into a copy whose saved "
    "state was scrambled. That proves less, as it misses what is never saved: pass fresh=."
)
_SAME_INSTANCE = "load(path) returned the instance that was saved. That proves less: have it build a new one."


@contextmanager
def _saved(
    trial: Trial, check: str, how: str | Callable[[Any, Path], object]
) -> Iterator[tuple[Path, Result]]:
    """The file, and what writing it did to the model."""
    trial.require_module()
    with tempfile.TemporaryDirectory(prefix="stillsame-") as folder:
        path = Path(folder, "checkpoint")
        afterwards, harm = trial.subject.save(how, path), Result("identical")
        if afterwards is not trial.subject:
            scene = Scene(check, "after-block", "the model before", "the model after", "after saving alone")
            harm = with_outputs(
                damage(trial.subject, afterwards, scene), trial.held_against(afterwards, scene)
            )
        del afterwards  # it holds a copy of the weights
        yield path, harm


def into_fresh(trial: Trial, check: str, file_format: str, when: str) -> Result:
    """For formats that hold the state alone."""
    scene = Scene(check, "reload", "the model", "the reloaded copy", when)
    with _saved(trial, check, file_format) as (path, harm):
        fresh, is_new = trial.fresh, trial.builds_anew
        try:
            loaded = fresh.load(file_format, path, trial.subject.modes)
        except StepFailed as failure:
            return Result.worst([harm, _refused(scene, failure)])
        misfits = _misfit_keys(loaded, scene)
        result = Result("differs", findings=misfits) if misfits else trial.held_against(loaded.subject, scene)
        del loaded
        if trial.options.new_process and file_format == "torch" and not result.findings:
            scene = Scene(check, "reload", "the model", "the reloaded copy", f"{when} in a new process")
            with trial.options.new_process(path, trial.subject.modes) as elsewhere:
                result = Result.worst([result, trial.held_against(elsewhere, scene)])
    result.notes += [] if is_new else [_SCRAMBLED]
    return Result.worst([harm, _with_own_fix(result, trial)])


def reopened(
    trial: Trial,
    check: str,
    how: str | tuple[Callable[[Any, Path], object], Callable[[Path], object]],
    relation: Relation,
    when: str,
) -> Result:
    """For formats, and the user's own save and load, that give a whole model back."""
    scene = Scene(check, relation, "the model", "the reloaded copy", when)
    save, load = (how, how) if isinstance(how, str) else how
    trial.forget_fresh()
    with _saved(trial, check, save) as (path, harm):
        try:
            copy, is_new = trial.subject.reopen(load, path)
        except StepFailed as failure:
            return Result.worst([harm, _refused(scene, failure)])
        result = trial.held_against(copy, scene)
    result.notes += [] if is_new else [_SAME_INSTANCE]
    return Result.worst([harm, _with_own_fix(result, trial)])


def _with_own_fix(result: Result, trial: Trial) -> Result:
    if not isinstance(subject := trial.subject, SavesItsOwnWay):
        return result
    fixed = [replace(f, fix=subject.how_to_keep) if f.kind == "unsaved-state" else f for f in result.findings]
    return replace(result, findings=fixed)


def _refused(scene: Scene, failure: StepFailed) -> Result:
    message = f"the model's own checkpoint does not load: {failure}"
    return Result("differs", findings=[_finding(scene, "load-fails", None, message)])


def _misfit_keys(loaded: Loaded, scene: Scene) -> list[Finding]:
    misfits = [
        ("missing-keys", loaded.missing, "the checkpoint lacks {} that a new instance needs: {}"),
        ("unexpected-keys", loaded.unexpected, "the checkpoint holds {} that a new instance lacks: {}"),
    ]
    found = [
        (kind, keys, text.format(count(len(keys), "key"), listing(keys, limit=3)))
        for kind, keys, text in misfits
        if keys
    ]
    if not found:
        return []
    # Keys of both sorts are one cause: a layer was wrapped or renamed.
    kind, keys, _ = found[0]
    return [_finding(scene, kind, keys[0], "; ".join(message for _, _, message in found))]


def _finding(scene: Scene, kind: str, where: str | None, message: str) -> Finding:
    fix = "Build the new instance as the model is now, with any layers that were added, wrapped or pruned."
    return Finding(
        check=scene.check, kind=kind, where=where, message=message, evidence={"when": scene.when}, fix=fix
    )
