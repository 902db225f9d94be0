"""Writes a model to a file and reads it back, in each format that users keep models in."""

from __future__ import annotations

import importlib.util
import io
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import nn

from stillsame.backends.torch.arrays import dtype_name
from stillsame.backends.torch.private import has_own_state_dict, storage_key
from stillsame.backends.torch.quiet import quiet
from stillsame.backends.torch.state import device_maps
from stillsame.backends.torch.state.fresh import is_pretrained_model, saved_tensors
from stillsame.backends.torch.state.placement import Placement
from stillsame.errors import NotApplicable, NothingToCheck, refusal_skips

Misfits = tuple[list[str], list[str]]


# A mapped file is no further copy of the weights in memory, but Windows cannot delete one.
_MAPS_FILES = os.name != "nt"


def _load_state(model: nn.Module, state: dict[str, Any]) -> Misfits:
    keys = model.load_state_dict(state, strict=False)
    return list(keys.missing_keys), list(keys.unexpected_keys)


@contextmanager
def _without_checksums() -> Iterator[None]:
    """They take most of the time of `torch.save`, and `torch.load` does not read them."""
    checksums = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(False)
    try:
        yield
    finally:
        torch.serialization.set_crc32_options(checksums)


def _save(value: object, path: Path) -> None:
    with _without_checksums():
        torch.save(value, path)


def _unpickled(path: Path) -> Any:
    # The file is the one just written, so unpickling it runs nothing that the model did not bring.
    return torch.load(path, weights_only=False)


def _load_torch(model: nn.Module, path: Path) -> Misfits:
    # So that it takes no room on an accelerator. A model with its own way to load may keep what it is given.
    device = None if any(map(has_own_state_dict, model.modules())) else "cpu"
    return _load_state(model, torch.load(path, device, weights_only=False, mmap=_MAPS_FILES))


def _write_safetensors(model: nn.Module, path: Path) -> None:
    with refusal_skips("safetensors"):
        safetensors.torch.save_model(model, str(path))  # unlike save_file, it takes tied weights


def _load_safetensors(model: nn.Module, path: Path) -> Misfits:
    # Not `load_model`, which refuses a new instance with lazy layers or partly shared memory.
    saved = safetensors.torch.load_file(path)
    missing, unexpected = _load_state(model, saved)
    memory = {key: storage_key(tensor) for key, tensor in saved_tensors(model).items()}
    filled = {memory[key] for key in saved if key in memory} - {None}
    return [key for key in missing if memory.get(key) not in filled], unexpected  # ties are saved once


def _write_hdf5(model: nn.Module, path: Path) -> None:
    if importlib.util.find_spec("h5py") is None:
        raise NotApplicable("h5py is not installed")
    import h5py

    # After a write to a full disk has failed, HDF5 crashes the process as it exits.
    with h5py.File(content := io.BytesIO(), "w", track_order=True, alignment_interval=64) as file:
        for number, (key, tensor) in enumerate(model.state_dict().items()):
            with refusal_skips("HDF5"):
                narrow = tensor.is_floating_point() and tensor.dtype.itemsize < 4
                values = (tensor.float() if narrow else tensor).numpy(force=True)
            # By number, since a slash in a key would open a group.
            file.create_dataset(str(number), data=values).attrs.update(
                key=key, dtype=dtype_name(tensor.dtype)
            )
    path.write_bytes(content.getbuffer())


def _load_hdf5(model: nn.Module, path: Path) -> Misfits:
    import h5py

    mapped = np.memmap(path, mode="c") if _MAPS_FILES else None

    def values(data: Any) -> Any:
        if mapped is None or not data.ndim or (start := data.id.get_offset()) is None:
            return data[...]
        return mapped[start : start + data.nbytes].view(data.dtype).reshape(data.shape)

    with h5py.File(path, "r") as file:
        state = {
            data.attrs["key"]: torch.as_tensor(values(data)).to(getattr(torch, data.attrs["dtype"]))
            for data in file.values()
        }
    return _load_state(model, state)


def _write_pickle(model: nn.Module, path: Path) -> None:
    with refusal_skips("pickle"):
        _save(model, path)


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging._tqdm_active
    logging.set_verbosity_error()
    logging._tqdm_active = False  # the public switch also overwrites the hub library's own setting
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging._tqdm_active = bars


def _write_pretrained(model: Any, path: Path) -> None:
    if not is_pretrained_model(model):
        raise NothingToCheck("it is not a transformers model")
    with _quiet_transformers(), refusal_skips("save_pretrained"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Attempting to save a model with offloaded modules")
        model.save_pretrained(path)


def _open_pretrained(model: Any, path: Path) -> Any:
    placement = Placement.of(model.modules())
    attention = model.config._attn_implementation  # chosen at loading, never saved
    options: dict[str, Any] = {"dtype": placement.dtype, "attn_implementation": attention}
    if device_maps.is_dispatched(model.modules()) and hasattr(model, "hf_device_map"):
        # It may go on reading from the checkpoint, so it is of use only while that is there.
        with _quiet_transformers(), quiet():
            return type(model).from_pretrained(
                path, device_map=model.hf_device_map, offload_folder=path.with_name("offload"), **options
            )
    with _quiet_transformers():
        loaded = type(model).from_pretrained(path, **options)
    copies: set[int | None] = set()

    def copied(tensor: torch.Tensor) -> torch.Tensor:
        if storage_key(tensor) not in copies:  # a tied weight comes by twice
            tensor = tensor.data.to(placement.device, copy=True)  # a quantised parameter has its own `to`
            copies.add(storage_key(tensor))
        return tensor

    # Its weights may be mapped from the file, which is about to be deleted.
    return loaded._apply(copied)


WRITERS: dict[str, Callable[[Any, Path], object]] = {
    "torch": lambda model, path: _save(model.state_dict(), path),
    "safetensors": _write_safetensors,
    "hdf5": _write_hdf5,
    "pickle": _write_pickle,
    "pretrained": _write_pretrained,
}
# These fill an instance that is there already.
LOADERS: dict[str, Callable[[nn.Module, Path], Misfits]] = {
    "torch": _load_torch,
    "safetensors": _load_safetensors,
    "hdf5": _load_hdf5,
}
# These make their own, given the model that was saved.
OPENERS: dict[str, Callable[[Any, Path], Any]] = {
    "pickle": lambda model, path: _unpickled(path),
    "pretrained": _open_pretrained,
}
