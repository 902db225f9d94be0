import json
import os
import stat
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from traces.trace_files import document_of, rewritten
from traces.trace_nets import batch, stack

import stillsame
from stillsame.traces import file as trace_file

# Written by the first release. It is never recorded again: users' traces are not either.
VERSION_1 = Path(__file__).with_name("version-1.trace")
# Written by stillsame 0.1.0 from `small()`, before headers had a checksum.
RELEASED = Path(__file__).with_name("release-0.1.0.trace")


def small(eps=1e-5):
    model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.LayerNorm(3, eps=eps)).eval()
    with torch.no_grad():
        model[0].weight.copy_(torch.arange(12).reshape(3, 4) % 5 / 8)
        model[0].bias.copy_(torch.arange(3) / 4)
    return model, torch.arange(8).reshape(2, 4) % 3 / 2


def version_1_inputs():
    return {"x": batch(), "attention_mask": (torch.arange(7) < torch.tensor([[7], [5], [6]])).long()}


def test_a_version_1_trace_still_judges(tmp_path):
    assert document_of(VERSION_1)["version"] == 1
    stillsame.record(stack(), version_1_inputs(), tmp_path / "now.trace")
    report = stillsame.diff(VERSION_1, tmp_path / "now.trace")
    assert report.verdict == "same", report
    assert not any("weights or settings" in note for note in report.notes)
    stillsame.record(stack(approximate="tanh"), version_1_inputs(), tmp_path / "now.trace")
    finding = stillsame.diff(VERSION_1, tmp_path / "now.trace").findings[0]
    assert (finding.kind, finding.where) == ("activation-variant", "blocks.0.act")


def test_a_full_trace_keeps_weights_and_results(tmp_path):
    model = stack()
    stillsame.record(model, batch(), tmp_path / "a.trace", full=True)
    kept = safetensors.numpy.load_file(tmp_path / "a.trace").values()
    for tensor in (model.head.weight, model.blocks[0].norm(batch())):
        assert any(np.array_equal(array, tensor.detach().numpy()) for array in kept)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not a trace"),
        (b"\x80\x04 a pickle", "not a trace"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (safetensors.numpy.save({"w": np.zeros(3)}), "a safetensors file, but not a trace"),
        ((2**40).to_bytes(8, "little") + b"{}", "at most 64 MiB"),
        ((10**5).to_bytes(8, "little") + b'{"a":' + b"[" * (10**5 - 5), "damaged"),
        (VERSION_1.read_bytes()[:500], "cut short"),
        (VERSION_1.read_bytes()[:-1], "cut short"),
        (VERSION_1.read_bytes()[:-4] + b"oops", "do not match their checksum"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, content, message):
    (tmp_path / "bad.trace").write_bytes(content)
    with pytest.raises(stillsame.UsageError, match=rf"bad\.trace.*{message}"):
        stillsame.diff(VERSION_1, tmp_path / "bad.trace")


def test_a_newer_version_is_refused_and_unknown_fields_are_not(tmp_path):
    document = document_of(VERSION_1)
    assert stillsame.diff(VERSION_1, rewritten(tmp_path / "a", {**document, "later": 1}, VERSION_1))
    with pytest.raises(stillsame.UsageError, match=r"version 2.*Upgrade stillsame"):
        stillsame.diff(VERSION_1, rewritten(tmp_path / "a", {"version": 2}, VERSION_1))


@pytest.mark.parametrize(
    ("accident", "raised"), [(KeyboardInterrupt, KeyboardInterrupt), (OSError, stillsame.UsageError)]
)
def test_an_interrupted_write_leaves_the_old_trace_whole(tmp_path, monkeypatch, accident, raised):
    path = tmp_path / "a.trace"
    path.write_bytes(VERSION_1.read_bytes())

    def half_written(arrays, draft, metadata):
        Path(draft).write_bytes(b"half")
        raise accident

    monkeypatch.setattr(safetensors.numpy, "save_file", half_written)
    with pytest.raises(raised):
        stillsame.record(stack(), batch(), path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == VERSION_1.read_bytes()


def test_a_trace_too_large_to_read_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr(trace_file, "LARGEST_HEADER", 1000)
    with pytest.raises(stillsame.UsageError, match="fewer batches"):
        stillsame.record(stack(), batch(), tmp_path / "a.trace")
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(os.name != "posix", reason="permission bits")
def test_a_trace_gets_the_permissions_of_any_new_file(tmp_path):
    (tmp_path / "plain").touch()
    stillsame.record(stack(), batch(), tmp_path / "a.trace")
    assert len({stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()}) == 1


def test_a_bad_path_is_refused_before_the_model_runs(tmp_path):
    (tmp_path / "model.py").write_text("precious")
    refusals = {
        tmp_path: "is a folder",
        tmp_path / "no" / "a.trace": "no folder",
        tmp_path / "model.py": "is not a trace",
        None: "Pass the path",
    }
    for path, message in refusals.items():
        with pytest.raises(stillsame.UsageError, match=message):
            stillsame.record(lambda x: pytest.fail("it ran"), batch(), path)
    with pytest.raises(stillsame.UsageError, match="no file"):
        stillsame.diff(VERSION_1, tmp_path / "absent.trace")


def test_a_trace_of_the_release_is_held_against_a_new_one(tmp_path):
    stillsame.record(*small(), tmp_path / "now.trace")
    assert stillsame.diff(RELEASED, tmp_path / "now.trace").verdict == "same"
    stillsame.record(*small(eps=1e-2), tmp_path / "now.trace")
    assert stillsame.diff(RELEASED, tmp_path / "now.trace").findings[0].where == "1.eps"


def test_a_changed_bit_in_any_byte_is_refused(tmp_path):
    path = tmp_path / "a.trace"
    stillsame.record(torch.nn.ReLU(), torch.ones(2), path)
    whole = path.read_bytes()
    assert trace_file.is_trace(path) and trace_file.read_trace(path).batches
    with path.open("rb+", buffering=0) as file:
        for at in range(8, len(whole)):
            file.seek(0)
            file.write(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
            with pytest.raises(stillsame.UsageError):
                trace_file.read_trace(path)


def test_the_checksum_survives_another_writer_of_safetensors(tmp_path):
    stillsame.record(*small(), tmp_path / "a.trace")
    whole = (tmp_path / "a.trace").read_bytes()
    end = 8 + int.from_bytes(whole[:8], "little")
    header = json.dumps(json.loads(whole[8:end]), sort_keys=True, indent=1).encode()
    (tmp_path / "b.trace").write_bytes(len(header).to_bytes(8, "little") + header + whole[end:])
    assert stillsame.diff(tmp_path / "a.trace", tmp_path / "b.trace").verdict == "same"


@pytest.mark.parametrize(
    ("sound", "damaged"),
    [(b'shape\\":[2,4]', b'shape\\":[3,4]'), (b'"shape":[2,3]', b'"shape":[3,2]'), (b'"F32"', b'"I32"')],
)
def test_a_trace_without_a_checksum_is_refused_where_it_contradicts_itself(tmp_path, sound, damaged):
    (tmp_path / "a.trace").write_bytes(RELEASED.read_bytes().replace(sound, damaged, 1))
    with pytest.raises(stillsame.UsageError, match=r"damaged trace.*than it states"):
        stillsame.diff(RELEASED, tmp_path / "a.trace")
