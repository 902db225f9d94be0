"""An excuse is tested like a cause, and no part of a tensor hides behind the norm of the whole."""

import collections
import copy

import numpy as np
import pytest
import torch
from nets import Apply, gist, mlp, mlps, only_finding, rows
from torch import nn

import stillsame


@pytest.fixture(params=["compare", "diff"])
def judge(request, tmp_path):
    def through_traces(a, b, inputs, **options):
        stillsame.record(a, inputs, tmp_path / "a.trace")
        weight = next(b.parameters(), inputs) if isinstance(b, nn.Module) else inputs
        stillsame.record(b, inputs.to(weight.dtype), tmp_path / "b.trace")
        return stillsame.diff(tmp_path / "a.trace", tmp_path / "b.trace", **options)

    return stillsame.compare if request.param == "compare" else through_traces


def kinds(report):
    return [finding.kind for finding in report.findings]


def test_a_flipped_argmax_does_not_excuse_a_loss_of_digits(judge):
    def beside_an_argmax(offset):
        def run(x):
            y = (x + offset) - offset
            y.argmax(-1)
            return y

        return run

    x = torch.randn(4, 8)
    assert kinds(judge(lambda x: x * 1, beside_an_argmax(1e9), x)) == ["precision-loss"]
    assert judge(lambda x: x * 1, beside_an_argmax(1), x).verdict == "same"


@pytest.mark.parametrize("lossy", [lambda x: (x + 1e9) - 1e9, lambda x: x + 1e9], ids=["cancelled", "offset"])
def test_nearly_all_labels_changing_is_no_near_tie(judge, lossy):
    report = judge(lambda x: x.argmax(-1), lambda x: lossy(x).argmax(-1), torch.randn(64, 50))
    assert kinds(report) == ["precision-loss"]


def routed(shift=0.0, spoil=0.0):
    """A router picks each row's factor. `spoil` is an error that only a native run makes."""

    def run(x):
        y = x * (1 + (x + shift).topk(1, -1).indices)
        return y + spoil * (((x + 1e9) - 1e9) - x)

    return run


def with_a_near_tie():
    x = torch.randn(16, 8).clamp(max=0.9)
    x[3, 2], x[3, 5] = 1 + 2**-22, 1.0
    x[4, 2], x[4, 5] = 1.0, 1 + 2**-22
    return x


def test_a_near_tie_is_proved_by_pinning_it(judge):
    x = with_a_near_tie()
    assert not torch.equal(routed()(x), routed(100.0)(x))
    report = judge(routed(), routed(100.0), x)
    assert report.verdict == "same"
    assert "with the choice pinned the gap goes" in report.notes[0]


def test_a_near_tie_does_not_excuse_another_error_beside_it(judge):
    assert judge(routed(), routed(100.0, spoil=0.3), with_a_near_tie()).verdict != "same"


def test_a_last_digit_in_printed_scores_is_no_fused_path():
    def printed(y):
        return [f"{score:.7f}" for score in y[:, 0]]

    report = stillsame.compare(printed, lambda x: printed(x * 3 / 3), torch.randn(200, 2))
    assert report.verdict == "inconclusive"
    assert "no near-tie could be shown" in str(report)


class RMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(16))

    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.weight


@pytest.mark.parametrize("count", [8, 5000])
def test_a_row_that_float16_zeroes_is_a_finding_however_many_are_right(count):
    a, x = nn.Sequential(nn.Identity(), RMSNorm()).eval(), torch.randn(count, 16)
    b = copy.deepcopy(a).half()
    sound = stillsame.compare(a, b, x)
    assert sound.verdict == "same"
    assert "a is float32 and b is float16" in sound.notes[-1]
    x[0, 3] = 400  # its square is past 65,504
    assert gist(stillsame.compare(a, b, x)) == ("precision-loss", "1", True)
    assert stillsame.compare(a, b, x, tolerance=0.05).verdict == "differs"


def test_a_row_that_one_of_two_float16_models_zeroes(judge):
    def wide(x):
        return (x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True))).half()

    def narrow(x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True))

    x = torch.randn(5000, 16).half()
    assert judge(wide, narrow, x).verdict == "same"
    x[0, 3] = 400
    assert kinds(judge(wide, narrow, x)) == ["precision-loss"]


def test_a_cast_that_cancellation_makes_costly_is_a_finding():
    a = mlp(Apply(lambda x: (x + 500) - 500))
    assert gist(stillsame.compare(a, copy.deepcopy(a).half(), rows())) == ("precision-loss", "1", True)


@pytest.mark.parametrize("count", [1, 8, 3000])
@pytest.mark.parametrize("large", [[0], [0, 1, 3]])
def test_a_large_channel_does_not_hide_a_wrong_bias_in_a_small_one(judge, count, large):
    model = nn.Sequential(nn.Linear(16, 4), nn.BatchNorm1d(4)).eval()
    model[1].running_var.uniform_(0.5, 2)
    model[1].weight.data[large] = 1e7  # prices, beside scores
    folded = nn.Sequential(nn.utils.fusion.fuse_linear_bn_eval(model[0], model[1])).eval()
    x = torch.randn(count, 16)
    assert judge(model, folded, x).verdict == "same"
    folded[0].bias.data[2] += 0.1
    assert judge(model, folded, x).verdict == "differs"


