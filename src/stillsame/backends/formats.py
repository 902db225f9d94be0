"""Tells an exported file's format from its content, with no framework loaded."""

from __future__ import annotations

import re
import zipfile
from pathlib import Path

from stillsame.errors import UsageError, one_line

_SUPPORTED = (
    "Give an .onnx, .xml (OpenVINO), .tflite, .pte or .keras file, a .pt2 file from torch.export.save, "
    "or a file from torch.jit.save."
)
_ZIP = b"PK\x03\x04"
_HDF5 = b"\x89HDF"
_PICKLE = b"\x80"
_ONNX = b"\x08"  # the tag of the IR version, which every writer puts first

_WRAP_IT = "Pass a function that runs it, or the model that it was made from."
# Formats that are not read: each with its suffixes, and the pattern that its start matches, if it has one.
_OTHER_FORMATS: list[tuple[str, tuple[str, ...], bytes | None, str]] = [
    (
        "a Core ML model",
        (".mlmodel",),
        None,
        "Give the ONNX file with provider=coreml, or a function that runs it.",
    ),
    (
        "a TensorRT engine",
        (".engine", ".plan", ".trt"),
        rb"[fp]trt",
        "Give the ONNX file with provider=tensorrt.",
    ),
    ("in ONNX Runtime's own format", (), rb"....ORTM", "Give the ONNX file, or pass an InferenceSession."),
    ("a compiled OpenVINO model", (".blob",), None, "Give the .xml file, or pass the CompiledModel."),
    ("a LiteRT-LM bundle", (".task",), rb"LITERTLM", "Give the .tflite file that is in it."),
    ("the data of an ExecuTorch program", (), rb"....FT\d\d", "Give a .pte file with the weights inside."),
    ("a TensorFlow graph", (".pb", ".pbtxt"), None, _WRAP_IT),
    ("a Paddle model", (".pdmodel",), None, _WRAP_IT),
    ("a Caffe model", (".caffemodel", ".prototxt"), None, _WRAP_IT),
    ("an ncnn model", (), rb"7767517\s", _WRAP_IT),
    ("an MNN model", (".mnn",), None, _WRAP_IT),
    ("a model for an NPU", (".rknn", ".hef", ".dlc"), None, _WRAP_IT),
]


class ModelFile:
    def __init__(self, path: Path) -> None:
        self.path, self.head = path, self.readable(path)
        self.members = _members(path) if self.head.startswith(_ZIP) else set()
        """The names of the files in it, if it is an archive."""

    @staticmethod
    def readable(path: Path) -> bytes:
        """Its first bytes. Raises if it is missing, empty or a pointer."""
        if (head := _head(path)).startswith(b"version https://git-lfs"):
            raise UsageError(f"{path} is a Git LFS pointer, not the model. Fetch the file with git lfs pull.")
        return head


def is_program(file: ModelFile) -> bool:
    return bool(file.members & {"archive_format", "serialized_exported_program.json"})


def is_keras(file: ModelFile) -> bool:
    return "config.json" in file.members and bool(file.members & {"model.weights.h5", "model.weights.npz"})


def is_torchscript(file: ModelFile) -> bool:
    return "constants.pkl" in file.members


def is_onnx(file: ModelFile) -> bool:
    if _other_format(file) or is_openvino(file) or is_litert(file) or is_executorch(file):
        return False
    if file.path.suffix.lower() == ".onnx":
        return not file.head.startswith((_ZIP, _HDF5))
    return file.head.startswith(_ONNX) and not holds_weights(file) and not _is_openvino_weights(file)


def is_openvino(file: ModelFile) -> bool:
    return re.match(rb"(\xef\xbb\xbf)?\s*(<[?!].*?>\s*)*<net\s", file.head, re.DOTALL) is not None


def is_litert(file: ModelFile) -> bool:
    return file.head[4:8] == b"TFL3"


def is_executorch(file: ModelFile) -> bool:
    return re.fullmatch(rb"ET\d\d", file.head[4:8]) is not None


def _is_openvino_weights(file: ModelFile) -> bool:
    return file.path.suffix.lower() == ".bin" and file.path.with_suffix(".xml").is_file()


def _other_format(file: ModelFile) -> str | None:
    """Words for a format that is known and is not read."""
    # ONNX files are saved as .pb too, and TensorFlow's SavedModel starts with the same byte.
    if file.path.suffix.lower() == ".pb" and file.head.startswith(_ONNX) and file.head[1:3] != b"\x01\x12":
        return None
    for name, suffixes, start, remedy in _OTHER_FORMATS:
        if file.path.suffix.lower() in suffixes or (start and re.match(start, file.head, re.DOTALL)):
            return f"{name}, which stillsame does not read. {remedy}"
    return None


def refusal(file: ModelFile) -> UsageError:
    """For a file that no back end recognises."""
    path = file.path
    if other := _other_format(file):
        return UsageError(f"{path} is {other}")
    if _is_openvino_weights(file):
        return UsageError(f"{path} holds the weights of an OpenVINO model. Give {path.with_suffix('.xml')}.")
    if file.head.startswith(_HDF5):
        return UsageError(
            f"{path} is an HDF5 file, which holds weights alone or a Keras 2 model. "
            "Load it in Keras 3, and pass the model or save it as a .keras file."
        )
    if holds_weights(file):
        return UsageError(
            f"{path} is a checkpoint or a pickle, not an exported model. Load it into its model and pass "
            f"that; on the command line, write model.py:build,weights={path}."
        )
    if file.members:
        return UsageError(f"{path} is an archive that holds no exported model. {_SUPPORTED}")
    return UsageError(f"{path} is damaged or is not an exported model. {_SUPPORTED}")


def holds_weights(file: ModelFile) -> bool:
    if file.members:
        return "data.pkl" in file.members
    return (file.head.startswith(_PICKLE) or file.head[8:9] == b"{") and not _is_openvino_weights(file)


def _head(path: Path) -> bytes:
    if path.is_dir():
        raise UsageError(f"{path} is a folder. {_SUPPORTED}")
    try:
        with path.open("rb") as file:
            head = file.read(1024)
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
