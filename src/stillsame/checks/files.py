"""The round trips through a file, one for each format."""

from __future__ import annotations

from stillsame.checks.context import CheckContext
from stillsame.checks.round_trip import into_fresh, reopened
from stillsame.comparison.result import Result
from stillsame.core.capabilities import SavesItsOwnWay
from stillsame.errors import NotApplicable


def state_dict(context: CheckContext) -> Result:
    return into_fresh(context, "state-dict", "torch", "after save and load")


def safetensors(context: CheckContext) -> Result:
    return into_fresh(context, "safetensors", "safetensors", "after save and load through safetensors")


def hdf5(context: CheckContext) -> Result:
    return into_fresh(context, "hdf5", "hdf5", "after save and load through HDF5")


def pretrained(context: CheckContext) -> Result:
    return reopened(
        context, "pretrained", "pretrained", "reload", "after save_pretrained and from_pretrained"
    )


def pickle(context: CheckContext) -> Result:
    return reopened(context, "pickle", "pickle", "copy", "after pickling")


def checkpoint(context: CheckContext) -> Result:
    save, load = context.options.save, context.options.load
    if save is not None and load is not None:
        return reopened(context, "checkpoint", (save, load), "reload", "after your own save and load")
    if isinstance(context.runner, SavesItsOwnWay) and (suffix := context.runner.whole_format):
        return reopened(
            context, "checkpoint", suffix, "reload", f"after save and load through a {suffix} file"
        )
    raise NotApplicable("no save and load of your own were given")
