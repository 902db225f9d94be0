"""Tells an exported file's format from its content, with no framework loaded."""

from __future__ import annotations

import zipfile
from pathlib import Path
from typing import Literal

from stillsame.errors import UsageError, one_line

Format = Literal["onnx", "pt2", "torchscript", "keras"]

_SUPPORTED = (
    "Give an .onnx or .keras file, a .pt2 file from torch.export.save, or a file from torch.jit.save."
)
_ZIP = b"PK\x03\x04"
_HDF5 = b"\x89HDF"
_PICKLE = b"\x80"
_ONNX = b"\x08"  # the tag of the IR version, which every writer puts first


def format_of(path: Path) -> Format:
    head, suffix = _head(path), path.suffix.lower()
    if head.startswith(b"version https://git-lfs"):
        raise UsageError(f"{path} is a Git LFS pointer, not the model. Fetch the file with git lfs pull.")
    if head.startswith(_HDF5):
        raise UsageError(
            f"{path} is an HDF5 file, which holds weights alone or a Keras 2 model. "
            "Load it in Keras 3, and pass the model or save it as a .keras file."
        )
    if head.startswith(_ZIP):
        return _archive_format(path)
    if suffix == ".onnx":
        return "onnx"
    if head.startswith(_PICKLE) or head[8:9] == b"{":
        raise _checkpoint(path)
    if head.startswith(_ONNX):
        return "onnx"
    raise UsageError(f"{path} is damaged or is not an exported model. {_SUPPORTED}")


def _head(path: Path) -> bytes:
    if path.is_dir():
        raise UsageError(f"{path} is a folder. {_SUPPORTED}")
    try:
        with path.open("rb") as file:
            head = file.read(32)
    except FileNotFoundError:
        raise UsageError(f"There is no file {path}. Check the path, which starts at {Path.cwd()}.") from None
    except (OSError, ValueError) as error:
        raise UsageError(f"{path} cannot be read ({one_line(error, 120)}). Check the path.") from None
    if not head:
        raise UsageError(f"{path} is empty. Export or copy the model again.")
    return head


def _archive_format(path: Path) -> Format:
    try:
        with zipfile.ZipFile(path) as archive:
            entries = archive.infolist()
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError):
        entries = []
    # In a file that is cut short, zipfile may find the end of an archive that is stored inside it.
    if not any(entry.header_offset == 0 for entry in entries):
        again = "Save it from Keras" if path.suffix == ".keras" else "Export or copy the model"
        raise UsageError(f"{path} is damaged, perhaps cut short. {again} again.")
    names = {entry.filename.rpartition("/")[2] for entry in entries}
    if names & {"archive_format", "serialized_exported_program.json"}:
        return "pt2"
    if "config.json" in names and names & {"model.weights.h5", "model.weights.npz"}:
        return "keras"
    if "constants.pkl" in names:
        return "torchscript"
    if "data.pkl" in names:
        raise _checkpoint(path)
    raise UsageError(f"{path} is an archive that holds no exported model. {_SUPPORTED}")


def _checkpoint(path: Path) -> UsageError:
    return UsageError(
        f"{path} is a checkpoint or a pickle, not an exported model. Load it into its model and pass that; "
        f"on the command line, write model.py:build,weights={path}."
    )
