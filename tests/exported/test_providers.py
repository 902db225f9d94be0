"""ONNX Runtime's providers and sessions, and what is said of formats and runtimes that are not there."""

import os
import sys
from pathlib import Path

import pytest

pytest.importorskip("onnxruntime")

import numpy as np
import onnxruntime
from exported.exporting import Block, block_inputs, to_onnx

import stillsame
from stillsame.backends.runtimes import onnx as onnx_back_end
from stillsame.backends.runtimes.onnx.providers import fallback_note

AVAILABLE = onnxruntime.get_available_providers()


@pytest.fixture
def file(tmp_path):
    return to_onnx(Block(), block_inputs(), tmp_path / "m.onnx")


def test_the_cpu_provider_by_either_name(file):
    for name in ("cpu", "CPUExecutionProvider"):
        assert stillsame.compare(Block(), f"{file},provider={name}", block_inputs()).verdict == "same"


@pytest.mark.skipif("CUDAExecutionProvider" in AVAILABLE, reason="this build has CUDA")
@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ("provider=cuda", "lacks CUDAExecutionProvider.*Install onnxruntime-gpu"),
        ("provider=tensort", "Did you mean 'tensorrt'"),
        ("device=cuda", "no argument named device. It takes provider"),
    ],
)
def test_a_provider_that_is_missing_or_misspelt(file, argument, words):
    with pytest.raises(stillsame.UsageError, match=words):
        stillsame.compare(Block(), f"{file},{argument}", block_inputs())


@pytest.mark.skipif("AzureExecutionProvider" not in AVAILABLE, reason="no provider that takes no node")
def test_a_provider_that_leaves_every_node_to_the_cpu(file):
    """It has kernels only for its own operators, and so does nothing with this graph."""
    with pytest.raises(stillsame.UsageError, match=r"takes no node.*all of it on the CPU"):
        stillsame.compare(Block(), f"{file},provider=azure", block_inputs())


def test_a_provider_that_did_not_start(file):
    with pytest.raises(stillsame.UsageError, match="did not start"):
        fallback_note(
            onnxruntime.InferenceSession(file, providers=AVAILABLE[-1:]), "CUDAExecutionProvider", file
        )


def test_a_session_is_a_side_and_its_providers_are_said(file):
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    report = stillsame.compare(Block(), session, block_inputs())
    assert report.verdict == "same" and "The session has CPUExecutionProvider alone." in report.notes
    assert stillsame.compare(Block(eps=0.1), session, block_inputs()).verdict == "differs"


def test_a_function_may_build_a_session_for_the_command(file, command):
    Path("sides.py").write_text(
        f"import onnxruntime\ndef build():\n    return onnxruntime.InferenceSession({str(file)!r})"
    )
    np.savez("inputs.npz", *block_inputs())
    assert command("compare", str(file), "sides.py:build", "--inputs", "inputs.npz").code == 0


def test_onnxruntime_is_imported_with_its_telemetry_off(tmp_path, monkeypatch):
    (tmp_path / "onnxruntime.py").write_text("import os\nSEEN = os.environ.get('ORT_DISABLE_TELEMETRY')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "onnxruntime")
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    onnx_back_end._import_without_telemetry()
    assert sys.modules["onnxruntime"].SEEN == "1" and "ORT_DISABLE_TELEMETRY" not in os.environ


@pytest.mark.parametrize(
    ("name", "start", "module", "extra"),
    [
        ("m.xml", b'\xef\xbb\xbf<?xml version="1.0"?>\r\n<net name="m">', "openvino", "openvino"),
        ("m.tflite", b"\x1c\0\0\0TFL3", "ai_edge_litert", "litert"),
        ("model", b"\x08\0\0\0ET12", "executorch", "executorch"),
    ],
)
def test_a_missing_runtime_gets_its_install_command(tmp_path, monkeypatch, name, start, module, extra):
    (path := tmp_path / name).write_bytes(start)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(stillsame.UsageError, match=rf"pip install '\.\[{extra}\]'"):
        stillsame.compare(Block(), path, block_inputs())


@pytest.mark.parametrize(
    ("name", "start", "words"),
    [
        ("m.mlmodel", b"\x08\x04\x12", "a Core ML model"),
        ("m.engine", b"ftrt\0\0", "a TensorRT engine"),
        ("saved_model.pb", b"\x08\x01\x12", "a TensorFlow graph"),
        ("m.param", b"7767517\n3 3", "an ncnn model"),
    ],
)
def test_a_format_that_is_not_read_is_not_called_damaged(tmp_path, name, start, words):
    (path := tmp_path / name).write_bytes(start)
    with pytest.raises(stillsame.UsageError, match=f"is {words}, which stillsame does not read"):
        stillsame.compare(Block(), path, block_inputs())


def test_a_real_file_in_onnx_runtimes_own_format(file):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(saved := file.with_suffix(".ort"))
    onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    with pytest.raises(stillsame.UsageError, match="own format, which stillsame does not read"):
        stillsame.compare(Block(), saved, block_inputs())
