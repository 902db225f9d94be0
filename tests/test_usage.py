"""A mistake in the call is an error that names cause and remedy; a fault in the model is a finding."""

import pytest
import torch
from nets import Decoder, convnet, images, mlp, only_finding, rows, tokens
from torch import nn

import stillsame


class Lenient(nn.Module):
    def forward(self, ids=None, **kwargs):
        return ids + 1


MISTAKES = {
    "name": (lambda: (Decoder(), {"IDs": tokens()}), "'IDs', but the model takes ids"),
    "swallowed name": (lambda: (Lenient(), {"IDs": tokens()}), "hold 'IDs', but the model takes ids"),
    "count": (lambda: (Decoder(), (tokens(), tokens())), "2 positional arguments, but the model takes ids"),
    "no batch axis": (lambda: (convnet(), images()[0]), r"has shape \[3, 8, 8\], but the model needs 4 axes"),
    "an axis too many": (lambda: (convnet(), images()[None]), "needs 4 axes"),
    "no inputs": (lambda: (mlp(), None), "inputs is None"),
    "class": (lambda: (Decoder, tokens()), "Pass an instance"),
    "state dict": (lambda: (mlp().state_dict(), rows()), "Pass a torch.nn.Module"),
}


@pytest.mark.parametrize(("build", "message"), MISTAKES.values(), ids=MISTAKES)
def test_mistaken_model_or_inputs(build, message):
    model, inputs = build()
    with pytest.raises(stillsame.UsageError, match=message):
        stillsame.check(model, inputs)
    with pytest.raises(stillsame.UsageError, match=message):
        stillsame.compare(model, model, inputs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"checks": ["state_dict"]}, "Did you mean 'state-dict'"),
        ({"checks": []}, "Name at least one"),
        ({"accept": [3]}, "not an accept rule"),
        ({"tolerance": -1}, "relative gap"),
        ({"batches": torch.zeros(2, 8)}, "list of batches"),
        ({"fresh": nn.Linear(1, 1)}, "do not call it"),
        ({"fresh": lambda: 3}, "must return a new torch.nn.Module"),
        ({"fresh": nn.Linear}, "with no arguments"),
        ({"reset": lambda model: model.reset()}, "reset.model. raised AttributeError"),
    ],
)
def test_mistaken_options(options, message):
    with pytest.raises(stillsame.UsageError, match=message):
        stillsame.check(mlp(), rows(), **options)


def test_inputs_of_another_dtype_are_a_finding():
    assert only_finding(stillsame.check(mlp(), rows().double())).kind == "dtype-mismatch"


def test_an_index_out_of_range_is_a_finding():
    ids = tokens()
    ids[2, 0] = 50
    finding = only_finding(stillsame.check(Decoder(), ids))
    assert (finding.kind, finding.where) == ("index-out-of-range", "embed")


def test_a_shuffling_loader_among_the_batches_leaves_the_generator_alone():
    model, x = torch.nn.Linear(8, 4).eval(), torch.randn(6, 8)
    before = torch.get_rng_state()
    report = stillsame.compare(model, model, x, batches=torch.utils.data.DataLoader(x, 2, shuffle=True))
    assert report.verdict == "same"
    assert torch.equal(torch.get_rng_state(), before)
