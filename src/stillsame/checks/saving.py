"""The round trips through a real file, one for each format. Each also looks at the original after saving."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from stillsame.checks.context import CheckContext
from stillsame.checks.damage import damage, with_outputs
from stillsame.comparison.causes.labels import Relation, SideLabels
from stillsame.comparison.result import Result
from stillsame.core.capabilities import Loaded, Saveable, SavesItsOwnWay, modes_of, needs
from stillsame.core.drafts import temporary_folder
from stillsame.errors import NotApplicable, StepFailed
from stillsame.report import Finding
from stillsame.wording import count, listing


def state_dict(context: CheckContext) -> Result:
    return _into_fresh(context, "state-dict", "torch", "after save and load")


def safetensors(context: CheckContext) -> Result:
    return _into_fresh(context, "safetensors", "safetensors", "after save and load through safetensors")


def hdf5(context: CheckContext) -> Result:
    return _into_fresh(context, "hdf5", "hdf5", "after save and load through HDF5")


def pretrained(context: CheckContext) -> Result:
    return _reopened(
        context, "pretrained", "pretrained", "reload", "after save_pretrained and from_pretrained"
    )


def pickle(context: CheckContext) -> Result:
    return _reopened(context, "pickle", "pickle", "copy", "after pickling")


def checkpoint(context: CheckContext) -> Result:
    save, load = context.options.save, context.options.load
    if save is not None and load is not None:
        return _reopened(context, "checkpoint", (save, load), "reload", "after your own save and load")
    if isinstance(context.runner, SavesItsOwnWay) and (suffix := context.runner.whole_format):
        return _reopened(
            context, "checkpoint", suffix, "reload", f"after save and load through a {suffix} file"
        )
    raise NotApplicable("no save and load of your own were given")


_SCRAMBLED = (
    "No new instance with other weights could be built, so checkpoints were loaded into a copy whose saved "
    "state was scrambled. That proves less, as it misses what is never saved: pass fresh=."
)
_SAME_INSTANCE = "load(path) returned the instance that was saved. That proves less: have it build a new one."


@contextmanager
def _saved(
    context: CheckContext, check: str, how: str | Callable[[Any, Path], object]
) -> Iterator[tuple[Path, Result]]:
    """The file, and what writing it did to the model."""
    context.require_module()
    with temporary_folder() as folder:
        path = folder / "checkpoint"
        afterwards, harm = needs(context.runner, Saveable).save(how, path), Result("identical")
        if afterwards is not context.runner:
            labels = SideLabels(
                check, "after-block", "the model before", "the model after", "after saving alone"
            )
            harm = with_outputs(
                damage(context.runner, afterwards, labels), context.held_against(afterwards, labels)
            )
        del afterwards  # it holds a copy of the weights
        yield path, harm


def _into_fresh(context: CheckContext, check: str, file_format: str, when: str) -> Result:
    """For formats that hold the state alone."""
    labels = SideLabels(check, "reload", "the model", "the reloaded copy", when)
    with _saved(context, check, file_format) as (path, harm):
        fresh, is_new = context.fresh(), context.builds_anew
        try:
            loaded = needs(fresh, Saveable).load(file_format, path, modes_of(context.runner))
        except StepFailed as failure:
            return Result.worst([harm, _refused(labels, failure)])
        misfits = _misfit_keys(loaded, labels)
        result = (
            Result("differs", findings=misfits) if misfits else context.held_against(loaded.runner, labels)
        )
        del fresh, loaded
        if context.options.new_process and file_format == "torch" and not result.findings:
            labels = SideLabels(check, "reload", "the model", "the reloaded copy", f"{when} in a new process")
            with context.options.new_process(path, modes_of(context.runner)) as elsewhere:
                result = Result.worst([result, context.held_against(elsewhere, labels)])
    result.notes += [] if is_new else [_SCRAMBLED]
    return Result.worst([harm, _with_own_fix(result, context)])


def _reopened(
    context: CheckContext,
    check: str,
    how: str | tuple[Callable[[Any, Path], object], Callable[[Path], object]],
    relation: Relation,
    when: str,
) -> Result:
    """For formats, and the user's own save and load, that give a whole model back."""
    labels = SideLabels(check, relation, "the model", "the reloaded copy", when)
    save, load = (how, how) if isinstance(how, str) else how
    context.forget_fresh()
    with _saved(context, check, save) as (path, harm):
        try:
            copy, is_new = needs(context.runner, Saveable).reopen(load, path)
        except StepFailed as failure:
            return Result.worst([harm, _refused(labels, failure)])
        result = context.held_against(copy, labels)
    result.notes += [] if is_new else [_SAME_INSTANCE]
    return Result.worst([harm, _with_own_fix(result, context)])


def _with_own_fix(result: Result, context: CheckContext) -> Result:
    if not isinstance(runner := context.runner, SavesItsOwnWay):
        return result
    fixed = [replace(f, fix=runner.how_to_keep) if f.kind == "unsaved-state" else f for f in result.findings]
    return replace(result, findings=fixed)


def _refused(labels: SideLabels, failure: StepFailed) -> Result:
    message = f"the model's own checkpoint does not load: {failure}"
    return Result("differs", findings=[_finding(labels, "load-fails", None, message)])


def _misfit_keys(loaded: Loaded, labels: SideLabels) -> list[Finding]:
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
    return [_finding(labels, kind, keys[0], "; ".join(message for _, _, message in found))]


def _finding(labels: SideLabels, kind: str, where: str | None, message: str) -> Finding:
    fix = "Build the new instance as the model is now, with any layers that were added, wrapped or pruned."
    return Finding(
        check=labels.check, kind=kind, where=where, message=message, evidence={"when": labels.when}, fix=fix
    )
