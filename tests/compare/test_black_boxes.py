"""Sides that show only their outputs: the noise that is due, and known slips below it."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from compare.black_boxes import Decoder, hidden, prompts
from torch import nn

import stillsame
from stillsame.backends.registry import runner_for
from stillsame.comparison.twin import Observation, judge_by_twin
from stillsame.core.runner import Inputs


@pytest.fixture
def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 16)).eval()


X = torch.randn(32, 32, generator=torch.Generator().manual_seed(1))


def in_numpy(model, dtype="float16"):
    layers = [[p.detach().numpy().astype(dtype) for p in layer.parameters()] for layer in model[::2]]

    def run(x):
        y = x.numpy().astype(dtype)
        for weight, bias in layers[:-1]:
            y = (y @ weight.T + bias).clip(0)
        return torch.from_numpy((y @ layers[-1][0].T + layers[-1][1]).astype("float32"))

    return run


def changed(model, change):
    other = copy.deepcopy(model)
    with torch.no_grad():
        change(other)
    return other


def test_a_healthy_float16_runtime_is_the_same_once_its_precision_is_known(mlp):
    unknown = stillsame.compare(mlp, in_numpy(mlp), X)
    assert (unknown.verdict, unknown.findings) == ("inconclusive", [])
    assert 'precision="float16"' in unknown.checks[0].reason
    report = stillsame.compare(mlp, in_numpy(mlp), X, precision="float16")
    assert report.verdict == "same" and 2e-4 < report.to_dict()["checks"][0]["resolution"] < 3e-3
    assert "could have gone unseen" in str(report)
    assert stillsame.compare(mlp, in_numpy(mlp), X, precision="float32").verdict == "differs"


@pytest.mark.parametrize("precision", ["float16", None])
def test_a_lost_bias_is_named(mlp, precision):
    other = changed(mlp, lambda model: model[2].bias.zero_())
    (finding,) = stillsame.compare(mlp, in_numpy(other), X, precision=precision).findings
    assert (finding.kind, finding.where, finding.confirmed) == ("lost-bias", "2", True)


def test_an_unknown_change_of_three_times_the_noise_differs_and_blames_no_layer(mlp):
    noise = (in_numpy(mlp)(X) - mlp(X)).norm()
    step = torch.randn(64, 64)
    moved = (changed(mlp, lambda model: model[2].weight.add_(1e-4 * step))(X) - mlp(X)).norm()
    other = changed(mlp, lambda model: model[2].weight.add_(3e-4 * noise / moved * step))
    (finding,) = stillsame.compare(mlp, in_numpy(other), X, precision="float16").findings
    assert (finding.kind, finding.where, finding.confirmed) == ("unexplained", None, False)


def test_a_wrapped_float32_runtime_does_not_get_its_first_layer_blamed(mlp):
    other = changed(mlp, lambda model: model[4].weight[0].mul_(1.05))
    assert stillsame.compare(mlp, in_numpy(mlp, "float32"), X[:5]).verdict == "same"
    for sides in ((mlp, in_numpy(other, "float32")), (in_numpy(other, "float32"), mlp)):
        assert [finding.where for finding in stillsame.compare(*sides, X[:5]).findings] == [None]


def test_two_black_boxes_differ_only_far_past_any_rounding(mlp):
    redrawn = changed(mlp, lambda model: model[2].weight.normal_())
    assert stillsame.compare(in_numpy(mlp), in_numpy(redrawn), X).verdict == "differs"
    assert stillsame.compare(in_numpy(mlp, "float32"), in_numpy(mlp), X).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("settings", "kind", "words"),
    [
        ({"activation": partial(F.gelu, approximate="tanh")}, "activation-variant", "b the tanh form"),
        ({"eps": 1e-6}, "norm-epsilon", "1e-06 in b"),
        ({"scale": 1.001, "fused": True}, "constant-factor", "are 1.001"),
        ({"base": 1e5}, "rotary-base", "100,000 in b"),
        ({"interleaved": True}, "rotary-layout", "neighbouring"),
        ({"offset": 2}, "position-offset", "2 rows later"),
        ({"cap": 50.0}, "soft-cap", "b squashes"),
        ({"causal": False}, "mask-convention", "no mask"),
    ],
    ids=lambda value: value if isinstance(value, str) and " " not in value else "",
)
def test_a_known_slip_is_named_from_outputs_alone(settings, kind, words):
    side = hidden(Decoder(**settings), torch.float16)
    (finding,) = stillsame.compare(Decoder(), side, prompts(), precision="float16").findings
    assert (finding.kind, finding.confirmed) == (kind, True) and words in finding.message
    assert finding.evidence["estimate"] == pytest.approx(1, abs=0.3)
    if kind in ("activation-variant", "norm-epsilon"):
        assert finding.evidence["slip_gap"] < finding.evidence["noise"] / 3


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_healthy_decoder_has_no_slip(dtype):
    side = hidden(Decoder(fused=True), getattr(torch, dtype))
    assert stillsame.compare(Decoder(), side, prompts(), precision=dtype).verdict == "same"


def test_a_lost_soft_cap_is_named_in_float32_with_no_precision_given():
    (finding,) = stillsame.compare(Decoder(cap=500.0), hidden(Decoder()), prompts()).findings
    assert (finding.kind, finding.confirmed) == ("soft-cap", True) and "a squashes" in finding.message


@pytest.mark.filterwarnings("ignore")
def test_int8_is_a_finding_that_covers_no_fault(mlp):
    def judged(model):
        side = hidden(torch.ao.quantization.quantize_dynamic(model))
        return stillsame.compare(mlp, side, X, precision="int8", accept="quantisation")

    report = judged(mlp)
    assert (report.verdict, [finding.kind for finding in report.findings]) == ("same", ["quantisation"])
    assert judged(changed(mlp, lambda model: model[2].weight.mul_(1.2))).verdict == "differs"
    healthy = report.findings[0].evidence
    slip, own = judged(changed(mlp, lambda model: model[2].bias.zero_())).findings
    assert (slip.kind, own.kind) == ("lost-bias", "quantisation")
    assert own.evidence["gap"] < 1.5 * healthy["gap"] < slip.evidence["gap"] / 5
    assert healthy.keys() - own.evidence.keys() == {"cosine"}


def test_top_log_probabilities_show_a_slip_beside_the_sides_own_weights():
    def coarse(**settings):
        return changed(
            Decoder(**settings), lambda m: [p.copy_((p * 64).round() / 64) for p in m.parameters()]
        )

    def judged(model):
        observations = []
        for ids in (prompts(1), prompts(2, (1, 20))):
            top = hidden(model, torch.float16)(ids).log_softmax(-1).flatten(0, 1).topk(10)
            rows = list(np.ndindex(*ids.shape))
            observations.append(
                Observation.of_log_probabilities(
                    Inputs.of(ids), rows, top.indices.tolist(), top.values.tolist()
                )
            )
        weights = {name: tensor.numpy() for name, tensor in coarse().state_dict().items()}
        return judge_by_twin(runner_for(reference, "a"), observations, "float16", weights)

    reference = Decoder()
    assert judged(coarse()).healthy
    assert judged(coarse(eps=1e-4)).slip.slip.theirs == 1e-4
    assert all(map(torch.equal, reference.parameters(), Decoder().parameters()))


def test_an_unknown_precision_is_refused_with_the_known_ones(mlp):
    with pytest.raises(stillsame.UsageError, match=r"'fp16' is not a known precision.*float16.*q4_k_m"):
        stillsame.compare(mlp, mlp, X, precision="fp16")
    with pytest.raises(stillsame.UsageError, match="not a known precision"):
        stillsame.compare(mlp, "compare.black_boxes:Decoder,precision=16", X)


def test_either_target_takes_a_precision():
    narrow = "compare.black_boxes:runtime,dtype=bfloat16"
    assert stillsame.compare(f"{narrow},precision=BF16", Decoder(), prompts()).verdict == "same"
    with pytest.raises(stillsame.UsageError, match="given twice"):
        stillsame.compare(Decoder(), f"{narrow},precision=bfloat16", prompts(), precision="float16")


@pytest.mark.parametrize(
    ("other", "low", "high"),
    [
        (lambda: Decoder(), 1e-8, 1e-7),
        (lambda: Decoder(fused=True), 0, 1e-11),
        (lambda: Decoder().bfloat16(), 1e-3, 1e-1),
        (lambda: hidden(Decoder(fused=True)), 1e-6, 1e-5),
    ],
    ids=["identical", "float64", "cast", "float32-runtime"],
)
def test_every_same_says_what_it_could_have_missed(other, low, high):
    report = stillsame.compare(Decoder(), other(), prompts())
    assert report.verdict == "same" and low < report.checks[0].resolution < high


def test_no_slip_is_fitted_to_a_single_value():
    torch.manual_seed(6)
    model = nn.Sequential(nn.Linear(32, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 1)).eval()
    report = stillsame.compare(model, hidden(model, torch.float16), torch.randn(1, 32), precision="float16")
    assert report.verdict == "same" and "Not tested" in report.notes[0]


class Saturating(nn.Module):
    """As in GPT-2: GELU is spelled out, most units are far below zero, and all push the logits one way."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down = nn.Linear(32, 512), nn.Linear(512, 64)
        with torch.no_grad():
            self.up.bias[64:] -= 8
            self.down.weight[:, 64:].abs_()

    def forward(self, x):
        x = self.up(x)
        return self.down(0.5 * x * (1 + torch.tanh(0.79788456 * (x + 0.044715 * x**3))))


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_saturated_units_do_not_widen_the_noise(precision):
    model, dtype = Saturating().eval(), getattr(torch, precision)
    exact, healthy = model(X).detach(), hidden(model, dtype)
    noise = (healthy(X) - exact).norm()
    report = stillsame.compare(model, healthy, X, precision=precision)
    assert report.verdict == "same" and report.checks[0].resolution < 2.5 * noise / exact.norm()
    step = torch.randn(512, 32)
    moved = (changed(model, lambda own: own.up.weight.add_(1e-3 * step))(X) - exact).norm()
    other = changed(model, lambda own: own.up.weight.add_(3e-3 * noise / moved * step))
    assert stillsame.compare(model, hidden(other, dtype), X, precision=precision).verdict == "differs"
