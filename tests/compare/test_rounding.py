"""Rounding is told from change with no tolerance."""

import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from nets import (
    Apply,
    convnet,
    decoders,
    gist,
    images,
    mlp,
    mlps,
    only_finding,
    reason,
    rows,
    statuses,
    tokens,
)
from torch import nn

import stillsame

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


def test_a_copy_is_identical():
    a, _ = decoders()
    assert statuses(stillsame.compare(a, copy.deepcopy(a), tokens())) == {"outputs": "identical"}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_fused_attention_is_rounding_and_another_gelu_is_not(dtype):
    a, b = (model.to(dtype) for model in decoders())
    assert statuses(stillsame.compare(a, b, tokens())) == {"outputs": "rounding"}
    b.blocks[1].mlp[1].approximate = "tanh"
    finding = only_finding(stillsame.compare(a, b, tokens()))
    assert (finding.where, finding.confirmed) == ("blocks.1.mlp.1.approximate", True)


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("swap", [False, True])
def test_a_cast_is_rounding_but_does_not_hide_a_change(narrow, swap):
    a, b = decoders()
    sides = (b.to(narrow), a) if swap else (a, b.to(narrow))
    assert statuses(stillsame.compare(*sides, tokens())) == {"outputs": "rounding"}
    b.blocks[0].mlp[1].approximate = "tanh"
    assert only_finding(stillsame.compare(*sides, tokens())).where == "blocks.0.mlp.1.approximate"


def test_float_inputs_follow_each_sides_dtype():
    a = convnet()
    assert stillsame.compare(a, copy.deepcopy(a).bfloat16(), images()).verdict == "same"
    assert stillsame.compare(copy.deepcopy(a).double(), a, images()).verdict == "same"


def test_a_change_below_the_native_rounding_still_differs():
    a, b = decoders()
    b.norm.eps = 1.01e-5
    finding = only_finding(stillsame.compare(a, b, tokens()))
    assert finding.where == "norm.eps"
    assert finding.evidence["float64_gap"] < finding.evidence["rounding"]


def test_constants_folded_in_float32_are_rounding():
    a = convnet()
    b = copy.deepcopy(a)
    b[0], b[1] = torch.nn.utils.fuse_conv_bn_eval(a[0], a[1]), nn.Identity()
    assert statuses(stillsame.compare(a, b, images())) == {"outputs": "rounding"}
    with torch.no_grad():
        b[5].weight.mul_(1 + 1e-4)
    assert gist(stillsame.compare(a, b, images())) == ("parameter", "5.weight", True)


def test_a_scalar_rounded_to_float32_is_rounding():
    factor = float(np.float32(1 / math.sqrt(3)))
    a, b = mlps(Apply(lambda x: x / math.sqrt(3)), Apply(lambda x: x * factor))
    assert stillsame.compare(a, b, rows()).verdict == "same"
    factor *= 1 + 1e-5
    assert stillsame.compare(a, b, rows()).verdict == "differs"


def test_a_table_made_in_advance_is_rounding():
    def waves():
        return (torch.arange(2000)[:, None] * 10000 ** (-torch.arange(8) / 8)).cos()

    table = waves()
    a, b = mlps(Apply(lambda x: x * waves()), Apply(lambda x: (table / 2) * x * 2))
    b[2] = nn.Sequential(Apply(lambda x: x * 3 / 3), b[2])
    assert stillsame.compare(a, b, torch.randn(2000, 8)).verdict == "same"


@pytest.mark.parametrize("seed", range(20))
def test_a_single_number_does_not_raise_a_false_alarm(seed):
    torch.manual_seed(seed)
    a = convnet()
    b = copy.deepcopy(a)
    b[0], b[1] = torch.nn.utils.fuse_conv_bn_eval(a[0], a[1]), nn.Identity()
    assert stillsame.compare(lambda x: a(x)[0, 0], lambda x: b(x)[0, 0], images()).verdict == "same"


def test_cancellation_is_rounding_and_is_said():
    a, b = mlps(nn.Identity(), Apply(lambda x: (x + 4096) - 4096))
    report = stillsame.compare(a, b, rows())
    assert report.verdict == "same"
    assert "cancel" in report.notes[0]


def test_rounding_that_leaves_neither_side_a_digit_is_inconclusive():
    x = torch.rand(100) + 5
    report = stillsame.compare(lambda x: (x + 3e8) - 3e8, lambda x: (x + 1e8) - 1e8, x)
    assert report.verdict == "inconclusive"
    assert "wider dtype" in reason(report, "outputs")


def positions(dtype):
    return Apply(lambda x: x + (torch.arange(len(x)).to(dtype)[:, None] * 0.9).sin().to(x.dtype))


def variance(one_pass):
    def spread(x):
        return (
            (x * x).mean(1, keepdim=True) - x.mean(1, keepdim=True) ** 2
            if one_pass
            else x.var(1, False, True)
        )

    return Apply(lambda x: x * spread(x + 1000))


def test_digits_that_only_one_side_loses():
    a, b = (model.bfloat16() for model in mlps(positions(torch.float32), positions(torch.bfloat16)))
    assert gist(stillsame.compare(a, b, torch.randn(600, 8).bfloat16())) == ("precision-loss", "1", True)
    a, b = mlps(variance(one_pass=False), variance(one_pass=True))
    assert gist(stillsame.compare(b, a, rows())) == ("precision-loss", "1", True)


