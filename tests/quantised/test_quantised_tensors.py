"""Whether a tensor is another one, quantised, and the finding's figures."""

import numpy as np
import pytest

from stillsame.comparison.quantisation.finding import effect, quantisation_finding
from stillsame.comparison.quantisation.tensors import fit, misfit_in_words
from stillsame.core.capabilities.quantisation import QuantisedTensor
from stillsame.core.padding import Padding
from stillsame.core.values import Array

SOURCE = np.random.default_rng(0).normal(size=(64, 96)).astype("float32")


def quantised(weight, *, nearest=True, shift=0):
    step = np.abs(weight).max(axis=1, keepdims=True) / 127
    return QuantisedTensor((np.round(weight / step) + shift) * step, step, nearest=nearest)


@pytest.mark.parametrize("nearest", [True, False])
def test_a_change_of_less_than_the_rounding_error_does_not_fit(nearest):
    healthy = fit(SOURCE, quantised(SOURCE, nearest=nearest))
    assert healthy.fits and healthy.error > 0.003
    assert not fit(SOURCE, quantised(SOURCE * 1.002, nearest=nearest)).fits


def test_a_wrong_scale_and_zero_point_are_named():
    assert "1.05 times as large" in misfit_in_words(SOURCE, quantised(SOURCE * 1.05))
    assert "shifted by 2 steps" in misfit_in_words(SOURCE, quantised(SOURCE, shift=2))
    assert "wrong" not in misfit_in_words(SOURCE, quantised(SOURCE[::-1]))


def test_the_cosine_leaves_out_padding():
    a = SOURCE.reshape(2, 32, 96)
    b, real = a.copy(), np.arange(32) < np.array([[32], [20]])
    b[1, 19:] *= -1
    figures = effect({"": Array(a, "float32")}, {"": Array(b, "float32")}, Padding({"mask": real}))
    assert figures["cosine"] == pytest.approx({"mean": 50 / 52, "lowest": -1, "total": 52})
    finding = quantisation_finding(figures, {"x": 0.01, "y": 0.03}, ["int8"], confirmed=True, proof="")
    assert (finding.where, finding.evidence["added_errors"][0]["where"]) == ("x", "y")
