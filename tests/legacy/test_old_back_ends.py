"""MXNet Gluon and old torch as back ends: the contract, and planted faults beside their sound twins."""

from pathlib import Path

import numpy as np
import pytest
from backends import contract
from interpreters.environments import MODELS, WorkersContract

pytestmark = pytest.mark.legacy

GLUON, TORCH = Path(__file__).parent / "models" / "gluon_nets.py", MODELS / "torch_nets.py"
each_mxnet = pytest.mark.parametrize("name", ["mxnet-1.6.0", "mxnet-1.9.1"])
each_torch = pytest.mark.parametrize("name", ["fastai-1.0.60", "fastai2-0.0.24"], ids=["1.4", "1.6"])


class OldContract(WorkersContract):
    @pytest.fixture(autouse=True)
    def _interpreter(self, legacy):
        self.python = legacy(self.name)


class TestMxnet16(OldContract):
    name, file, epsilon_name = "mxnet-1.6.0", GLUON, "_epsilon"

    @pytest.fixture(autouse=True)
    def _epsilon_that_float32_holds(self, monkeypatch):
        """MXNet keeps an operator's settings in float32, whatever its operands are."""
        monkeypatch.setattr(contract, "EPSILON", float(np.float32(contract.EPSILON)))


class TestMxnet19(TestMxnet16):
    name = "mxnet-1.9.1"


class TestTorch14(OldContract):
    name, file, epsilon_name = "fastai-1.0.60", TORCH, "eps"


@each_mxnet
@pytest.mark.parametrize("hybridized", ["false", "true"])
def test_a_sound_gluon_model_passes(command, legacy, name, hybridized):
    outcome = command("check", f"{GLUON}:build,hybridized={hybridized}", "--python", legacy(name))
    assert outcome.code == 0, outcome.report
    assert "skipped" not in {
        outcome.statuses[check] for check in ("state-dict", "dtype", "training", "batch", "seeding", "cost")
    }


@each_mxnet
def test_unsaved_state_in_gluon_is_named(command, legacy, name):
    outcome = command("check", f"{GLUON}:build,fault=unsaved", "--python", legacy(name))
    assert outcome.findings == [("unsaved-state", "3.scale", True)]


@each_mxnet
def test_a_block_that_hybridizing_changes_is_named(command, legacy, name):
    def checked(target):
        return command("check", f"{GLUON}:{target}", "--python", legacy(name), "--checks", "compile")

    assert checked("build").code == 0
    assert checked("build,fault=hybrid").findings == [("fused-path", "3", True)]


def test_two_versions_of_mxnet_agree(command, legacy):
    pythons = "--python", legacy("mxnet-1.6.0"), "--python", legacy("mxnet-1.9.1")
    target = f"{GLUON}:build"
    outcome = command("compare", target, target, *pythons)
    assert outcome.code == 0, outcome.report


@each_torch
def test_old_torch_names_each_fault_and_passes_the_twin(command, legacy, name):
    sound = command("check", f"{TORCH}:build", "--python", legacy(name))
    assert sound.code == 0, sound.report
    outcome = command("check", f"{TORCH}:build,faulty=true", "--python", legacy(name))
    assert [finding[:2] for finding in outcome.findings] == [
        ("unsaved-state", "mix.basis"),
        ("ignores-seed", "noise"),
        ("dead-dropout", "gru"),
    ]


def test_old_torch_names_an_index_outside_the_table(command, legacy, tmp_path):
    np.savez(tmp_path / "inputs.npz", tokens=np.array([[1, 20, 3]], np.int32))
    options = "--python", legacy("fastai-1.0.60"), "--inputs", tmp_path / "inputs.npz"
    assert command("check", f"{TORCH}:build", *options).findings == [("index-out-of-range", "embed", True)]
