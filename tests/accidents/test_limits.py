"""Past a limit the refusal is quick and needs little memory. Up to it, things work."""

import io
import json
import os
import subprocess
import sys
import zipfile
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
from targets.target_fixtures import write
from torch import nn

import stillsame
from stillsame.core import limits
from stillsame.targets.spec import parse_target

pytestmark = pytest.mark.usefixtures("workspace")


def sparse(name, start, size):
    """It takes no room on the disk."""
    Path(name).write_bytes(start)
    os.truncate(name, size)
    return name


def npy_header(shape):
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), header)
    return file.getvalue()


def npz(name, content, *, stated_size=None, method=zipfile.ZIP_DEFLATED):
    """What a member says that it unpacks to is all that a reader can know in advance."""
    with zipfile.ZipFile(name, "w", method) as archive:
        archive.writestr("x.npy", content)
        archive.getinfo("x.npy").file_size = stated_size or len(content)
    return name


def brackets(depth, inside="1"):
    return "[" * depth + inside + "]" * depth


def refusals():
    huge, rows = limits.LARGEST_ARRAYS + 1024, limits.LARGEST_ARRAYS // 16 + 1
    long_header = b"\x93NUMPY\x02\x00" + (2**31).to_bytes(4, "little")
    inputs = {
        sparse("big.npy", npy_header((rows, 4)), huge): "over the limit of 4,096 MiB",
        sparse("big.safetensors", b"", huge): "over the limit of 4,096 MiB",
        npz("big.npz", npy_header((rows, 4)), stated_size=huge): "over the limit of 4,096 MiB",
        sparse("lying.npy", npy_header((10**12, 4)), 256): "header states 16,000,000,000,000 bytes",
        npz("lying.npz", npy_header((10**8, 4))): "header states 1,600,000,000 bytes",
        sparse("long.npy", long_header, 2**31 + 99): "header states a length",
        npz("bzip.npz", npy_header((0,)), method=zipfile.ZIP_BZIP2): "NumPy never writes",
        sparse("big.json", b"[", limits.LARGEST_TEXT + 1): "over the limit of 256 MiB",
        sparse("big.txt", b"one", limits.LARGEST_TEXT + 1): "over the limit of 16 MiB",
        write("deep.json", brackets(limits.DEEPEST + 1)): "limit of 100 levels",
        write("deeper.json", brackets(10**6)): "limit of 100 levels",
        write("axes.json", brackets(70)): "more axes than an array can",
        sparse("allowed.npy", npy_header((2**26, 4)), 2**30 + 128): "Memory ran out",
    }
    write("pyproject.toml", f"[tool.stillsame]\ntargets = {brackets(10**5)}")
    header = sparse("big.trace", (2**31).to_bytes(8, "little") + b"{", 2**32)
    pair = ("compare", "mlp.py:build", "mlp.py:build", "--map")
    return {
        **{("check", "mlp.py:bare", "--inputs", str(file)): words for file, words in inputs.items()},
        ("diff", header, header): "at most 64 MiB",
        (*pair, "big.json"): "over the limit of 4 MiB",
        (*pair, "deeper.json"): "limit of 100 levels",
        ("check",): "nested too deeply",
        ("check", "mlp.py:build" + ",a=1" * 10**5): "over the limit of 4,096",
        ("check", "mlp.py:build,a=" + "," * 4000): "is not an argument",
        ("check", "mlp.py:build,a=" + brackets(limits.DEEPEST + 1)): "limit of 100 levels",
        ("check", "mlp.py:build,a=" + brackets(2000)): "limit of 100 levels",
        ("check", f"{write('loop.py', LOOP)}:build"): "hold themselves",
    }


LOOP = """
    def build():
        inputs = [1.0] * 1000
        inputs += [inputs, inputs]
        return len, inputs
"""


@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space")
def test_refusals_are_quick_under_a_cap_on_memory():
    expected = refusals()
    result = subprocess.run(
        [sys.executable, Path(__file__).with_name("capped.py")],
        input=json.dumps([("compare", "mlp.py:build", "mlp.py:build"), *expected]),
        capture_output=True,
        text=True,
        timeout=120,
        check=True,
    )
    first, *endings = json.loads(result.stdout)
    assert first[0] == 0
    for (arguments, words), (code, said, seconds) in zip(expected.items(), endings, strict=True):
        assert code == 2 and words in said and seconds < 2, (arguments[-1][:40], said, seconds)


def test_the_manual_states_each_limit():
    manual = (Path(__file__).parents[2] / "docs" / "limits.md").read_text()
    for name, value in vars(limits).items():
        if name.startswith(("LARGEST", "LONGEST", "DEEPEST")):
            stated = f"{value // limits.MIB:,} MiB" if name.startswith("LARGEST") else f"{value:,} "
            assert f"| {stated}" in manual, name


def nested(value, depth):
    for _ in range(depth):
        value = [value]
    return value


class Innermost(nn.Linear):
    def forward(self, x):
        return self.forward(x[0]) if isinstance(x, list) else super().forward(x)


def test_inputs_and_arguments_at_the_limit_work():
    model, x = Innermost(2, 2), nested(torch.ones(3, 2), limits.DEEPEST)
    assert stillsame.check(model, x, checks="inputs,repeat,batch,state-dict")
    stillsame.record(model, x, "a.trace")
    assert stillsame.diff("a.trace", "a.trace")
    assert parse_target(f"mlp.py:build,a={brackets(limits.DEEPEST)}").arguments == {
        "a": nested(1, limits.DEEPEST)
    }
    with pytest.raises(stillsame.UsageError, match="limit of 100 levels"):
        stillsame.summary(model, [x])


Pair = namedtuple("Pair", "x outputs")


def holding_itself(x):
    outputs = {"x": x}
    outputs["all"] = Pair(x, outputs)
    return outputs


@pytest.mark.parametrize("wrap", [holding_itself, lambda x: [x, nested(x, 5000)]], ids=["itself", "deep"])
def test_outputs_that_have_no_end_are_judged_as_far_as_they_go(wrap):
    report = stillsame.compare(wrap, wrap, torch.ones(2))
    assert report.verdict == "inconclusive" and "cannot be compared" in report.checks[0].reason
    assert stillsame.compare(wrap, lambda x: wrap(x + 1), torch.ones(2)).verdict == "differs"


def test_a_model_may_hold_a_container_that_holds_itself():
    model = nn.Linear(2, 2)
    model.notes = holding_itself(torch.ones(2))
    assert stillsame.check(model, torch.ones(3, 2)).verdict == "same"
    assert model.notes["all"].outputs is model.notes
