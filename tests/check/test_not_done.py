"""A check that could not be done is never taken for one that does not apply."""

import importlib.util
import threading

import pytest
import torch
from nets import Apply, mlp, only_finding, reason, rows, statuses
from torch import nn

import stillsame
from stillsame.wording import suggestion


def outcome(model, *names, inputs=None, **options):
    """Beside a check that passes, since a report with nothing but skips is inconclusive anyway."""
    report = stillsame.check(
        model, rows() if inputs is None else inputs, checks=["inputs", *names], **options
    )
    return report.verdict, *(statuses(report)[name] for name in names)


def with_method(name, method):
    model = type("Net", (nn.Linear,), {name: method})(8, 8)
    return model.eval()


class BadState(nn.Linear):
    def __getstate__(self):
        return self.bug(self)


@pytest.mark.parametrize(
    "bug",
    [lambda m: 1 / 0, lambda m: vars(m)["absent"], lambda m: m.absent, lambda m: len(3)],
    ids=["division", "key", "attribute", "type"],
)
def test_a_bug_in_getstate_is_no_refusal(bug):
    model = BadState(8, 8).eval()
    model.bug = bug
    assert outcome(model, "pickle", "deepcopy") == ("inconclusive",) * 3


def test_a_bug_that_surfaces_in_the_librarys_frames_is_no_refusal():
    assert outcome(with_method("__deepcopy__", lambda self: self), "deepcopy") == ("inconclusive",) * 2


def test_a_bug_in_state_dict_is_no_refusal_of_safetensors():
    model = with_method("get_extra_state", lambda self: vars(self)["absent"])
    assert outcome(model, "safetensors") == ("inconclusive",) * 2
    assert outcome(with_method("get_extra_state", lambda self: {"v": 1}), "safetensors") == (
        "same",
        "skipped",
    )


def test_what_a_format_refuses_stays_skipped():
    def declines(self):
        raise TypeError("this model cannot be pickled")

    locked = mlp()
    locked.lock = threading.Lock()
    assert outcome(locked, "pickle", "deepcopy") == ("same", "skipped", "skipped")
    assert outcome(with_method("__getstate__", declines), "deepcopy") == ("same", "skipped")
    assert outcome(mlp(Apply(lambda x: x)), "pickle") == ("same", "skipped")
    assert outcome(mlp(nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))), "pickle") == (
        "same",
        "skipped",
    )


class InTraining(nn.Module):
    def __init__(self, act):
        super().__init__()
        self.linear, self.act = nn.Linear(8, 8), act

    def forward(self, x):
        return self.linear(self.act(x) if self.training else x)


def unpacks_wrongly(x):
    (first,) = x.shape
    return first


@pytest.mark.parametrize(
    "bug",
    [lambda x: typo, lambda x: x @ torch.ones(3), lambda x: x.grad.sum(), unpacks_wrongly],  # noqa: F821
    ids=["name", "shape", "none", "value"],
)
def test_a_bug_in_training_mode_is_undecided_in_a_default_run(bug):
    report = stillsame.check(InTraining(bug).eval(), rows())
    undecided = {name for name, status in statuses(report).items() if status == "inconclusive"}
    assert (report.verdict, undecided) == ("inconclusive", {"training", "seeding", "cost"})


class NeedsTargets(nn.Linear):
    checked = True

    def forward(self, x, targets=None):
        if self.training and self.checked and targets is None:
            raise RuntimeError("training needs targets")
        return super().forward(x) - (targets if self.training else 0)


@pytest.mark.parametrize("case", ["one row", "checks its targets", "uses its targets"])
def test_inputs_that_training_mode_refuses_are_skipped_unless_the_check_was_named(case):
    model = mlp(nn.BatchNorm1d(8)) if case == "one row" else NeedsTargets(8, 8).eval()
    model.checked = case == "checks its targets"
    report = stillsame.check(model, rows()[:1])
    assert (report.verdict, statuses(report)["seeding"]) == ("same", "skipped")
    assert outcome(model, "seeding", inputs=rows()[:1]) == ("inconclusive",) * 2


@pytest.mark.parametrize(("error", "verdict"), [(NameError, "inconclusive"), (NotImplementedError, "same")])
def test_a_bug_in_a_backward_pass_is_not_a_missing_derivative(error, verdict):
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x * 2

        @staticmethod
        def backward(context, gradient):
            raise error

    assert outcome(mlp(Apply(lambda x: Kernel.apply(x))), "training")[0] == verdict


