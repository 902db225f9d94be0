"""Tells an exported file's format from its content, with no framework loaded."""

from __future__ import annotations

import zipfile
from pathlib import Path

from stillsame.errors import UsageError, one_line

_SUPPORTED = (
    "Give an .onnx or .keras file, a .pt2 file from torch.export.save, or a file from torch.jit.save."
)
_ZIP = b"PK\x03\x04"
_HDF5 = b"\x89HDF"
_PICKLE = b"\x80"
_ONNX = b"\x08"  # the tag of the IR version, which every writer puts first


class ModelFile:
    def __init__(self, path: Path) -> None:
        self.path, self.head = path, _head(path)
        if self.head.startswith(b"version https://git-lfs"):
            raise UsageError(f"{path} is a Git LFS pointer, not the model. Fetch the file with git lfs pull.")
        self.members = _members(path) if self.head.startswith(_ZIP) else set()
        """The names of the files in it, if it is an archive."""


def is_program(file: ModelFile) -> bool:
    return bool(file.members & {"archive_format", "serialized_exported_program.json"})


def is_keras(file: ModelFile) -> bool:
    return "config.json" in file.members and bool(file.members & {"model.weights.h5", "model.weights.npz"})


def is_torchscript(file: ModelFile) -> bool:
    return "constants.pkl" in file.members


def is_onnx(file: ModelFile) -> bool:
    if file.path.suffix.lower() == ".onnx":
        return not file.head.startswith((_ZIP, _HDF5))
    return file.head.startswith(_ONNX) and not _is_checkpoint(file)


def refusal(file: ModelFile) -> UsageError:
    """For a file that no back end recognises."""
    path = file.path
    if file.head.startswith(_HDF5):
        return UsageError(
            f"{path} is an HDF5 file, which holds weights alone or a Keras 2 model. "
            "Load it in Keras 3, and pass the model or save it as a .keras file."
        )
    if _is_checkpoint(file):
        return UsageError(
            f"{path} is a checkpoint or a pickle, not an exported model. Load it into its model and pass "
            f"that; on the command line, write model.py:build,weights={path}."
        )
    if file.members:
        return UsageError(f"{path} is an archive that holds no exported model. {_SUPPORTED}")
    return UsageError(f"{path} is damaged or is not an exported model. {_SUPPORTED}")


def _is_checkpoint(file: ModelFile) -> bool:
    if file.members:
        return "data.pkl" in file.members
    return file.head.startswith(_PICKLE) or file.head[8:9] == b"{"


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


def _members(path: Path) -> set[str]:
    try:
        with zipfile.ZipFile(path) as archive:
            entries = archive.infolist()
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError):
        entries = []
    # In a file that is cut short, zipfile may find the end of an archive that is stored inside it.
    if not any(entry.header_offset == 0 for entry in entries):
        again = "Save it from Keras" if path.suffix == ".keras" else "Export or copy the model"
        raise UsageError(f"{path} is damaged, perhaps cut short. {again} again.")
    return {entry.filename.rpartition("/")[2] for entry in entries}
