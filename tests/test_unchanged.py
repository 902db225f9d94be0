"""`unchanged`: harm done by code that should only have looked."""

import copy
import io

import pytest
import torch
from nets import convnet, images, only_finding, statuses, tokens
from torch import nn
from torch.nn.utils import prune

import stillsame


class Setup:
    def __init__(self):
        self.model, self.x = convnet().train(), images()
        self.model.insert(5, nn.Dropout(0.1))
        self.model[0].bias.requires_grad_(False)
        self.model[0].register_forward_hook(lambda *_: None)
        self.optimizer = torch.optim.Adam([p for p in self.model.parameters() if p.requires_grad])
        self.step()

    def step(self):
        self.model(self.x).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def validate(self):
        with torch.no_grad():
            self.model(self.x)

    def sweep(self, restore_optimizer):
        weights, state = copy.deepcopy(self.model.state_dict()), copy.deepcopy(self.optimizer.state_dict())
        self.step()
        self.model.load_state_dict(weights)
        if restore_optimizer:
            self.optimizer.load_state_dict(state)

    def report(self, operation, **options):
        try:
            with stillsame.unchanged(self.model, self.x, **{"optimizer": self.optimizer, **options}) as guard:
                operation(self)
        except stillsame.Changed as changed:
            assert changed.report is guard.report
        return guard.report


def reassign(s):
    s.model.load_state_dict(s.model.state_dict(), assign=True)


HARMFUL = {
    "left in eval mode": (lambda s: s.model.eval(), "mode-changed", ""),
    "one layer left in eval mode": (lambda s: s.model[2].eval(), "mode-changed", "2"),
    "validation in training mode": (Setup.validate, "weights-changed", "1.running_mean"),
    "through half precision": (lambda s: s.model.half().float(), "weights-changed", "0.weight"),
    "left in float64": (lambda s: s.model.double(), "dtype-changed", "0.weight"),
    "unfrozen": (lambda s: s.model.requires_grad_(True), "requires-grad-changed", "0.bias"),
    "forward hook": (lambda s: s.model[2].register_forward_hook(lambda *_: None), "hook-left", "2"),
    "gradient hook": (lambda s: s.model[6].weight.register_hook(torch.zeros_like), "hook-left", "6"),
    "hooks cleared": (lambda s: s.model[0]._forward_hooks.clear(), "hook-removed", "0"),
    "gradients": (lambda s: s.model[6](torch.randn(1, 24)).sum().backward(), "gradients-left", "6.weight"),
    "assign": (reassign, "optimizer-detached", "0.weight"),
    "sweep": (lambda s: s.sweep(restore_optimizer=False), "optimizer-changed", "0.weight"),
    "learning rate": (lambda s: s.optimizer.param_groups[0].update(lr=1.0), "optimizer-changed", None),
    "layer swapped": (lambda s: s.model.__setitem__(2, nn.GELU()), "layer-changed", "2"),
    "dropout turned off": (lambda s: setattr(s.model[5], "p", 0.0), "state-changed", "5.p"),
    "momentum": (lambda s: setattr(s.model[1], "momentum", 0.5), "state-changed", "1.momentum"),
}

HARMLESS = {
    "nothing": lambda s: None,
    "validation in eval mode": lambda s: (s.model.eval(), s.validate(), s.model.train()),
    "through float64": lambda s: s.model.double().float(),
    "a copy in half precision": lambda s: copy.deepcopy(s.model).half(),
    "saving": lambda s: torch.save(s.model.state_dict(), io.BytesIO()),
    "hook removed again": lambda s: s.model[2].register_forward_hook(lambda *_: None).remove(),
    "restored in place": lambda s: s.model.load_state_dict(copy.deepcopy(s.model.state_dict())),
    "sweep": lambda s: s.sweep(restore_optimizer=True),
    "a cache and a counter": lambda s: (
        setattr(s.model[0], "last", s.x),
        s.model[1].num_batches_tracked.add_(1),
    ),
    "summary": lambda s: stillsame.summary(s.model, s.x),
    "check": lambda s: stillsame.check(s.model, s.x),
}


