"""Each planted change, beside a twin that only rounds otherwise."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from traces.trace_nets import batch, diffed, filled, stack, wave, with_forward

import stillsame
from stillsame.backends.registry import Opened, runner_for
from stillsame.core.capabilities import DescribesEnvironment, Inspectable
from stillsame.errors import NotApplicable


def reordered(forward, x):
    return forward(x * 3 / 3)


def first(report):
    assert report.verdict == "differs", report
    finding = report.findings[0]
    return finding.kind, finding.where, finding.evidence.get("changed")


class Least(Inspectable, DescribesEnvironment):
    """A runner with layers and no float64."""

    def __init__(self, model, version="1"):
        self._inner, self._version = runner_for(model, "model"), version

    @property
    def info(self):
        return self._inner.info

    def model_state(self):
        return self._inner.model_state()

    def run(self, inputs, plan):
        if plan.precision == "float64":
            raise NotApplicable("no such kernels")
        return self._inner.run(inputs, plan)

    def environment(self):
        return {"framework": "torch", "library": self._version}


def narrow(model, version="1"):
    return Opened(Least(model, version), {})


def test_one_model_is_identical_and_a_rewrite_is_rounding(tmp_path):
    assert diffed(tmp_path, stack(), stack()).checks[0].status == "identical"
    assert (tmp_path / "a.trace").read_bytes() == (tmp_path / "b.trace").read_bytes()
    report = diffed(tmp_path, stack(), with_forward(stack(), "blocks.0.up", reordered))
    assert (report.verdict, report.checks[0].status) == ("same", "rounding")


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_another_gelu_is_named(tmp_path, dtype):
    x = wave(8, 30, 16).to(dtype)
    report = diffed(tmp_path, stack().to(dtype), stack(approximate="tanh").to(dtype), x)
    assert first(report) == ("activation-variant", "blocks.0.act", "settings")
    assert not report.findings[0].confirmed
    assert diffed(tmp_path, stack().to(dtype), with_forward(stack(), "head", reordered).to(dtype), x)


@pytest.mark.parametrize("eps", [1e-6, 1.1e-5, 1.001e-5])
def test_another_epsilon_is_found_even_below_the_rounding(tmp_path, eps):
    report = diffed(tmp_path, stack(), stack(eps=eps), batch() / 3)
    assert first(report) == ("setting", "blocks.0.norm.eps", "settings")
    evidence = report.findings[0].evidence
    assert (evidence["a"], evidence["b"], evidence["also_at"]) == (1e-5, eps, ["blocks.1.norm.eps"])


def test_a_changed_weight_is_named_and_full_traces_give_the_element(tmp_path):
    changed = stack()
    changed.blocks[1].up.weight.data[5, 3] += 1e-3
    assert first(diffed(tmp_path, stack(), changed)) == ("parameter", "blocks.1.up.weight", "weights")
    assert diffed(tmp_path, stack(), changed, full=True).findings[0].evidence["index"] == [5, 3]


def test_transposed_weights_are_told_from_other_ones(tmp_path):
    a, b = (filled(nn.Sequential(nn.Linear(16, 16))) for _ in "ab")
    b[0].weight.data = b[0].weight.data.T.contiguous()
    assert "a different order" in diffed(tmp_path, a, b).findings[0].message


@pytest.mark.parametrize("path", ["blocks.0.norm", "blocks.1.down", "blocks.1", "head"])
def test_one_wrong_element_is_found_in_the_code_of_its_layer(tmp_path, path):
    def spoiled(forward, x):
        result = forward(x).clone()
        result[2, 4, 7] += 0.5
        return result

    report = diffed(tmp_path, stack(), with_forward(stack(), path, spoiled), full=True)
    assert first(report) == ("computation", path, "code")
    assert report.findings[0].evidence["index"] == [2, 4, 7]


def test_code_between_layers_is_blamed_on_their_parent(tmp_path):
    changed = with_forward(stack(), "blocks.1", lambda forward, x: forward(x * 1.001))
    assert first(diffed(tmp_path, stack(), changed)) == ("computation", "blocks.1", "code")


def test_permuted_inner_layers_are_harmless_and_do_not_take_the_blame(tmp_path):
    def permuted():
        model, order = stack(), torch.arange(32).flip(0)
        up, down = model.blocks[0].up, model.blocks[0].down
        up.weight.data, up.bias.data, down.weight.data = (
            up.weight[order],
            up.bias[order],
            down.weight[:, order],
        )
        return model

    assert diffed(tmp_path, stack(), permuted())
    faulty = permuted()
    faulty.blocks[1].norm.eps = 1e-3
    assert first(diffed(tmp_path, stack(), faulty))[1] == "blocks.1.norm.eps"


def test_a_folded_batch_norm_is_rounding_unless_it_is_folded_wrongly(tmp_path):
    a = filled(nn.Sequential(nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.Conv2d(6, 4, 1)))
    a[1].running_var.copy_(wave(6).abs() + 0.3)
    b = nn.Sequential(nn.utils.fuse_conv_bn_eval(a[0], a[1]), nn.Identity(), a[2], a[3]).eval()
    assert diffed(tmp_path, a, b, wave(2, 3, 8, 8)).checks[0].status == "rounding"
    b[0].bias.data += 1e-4
    assert diffed(tmp_path, a, b, wave(2, 3, 8, 8)).verdict == "differs"


def test_faults_on_two_branches_are_two_findings(tmp_path):
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right = nn.Linear(16, 4), nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 4))

        def forward(self, x):
            return self.left(x) + self.right(x)

    b = filled(Branches())
    b.left.bias.data += 0.1
    b.right[0].eps = 0.01
    assert [f.where for f in diffed(tmp_path, filled(Branches()), b).findings] == ["left.bias", "right.0.eps"]


def test_training_mode_is_named(tmp_path):
    a, b = (filled(nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.5))) for _ in "ab")
    assert first(diffed(tmp_path, a, b.train()))[:2] == ("mode", "1.training")
    assert diffed(tmp_path, a.train(), b)


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        (lambda forward, x: forward(x).half().float(), "precision-cast"),
        (lambda forward, x: forward(x).log(), "non-finite"),
        (lambda forward, x: forward(x).transpose(0, 1), "shape"),
        (lambda forward, x: forward(x)[..., :5], "shape"),
        (lambda forward, x: forward(x).double(), "output-dtype"),
    ],
)
def test_the_kind_of_a_change(tmp_path, change, kind):
    assert first(diffed(tmp_path, stack(), with_forward(stack(), "head", change)))[:2] == (kind, "head")


def test_outputs_of_another_structure_or_that_cannot_be_compared(tmp_path):
    assert first(diffed(tmp_path, lambda x: {"y": x}, lambda x: {"y": x, "z": x}))[0] == "output-structure"
    assert diffed(tmp_path, lambda x: (x, "yes"), lambda x: (x, "no")).verdict == "differs"
    assert diffed(tmp_path, lambda x: x.argmax(-1), lambda x: x.argmin(-1)).verdict == "differs"
    huge = torch.tensor([2**60, 5])
    assert diffed(tmp_path, lambda x: huge, lambda x: huge + torch.tensor([1, 0])).verdict == "differs"
    for model in (lambda x: (x, object()), lambda x: x * torch.nan, lambda x: None):
        assert diffed(tmp_path, model, model).verdict == "inconclusive"


def test_a_transposed_square_result_differs(tmp_path):
    assert (
        diffed(tmp_path, lambda x: x, lambda x: x.permute(0, 2, 3, 1), wave(2, 4, 4, 4)).verdict == "differs"
    )


def test_complex_results(tmp_path):
    x = torch.complex(batch(), batch().flip(0))
    assert diffed(tmp_path, torch.fft.fft, lambda input: torch.fft.fft(input * 3) / 3, x)
    assert diffed(tmp_path, torch.fft.fft, lambda input: torch.fft.fft(input).conj(), x).verdict == "differs"


def test_masked_positions_are_not_judged(tmp_path):
    mask = torch.ones(3, 7, dtype=torch.long)
    mask[0, 5:] = 0
    inputs = {"x": batch(), "attention_mask": mask}

    def changed_at(position):
        shift = torch.zeros(3, 7, 1)
        shift[0, position] = 1
        return with_forward(stack(), "head", lambda forward, x: forward(x) + shift)

    report = diffed(tmp_path, stack(), changed_at(6), inputs)
    assert report.verdict == "same"
    assert "Not compared: 2 positions masked by attention_mask." in report.notes
    assert first(diffed(tmp_path, stack(), changed_at(4), inputs))[1] == "head"


def test_cancellation_is_rounding_and_a_bad_kernel_is_no_pass(tmp_path):
    assert "cancel" in diffed(tmp_path, lambda x: x * 1.1, lambda x: (x * 1.1 + 1e4) - 1e4).notes[0]
    assert first(diffed(tmp_path, lambda x: x * 1.1, lambda x: (x * 1.1 + 1e6) - 1e6))[0] == "precision-loss"

    class BadKernel(Least):
        error = np.float32(0.001)

        def run(self, inputs, plan):
            run = self._inner.run(inputs, plan)
            if plan.precision == "native" and (self._version == "always" or not plan.layers):
                run.root.outputs = {p: replace(x, data=x.data + self.error) for p, x in run.outputs.items()}
            return run

    assert diffed(tmp_path, stack(), Opened(BadKernel(stack(), "always"), {})).verdict == "inconclusive"
    assert first(diffed(tmp_path, stack(), Opened(BadKernel(stack()), {})))[0] == "fused-path"
    BadKernel.error = np.float32(0.01)  # over 1% of a channel, whatever the reason
    assert diffed(tmp_path, stack(), Opened(BadKernel(stack(), "always"), {})).verdict == "differs"


def test_a_model_that_disagrees_with_itself_decides_nothing(tmp_path):
    def noisy(x):
        return x + np.random.default_rng().normal()

    report = diffed(tmp_path, noisy, noisy)
    assert report.verdict == "inconclusive"
    assert "two results under one seed" in report.checks[0].reason


def test_with_one_float64_run_the_gap_is_held_against_its_rounding(tmp_path):
    assert diffed(tmp_path, stack(), narrow(with_forward(stack(), "blocks.0.up", reordered)))
    assert first(diffed(tmp_path, narrow(stack(eps=1.1e-5)), stack(), batch() / 9))[1] == "blocks.0.norm.eps"
    report = diffed(tmp_path, stack(), narrow(with_forward(stack(), "head", lambda f, x: f(x) * 1.0001)))
    assert first(report)[1] == "head"
    assert "Cancellation was not excluded" in report.notes[0]


def test_with_no_float64_run_only_a_plain_change_is_decided(tmp_path):
    def against(model):
        return diffed(tmp_path, narrow(stack()), narrow(model, "2"))

    assert against(stack())
    assert against(with_forward(stack(), "blocks.0.up", reordered)).verdict == "inconclusive"
    report = against(stack(approximate="tanh"))
    assert first(report)[:2] == ("activation-variant", "blocks.0.act")
    assert report.findings[0].evidence["environment"] == {"library": ["1", "2"]}
    assert "The environments differ: library 1 -> 2." in report.notes


def test_unequal_dtypes(tmp_path):
    assert diffed(tmp_path, stack(), stack().double(), inputs_b=batch().double())
    assert (
        first(diffed(tmp_path, stack(), stack(eps=1e-4).double(), inputs_b=batch().double()))[0] == "setting"
    )
    half = {"inputs_b": batch().bfloat16()}
    assert diffed(tmp_path, stack(), stack().bfloat16(), **half).verdict == "inconclusive"
    assert diffed(tmp_path, stack(), stack().bfloat16(), **half, tolerance=0.05)
    assert first(diffed(tmp_path, stack(), stack().bfloat16(), **half, tolerance=1e-5))[0] == "over-tolerance"
    assert first(diffed(tmp_path, stack(), stack(eps=1.0).bfloat16(), **half))[0] == "setting"


def test_an_accepted_change_does_not_cover_for_another(tmp_path):
    report = diffed(tmp_path, stack(), stack(eps=1e-3), accept="setting")
    assert (report.verdict, report.findings[0].accepted) == ("inconclusive", True)
    both = stack(eps=1e-3)
    both.head.bias.data += 1
    assert diffed(tmp_path, stack(), both, accept="setting").verdict == "inconclusive"


def test_every_batch_is_judged(tmp_path):
    for name, model in (("a", torch.relu), ("b", F.relu6)):
        stillsame.record(model, batch(), tmp_path / name, batches=[batch() * 10])
    assert stillsame.diff(tmp_path / "a", tmp_path / "b").verdict == "differs"
    stillsame.record(torch.relu, batch(), tmp_path / "b")
    with pytest.raises(stillsame.UsageError, match="holds 2 batches"):
        stillsame.diff(tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize("other", [batch() + 1e-6, batch()[:2], batch().flip(0)])
def test_traces_of_other_inputs_are_refused(tmp_path, other):
    with pytest.raises(stillsame.UsageError, match=r"not comparable.*--inputs a\.trace"):
        diffed(tmp_path, stack(), stack(), inputs_b=other)


def test_recording_leaves_no_mark(tmp_path):
    model = filled(nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(7), nn.Dropout())).train()
    x, state, generator = (
        batch(),
        {k: v.clone() for k, v in model.state_dict().items()},
        torch.get_rng_state(),
    )
    stillsame.record(model, x, tmp_path / "a.trace")
    assert torch.equal(x, batch())
    assert torch.equal(generator, torch.get_rng_state())
    assert all(torch.equal(state[name], value) for name, value in model.state_dict().items())
    assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in model.modules())


def test_a_model_that_raises_is_not_recorded(tmp_path):
    with pytest.raises(stillsame.UsageError, match=r"raises in blocks\.0\.norm"):
        stillsame.record(stack(), wave(3, 5), tmp_path / "a.trace")
    assert not list(tmp_path.iterdir())
