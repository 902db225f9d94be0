"""A file that cannot be used is a mistake with a cause and a remedy, never a verdict."""

import json
import sys
import zipfile
from fractions import Fraction
from io import BytesIO
from pathlib import Path

import pytest

pytest.importorskip("onnxruntime")

import numpy as np
import onnx
import safetensors.torch
import torch
from exported.exporting import Block, block_inputs, to_onnx, to_program, to_script, write_graph
from onnx import TensorProto, helper

import stillsame

ROW = (TensorProto.FLOAT, [4, 8])


@pytest.fixture
def refusal(command):
    def message(file, *options):
        np.savez("inputs.npz", *block_inputs())
        with pytest.raises(stillsame.UsageError):
            stillsame.compare(Block(), file, block_inputs())
        outcome = command("compare", str(file), str(file), "--inputs", "inputs.npz", *options)
        assert (outcome.code, outcome.out) == (2, "")
        assert Path(file).name in outcome.err and "Traceback" not in outcome.err
        return " ".join(outcome.err.split())

    return message


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("m.onnx", None, "There is no file"),
        ("m.onnx", b"", "is empty"),
        ("m.onnx", b"<html>Not found</html>", "not an ONNX file"),
        ("m.onnx", b"\x08\x09", "has no graph"),
        ("m.onnx", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("m.pt2", b"hello", "not an exported model"),
        ("m.keras", b"PK\x03\x04", "Keras"),
        ("m.h5", b"\x89HDF\r\n", "Keras"),
    ],
)
def test_foreign_content(refusal, name, content, words):
    if content is not None:
        Path(name).write_bytes(content)
    assert words in refusal(name)


@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file])
def test_a_checkpoint_needs_its_model(refusal, save):
    save(Block().state_dict(), "m.pt")
    assert "weights=m.pt" in refusal("m.pt")


@pytest.mark.parametrize(("write", "name"), [(to_onnx, "m.onnx"), (to_program, "m.pt2"), (to_script, "m.pt")])
def test_a_file_cut_short(refusal, write, name):
    file = write(Block(), block_inputs(), Path(name))
    file.write_bytes(file.read_bytes()[:-700])
    assert "damaged" in refusal(file)


@pytest.mark.parametrize("write", [to_program, to_script])
def test_a_flipped_bit_in_an_archive(refusal, write):
    file = write(Block(), block_inputs(), Path("m.pt2"))
    content = bytearray(file.read_bytes())
    content[content.index(Block().first.weight.detach().numpy().tobytes())] ^= 1
    file.write_bytes(content)
    assert "damaged" in refusal(file)


def test_external_data_missing_or_cut_short(refusal):
    file, data = to_onnx(Block(), block_inputs(), Path("m.onnx")), Path("m.data")
    onnx.save(onnx.load(file), file, save_as_external_data=True, location=data.name, size_threshold=0)
    assert stillsame.compare(Block(), file, block_inputs()).verdict == "same"
    data.write_bytes(data.read_bytes()[:100])
    assert "cut short" in refusal(file)
    data.unlink()
    assert "m.data, which is missing" in refusal(file)


def test_an_operator_that_the_runtime_lacks(refusal):
    nodes = [helper.make_node("Mystery", ["x"], ["y"], domain="org.example")]
    message = refusal(write_graph(Path("m.onnx"), nodes, {"x": ROW}, {"y": ROW}, domains=["org.example"]))
    assert "does not support" in message and "Mystery" in message


def test_a_graph_with_a_loose_end(refusal):
    nodes = [helper.make_node("Add", ["x", "nowhere"], ["y"])]
    message = refusal(write_graph(Path("m.onnx"), nodes, {"x": ROW}, {"y": ROW}))
    assert "not a valid ONNX model" in message and "nowhere" in message


def test_the_missing_extra(refusal, monkeypatch):
    file = to_onnx(Block(), block_inputs(), Path("m.onnx"))
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "onnx extra" in refusal(file)


def rewritten(part, change):
    """A saved program with one of its entries changed."""
    with zipfile.ZipFile(to_program(Block(), block_inputs(), Path("sound.pt2"))) as old:
        entries = {name: old.read(name) for name in old.namelist()}
    with zipfile.ZipFile("m.pt2", "w") as new:
        for name, content in entries.items():
            new.writestr(name, change(content) if part in name else content)
    return "m.pt2"


def with_an_object(content):
    args, kwargs = torch.load(BytesIO(content))
    args[0].note = Fraction(1, 3)
    torch.save((args, kwargs), buffer := BytesIO())
    return buffer.getvalue()


def with_a_guard(content):
    return json.dumps({**json.loads(content), "guards_code": ["print('hello') is None"]})


@pytest.mark.parametrize(
    ("part", "change", "words"),
    [("sample_inputs/", with_an_object, "pickled objects"), ("models/", with_a_guard, "Python code")],
)
def test_a_program_that_would_run_code_needs_trust(refusal, command, part, change, words):
    message = refusal(rewritten(part, change))
    assert words in message and "--trust-pickle" in message
    assert command("compare", "sound.pt2", "sound.pt2", "--inputs", "inputs.npz").code == 0
    assert command("compare", "sound.pt2", "m.pt2", "--inputs", "inputs.npz", "--trust-pickle").code == 0


def test_a_program_with_an_unknown_operator(refusal):
    file = rewritten("models/", lambda content: content.replace(b"aten.gelu", b"absent.mystery"))
    assert "absent.mystery" in refusal(file)
