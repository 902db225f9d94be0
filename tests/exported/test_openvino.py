"""OpenVINO files and objects. On a CPU with bfloat16 it computes in that by default; all pass either way."""

import os
import shutil
import signal
import subprocess
import sys

import pytest

pytest.importorskip("openvino")

import numpy as np
import openvino
import torch
from exported.exporting import to_openvino
from exported.runtime_nets import IMAGES, RuntimeTests, SmallResNet, changed
from openvino import opset13
from torch import nn

import stillsame
from stillsame.backends.registry import open_file

DEFAULT = openvino.Core().get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()
narrow_by_default = pytest.mark.skipif(DEFAULT == "f32", reason="OpenVINO computes in float32 on this CPU")


class TestOpenVino(RuntimeTests):
    convert, suffix, extra = to_openvino, ".xml", "openvino"

    def test_the_default_precision_is_said_with_its_switch(self, file, command):
        np.savez("inputs.npz", images=IMAGES)
        notes = " ".join(stillsame.compare(SmallResNet(), file(), IMAGES).notes)
        assert ("execution_mode=ACCURACY" in notes) == (DEFAULT != "f32")
        report = stillsame.compare(SmallResNet(), f"{file()},execution_mode=accuracy", IMAGES)
        assert report.verdict == "same" and "by default" not in " ".join(report.notes)
        assert command("compare", str(file()), str(file()), "--inputs", "inputs.npz").code == 0
        assert command("compare", str(file()), str(file("activation")), "--inputs", "inputs.npz").code == 1

    @pytest.mark.parametrize("config", [{}, {"EXECUTION_MODE_HINT": "ACCURACY"}])
    def test_a_compiled_model_shows_its_float16_weights_and_keeps_its_request(self, file, config):
        compiled = openvino.Core().compile_model(file(), "CPU", config)
        held = compiled(IMAGES[:1].numpy(), share_outputs=True)[0]
        before = held.copy()
        assert stillsame.compare(SmallResNet(), compiled, IMAGES).verdict == "same"
        assert stillsame.compare(changed("weight"), compiled, IMAGES).verdict == "differs"
        assert np.array_equal(held, before)

    def test_a_model_in_memory_shows_its_layers_and_is_left_alone(self, file):
        model = openvino.Core().read_model(file("activation"))
        assert stillsame.compare(SmallResNet(), model, IMAGES).findings[0].where == "blocks.1.act"
        assert len(model.outputs) == 1

    def test_channels_last_inputs_and_outputs_are_moved(self, file):
        steps = openvino.preprocess.PrePostProcessor(openvino.Core().read_model(file()))
        for end in (steps.input(), steps.output()):
            end.tensor().set_layout(openvino.Layout("NHWC"))
            end.model().set_layout(openvino.Layout("NCHW"))
        model = steps.build()
        model.reshape([-1, -1, -1, 3])
        report = stillsame.compare(SmallResNet(), model, IMAGES)
        assert report.verdict == "same" and "Channels were moved" in " ".join(report.notes)
        assert stillsame.compare(changed("weight"), model, IMAGES).findings[0].where == "blocks.1.conv"

    def test_weights_that_are_missing_cut_short_or_given_alone(self, file, tmp_path):
        path, weights = shutil.copy(file(), tmp_path / "m.xml"), tmp_path / "m.bin"
        for content, target, words in (
            (None, path, "m.bin, which is missing"),
            (file().with_suffix(".bin").read_bytes()[:100], path, "is cut short"),
            (b"version https://git-lfs.github.com/spec/v1", path, "git lfs pull"),
            (file().with_suffix(".bin").read_bytes(), weights, "weights of an OpenVINO model. Give"),
        ):
            if content is not None:
                weights.write_bytes(content)
            with pytest.raises(stillsame.UsageError, match=words):
                stillsame.compare(SmallResNet(), target, IMAGES)

    def test_the_weights_of_a_different_model_are_told_from_a_damaged_graph(self, tmp_path):
        x, path = opset13.parameter([2, 4], np.float32), tmp_path / "m.xml"
        openvino.save_model(openvino.Model([opset13.reduce_mean(x, [1])], [x]), path)
        open_file(path).runner.close()
        size = (tmp_path / "m.bin").stat().st_size  # it holds the axis
        for length, words in (
            (2 * size, "m.bin is cut short or belongs to"),
            (size, "or .*m.bin belongs to"),
        ):
            (tmp_path / "m.bin").write_bytes(b"\x3f" * length)
            with pytest.raises(stillsame.UsageError, match=words):
                open_file(path)
        path.write_bytes(path.read_bytes()[:500])
        with pytest.raises(stillsame.UsageError, match=r"m\.xml is damaged, perhaps cut short"):
            open_file(path)

    def test_an_operator_that_the_runtime_lacks(self, file, tmp_path):
        (path := tmp_path / "m.xml").write_text(file().read_text().replace('type="ReLU"', 'type="Mystery"'))
        shutil.copy(file().with_suffix(".bin"), tmp_path / "m.bin")
        with pytest.raises(stillsame.UsageError, match=r"does not support.*Mystery"):
            stillsame.compare(SmallResNet(), path, IMAGES)

    def test_a_crash_of_the_runtime_is_a_finding(self, file):
        opened = open_file(file())
        os.kill(opened.runner.engine._host._child.pid, signal.SIGSEGV)
        (finding,) = stillsame.compare(SmallResNet(), opened, IMAGES).findings
        assert "OpenVINO was ended by SIGSEGV" in finding.message
        opened.runner.close()

    def test_no_telemetry_is_loaded(self, file, tmp_path, monkeypatch):
        loaded = tmp_path / "loaded"
        (tmp_path / "openvino_telemetry.py").write_text(f"open({str(loaded)!r}, 'w')\nraise ImportError")
        monkeypatch.syspath_prepend(tmp_path)
        open_file(file()).runner.close()
        assert not loaded.exists()
        subprocess.run([sys.executable, "-c", "import openvino"], cwd=tmp_path, check=True)
        assert loaded.exists()