@pytest.mark.parametrize("causal", [False, True])
def test_an_additive_mask_does_not_stretch_the_tolerance(judge, causal):
    mask = torch.full((16, 16), -1e4).triu(1) if causal else torch.where(torch.arange(16) >= 4, -1e4, 0.0)
    x = torch.randn(16, 16)
    assert judge(lambda x: x + mask, lambda x: -x + mask, x, tolerance=1e-3).verdict == "differs"
    assert judge(lambda x: x + mask, lambda x: 1.0005 * x + mask, x, tolerance=1e-3).verdict == "same"


def test_a_tolerance_covers_no_other_label(judge):
    ids = torch.arange(10_000, 10_064)
    report = judge(lambda x: (x, ids), lambda x: (x, ids + (ids == 10_001)), rows(), tolerance=0.1)
    assert report.verdict == "differs"
    assert judge(lambda x: (x, ids), lambda x: (x * 1.01, ids), rows(), tolerance=0.1).verdict == "same"


def test_a_tolerance_covers_no_row_that_is_all_wrong(judge):
    x, sign = torch.randn(250, 16), torch.ones(250, 1)
    sign[7] = -1
    assert judge(lambda x: x * 1, lambda x: x * sign, x, tolerance=0.2).verdict == "differs"
    assert judge(lambda x: x * 1, lambda x: x + 0.15 * x.flip(0), x, tolerance=0.2).verdict == "same"


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(8, 32)
        self.down, self.up = nn.Linear(8, 2, bias=False), nn.Linear(2, 32, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))

    def merged(self, scale=1):
        layer = copy.deepcopy(self.base)
        update = scale * self.up.weight.float() @ self.down.weight.float()
        layer.weight.data = (layer.weight.float() + update).to(layer.weight.dtype)
        return layer


def test_an_adapter_merged_in_bfloat16_is_the_merges_rounding():
    a = nn.Sequential(Adapted(), nn.GELU(), nn.Linear(32, 8)).bfloat16().eval()
    b, x = nn.Sequential(a[0].merged(), nn.GELU(), copy.deepcopy(a[2])).eval(), rows().bfloat16()
    report = stillsame.compare(a, b, x)
    assert report.verdict == "same"
    assert any("merge's rounding" in note for note in report.notes)
    b[1].approximate = "tanh"  # far below that rounding
    assert "1.approximate" in [finding.where for finding in stillsame.compare(a, b, x).findings]
    b[0], b[1].approximate = a[0].merged(scale=2), "none"
    assert stillsame.compare(a, b, x).findings[0].where in ("0", "0.base")


def test_a_batch_norm_folded_in_float16_is_the_merges_rounding():
    a = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()).eval()
    a[1].running_var.uniform_(0.5, 2)
    a[1].running_mean.normal_()
    a, x = a.half(), torch.randn(2, 3, 8, 8).half()
    b = nn.Sequential(nn.utils.fuse_conv_bn_eval(a[0], a[1]), nn.Identity(), nn.ReLU()).eval()
    assert stillsame.compare(a, b, x).verdict == "same"
    b[0].bias.data[2] += 0.1
    assert stillsame.compare(a, b, x).verdict == "differs"


def test_a_16_bit_weight_that_moved_by_a_rounding_is_still_a_change():
    a, b = (model.bfloat16() for model in mlps(nn.GELU(), nn.GELU()))
    b[0].weight.data.view(torch.int16).add_(1)
    assert gist(stillsame.compare(a, b, rows().bfloat16())) == ("parameter", "0.weight", True)


@pytest.mark.parametrize("channels_last", [True, False])
def test_an_input_is_called_equal_only_in_its_own_order(channels_last):
    class Port(nn.Module):
        def __init__(self, model):
            super().__init__()
            self.stem, self.classifier = copy.deepcopy(model[0]), copy.deepcopy(model[2])
            self.classifier.bias.data += 0 if channels_last else 0.1

        def forward(self, x):
            y = self.stem(x)
            return self.classifier((y.permute(0, 2, 3, 1) if channels_last else y).flatten(1))

    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(64, 5)).eval()
    report = stillsame.compare(model, Port(model).eval(), torch.randn(2, 3, 6, 6))
    place = report.findings[0].where, report.findings[0].evidence.get("between")
    assert place == (("", ["0", "2"]) if channels_last else ("2", None))
    assert ("whose input was equal" in str(report)) != channels_last


@pytest.mark.parametrize("junk", [torch.nan, 3e38])
@pytest.mark.parametrize("order", [1, -1])
def test_a_side_full_of_junk_does_not_derail_the_search(junk, order):
    sound, spoilt = mlps(nn.LayerNorm(8), nn.LayerNorm(8))
    spoilt[0].weight.data.fill_(junk)
    report = stillsame.compare(*(sound, spoilt)[::order], rows())
    assert (report.verdict, report.findings[0].where) == ("differs", "0.weight")


