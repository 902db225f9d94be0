"""Steps that only the export takes are placed where it takes them, not in the layer that follows."""

import copy

import pytest

pytest.importorskip("onnxruntime")

import onnx
import torch
from exported.exporting import to_onnx
from torch import nn

import stillsame

X = torch.randn(1, 3, 16, 16, generator=torch.Generator().manual_seed(1))


def bent(y):
    return y + 1e-3 * y * torch.sin(5 * y)


class BentConv(nn.Conv2d):
    def forward(self, x):
        return bent(super().forward(x))


class BentGelu(nn.GELU):
    def forward(self, x):
        return super().forward(bent(x))


class BentSequence(nn.Sequential):
    def forward(self, x):
        return self[2](self[1](bent(self[0](x))))


@pytest.fixture
def net():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.GELU(), nn.Conv2d(8, 4, 3)).eval()


def with_class(net, path, kind):
    changed = copy.deepcopy(net)
    changed.get_submodule(path).__class__ = kind
    return changed


def only_finding(a, b):
    (finding,) = stillsame.compare(a, b, X).findings
    return finding


def test_extra_steps_at_the_end_of_a_layer_are_not_blamed_on_the_next(net, tmp_path):
    finding = only_finding(
        net, to_onnx(with_class(net, "0", BentConv), (X,), tmp_path / "m.onnx", dynamo=True)
    )
    assert (finding.where, finding.confirmed) == ("0", True)
    assert "Sin" in finding.message and "at the end of this layer" in finding.message


@pytest.mark.parametrize(
    ("path", "kind", "words"),
    [("0.1", BentGelu, "at the start of this layer"), ("0", BentSequence, "between 0.0 and 0.1")],
)
def test_the_exports_own_names_say_which_module_has_them(net, tmp_path, path, kind, words):
    net = nn.Sequential(net, nn.Tanh())
    finding = only_finding(net, to_onnx(with_class(net, path, kind), (X,), tmp_path / "m.onnx"))
    assert (finding.where, finding.confirmed) == (path, True) and words in finding.message


def test_steps_in_the_top_levels_own_code(net, tmp_path):
    finding = only_finding(net, to_onnx(with_class(net, "", BentSequence), (X,), tmp_path / "m.onnx"))
    assert finding.where == "" and "between 0 and 1" in finding.message


def test_with_no_names_they_are_between_the_two_layers(net, tmp_path):
    model = onnx.load(path := to_onnx(with_class(net, "1", BentGelu), (X,), tmp_path / "m.onnx"))
    for node in model.graph.node:
        node.name = ""
    onnx.save(model, path)
    finding = only_finding(net, path)
    assert finding.evidence["between"] == ["0", "1"] and "between 0 and 1" in finding.message


def test_between_two_files_the_names_alone_place_them(net, tmp_path):
    sound = to_onnx(net, (X,), tmp_path / "sound.onnx")
    finding = only_finding(sound, to_onnx(with_class(net, "0", BentConv), (X,), tmp_path / "m.onnx"))
    assert (finding.where, finding.confirmed) == ("0", False)


def test_a_layer_that_does_something_else_keeps_the_blame(net, tmp_path):
    class Capped(nn.Module):
        def forward(self, x):
            return x.clamp(0, 0.3).square()  # a ReLU would leave the first step as it is

    net[1] = nn.ReLU()
    changed = copy.deepcopy(net)
    changed[1] = Capped()
    finding = only_finding(net, to_onnx(changed, (X,), tmp_path / "m.onnx"))
    assert finding.where == "1" and "between" not in finding.evidence
