"""Keras models and `.keras` files. test_keras_on_torch.py runs some on the other library."""

import json

import pytest

pytest.importorskip("keras")
pytest.importorskip("jax")

import keras
import numpy as np
import torch
from backends.contract import X, weights
from torch import nn

import stillsame
from stillsame.backends.registry import open_file
from stillsame.cli import main


class Gain(keras.Layer):
    def __init__(self, factor=1.0, **options):
        super().__init__(**options)
        self.factor = factor

    def call(self, x):
        return x * self.factor


class ForgetfulGain(Gain):
    def get_config(self):
        return {"name": self.name}


def model_with(*layers):
    dense = keras.layers.Dense(6, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((4,)), dense, *layers])
    dense.set_weights([weights()["fc1"][0].T, weights()["fc1"][1]])
    return model


def torch_twin(*layers):
    model = nn.Sequential(nn.Linear(4, 6), *layers)
    model[0].weight.data, model[0].bias.data = map(torch.tensor, weights()["fc1"])
    return model


def test_a_sound_model_survives_its_files_and_keras_is_left_as_it_was():
    model = model_with(keras.layers.Dropout(0.5), Gain(2.0))
    before = [keras.ops.convert_to_numpy(variable) for variable in model.variables]
    number = int(Gain().name.rpartition("_")[2])
    report = stillsame.check(model, X)
    ran = {check.name for check in report.checks if check.status == "identical"}
    assert report.verdict == "same" and ran >= {"state-dict", "checkpoint", "training", "seeding"}
    assert all(map(np.array_equal, before, map(keras.ops.convert_to_numpy, model.variables)))
    assert Gain().name == f"gain_{number + 1}"
    assert "call" not in vars(model.layers[0])


def test_an_argument_that_get_config_leaves_out_is_named():
    report = stillsame.check(model_with(ForgetfulGain(2.0, name="gain")), X, checks="checkpoint")
    (finding,) = report.findings
    assert (finding.kind, finding.where, finding.confirmed) == ("unsaved-state", "gain.factor", True)
    assert "get_config" in finding.fix and ".keras" in finding.evidence["when"]


def test_a_dropout_that_is_never_told_to_train_is_named():
    class Muted(keras.Layer):
        def __init__(self, **options):
            super().__init__(**options)
            self.drop = keras.layers.Dropout(0.5)

        def call(self, x):
            return self.drop(x, training=False)

    (finding,) = stillsame.check(model_with(Muted(name="muted")), X, checks="seeding").findings
    assert (finding.kind, finding.where) == ("dead-dropout", "muted.drop")


def test_a_file_is_a_side(tmp_path):
    def compared(**options):
        model_with(keras.layers.LayerNormalization(**options)).save(tmp_path / "model.keras")
        return stillsame.compare(torch_twin(nn.LayerNorm(6)), tmp_path / "model.keras", X)

    assert compared(epsilon=1e-5).verdict == "same"
    (finding,) = compared().findings
    assert (finding.kind, finding.where, finding.confirmed) == ("norm-epsilon", "1", True)


def test_a_function_of_keras_operators_is_a_side():
    assert stillsame.compare(nn.Tanh(), lambda x: keras.ops.tanh(x), X).verdict == "same"
    assert stillsame.compare(nn.Tanh(), lambda x: keras.ops.sigmoid(x), X).verdict == "differs"


def test_a_file_is_a_target(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    model_with().save("model.keras")
    np.save("x.npy", X)
    assert main(["summary", "model.keras", "--inputs", "x.npy", "--json"]) == 0
    summary = json.loads(capfd.readouterr().out)
    assert (summary["parameters"], summary["layers"][1]["outputs"][0]["shape"]) == (30, [5, 6])


def test_code_in_a_file_runs_only_if_it_is_trusted(tmp_path):
    model = model_with(keras.layers.Lambda(lambda x: x * 2, output_shape=(6,)))
    model.save(tmp_path / "model.keras")
    with pytest.raises(stillsame.UsageError, match="--trust-pickle"):
        stillsame.compare(model, tmp_path / "model.keras", X)
    assert (
        stillsame.compare(model, open_file(tmp_path / "model.keras", trust_pickle=True), X).verdict == "same"
    )


def test_a_file_whose_classes_are_not_loaded_is_refused(tmp_path):
    model_with(Gain()).save(tmp_path / "model.keras")
    with pytest.raises(stillsame.UsageError, match=r"class 'Gain'.*custom_objects"):
        stillsame.summary(tmp_path / "model.keras")


def test_a_model_with_no_weights_yet_is_refused():
    with pytest.raises(stillsame.UsageError, match="not built"):
        stillsame.check(keras.Sequential([keras.layers.Dense(2)]), X)


@pytest.mark.parametrize("inputs", [(X, X + 1), {"right": X + 1, "left": X}])
def test_several_inputs_go_by_place_or_by_name(inputs):
    left, right = keras.Input((4,), name="left"), keras.Input((4,), name="right")
    model = keras.Model([left, right], left - right)
    assert stillsame.compare(lambda left, right: torch.sub(left, right), model, inputs).verdict == "same"


def test_unchanged_sees_statistics_that_a_call_in_training_mode_moved():
    model = model_with(keras.layers.BatchNormalization(name="norm"))
    with stillsame.unchanged(model, X):
        model(X)
    with pytest.raises(stillsame.Changed) as raised, stillsame.unchanged(model, X):
        model(X, training=True)
    assert raised.value.report.findings[0].where.startswith("norm.moving_")


def test_memory_that_runs_out_while_rebuilding_is_no_pass():
    class Greedy(Gain):
        @classmethod
        def from_config(cls, config):
            raise RuntimeError("can't allocate memory")

    assert stillsame.check(model_with(Gain()), X, checks="state-dict").verdict == "same"
    report = stillsame.check(model_with(Greedy()), X, checks="state-dict")
    assert report.verdict == "inconclusive"
    assert "Memory ran out" in report.checks[0].reason
