"""Writes a model to a file and reads it back, in each format that the environment has a library for."""

from __future__ import annotations

import importlib
import inspect
import os
from typing import Any

import torch

from ...errors import NotApplicable, refusal_skips
from ...portable.framework import Framework
from ...portable.pretrained import is_pretrained_model
from .. import pretrained


def save(framework: Framework, model: Any, file_format: str, path: str) -> None:
    if file_format == "torch":
        torch.save(model.state_dict(), path)
    elif file_format == "pickle":
        with refusal_skips("pickle"):
            torch.save(model, path)
    elif file_format == "safetensors":
        library = _library("safetensors.torch")
        with refusal_skips("safetensors"):
            library.save_model(model, path)  # unlike save_file, it takes tied weights
    elif file_format == "hdf5":
        with _library("h5py").File(path, "w") as file, refusal_skips("HDF5"):
            for number, (key, tensor) in enumerate(model.state_dict().items()):
                # By number, since a slash in a key would open a group.
                data = file.create_dataset(str(number), data=framework.array(tensor))
                data.attrs.update(key=key, dtype=framework.dtype(tensor))
    elif file_format == "pretrained" and is_pretrained_model(model):
        os.mkdir(path)  # early versions do not make it
        with refusal_skips("save_pretrained"):
            model.save_pretrained(path)
    else:
        raise NotApplicable(
            f"it is not a {'transformers' if file_format == 'pretrained' else file_format} model"
        )


def read(framework: Framework, model: Any, file_format: str, path: str) -> Any:
    if file_format == "hdf5":
        with _library("h5py").File(path, "r") as file:
            return {d.attrs["key"]: framework.tensor(d[...], d.attrs["dtype"], "cpu") for d in file.values()}
    if file_format != "safetensors":
        return _unpickled(path)
    # Tied weights are saved once, and loading one of them fills the others.
    saved, own = _library("safetensors.torch").load_file(path), model.state_dict()
    tensors = {key: value for key, value in own.items() if isinstance(value, torch.Tensor)}
    filled = {framework.memory(tensors[key]): value for key, value in saved.items() if key in tensors}
    return {
        **{k: filled[framework.memory(t)] for k, t in tensors.items() if framework.memory(t) in filled},
        **saved,
    }


def reopen(model: Any, file_format: str, path: str) -> Any:
    return pretrained.reopened(model, path) if file_format == "pretrained" else _unpickled(path)


def _unpickled(path: str) -> Any:
    # The file is the one just written, so unpickling it runs nothing that the model did not bring.
    has_switch = "weights_only" in inspect.signature(torch.load).parameters
    return torch.load(path, weights_only=False) if has_switch else torch.load(path)


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise NotApplicable(f"{name.partition('.')[0]} is not installed in that environment") from None