def test_a_missing_library_is_skipped_unless_the_check_was_named(monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *a: None if name == "h5py" else find(name, *a)
    )
    report = stillsame.check(mlp(), rows())
    assert (report.verdict, statuses(report)["hdf5"]) == ("same", "skipped")
    assert outcome(mlp(), "hdf5") == ("inconclusive",) * 2


def test_named_checks_with_nothing_to_check_stay_skipped():
    names = ("replicas", "pretrained", "padding", "generation")
    assert outcome(mlp(), *names) == ("same", *["skipped"] * len(names))
    assert outcome(nn.Linear(8, 3), "batch", inputs=torch.randn(8))[0] == "same"


def test_a_checkpoint_check_needs_save_and_load():
    assert outcome(mlp(), "checkpoint") == ("inconclusive",) * 2


def test_a_batch_axis_that_was_given_must_work():
    report = stillsame.check(mlp(), rows(), batch_axis=1)
    assert (report.verdict, statuses(report)["batch"]) == ("inconclusive",) * 2
    assert outcome(mlp(), "batch", batch_axis=0)[0] == "same"


def test_a_bug_on_one_row_is_not_passed_by_pairs_of_rows():
    assert outcome(mlp(Apply(lambda x: x * (len(x) - 1) ** -1 * (len(x) - 1))), "batch")[0] == "inconclusive"


class Counting(nn.Module):
    """It raises in float64."""

    def __init__(self, drifts):
        super().__init__()
        self.calls, self.drifts = 0, drifts

    def forward(self, x):
        self.calls += 1
        if (x + 1e-12 - x).abs().max() > 0:
            raise RuntimeError("this kernel takes float32 only")
        return x * (self.calls if self.drifts else 1)


@pytest.mark.parametrize("drifts", [True, False])
def test_drift_that_cannot_be_measured_is_not_dropped(drifts):
    report = stillsame.compare(Counting(drifts).eval(), Counting(drifts).eval(), rows())
    assert (report.verdict == "same") != drifts


def test_a_model_whose_second_call_raises_is_not_the_same():
    class Once(nn.Module):
        used = False

        def forward(self, x):
            assert not self.used
            self.used = True
            return x

    assert stillsame.compare(Once().eval(), Once().eval(), rows()).verdict != "same"


def report_after(model, block, **options):
    guard = stillsame.unchanged(model, rows(), **options)
    try:
        with guard:
            block()
    except stillsame.Changed as changed:
        return changed.report
    return guard.report


def test_unchanged_does_not_skip_a_training_step_that_has_a_bug():
    model = InTraining(lambda x: 1 / 0).eval()
    report = report_after(model, lambda: setattr(model, "rate", 0.5))
    assert (report.verdict, "ZeroDivisionError" in reason(report, "training")) == ("inconclusive", True)
    assert report_after(model, lambda: None).verdict == "same"


@pytest.mark.parametrize("rate", [0.1, 0.6])
def test_an_accepted_finding_does_not_call_off_the_training_step(rate):
    model = mlp(nn.Dropout(0.1))

    def block():
        model[0].bias.requires_grad_(False)
        model[1].p, model.note = rate, "seen"

    report = report_after(model, block, accept="requires-grad-changed")
    assert [f.where for f in report.findings if not f.accepted] == ([] if rate == 0.1 else ["1.p"])
    assert report.verdict == ("same" if rate == 0.1 else "differs")


@pytest.mark.parametrize("scale", [float("nan"), 1.0])
def test_a_run_that_is_all_nan_does_not_vouch_for_its_checkpoint(scale):
    def step(state):
        loss = state["model"](torch.ones(2, 8)).square().mean() * scale
        gradients = torch.autograd.grad(loss, list(state["model"].parameters()))
        for parameter, gradient in zip(state["model"].parameters(), gradients, strict=True):
            parameter.data -= 0.1 * gradient
        return loss

    report = stillsame.check_resume(lambda: {"model": mlp()}, step, save=print, load=print)
    if scale == 1:
        assert only_finding(report).kind == "lost-weights"
    else:
        assert (report.verdict, "NaN" in reason(report, "resume")) == ("inconclusive", True)


def test_a_name_that_only_shares_a_word_is_not_suggested():
    known = ["input_ids", "output_attentions", "output_hidden_states"]
    assert suggestion("attention_mask", known).startswith("The choices are")
    assert suggestion("attn_mask", [*known, "attention_mask"]) == "Did you mean 'attention_mask'?"