class Variance(nn.Module):
    """In 16 bits the offset swallows what the first layer made."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 16), nn.Linear(16, 16, bias=False)
        self.first.bias.data.fill_(1024)
        self.second.weight.data = torch.eye(16) - torch.eye(16).roll(1, 0)

    def forward(self, x):
        return self.second(self.first(x).relu())


@narrow_by_default
def test_harm_from_the_default_precision_is_blamed_on_it(tmp_path):
    net, x = Variance().eval(), torch.randn(8, 16)
    path = to_openvino(net, (x,), tmp_path / "m.xml", float16=False)
    (finding,) = stillsame.compare(net, path, x).findings
    assert (finding.kind, finding.confirmed) == ("precision-cast", True) and "ACCURACY" in finding.fix
    assert stillsame.compare(net, f"{path},execution_mode=ACCURACY", x).verdict == "same"


def int8_model(*layers):
    """Weights as NNCF compresses them: integers, a cast and a scale for each row."""
    x = value = opset13.parameter([-1, layers[0].in_features], np.float32, name="x")
    for number, layer in enumerate(layers):
        weight = layer.weight.detach().numpy()
        scale = np.abs(weight).max(1, keepdims=True) / 127
        stored = opset13.constant(np.round(weight / scale).astype(np.int8))
        value = opset13.relu(value) if number else value
        value = opset13.matmul(
            value, opset13.multiply(opset13.convert(stored, np.float32), scale), False, True
        )
    return openvino.Model([value], [x])


def test_int8_weights_are_quantisation_and_hide_no_other_weights():
    first, last, other = (nn.Linear(64, 64, bias=False) for _ in range(3))
    net, x = nn.Sequential(first, nn.ReLU(), last).eval(), torch.randn(16, 64)
    assert [f.kind for f in stillsame.compare(net, int8_model(first, last), x).findings] == ["quantisation"]
    other.weight.data = last.weight.data + 0.2 * other.weight.data
    report = stillsame.compare(net, int8_model(first, other), x, accept="quantisation")
    assert report.verdict == "differs" and report.findings[0].where == "2"
