"""Opening GGUF files: split, renamed, damaged and lying ones, and their summary."""

import json
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest

import stillsame
from deployed.gguf_files import llama_program, write_gguf
from stillsame.backends.gguf.file import open_gguf
from stillsame.cli import main


def test_values_are_those_that_the_gguf_package_reads(converted):
    path = converted("llama", "Q4_K_M")
    file, theirs = open_gguf(path), gguf.GGUFReader(path)
    assert file.metadata["tokenizer.ggml.tokens"] == theirs.fields["tokenizer.ggml.tokens"].contents()
    assert list(file.tensors) == [tensor.name for tensor in theirs.tensors]
    for tensor in theirs.tensors:
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
        assert np.array_equal(file.tensors[tensor.name].values(), values)
        assert np.array_equal(file.tensors[tensor.name].read(7, 201), values.reshape(-1)[7:201])


def test_any_part_opens_a_split_file(converted, tmp_path):
    command = [llama_program("llama-gguf-split"), "--split-max-tensors", "8", converted(), tmp_path / "m"]
    subprocess.run(command, check=True, capture_output=True)
    first, second, third = sorted(tmp_path.iterdir())
    for part in (first, third):
        report = stillsame.compare(converted(), part, checks=["tokenizer", "config", "weights"])
        assert {check.status for check in report.checks} == {"identical"}
    with pytest.raises(stillsame.UsageError, match="its name does not say which"):
        stillsame.summary(shutil.copy(first, tmp_path / "renamed.gguf"))
    shutil.copy(third, second)
    with pytest.raises(stillsame.UsageError, match="does not say that it is part 2"):
        stillsame.summary(first)
    second.unlink()
    with pytest.raises(stillsame.UsageError, match=r"m-00002-of-00003\.gguf is missing"):
        stillsame.summary(first)


