"""Pretrained models, converted by each runtime's own converter with its defaults."""

import copy
import functools

import pytest
import torch
from exported.exporting import to_executorch, to_litert, to_openvino
from torch import nn

import stillsame

transformers = pytest.importorskip("transformers")
pytestmark = [pytest.mark.slow, pytest.mark.hub]

SENTENCES = ["The model was converted for a phone last week.", "Is it still the same?"]
RUNTIMES = [
    pytest.param(to_openvino, "m.xml", id="openvino"),
    pytest.param(to_litert, "m.tflite", id="litert", marks=pytest.mark.edge),
    pytest.param(to_executorch, "m.pte", id="executorch", marks=pytest.mark.edge),
]


@functools.cache
def resnet():
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    coarse = torch.randn(1, 3, 14, 14, generator=torch.Generator().manual_seed(0))
    block = "resnet.encoder.stages.3.layers.1.layer.1"
    inputs = {"pixel_values": nn.functional.interpolate(coarse, size=224, mode="bicubic")}
    return model, inputs, f"{block}.activation", f"{block}.convolution"


@functools.cache
def minilm():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokens = transformers.AutoTokenizer.from_pretrained(name)(SENTENCES, padding=True, return_tensors="pt")
    block = "encoder.layer.5"
    model = transformers.AutoModel.from_pretrained(name)
    return model, dict(tokens), f"{block}.intermediate.intermediate_act_fn", f"{block}.output.dense"


def with_activation(model, path):
    changed = copy.deepcopy(model)
    changed.set_submodule(path, nn.LeakyReLU(0.1))
    return changed


def with_weight(model, path):
    changed = copy.deepcopy(model)
    weight = changed.get_submodule(path).weight.data
    weight += 0.1 * weight.std() * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    return changed


@pytest.mark.parametrize("load", [resnet, minilm])
@pytest.mark.parametrize(("convert", "name"), RUNTIMES)
def test_a_conversion_is_the_same_and_a_late_fault_is_found(convert, name, load, tmp_path):
    model, inputs, activation, layer = load()
    file = convert(model, (), tmp_path / name, kwargs=inputs)
    report = stillsame.compare(model, file, inputs)
    print(report)
    assert report.verdict == "same"
    # The faults go into the model, since each conversion takes longer than the comparison.
    for faulty, place in (
        (with_activation(model, activation), activation),
        (with_weight(model, layer), layer),
    ):
        report = stillsame.compare(faulty, file, inputs)
        print(report)
        assert report.verdict == "differs"
        if convert is not to_executorch:
            assert [(finding.where, finding.confirmed) for finding in report.findings] == [(place, True)]
            assert "also_at" not in report.findings[0].evidence