def test_nan_in_the_reference_proves_no_cause_that_it_hides():
    a, b = mlps(nn.GELU(), nn.GELU())
    a[0].weight.data.fill_(torch.nan)
    assert only_finding(stillsame.compare(a, b, rows())).confirmed
    b[2].bias.data += 1
    assert not any(f.confirmed for f in stillsame.compare(a, b, rows()).findings if f.where == "0.weight")


def test_one_finite_value_does_not_vouch_for_the_nan_beside_it(judge):
    def spoilt(fill, scale):
        return lambda x: torch.cat([x[:1], torch.full_like(x[1:], fill) * (scale * x[1:]).exp()])

    assert judge(spoilt(torch.nan, 1), spoilt(torch.nan, 5), rows()).verdict == "inconclusive"
    assert judge(spoilt(-torch.inf, 1), spoilt(-torch.inf, 5), rows()).verdict == "same"


def test_native_code_gets_the_dtype_that_it_was_told():
    seen = set()

    def runtime(scale):
        def run(x):
            given, out = x.float().numpy(), torch.empty(x.shape)
            seen.update((given.dtype.name, out.numpy().dtype.name))
            np.multiply(np.tanh(given), np.float32(scale), out=out.numpy())
            return out

        return Apply(run)

    assert stillsame.compare(*mlps(nn.Tanh(), runtime(1)), rows()).verdict == "same"
    assert only_finding(stillsame.compare(*mlps(nn.Tanh(), runtime(1.001)), rows())).where == "1"
    assert seen == {"float32"}


def test_a_float64_run_that_native_code_derails_excuses_nothing(judge):
    def runtime(x):
        out = torch.zeros(x.shape)
        out.detach().numpy()[:] = 1.1 * x.numpy()  # through an alias, which a narrowed copy does not reach
        return out

    assert judge(lambda x: x * 1, runtime, rows()).verdict == "differs"


def test_labels_that_a_cast_flips_are_no_finding_unless_most_do(judge):
    def labelled(choose):
        return nn.Sequential(nn.Linear(8, 64), Apply(lambda y: (y, choose(y, -1))))

    a, wrong, x = labelled(torch.argmax).eval(), labelled(torch.argmin).eval(), torch.randn(2000, 8)
    wrong[0] = copy.deepcopy(a[0])
    b = copy.deepcopy(a).bfloat16()
    assert not torch.equal(a(x)[1], b(x.bfloat16())[1])
    assert judge(a, b, x).verdict != "differs"
    assert judge(a, wrong.bfloat16(), x).verdict == "differs"


def test_a_layer_whose_results_are_equal_is_not_blamed():
    class Positive(nn.Module):
        def forward(self, y):
            return y.relu().to_sparse()

    class Negative(nn.Module):
        def forward(self, y):
            return (-y).relu().to_sparse()

    a = nn.Sequential(nn.Linear(8, 8), Positive()).eval()
    b = nn.Sequential(a[0], Negative()).eval()
    assert stillsame.compare(a, b, rows()).findings[0].where == "1"


def test_a_merge_does_not_excuse_one_element_that_is_far_off():
    class Spoilt(nn.Sequential):
        def forward(self, x):
            y = super().forward(x).clone()
            y[0, 0] += 0.5
            return y

    a, x = nn.Sequential(Adapted()).bfloat16().eval(), torch.randn(4000, 8).bfloat16()
    assert stillsame.compare(a, nn.Sequential(a[0].merged()).eval(), x).verdict == "same"
    assert stillsame.compare(a, Spoilt(a[0].merged()).eval(), x).verdict == "differs"


def test_accepting_quantisation_does_not_accept_other_weights():
    a, other, x = mlp(nn.ReLU()), mlp(nn.ReLU()), rows()
    sound, wrong = map(torch.ao.quantization.quantize_dynamic, (a, other))
    assert stillsame.compare(a, sound, x, accept="quantisation").verdict == "same"
    assert stillsame.compare(a, wrong, x, accept="quantisation").verdict == "differs"


def test_outputs_that_an_export_swapped_are_not_paired_by_value(judge):
    class Heads(nn.Linear):
        order = 1

        def forward(self, x):
            return super().forward(x).chunk(2, -1)[:: self.order]

    def named(model):
        return lambda x: dict(zip(("start", "end"), model(x), strict=True))

    a, x = Heads(8, 4).eval(), rows()
    swapped = copy.deepcopy(a)
    swapped.order = -1
    reference = Apply(lambda x: collections.OrderedDict(named(a)(x)))
    assert judge(reference, torch.export.export(a, (x,)), x).verdict == "same"
    assert judge(reference, torch.export.export(swapped, (x,)), x).verdict == "differs"


def test_accepting_a_setting_does_not_accept_a_hook_beside_it(judge):
    a = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)).eval()
    b, x = copy.deepcopy(a), rows()
    b[1].eps = 0.1
    assert judge(a, b, x, accept="setting:1.eps").verdict == "same"
    b[1].register_forward_hook(lambda module, given, y: -y)
    assert judge(a, b, x, accept="setting:1.eps").verdict == "differs"
