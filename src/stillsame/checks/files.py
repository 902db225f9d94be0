"""The round trips through a file, one for each format."""

from __future__ import annotations

from stillsame.backends.conversion import SavesItsOwnWay
from stillsame.backends.protocol import NotApplicable
from stillsame.checks.results import Result
from stillsame.checks.round_trip import into_fresh, reopened
from stillsame.checks.trial import Trial


def state_dict(trial: Trial) -> Result:
    return into_fresh(trial, "state-dict", "torch", "after save and load")


def safetensors(trial: Trial) -> Result:
    return into_fresh(trial, "safetensors", "safetensors", "after save and load through safetensors")


def hdf5(trial: Trial) -> Result:
    return into_fresh(trial, "hdf5", "hdf5", "after save and load through HDF5")


def pretrained(trial: Trial) -> Result:
    return reopened(trial, "pretrained", "pretrained", "reload", "after save_pretrained and from_pretrained")


def pickle(trial: Trial) -> Result:
    return reopened(trial, "pickle", "pickle", "copy", "after pickling")


def checkpoint(trial: Trial) -> Result:
    save, load = trial.options.save, trial.options.load
    if save is not None and load is not None:
        return reopened(trial, "checkpoint", (save, load), "reload", "after your own save and load")
    if isinstance(trial.subject, SavesItsOwnWay) and (suffix := trial.subject.whole_format):
        return reopened(trial, "checkpoint", suffix, "reload", f"after save and load through a {suffix} file")
    raise NotApplicable("no save and load of your own were given")
