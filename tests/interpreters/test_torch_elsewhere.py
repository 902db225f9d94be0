"""PyTorch models in a second interpreter. Each start imports torch, so each test asks several things."""

import sys

import pytest
import torch
from interpreters.environments import MODELS, WorkersContract
from safetensors.torch import save_file
from targets.target_fixtures import save_tiny, workspace  # noqa: F401

NETS = MODELS / "torch_nets.py"


class TestContract(WorkersContract):
    file, epsilon_name = NETS, "eps"

    @pytest.fixture(autouse=True)
    def _interpreter(self, with_torch):
        self.python = with_torch


def test_a_sound_model_passes_and_what_is_not_served_is_skipped(command, with_torch):
    outcome = command("check", f"{NETS}:build", "--python", with_torch)
    assert outcome.report["verdict"] == "same", outcome.report
    passed = {name for name, status in outcome.statuses.items() if status != "skipped"}
    assert passed >= {
        "state-dict",
        "safetensors",
        "hdf5",
        "pickle",
        "deepcopy",
        "dtype",
        "training",
        "batch",
        "seeding",
    }
    (device,) = (check for check in outcome.report["checks"] if check["name"] == "device")
    assert device["status"] == "skipped" and "not run on a second device" in device["reason"]


def test_each_fault_of_its_twin_is_named(command, with_torch):
    outcome = command(
        "check", f"{NETS}:build,faulty=true", "--python", with_torch, "--checks", "state-dict,seeding"
    )
    assert outcome.findings == [
        ("unsaved-state", "mix.basis", True),
        ("ignores-seed", "noise", True),
        ("dead-dropout", "gru", False),
    ]


def test_a_model_there_is_compared_with_one_here(command, with_torch, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def compared(other):
        return command("compare", f"{NETS}:build", f"{NETS}:{other}", "--python", with_torch, "--python", "-")

    assert compared("build").statuses == {"outputs": "identical"}
    assert compared("build,tanh_form=true").findings == [("activation-variant", "act", True)]


def test_the_summary_is_the_one_made_here(command, with_torch, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    save_file({"1.weight": torch.ones(4), "extra": torch.ones(1)}, tmp_path / "weights.safetensors")
    target = f"{NETS}:mismatched,weights={tmp_path / 'weights.safetensors'}"
    here, there = command("summary", target).report, command("summary", target, "--python", with_torch).report
    assert [flag["kind"] for flag in there["flags"]] == [
        "missing-keys",
        "unexpected-keys",
        "unsaved-tensor",
        "input-dtype",
    ]
    assert there == {**here, "shapes": "real-run", "notes": []}


def test_a_transformers_model_is_loaded_there(command, with_torch, save_tiny):  # noqa: F811
    checks = "pretrained,padding,generation"
    outcome = command(
        "check", f"{save_tiny()},layer_norm_epsilon=0.001", "--python", with_torch, "--checks", checks
    )
    assert set(outcome.statuses.values()) <= {"identical", "rounding"}, outcome.report