def test_the_summary_has_true_sizes_and_the_settings(converted, tmp_path, capsys):
    path = converted("llama", "Q4_K_M", "pre-tokenizer")
    summary, tensors = stillsame.summary(path), gguf.GGUFReader(path).tensors
    assert summary.parameters == sum(tensor.n_elements for tensor in tensors)
    assert summary.memory.parameters == sum(tensor.n_bytes for tensor in tensors)
    assert {layer.name: layer.dtype for layer in summary.layers}["blk.0.attn_q"] == "Q4_K"
    assert [flag.kind for flag in summary.flags] == ["default-pre-tokenizer"]
    # As Ollama keeps it.
    assert main(["summary", str(shutil.copy(converted(), tmp_path / "sha256-0a1b"))]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "rope.freq_base 100000" in text and "pre-tokenizer smollm" in text and "flag" not in text


def test_other_commands_say_what_takes_a_gguf_file(converted, capsys):
    assert main(["check", str(converted())]) == 2
    assert "only compare and summary take" in capsys.readouterr().err


def text(value):
    return struct.pack("<Q", len(value)) + value


def header(*settings, tensors=(), counts=None):
    start = b"GGUF" + struct.pack("<IQQ", 3, *(counts or (len(tensors), len(settings))))
    return start + b"".join(settings) + b"".join(tensors)


def listed(kind, length):
    return text(b"list") + struct.pack("<IIQ", 9, kind, length)


def tensor(*shape, name=b"t", kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


NAMED = text(b"general.architecture") + struct.pack("<I", 8) + text(b"llama")
DATA = bytes(4096)
LIES = {
    "is not a GGUF file": b"<!DOCTYPE html><html>Not found</html>",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "came before GGUF": b"tjgg" + DATA,
    "version 1,": b"GGUF\x01\0\0\0" + DATA,
    "big-endian": b"GGUF\0\0\0\x03" + DATA,
    "tensors, over the limit": header(counts=(2**60, 0)),
    "settings, over the limit": header(counts=(0, 2**60)),
    "its header reaches byte": header(struct.pack("<Q", 2**62)),
    "of 52, so it may be cut short": header(listed(6, 2**40)),
    "strings, over the limit": header(listed(8, 2**40)) + DATA,
    "items of type 9": header(listed(9, 1) + struct.pack("<IQ", 9, 1) * 5000),
    "unknown type 77": header(text(b"key") + struct.pack("<I", 77)),
    "twice": header(NAMED, NAMED),
    "axes": header(NAMED, tensors=[text(b"t") + struct.pack("<I", 2**31)]),
    "has type 999": header(NAMED, tensors=[tensor(32, kind=999)]),
    "cannot be Q4_K": header(NAMED, tensors=[tensor(100, kind=12)]) + DATA,
    "its tensors need": header(NAMED, tensors=[tensor(2**40, 2**40)]) + DATA,
    "overlaps": header(NAMED, tensors=[tensor(32), tensor(32, name=b"u")]) + DATA,
    "power of two": header(text(b"general.alignment") + struct.pack("<II", 4, 0)),
    "names no architecture": header(tensors=[tensor(32)]) + DATA,
    "holds no tensors": header(NAMED),
}


@pytest.mark.skipif(sys.platform != "linux", reason="it caps memory as Linux does")
def test_damaged_and_lying_files_are_refused_quickly_under_a_cap_on_memory(tiny, converted, tmp_path):
    whole = converted().read_bytes()
    cut = {"its header reaches": whole[:3000], "bytes and it has": whole[:-100], "is empty": b""}
    files = {}
    for number, (words, content) in enumerate({**LIES, **cut}.items()):
        files[words] = tmp_path / f"{number}.gguf"
        files[words].write_bytes(content)
    files["over the limit of 64 MiB"] = tmp_path / "sparse.gguf"
    with files["over the limit of 64 MiB"].open("wb") as file:
        file.write(header(listed(0, 2**32)))
        file.truncate(2**33)
    for key in ("block_count", "rope.dimension_count"):
        lie = {f"{{arch}}.{key}": 2**31}
        files[f"{key} is 2147483648"] = write_gguf(tiny(), tmp_path / f"{key}.gguf", metadata=lie)

    commands = [("compare", "hf:never/loaded", str(path)) for path in files.values()]
    result = subprocess.run(
        [sys.executable, Path(__file__).parents[1] / "accidents" / "capped.py"],
        input=json.dumps([commands[-1], *commands]),
        capture_output=True,
        text=True,
        timeout=300,
        check=True,
    )
    for words, (code, said, seconds) in zip(files, json.loads(result.stdout)[1:], strict=True):
        assert code == 2 and words in " ".join(said.split()) and seconds < 2, (words, said, seconds)


@pytest.mark.parametrize(
    "metadata",
    [
        {"{arch}.rope.freq_base": "high"},
        {"{arch}.rope.freq_base": float("nan")},
        {"{arch}.attention.head_count": 0},
        {"{arch}.attention.head_count_kv": [1, 2]},
        {"{arch}.attention.layer_norm_rms_epsilon": None},
        {"{arch}.rope.scaling.type": "other", "{arch}.rope.scaling.factor": 2.0},
        {"tokenizer.ggml.tokens": None},
        {"tokenizer.ggml.bos_token_id": 2**31, "tokenizer.ggml.add_bos_token": True},
        {"tokenizer.chat_template": "{{ ''.__class__.__mro__[1].__subclasses__() }}"},
    ],
    ids=lambda metadata: next(iter(metadata)).rpartition(".")[2],
)
def test_settings_that_make_no_sense_are_never_the_same(tiny, converted, tmp_path, metadata):
    file = write_gguf(tiny(), tmp_path / "m.gguf", metadata=metadata)
    for report in (stillsame.compare(tiny(), file), stillsame.compare(file, converted())):
        assert report.verdict != "same" and "weakref" not in str(report)
    assert stillsame.summary(file).parameters


def test_another_context_length_is_not_called_identical_without_a_word(tiny, tmp_path):
    file = write_gguf(tiny(), tmp_path / "m.gguf", metadata={"{arch}.context_length": 96})
    report = stillsame.compare(tiny(), file, checks="config")
    assert report.checks[0].reason == "apart from the context length" and "96 in b" in str(report)
