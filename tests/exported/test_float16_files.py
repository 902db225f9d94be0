"""A 16-bit file's weights were folded before they were rounded, so float64 leaves a gap."""

import copy

import pytest

pytest.importorskip("onnxruntime")

import onnx
import torch
from onnxruntime.transformers.float16 import convert_float_to_float16
from torch import nn

import stillsame


def test_a_float16_file_shows_a_fault_of_a_few_times_its_rounding(tmp_path):
    def halved(net):
        torch.onnx.export(net, (x,), tmp_path / "m.onnx", verbose=False, external_data=False)
        half = convert_float_to_float16(onnx.load(tmp_path / "m.onnx"), keep_io_types=True)
        onnx.save(half, tmp_path / "half.onnx")
        return tmp_path / "half.onnx"

    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 4, 3)
    )
    model.eval()[1].running_var.uniform_(0.5, 2)
    x, faulty = torch.randn(1, 3, 16, 16), copy.deepcopy(model)
    faulty[4].weight.data *= 1.002
    assert stillsame.compare(model, halved(model), x).verdict == "same"
    assert stillsame.compare(model, f"{halved(model)},precision=float16", x).verdict == "same"
    assert stillsame.compare(model, halved(faulty), x).verdict == "differs"
