"""`check_resume`: each thing that a checkpoint can lose, beside the one that loses nothing."""

import os
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from nets import gist, only_finding, reason, statuses
from torch import nn
from torch.optim.swa_utils import AveragedModel

import stillsame

STATEFUL = ("model", "optimizer", "scheduler", "scaler", "average")


def setup():
    torch.manual_seed(0)
    np.random.seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 100),
        "scaler": torch.amp.GradScaler("cpu", growth_interval=2),
        "average": AveragedModel(model),
        "noise": torch.Generator().manual_seed(1),
        "batches": iter(torch.utils.data.DataLoader(torch.randn(64, 4), batch_size=4)),
        "done": 0,
        "history": [],
    }


def step(state):
    batch = next(state["batches"]) * np.random.rand() + torch.rand(4, generator=state["noise"])
    loss = state["model"](batch).square().mean() * min(1, (state["done"] + 1) / 8)
    state["optimizer"].zero_grad()
    state["scaler"].scale(loss).backward()
    state["scaler"].step(state["optimizer"])
    state["scaler"].update()
    state["scheduler"].step()
    state["average"].update_parameters(state["model"])
    state["done"] += 1
    state["history"].append(loss.detach())
    return loss


def save(state, path):
    generators = {"torch.random": torch.get_rng_state(), "numpy.random": np.random.get_state()}
    plain = {"noise": state["noise"].get_state(), "done": state["done"], "batches": state["done"]}
    torch.save({**{name: state[name].state_dict() for name in STATEFUL}, **generators, **plain}, path)


def loading(*forgotten):
    def load(state, path):
        put_back = {
            **{name: state[name].load_state_dict for name in STATEFUL},
            "batches": lambda done: [next(state["batches"]) for _ in range(done)],
            "done": lambda done: state.update(done=done),
            "noise": state["noise"].set_state,
            "numpy.random": np.random.set_state,
            "torch.random": torch.set_rng_state,
        }
        saved = torch.load(path, weights_only=False)
        for name in (name for name in put_back if name not in forgotten):
            put_back[name](saved[name])

    return load


def check(*forgotten, step=step, **options):
    return stillsame.check_resume(setup, step, **{"save": save, "load": loading(*forgotten), **options})


def test_a_whole_checkpoint_resumes_exactly_and_leaves_no_mark():
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    report = check()
    assert statuses(report) == {"resume": "identical"}
    assert "does not restore history" in report.notes[0]
    assert torch.equal(before[0], torch.get_rng_state())
    assert np.array_equal(before[1], np.random.get_state()[1])


LOSSES = {
    "model": "lost-weights",
    "optimizer": "lost-optimizer",
    "scheduler": "lost-scheduler",
    "scaler": "lost-scaler",
    "average": "lost-weights",
    "noise": "lost-generator",
    "torch.random": "lost-generator",
    "numpy.random": "lost-generator",
    "batches": "lost-data-position",
    "done": "lost-state",
}


@pytest.mark.parametrize("name", LOSSES)
def test_what_is_lost_is_named_and_confirmed(name):
    report = check(name)
    assert gist(report) == (LOSSES[name], name, True)
    assert report.findings[0].evidence["step"] == 4


def test_two_losses_are_both_named_and_can_be_accepted():
    assert [f.where for f in check("optimizer", "batches").findings] == ["optimizer", "batches"]
    assert check("batches", accept="lost-data-position").verdict == "same"


def test_an_optimizer_cut_off_by_loading():
    def load(state, path):
        loading()(state, path)
        state["model"].load_state_dict(state["model"].state_dict(), assign=True)
        state["scaler"] = torch.amp.GradScaler("cpu", enabled=False)

    assert only_finding(check(load=load)).kind == "optimizer-detached"


def test_a_run_that_never_repeats_does_not_get_the_checkpoint_blamed():
    assert only_finding(check(step=lambda state: step(state) + sum(os.urandom(64)))).kind == "unrepeatable"


def test_a_load_that_raises_is_a_finding():
    assert (
        only_finding(check(load=lambda state, path: torch.load(path.with_name("other")))).kind == "load-fails"
    )


def test_a_save_before_the_first_update_proves_nothing():
    def accumulating(state):
        if state["done"] >= 4:
            return step(state)
        state["done"] += 1
        return None

    assert "give more steps" in reason(check("model", "optimizer", "batches", step=accumulating), "resume")


@pytest.mark.parametrize("make", [torch.clone, torch.Tensor.numpy], ids=["tensors", "arrays"])
def test_an_average_that_is_in_no_state_dict(make):
    def with_shadow():
        state = setup()
        state["model"].shadow = [make(torch.zeros(1))]
        return state

    def averaging(state):
        state["model"].shadow[0] += make(state["model"][2].bias.detach())
        return step(state)

    report = stillsame.check_resume(with_shadow, averaging, save=save, load=loading())
    assert gist(report) == ("lost-state", "model.shadow", True)


def test_mistakes_in_the_call():
    state = setup()
    with pytest.raises(stillsame.UsageError, match="same model twice"):
        stillsame.check_resume(lambda: state, step, save=save, load=loading())
    assert state["done"] == 0
    with pytest.raises(stillsame.UsageError, match="Return a dict"):
        stillsame.check_resume(lambda: (1, 2), step, save=save, load=loading())
    with pytest.raises(stillsame.UsageError, match=r"step.*KeyError"):
        check(step=lambda state: state["missing"])
    with pytest.raises(stillsame.UsageError, match="2 or more"):
        check(steps=1)


def test_the_transformers_trainer(tmp_path):
    pytest.importorskip("transformers")
    check_trainer = runpy.run_path(str(Path(__file__).parents[1] / "examples/trainer_resume.py"))[
        "check_trainer"
    ]
    assert statuses(check_trainer(tmp_path)) == {"resume": "identical"}
    report = check_trainer(tmp_path, save_only_model=True)
    assert {"lost-optimizer", "lost-scheduler"} <= {f.kind for f in report.findings}, report
