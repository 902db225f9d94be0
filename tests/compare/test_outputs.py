"""Whatever a model returns is recorded and judged."""

import collections
import dataclasses
import math
import threading

import numpy as np
import pytest
import torch
from nets import Apply, gist, mlp, only_finding, reason, rows, statuses
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import stillsame

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: object


class Holder:
    def __init__(self, value):
        self.value, self.itself = value, None


WRAPPERS = {
    "nested": lambda x: (1, [{"a": {"b": x}, "none": None, "text": "t"}]),
    "named tuple": lambda x: Pair(None, x),
    "dataclass": Frozen,
    "object": Holder,
    "distribution": lambda x: torch.distributions.Normal(x, 1.0),
    "packed": lambda x: pack_sequence([x, x[:3]]),
    "integer": lambda x: (x * 100).long(),
    "boolean": lambda x: x > 0,
    "complex": lambda x: torch.complex(torch.ones_like(x), x).conj(),
    "bfloat16": lambda x: x.bfloat16(),
    "sparse": lambda x: x.relu().to_sparse(),
    "sparse rows": lambda x: x.relu().to_sparse_csr(),
    "with empty": lambda x: (x[:0], x),
    "nan": lambda x: x.masked_fill(x > 0.5, math.nan),
    "infinite": lambda x: x.index_fill(1, torch.tensor([0]), -math.inf),
    "numpy": lambda x: x.numpy(),
    "number": lambda x: x.sum().item(),
    "list": lambda x: x[0].tolist(),
}


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_each_kind_of_output(wrap):
    def model(activation):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(8, 8), activation, Apply(wrap)).eval()

    assert statuses(stillsame.compare(model(nn.Tanh()), model(nn.Tanh()), rows())) == {"outputs": "identical"}
    rewritten = Apply(lambda x: 2 * (2 * x).sigmoid() - 1)
    assert stillsame.compare(model(nn.Tanh()), model(rewritten), rows()).verdict == "same"
    assert gist(stillsame.compare(model(nn.Tanh()), model(nn.Softplus()), rows()))[1:] == ("1", True)


def test_structure_comes_first_and_shared_outputs_are_still_judged():
    def model(scale, **more):
        return lambda x: {"y": x * scale, **more}

    finding = only_finding(stillsame.compare(model(1), model(1, extra=torch.ones(1)), rows()))
    assert (finding.kind, finding.message) == ("output-structure", "only b returns extra")
    assert stillsame.compare(model(1), model(1, extra=torch.ones(1)), rows(), accept="output-structure")
    assert not stillsame.compare(model(1), model(2, extra=torch.ones(1)), rows(), accept="output-structure")


def test_another_output_dtype_is_located():
    a = mlp()
    a, b = nn.Sequential(a, nn.Identity(), nn.Tanh()), nn.Sequential(a, Apply(torch.Tensor.half), nn.Tanh())
    finding = only_finding(stillsame.compare(a, b, rows()))
    assert (finding.kind, finding.where) == ("output-dtype", "1")


def test_nan_on_one_side_only_differs():
    assert (
        stillsame.compare(lambda x: x, lambda x: x.masked_fill(x > 2, math.nan), rows()).verdict == "differs"
    )
    assert stillsame.compare(lambda x: (x, x / 0), lambda x: (x, -x / 0), rows()).verdict == "differs"


def test_large_integers_and_text_are_compared_exactly():
    big = torch.tensor([2**60])
    assert stillsame.compare(lambda x: x, lambda x: x + 1, big).verdict == "differs"
    assert stillsame.compare(lambda x: "cat", lambda x: "dog", big).verdict == "differs"


@pytest.mark.parametrize(
    ("model", "why"),
    [
        (lambda x: None, "no values"),
        (lambda x: x[:0], "no values"),
        (lambda x: x * math.nan, "NaN"),
        (lambda x: (x, threading.Lock()), "cannot be compared"),
    ],
)
def test_what_cannot_be_compared_is_never_same(model, why):
    report = stillsame.compare(model, model, rows())
    assert report.verdict == "inconclusive"
    assert why in reason(report, "outputs")


@pytest.mark.parametrize(
    ("name", "real"), [("attention_mask", True), ("src_key_padding_mask", False), ("mask", True)]
)
def test_masked_positions_are_counted_not_judged(name, real):
    keep = torch.arange(5) < torch.tensor([[5], [3]])
    inputs = {"x": torch.randn(2, 5, 4), name: keep == real}

    def changed_at(positions):
        return lambda **given: given["x"] + positions[..., None]

    report = stillsame.compare(changed_at(keep & False), changed_at(~keep), inputs)
    assert report.verdict == "same"
    assert report.notes == [f"Not compared: 2 positions masked by {name}."]
    assert stillsame.compare(changed_at(keep & False), changed_at(keep), inputs).verdict == "differs"


def test_a_mask_that_is_not_padding_excuses_nothing():
    mask = torch.tensor([[1, 0, 1, 0], [0, 1, 1, 0]])
    report = stillsame.compare(lambda mask: mask * 1.0, lambda mask: mask * 0 + 1.0, mask)
    assert report.verdict == "differs"


def test_inputs_of_every_form():
    packed = pack_sequence([torch.randn(3, 8), torch.randn(2, 8)])
    rnn = nn.GRU(8, 4).eval()
    for inputs in (packed, (packed,), {"input": packed}):
        assert stillsame.compare(rnn, rnn, inputs).verdict == "same"
    assert stillsame.compare(np.square, np.abs, np.arange(5.0)).verdict == "differs"
