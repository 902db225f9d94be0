"""A new back end is numpy_net.py and the one line in `registered`. Everything else must then work."""

import numpy as np
import pytest
import torch
from backends import contract, numpy_net
from backends.contract import X
from backends.test_torch_contract import torch_net
from cli.conftest import command, workspace  # noqa: F401

import stillsame
from stillsame.backends import registry


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    backend = registry.FileBackend.for_suffix(".npnet", "backends.numpy_net:NumpyNet")
    monkeypatch.setattr(registry, "FILES", [*registry.FILES, backend])


def saved(path, seed=0, epsilon=contract.EPSILON, change=0.0):
    fc1, norm, (weight, bias) = contract.weights(seed).values()
    hidden = [("linear", fc1), ("layer_norm", (*norm, np.float32(epsilon))), ("tanh", ())]
    weight[0, 0] += change
    return numpy_net.save(path, [*hidden, ("linear", (weight, bias))])


@pytest.fixture
def files(tmp_path):
    """A net, its twin, and one with a changed weight."""
    changes = {"net": 0.0, "twin": 0.0, "changed": 1.0}
    return [saved(tmp_path / f"{name}.npnet", change=change) for name, change in changes.items()]


class TestOutputsOnly(contract.Contract):
    exported, promised = True, (contract.BindsInputs,)

    @pytest.fixture(autouse=True)
    def _folder(self, tmp_path):
        self.folder = tmp_path

    def runner(self, *, seed=0, epsilon=contract.EPSILON):
        return registry.runner_for(saved(self.folder / f"{seed}-{epsilon}.npnet", seed, epsilon), "model")


def test_compare(files):
    net, twin, changed = files
    assert stillsame.compare(net, twin, X).verdict == "same"
    assert stillsame.compare(net, changed, {"x": X}).verdict == "differs"


def test_a_small_change_needs_a_side_that_measures_rounding(files, tmp_path):
    changed = saved(tmp_path / "small.npnet", change=1e-3)
    assert stillsame.compare(files[0], changed, X).verdict == "inconclusive"
    assert stillsame.compare(torch_net(), changed, torch.tensor(X)).verdict == "differs"


@pytest.mark.parametrize("order", [1, -1])
def test_compare_with_the_torch_model(files, order):
    net, _, changed = files
    assert stillsame.compare(*(torch_net(), net)[::order], torch.tensor(X)).verdict == "same"
    assert stillsame.compare(*(torch_net(), changed)[::order], torch.tensor(X)).verdict == "differs"


def test_record_and_diff(files):
    net, twin, changed = traces = [file.with_suffix(".trace") for file in files]
    for file, trace in zip(files, traces, strict=True):
        stillsame.record(file, X, trace)
    assert stillsame.diff(net, twin).verdict == "same"
    assert stillsame.diff(net, changed).verdict == "differs"


def test_check_runs_what_applies_and_says_why_not_the_rest(files):
    report = stillsame.check(files[0], X)
    checks = {check.name: check for check in report.checks}
    assert not report.findings and checks["repeat"].status == "identical"
    # NumPy may round a row alone otherwise than in a batch, and there is no float64 run to settle that.
    assert checks["batch"].status == "identical" or "rounding could not be measured" in checks["batch"].reason
    assert checks["state-dict"].status == "skipped" and "a .npnet file" in checks["state-dict"].reason


def test_check_finds_rows_that_mix(files, monkeypatch):
    monkeypatch.setitem(numpy_net.LAYERS, "tanh", lambda x: np.tanh(x - x.mean(0)))
    assert [finding.check for finding in stillsame.check(files[0], X).findings] == ["batch"]


def test_the_command_line(files, command, tmp_path):  # noqa: F811
    def code(*arguments):
        return command(*map(str, arguments)).code

    net, twin, changed = files
    np.savez(tmp_path / "inputs.npz", x=X)
    inputs = "--inputs", tmp_path / "inputs.npz"
    assert (code("compare", net, twin, *inputs), code("compare", net, changed, *inputs)) == (0, 1)
    assert code("check", net, *inputs, "--checks", "inputs,repeat") == 0
    for file in (net, changed):
        assert code("record", file, *inputs, "-o", file.with_suffix(".trace")) == 0
    assert code("diff", net.with_suffix(".trace"), changed.with_suffix(".trace")) == 1
    assert "There is no file absent.npnet" in command("check", "absent.npnet").err


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"z": X}, "lack x"),
        ((X, X), "takes 1 input, not 2"),
        (("text",), "no array of numbers"),
        ("text", "no file text"),
    ],
)
def test_a_mistake_in_the_call_is_named(files, inputs, message):
    with pytest.raises(stillsame.UsageError, match=message):
        stillsame.compare(*files[:2], inputs)


def test_a_damaged_file_is_named(tmp_path):
    (tmp_path / "bad.npnet").write_bytes(b"\x08 starts as an ONNX file does")
    with pytest.raises(stillsame.UsageError, match=r"Opening .*bad\.npnet"):
        stillsame.check(tmp_path / "bad.npnet", X)


def test_running_closes_what_it_opened_and_nothing_else(files):
    with registry.running(files[0], "model") as runner:
        assert runner.archive.zip is not None
    assert runner.archive.zip is None
    with registry.running(registry.open_file(files[0]), "model") as runner:
        pass
    assert runner.archive.zip is not None
