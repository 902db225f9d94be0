"""Exports that take a mask or token types, and do not use them."""

import pytest
import torch
from exported.exporting import to_onnx
from targets.target_fixtures import ENCODER, TEXT
from torch import nn

import stillsame

NAMES = ["input_ids", "attention_mask", "token_type_ids"]


class Wrapper(nn.Module):
    def __init__(self, model, constants):
        super().__init__()
        self.model, self.constants = model, constants

    def forward(self, *inputs):
        given = dict(zip(NAMES, inputs, strict=False))
        given |= {name: given[name] * 0 + value for name, value in self.constants.items()}
        return self.model(**given).logits


@pytest.fixture
def exported(tmp_path):
    transformers = pytest.importorskip("transformers")

    def export(constants, names=NAMES, **settings):
        config = transformers.BertConfig(**TEXT, **ENCODER, initializer_range=0.2, **settings)
        model = transformers.BertForSequenceClassification(config).eval()
        model.save_pretrained(tmp_path / "source")
        ids = torch.arange(3, 13).reshape(2, 5)
        example = (ids, (ids < 11).long(), torch.zeros_like(ids))[: len(names)]
        axes = {name: {0: "batch", 1: "length"} for name in names}
        options = {"input_names": names, "output_names": ["logits"], "dynamic_axes": axes}
        file = to_onnx(Wrapper(model, constants).eval(), example, tmp_path / "m.onnx", **options)
        return stillsame.compare(tmp_path / "source", file)

    return export


@pytest.mark.parametrize(("name", "value"), [("attention_mask", 1), ("token_type_ids", 0)])
def test_the_input_is_named(exported, name, value):
    (finding,) = exported({name: value}).findings
    assert (finding.kind, finding.confirmed) == ("ignored-input", True)
    assert finding.message == f"b ignores the input {name}, and computes as if it were all {value}"


def test_a_mask_that_the_export_dropped_is_named(exported):
    (finding,) = exported({}, NAMES[:1]).findings
    assert finding.confirmed and "ignores the input attention_mask" in finding.message


@pytest.mark.parametrize(
    ("names", "segments", "tried"), [(NAMES, 2, True), (NAMES[:2], 2, False), (NAMES, 1, False)]
)
def test_a_second_segment_is_tried_where_both_sides_have_one(exported, names, segments, tried):
    report = exported({}, names, type_vocab_size=segments)
    length = next(check for check in report.checks if check.name == "length")
    assert (report.verdict, "second segment" in length.reason) == ("same", tried)