@pytest.mark.parametrize(("operation", "kind", "where"), HARMFUL.values(), ids=HARMFUL)
def test_harm_is_one_finding(operation, kind, where):
    finding = only_finding(Setup().report(operation))
    assert (finding.kind, finding.where) == (kind, where)


@pytest.mark.parametrize("operation", HARMLESS.values(), ids=HARMLESS)
def test_harmless_code_passes(operation):
    assert statuses(Setup().report(operation)) == dict.fromkeys(["outputs", "state", "training"], "identical")


def test_harm_to_the_outputs_is_measured_and_confirmed():
    finding = only_finding(Setup().report(lambda s: s.model.half().float()))
    assert finding.confirmed
    assert finding.evidence["gap"] > 100 * finding.evidence["rounding"]


def test_the_optimizer_is_found_without_being_given():
    assert only_finding(Setup().report(reassign, optimizer=None)).kind == "optimizer-detached"
    model = convnet()
    with stillsame.unchanged(model, images()) as guard:
        model.load_state_dict(model.state_dict(), assign=True)
    assert "No optimizer holds the old one" in guard.report.notes[0]


def test_pruning_left_in_place_and_a_broken_tie():
    assert Setup().report(lambda s: prune.identity(s.model[6], "weight")).verdict == "differs"
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    with (
        pytest.raises(stillsame.Changed, match=r"no longer tied to 0\.weight"),
        stillsame.unchanged(model, torch.ones(4)),
    ):
        model[1].weight = nn.Parameter(model[0].weight.clone())


def test_a_tie_by_storage_that_a_cast_splits():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight.data = model[0].weight.data
    with pytest.raises(stillsame.Changed, match="no longer tied"), stillsame.unchanged(model, torch.ones(4)):
        model.double().float()


def test_matmul_precision_left_lower():
    try:
        report = Setup().report(lambda s: torch.set_float32_matmul_precision("high"))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert "matmul precision" in only_finding(report).message


def test_gradient_mode_left_off():
    try:
        assert only_finding(Setup().report(lambda s: torch.set_grad_enabled(False))).kind == "process-changed"
    finally:
        torch.set_grad_enabled(True)


def test_a_cause_outside_the_model(monkeypatch):
    report = Setup().report(lambda s: monkeypatch.setattr(nn.ReLU, "forward", lambda self, x: x.abs()))
    assert "the cause lies outside it" in only_finding(report).message


def test_the_blocks_own_exception_passes_through():
    setup, error = Setup(), KeyError("mine")
    with pytest.raises(KeyError) as raised, stillsame.unchanged(setup.model, setup.x) as guard:
        setup.model.eval()
        raise error
    assert raised.value is error
    assert (raised.value.__context__, guard.report) == (None, None)


def test_as_a_decorator_it_looks_anew_on_each_call():
    setup = Setup()

    @stillsame.unchanged(setup.model, setup.x)
    def look(mode):
        setup.model.train(mode)
        return "result"

    assert look(True) == "result"
    setup.step()
    assert look(True) == "result"
    with pytest.raises(stillsame.Changed):
        look(False)


def test_it_leaves_what_the_block_did_and_nothing_else():
    setup = Setup()
    removed, weight, state = setup.model[6], setup.model[6].weight, torch.get_rng_state()
    assert setup.report(lambda s: s.model.pop(6), accept=["layer-changed"]).verdict == "same"
    assert len(setup.model) == 6
    assert removed.weight is weight
    assert torch.equal(torch.get_rng_state(), state)


def test_hooks_that_transformers_installs_by_itself_are_no_damage():
    transformers = pytest.importorskip("transformers")
    model = transformers.BertModel(
        transformers.BertConfig(vocab_size=50, hidden_size=24, num_hidden_layers=1)
    ).eval()
    with stillsame.unchanged(model, tokens()) as guard:
        model(tokens(), output_hidden_states=True)
    assert guard.report.verdict == "same"


def test_lazy_layers_built_inside_the_block_are_undecided():
    model = nn.LazyLinear(2)
    with pytest.raises(stillsame.Changed, match="call the model once before it") as raised:  # noqa: SIM117
        with stillsame.unchanged(model, torch.ones(3)):
            model(torch.ones(3))
    assert raised.value.report.verdict == "inconclusive"
