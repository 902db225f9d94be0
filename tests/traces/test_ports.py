"""Traces whose layers have other names and layouts."""

import pytest
import torch
import torch.nn.functional as F
from test_cases import CASES, load
from torch import nn
from traces.trace_nets import diffed, filled, wave

from stillsame.core.values import within

# Those whose two sides are written most differently.
REWRITES = (
    "batchnorm_fold_bias_unscaled",
    "fused_qkv_row_layout",
    "sound_bfloat16",
    "sound_large_activations",
)


def reference():
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.GroupNorm(1, 8), nn.GELU(), nn.Conv2d(8, 8, 1)
    return filled(nn.Sequential(*layers))


class LastConv(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.kernel = nn.Parameter(source.weight.detach().permute(2, 3, 1, 0).contiguous())
        self.offset = nn.Parameter(source.bias.detach().clone())

    def forward(self, x):
        weight = self.kernel.permute(3, 2, 0, 1)
        return F.conv2d(x.permute(0, 3, 1, 2), weight, self.offset, padding="same").permute(0, 2, 3, 1)


class LastNorm(nn.Module):
    def __init__(self, source, epsilon):
        super().__init__()
        self.gamma, self.beta, self.epsilon = source.weight, source.bias, epsilon

    def forward(self, x):
        return F.layer_norm(x, x.shape[1:], eps=self.epsilon) * self.gamma + self.beta


class Port(nn.Module):
    """Channels last, other names, and the activation in no layer of its own."""

    def __init__(self, epsilon=1e-5, approximate="none", kernel_scale=1.0):
        super().__init__()
        source, self.approximate = reference(), approximate
        self.entry, self.scaling, self.exit = (
            LastConv(source[0]),
            LastNorm(source[1], epsilon),
            LastConv(source[3]),
        )
        self.exit.kernel.data *= kernel_scale
        self.eval()

    def forward(self, image):
        return self.exit(F.gelu(self.scaling(self.entry(image)), approximate=self.approximate))


@pytest.mark.parametrize("side", [6, 8], ids=["plain", "as-many-channels-as-pixels"])
@pytest.mark.parametrize(
    ("fault", "kind", "places"),
    [
        ({}, None, None),
        ({"epsilon": 1e-3}, "norm-epsilon", ["1.eps", "scaling.epsilon"]),
        ({"approximate": "tanh"}, "activation-variant", ["2", ""]),
        ({"kernel_scale": -1.0}, "parameter", ["3.weight", "exit.kernel"]),
    ],
)
def test_a_channels_last_port(tmp_path, side, fault, kind, places):
    x = wave(2, 3, side, side)
    sides = (reference(), x), (Port(**fault), x.permute(0, 2, 3, 1))
    for number, ((a, ours), (b, theirs)) in enumerate((sides, sides[::-1])):
        report = diffed(tmp_path, a, b, ours, theirs)
        assert [(f.kind, f.where) for f in report.findings] == ([(kind, places[number])] if fault else []), (
            report
        )
        assert report.verdict == ("differs" if fault else "same")


def test_a_layer_that_was_taken_out_is_named(tmp_path):
    without = reference()
    without[2] = nn.Identity().eval()
    assert diffed(tmp_path, reference(), without, wave(2, 3, 6, 6)).findings[0].where == "2"
    assert diffed(tmp_path, without, reference(), wave(2, 3, 6, 6)).findings[0].where == "2"


def test_one_layer_more_does_not_shift_the_blame(tmp_path):
    a, shifted = reference(), nn.Sequential(nn.Identity(), *reference()).eval()
    assert diffed(tmp_path, a, shifted, wave(2, 3, 6, 6))
    shifted[2].eps = 1e-3
    assert diffed(tmp_path, a, shifted, wave(2, 3, 6, 6)).findings[0].where == "1.eps"


def test_a_wrapper_does_not_shift_the_blame(tmp_path):
    a, b = (nn.Sequential(reference()[:2], reference()[2:]).eval() for _ in "ab")
    b[1][1].bias.data += 0.1
    report = diffed(tmp_path, a, nn.Sequential(b).eval(), wave(2, 3, 6, 6))
    assert [finding.where for finding in report.findings] == ["1.3.bias"]


@pytest.mark.parametrize("path", [p for p in CASES if p.stem in REWRITES], ids=lambda path: path.stem)
def test_the_cases_of_compare(tmp_path, path):
    case = load(path)
    assert diffed(tmp_path, **case.build(False)).verdict == "same"
    if not path.stem.startswith("sound_"):
        report = diffed(tmp_path, **case.build(True))
        assert any(within(report.findings[0].where, place) for place in case.WHERE), report


def test_an_onnx_file_against_its_model(tmp_path):
    pytest.importorskip("onnxruntime")
    x, file = wave(2, 3, 6, 6), tmp_path / "model.onnx"
    torch.onnx.export(reference(), (x,), file, dynamo=False)
    assert diffed(tmp_path, reference(), file, x)
    changed = reference()
    changed[1].eps = 1e-2
    report = diffed(tmp_path, changed, file, x)
    assert (report.verdict, report.findings[0].where) == ("differs", None)
    assert "framework torch -> onnx" in report.notes[-1]