@pytest.mark.parametrize("narrow", [torch.float16, torch.bfloat16], ids=str)
def test_a_hidden_cast_is_found_though_float64_erases_it(narrow):
    a, b = mlps(nn.Identity(), Apply(lambda x: x.to(narrow).float()))
    assert gist(stillsame.compare(a, b, rows())) == ("precision-cast", "1", True)
    assert gist(stillsame.compare(b, a, rows())) == ("precision-cast", "1", True)


def test_a_cast_on_both_sides_is_their_precision():
    a, b = decoders()
    for model in (a, b):
        model.blocks.append(Apply(lambda x: x.half().float()))
    assert stillsame.compare(a, b, tokens()).verdict == "same"


def test_a_hidden_autocast_is_found():
    class Mixed(nn.Linear):
        def forward(self, x):
            with torch.autocast("cpu", torch.bfloat16):
                return super().forward(x).float()

    a = mlp()
    b = copy.deepcopy(a)
    b[0].__class__ = Mixed
    assert gist(stillsame.compare(a, b, rows())) == ("precision-cast", "0", True)


def test_a_branch_on_the_dtype_is_taken_in_float64_too():
    a, b = mlps(nn.Identity(), Apply(lambda x: x * 1.001 if x.dtype == torch.float32 else x))
    assert only_finding(stillsame.compare(a, b, rows())).where == "1"


def test_overflow_in_half_precision_differs():
    a = mlp(Apply(lambda x: (x * 1e3).square().sqrt() / 1e3))
    assert gist(stillsame.compare(a, copy.deepcopy(a).half(), rows())) == ("non-finite", "1", True)
    assert stillsame.compare(a, copy.deepcopy(a).bfloat16(), rows()).verdict == "same"


def test_a_tie_that_flips_on_rounding_blames_no_layer():
    x = torch.tensor([[1.0, 1.0 + 2**-22]])
    report = stillsame.compare(lambda x: x.argmax(-1), lambda x: (x + 100).argmax(-1), x)
    assert report.verdict == "same"
    assert "near-tie" in report.notes[0]
    assert stillsame.compare(lambda x: x.argmax(-1), lambda x: x.argmin(-1), x).verdict == "differs"


def test_a_detour_through_numpy_is_held_against_the_models_own_rounding():
    def through_numpy(scale):
        return Apply(lambda x: torch.from_numpy(np.tanh(x.numpy().astype(np.float32)) * scale))

    assert stillsame.compare(*mlps(nn.Tanh(), through_numpy(1)), rows()).verdict == "same"
    assert only_finding(stillsame.compare(*mlps(nn.Tanh(), through_numpy(1.001)), rows())).where == "1"


def float32_only(scale):
    def run(x):
        if x.sum() * (1 + 1e-12) != x.sum():
            raise TypeError("float32 only")
        return x * 3 / 3 * scale

    return Apply(run)


def test_a_side_that_refuses_float64_is_judged_by_the_other():
    assert stillsame.compare(*mlps(nn.Identity(), float32_only(1)), rows()).verdict == "same"
    report = stillsame.compare(*mlps(nn.Identity(), float32_only(1.001)), rows())
    assert only_finding(report).where == "1"
    assert "Cancellation was not excluded" in report.notes[0]


def test_with_no_float64_at_all_the_verdict_is_inconclusive():
    report = stillsame.compare(*mlps(float32_only(1), float32_only(1 + 1e-6)), rows())
    assert report.verdict == "inconclusive"
    assert "float32 only" in reason(report, "outputs")


def test_a_fill_value_does_not_swamp_the_gap():
    def filled(scale):
        return lambda x: (x * scale).masked_fill(x > 1, torch.finfo(x.dtype).min)

    assert stillsame.compare(filled(1), filled(1.001), rows()).verdict == "differs"


def test_training_mode_gets_the_same_draws():
    a, b = (model.train() for model in decoders())
    for model in (a, b):
        model.blocks.append(Apply(lambda x: x + torch.randn_like(x) * np.random.rand()))
    report = stillsame.compare(a, b, tokens())
    assert statuses(report) == {"outputs": "rounding"}
    assert not report.notes
    b.blocks[1].mlp[2].p = 0.2
    assert gist(stillsame.compare(a, b, tokens())) == ("setting", "blocks.1.mlp.2.p", True)


def test_recurrent_layers_run_in_float64():
    class Recurrent(nn.Module):
        def __init__(self, finish):
            super().__init__()
            self.first, self.lstm, self.finish = nn.Linear(8, 8), nn.LSTM(8, 8, 2), finish

        def forward(self, x):
            return self.finish(self.lstm(self.first(x))[0])

    a = Recurrent(F.silu).eval()
    b = copy.deepcopy(a)
    b.finish = lambda x: x * x.sigmoid()
    report = stillsame.compare(a, b, torch.randn(5, 4, 8))
    assert statuses(report) == {"outputs": "rounding"}
    assert not report.notes
    with torch.no_grad():
        b.lstm.weight_hh_l1[0, 0] += 0.01
    assert gist(stillsame.compare(a, b, torch.randn(5, 4, 8))) == ("parameter", "lstm.weight_hh_l1", True)


def test_tolerance_sets_a_budget_for_a_change_made_on_purpose():
    a, b = mlps(nn.GELU(), nn.GELU("tanh"))
    assert stillsame.compare(a, b, rows(), tolerance=1e-2).verdict == "same"
    assert stillsame.compare(a, b, rows(), tolerance=1e-6).verdict == "differs"
    half = copy.deepcopy(a).bfloat16()
    assert only_finding(stillsame.compare(a, half, rows(), tolerance=1e-6)).kind == "over-tolerance"
