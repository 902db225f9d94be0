"""`check`, `unchanged` and `summary` on Flax models."""

from functools import partial

import pytest

pytest.importorskip("flax")

import jax
import jax.numpy as jnp
import numpy as np
from backends import ports
from backends.contract import X
from flax import linen, nnx

import stillsame

IMAGES = ports.IMAGES.permute(0, 2, 3, 1).numpy()


class Gate(nnx.Module):
    def __init__(self, fault):
        self.fault, self.calls = fault, nnx.Variable(jnp.zeros(()))
        self.gain = float(np.random.rand()) if fault == "unsaved" else 1.0
        self.deterministic = False

    def __call__(self, x):
        if self.fault == "constant" and not self.deterministic:
            x = x * jax.random.bernoulli(jax.random.key(0), 0.5, x.shape)
        if self.fault == "drift":
            self.calls[...] += 1
        if self.fault == "traced" and isinstance(x, jax.core.Tracer):
            x = x * 2
        if self.fault == "branch" and x.sum() > 0:
            x = -x
        return x * self.gain + self.calls[...]


class Net(nnx.Module):
    def __init__(self, fault=None, seed=0):
        rngs = nnx.Rngs(seed)
        self.fc = nnx.Linear(4, 6, kernel_init=nnx.initializers.constant(seed + 0.5), rngs=rngs)
        self.drop, self.gate = nnx.Dropout(0.5, rngs=rngs), Gate(fault)

    def __call__(self, x):
        return self.gate(self.drop(self.fc(x)))


def statuses(report):
    return {check.name: check.status for check in report.checks}


def cause(report):
    (finding,) = report.findings
    return finding.kind, finding.where, finding.confirmed


def test_a_sound_nnx_model_passes_and_is_left_as_it_was():
    model = Net()
    report = stillsame.check(model, X, fresh=partial(Net, seed=1))
    assert report.verdict == "same"
    assert {statuses(report)[name] for name in ("state-dict", "deepcopy", "training", "seeding")} == {
        "identical"
    }
    assert not model.drop.deterministic
    assert np.array_equal(model(X), Net()(X))


def test_a_value_that_no_variable_holds_is_named():
    report = stillsame.check(Net("unsaved"), X, fresh=partial(Net, "unsaved", 1), checks="state-dict")
    assert cause(report) == ("unsaved-state", "gate.gain", True)
    assert "nnx.Variable" in report.findings[0].fix


def test_a_variable_that_each_call_moves_is_named():
    assert cause(stillsame.check(Net("drift"), X, checks="repeat")) == ("drift", "gate.calls", True)


def test_a_constant_key_in_training_mode_is_named():
    assert cause(stillsame.check(Net("constant"), X, checks="seeding")) == ("constant-seed", "gate", True)


def test_two_dropouts_that_share_a_key_are_named():
    def checked(*seeds):
        model = nnx.Sequential(*(nnx.Dropout(0.5, rngs=nnx.Rngs(seed)) for seed in seeds))
        return stillsame.check(model, X, checks="seeding")

    assert checked(0, 1).verdict == "same"
    assert cause(checked(0, 0)) == ("repeated-draws", "layers.0", True)


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_linen_model_is_given_new_keys_for_each_call(deterministic):
    model = linen.Dropout(0.5, deterministic=deterministic).bind({}, rngs={"dropout": jax.random.key(0)})
    assert stillsame.check(model, X, checks="repeat,state,seeding").verdict == "same"


def test_a_dropout_that_an_argument_switches_is_not_dead():
    class Switched(Net):
        def __call__(self, x, train=False):
            return self.drop(self.fc(x), deterministic=not train)

    assert stillsame.check(Switched(), X, checks="seeding").verdict == "same"


def test_jit_is_held_against_eager():
    assert stillsame.check(Net(), X, checks="compile").verdict == "same"
    assert cause(stillsame.check(Net("traced"), X, checks="compile")) == ("fused-path", "gate", True)
    refused = stillsame.check(Net("branch"), X, checks="compile")
    assert refused.verdict == "inconclusive"
    assert "jax.jit fails on the model at test_flax.py:" in refused.checks[0].reason


def test_a_linen_model_that_is_applied_for_training_is_checked_in_eval_mode():
    model = partial(ports.LinenConvNet().apply, ports.conv_variables(), train=True, mutable=["batch_stats"])
    report = stillsame.check(model, IMAGES)
    assert report.verdict == "same" and statuses(report)["batch"] != "skipped"


def test_the_users_own_checkpoint_may_leave_a_collection_out():
    def checked(collections):
        kept = {}

        def load(path):
            blank = jax.tree.map(np.ones_like, ports.conv_variables())
            return ports.LinenConvNet().bind({**blank, **{name: kept[name] for name in collections}})

        model = ports.LinenConvNet().bind(ports.conv_variables())
        return stillsame.check(
            model,
            IMAGES,
            save=lambda bound, path: kept.update(bound.variables),
            load=load,
            checks="checkpoint",
        )

    assert checked(["params", "batch_stats"]).verdict == "same"
    assert cause(checked(["params"])) in {("not-restored", f"norm.{name}", True) for name in ("mean", "var")}


def test_unchanged_sees_a_mode_that_is_left_switched():
    model = Net()
    with stillsame.unchanged(model, X):
        model.eval()
        model(X)
        model.train()
    with pytest.raises(stillsame.Changed) as raised, stillsame.unchanged(model, X):
        model.eval()
    assert cause(raised.value.report)[:2] == ("mode-changed", "drop")


def test_summary_lists_the_layers_that_a_linen_module_makes():
    summary = stillsame.summary(ports.linen_conv_net(), IMAGES)
    assert summary.parameters == sum(p.numel() for p in ports.ConvNet().parameters())
    rows = [(layer.name, layer.type, layer.outputs[0].shape) for layer in summary.layers[1:]]
    assert rows == [
        ("conv", "Conv", [2, 3, 3, 4]),
        ("norm", "BatchNorm", [2, 3, 3, 4]),
        ("head", "Conv", [2, 3, 3, 5]),
    ]
    assert "Give inputs" in stillsame.summary(ports.linen_conv_net()).notes[0]


def test_summary_counts_a_tied_variable_once():
    model = Net()
    model.twin = nnx.Linear(4, 6, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    model.twin.kernel = model.fc.kernel
    summary = stillsame.summary(model)
    assert summary.parameters == 4 * 6 + 6 + 6
    assert summary.layers[-1].tied_to == ["fc.kernel"]


@pytest.mark.parametrize(
    ("model", "inputs", "remedy"),
    [
        (ports.LinenConvNet(), IMAGES, r"module\.bind\(variables\)"),
        (ports.LinenConvNet().apply, IMAGES, r"module\.bind\(variables\)"),
        (ports.linen_conv_net(), {"pixels": IMAGES}, "the model takes x and train"),
        (
            partial(ports.LinenConvNet().apply, ports.conv_variables()["params"]["conv"]),
            IMAGES,
            "collections",
        ),
    ],
)
def test_a_mistaken_call_is_refused(model, inputs, remedy):
    with pytest.raises(stillsame.UsageError, match=remedy):
        stillsame.check(model, inputs)
