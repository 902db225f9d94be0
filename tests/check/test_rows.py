"""Inputs, batch mates and padding."""

import pytest
import torch
from nets import Apply, Decoder, gist, mlp, only_finding, reason, rows, statuses, tokens
from torch import nn

import stillsame


def test_a_first_layer_that_works_in_place():
    def check(inplace):
        return stillsame.check(nn.Sequential(nn.Flatten(), nn.ReLU(inplace), mlp()), rows())

    assert gist(check(inplace=True)) == ("writes-input", "1", True)
    assert check(inplace=False).verdict == "same"


@pytest.mark.parametrize(
    "lookup",
    [
        lambda t, i: t[i],
        lambda t, i: t.index_select(0, i.flatten()),
        lambda t, i: t.gather(0, i),
        torch.embedding,
    ],
    ids=["index", "index_select", "gather", "embedding"],
)
def test_indices_outside_any_lookup(lookup):
    table, ids = torch.randn(5, 3), torch.tensor([[0, 7, 1], [4, 2, 9]])
    finding = only_finding(stillsame.check(mlp_after(lambda ids: lookup(table, ids)), ids))
    assert (finding.kind, finding.where, finding.confirmed) == ("index-out-of-range", "0", True)
    assert (finding.evidence["count"], finding.evidence["value"], finding.evidence["rows"]) == (2, 7, 5)
    assert (
        stillsame.check(mlp_after(lambda ids: lookup(table, ids)), ids % 5, checks="inputs").verdict == "same"
    )


def mlp_after(function):
    return nn.Sequential(Apply(function), nn.Linear(3, 2))


def batch(model, inputs, **options):
    return stillsame.check(model, inputs, checks="batch", **options)


SHARED = {
    "mean": lambda x: x - x.mean(0),
    "largest value": lambda x: x / x.abs().max(),
    "batch size": lambda x: x / len(x),
    "place in the batch": lambda x: x + x.abs() * torch.arange(len(x)).view(-1, *[1] * (x.ndim - 1)) / 999,
}


@pytest.mark.parametrize("shared", SHARED.values(), ids=SHARED)
def test_a_row_that_depends_on_its_batch_mates(shared):
    assert gist(batch(mlp(Apply(shared)), rows())) == ("batch-dependence", "1", True)
    model = Decoder(depth=1).eval()
    model.blocks.append(Apply(shared))
    assert gist(batch(model, tokens())) == ("batch-dependence", "blocks.1", True)


def test_batch_norm_without_running_statistics():
    assert only_finding(batch(mlp(nn.BatchNorm1d(8, track_running_stats=False)), rows())).where == "1"
    assert batch(mlp(nn.BatchNorm1d(8)).train(), rows()).verdict == "same"


def test_a_statistic_over_the_batch_in_a_model_that_never_mixes_positions():
    model = mlp(Apply(SHARED["mean"]))
    assert only_finding(batch(model, torch.randn(4, 6, 8))).where == "1"
    assert batch(model, torch.randn(4, 6, 8), batch_axis=1).verdict == "same"


def sequence_first(*more):
    return nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16), *more).eval()


def test_the_batch_axis_is_not_always_the_first():
    x = torch.randn(6, 4, 8)
    assert batch(sequence_first(), x).verdict == "same"
    assert batch(mlp(Apply(lambda x: x.cumsum(0))), x).verdict == "same"
    assert only_finding(batch(sequence_first(Apply(lambda x: x - x.mean(1, keepdim=True))), x)).where == "1"


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (sequence_first, (6, 8)),
        (lambda: nn.GRU(8, 4), (6, 8)),
        (lambda: nn.Conv2d(2, 2, 3, padding=1), (2, 6, 6)),
    ],
    ids=["attention", "recurrent", "convolution"],
)
def test_one_example_has_no_batch_axis(model, shape):
    report = batch(model(), torch.randn(shape))
    assert statuses(report) == {"batch": "skipped"}
    assert "no batch axis" in reason(report, "batch")


def test_a_loss_is_meant_to_depend_on_every_row():
    assert batch(nn.Sequential(mlp(), Apply(lambda y: (y.mean(), y))), rows()).verdict == "same"


def test_one_row_gets_a_made_mate():
    assert reason(batch(mlp(), rows()[:1]), "batch")
    assert batch(mlp(), rows()[:1]).verdict == "same"
    assert gist(batch(mlp(Apply(SHARED["largest value"])), rows()[:1])) == ("batch-dependence", "1", True)
    assert "one row" in reason(batch(mlp(Apply(lambda x: x.view(1, 8))), rows()[:1]), "batch")


def test_a_model_that_squeezes_away_a_lone_row_is_said_to():
    report = batch(mlp(Apply(torch.squeeze)), rows())
    assert report.verdict == "same"
    assert "a different rank" in report.notes[0]


def test_a_shared_input_of_the_size_of_the_batch():
    def nearest(x, prototypes):
        return (x @ prototypes.mT).logsumexp(1)

    assert batch(Apply(nearest), (rows(), rows())).verdict == "same"
    assert batch(Apply(lambda x, p: nearest(x - x.mean(0), p)), (rows(), rows())).verdict == "differs"


class Pooled(nn.Module):
    def __init__(self, fault=None):
        super().__init__()
        self.fault, self.embed, self.conv = fault, nn.Embedding(50, 8), nn.Conv1d(8, 8, 3, padding=1)
        self.pool = Apply(
            lambda x, real: (x * real).sum(1) / (x.shape[1] if fault == "mean" else real.sum(1))
        )

    def forward(self, ids, attention_mask):
        real = attention_mask[..., None] if self.fault != "ignores" else torch.ones_like(ids)[..., None]
        x = ids if ids.is_floating_point() else self.embed(ids)
        x = self.conv((x if self.fault == "leak" else x * real).mT).mT
        return self.pool(x, real)


def padding(model, *, left=False, floats=False):
    mask = (torch.arange(10) < torch.tensor([[10], [7], [4]])).long()
    mask = mask.flip(1) if left else mask
    ids = torch.randn(3, 10, 8) * mask[..., None] if floats else tokens() * mask
    return stillsame.check(model, (ids, mask), checks="padding")


@pytest.mark.parametrize("options", [{}, {"left": True}, {"floats": True}], ids=str)
def test_padding_that_leaks_through_a_convolution(options):
    assert gist(padding(Pooled("leak"), **options)) == ("padding-dependence", "conv", True)
    assert padding(Pooled(), **options).verdict == "same"


def test_a_mean_that_counts_the_padding():
    assert gist(padding(Pooled("mean"))) == ("padding-dependence", "pool", True)


def test_a_model_that_ignores_its_mask_is_skipped_with_the_reason():
    assert reason(padding(Pooled("ignores")), "padding") == "the model ignores attention_mask"


class Marked(Pooled):
    def forward(self, ids, lengths=None, src_mask=None, valid=None):
        if lengths is not None:
            valid = torch.arange(ids.shape[1]) < lengths[:, None]
        return super().forward(ids, (src_mask[:, 0] if valid is None else valid).long())


REAL = torch.arange(10) < torch.tensor([[10], [7], [4]])
MARKERS = {"lengths": REAL.sum(1), "src_mask": REAL[:, None], "valid": REAL}


@pytest.mark.parametrize("name", MARKERS)
def test_other_ways_to_mark_padding(name):
    def check(fault):
        return stillsame.check(Marked(fault), {"ids": tokens(), name: MARKERS[name]}, checks="padding")

    assert gist(check("mean")) == ("padding-dependence", "pool", True)
    assert check(None).verdict == "same"
