"""Two sides with preprocessing of their own: inputs that differ are told from models that differ."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import stillsame

Image = pytest.importorskip("PIL.Image")
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


@pytest.fixture
def model():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 2, 3)).eval()


@pytest.fixture
def photo(tmp_path):
    draws = np.random.default_rng(0)
    coarse = Image.fromarray(draws.integers(40, 216, (6, 8, 3), dtype=np.uint8)).resize((120, 90))
    Image.fromarray((coarse + draws.integers(-30, 30, (90, 120, 3))).clip(0, 255).astype(np.uint8)).save(
        tmp_path / "photo.png"
    )
    return str(tmp_path / "photo.png")


def prepared(path, bgr=False, top=255, mean=MEAN, resample=Image.BILINEAR, axes=(2, 0, 1), box=None):
    pixels = np.float32(Image.open(path).resize((32, 32), resample, box))[..., :: -1 if bgr else 1]
    return torch.tensor(((pixels / top - mean) / DEVIATION).transpose(axes).reshape(1, 3, 32, 32).copy())


def pipeline(model, **slip):
    return lambda path: model(prepared(path, **slip))


SLIPS = {
    "bgr": ({"bgr": True}, ["channel-order"]),
    "255": ({"top": 1}, ["input-range"]),
    "mean": ({"mean": np.float32(0.5)}, ["input-normalisation"]),
    "transposed": ({"axes": (2, 1, 0)}, ["input-layout"]),
    "reshaped": ({"axes": (0, 1, 2)}, ["input-layout"]),
    "nearest": ({"resample": Image.NEAREST}, ["interpolation"]),
    "bicubic": ({"resample": Image.BICUBIC}, ["interpolation"]),
    "two": ({"bgr": True, "resample": Image.NEAREST}, ["channel-order", "interpolation"]),
    "crop": ({"box": (15, 0, 105, 90)}, ["input-values"]),
}


@pytest.mark.parametrize(("slip", "kinds"), SLIPS.values(), ids=SLIPS)
def test_a_slip_in_a_function_that_takes_a_file_is_named(model, photo, slip, kinds):
    report = stillsame.compare(pipeline(model), pipeline(model, **slip), photo)
    assert [(finding.kind, finding.confirmed) for finding in report.findings] == [(k, True) for k in kinds]


def test_a_slip_in_the_inputs_does_not_hide_one_in_the_model(model, photo):
    other = copy.deepcopy(model)
    assert stillsame.compare(pipeline(model), pipeline(other), photo).verdict == "same"
    other[1].eps = 1e-3
    assert [f.where for f in stillsame.compare(pipeline(model), pipeline(other), photo).findings] == ["1.eps"]
    report = stillsame.compare(pipeline(model), pipeline(other, bgr=True), photo, accept="channel-order")
    assert [(finding.kind, finding.where) for finding in report.findings] == [
        ("setting", "1.eps"),
        ("channel-order", ""),
    ]


def test_a_model_that_scales_its_own_inputs_is_right_to_get_others(model, photo):
    class Scaling(nn.Sequential):
        def forward(self, x):
            return super().forward(x / 256)

    x, other = prepared(photo), Scaling(*copy.deepcopy(model)).eval()
    assert stillsame.compare(model, other, x, inputs_b=x * 256).verdict == "same"
    other[1].eps = 1e-3
    assert stillsame.compare(model, other, x, inputs_b=x * 256).findings[0].where == "1.eps"


def test_inputs_that_differ_are_not_blamed_on_an_exported_model(model, photo, tmp_path):
    runtime, x, file = pytest.importorskip("onnxruntime"), prepared(photo), tmp_path / "m.onnx"
    torch.onnx.export(model, (x,), file, input_names=["x"], dynamo=False)
    (finding,) = stillsame.compare(model, file, x, inputs_b=x.flip(1)).findings
    assert (finding.kind, finding.confirmed) == ("channel-order", True)
    assert "input" in finding.message and "from equal values" not in finding.message

    session, run = runtime.InferenceSession(file), runtime.InferenceSession.run

    def served(**slip):
        return lambda path: torch.from_numpy(session.run(None, {"x": prepared(path, **slip).numpy()})[0])

    assert stillsame.compare(pipeline(model), served(), photo).verdict == "same"
    (finding,) = stillsame.compare(pipeline(model), served(top=1), photo).findings
    assert (finding.kind, finding.confirmed) == ("input-range", True)
    assert runtime.InferenceSession.run is run


def test_functions_that_take_a_text_and_tokenize_it_otherwise():
    model = nn.EmbeddingBag(256, 4)

    def embed(start):
        return lambda text: model(torch.tensor([[*start, *text.encode()]]))

    (finding,) = stillsame.compare(embed([]), embed([1]), "Hi").findings
    assert finding.confirmed
    assert "from position 0 they are [72, 105] in a and [1, 72, 105] in b" in finding.message
