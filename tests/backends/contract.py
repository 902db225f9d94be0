"""What every back end owes the core. Subclass `Contract` as `TestYours`, and say how to build one net.

The net is fc1 (4 to 6), norm (a layer norm), tanh, drop (dropout at 0.5) and fc2 (6 to 3), with the layers
under those paths. A step that a back end lacks goes into `lacks`, and must then raise `NotApplicable`.
"""

import random

import numpy as np
import pytest

from stillsame.comparison.pipeline import compare_steady_sides
from stillsame.comparison.side import Side
from stillsame.core.capabilities.conversion import Compilation
from stillsame.core.capabilities.rng import Take
from stillsame.core.gap import measure
from stillsame.core.run import CallKey
from stillsame.core.runner import Edits, Inputs, Perturbation, Plan
from stillsame.core.values import Array, same_tree
from stillsame.errors import NotApplicable

LAYERS = ["fc1", "norm", "drop", "fc2"]
EPSILON = 1e-3
X = np.random.default_rng(7).normal(size=(5, 4)).astype(np.float32)


def weights(seed=0):
    """Matrices are outputs by inputs, as torch keeps them."""
    shapes = {"fc1": (6, 4), "norm": (6,), "fc2": (3, 6)}
    draw = np.random.default_rng(seed).normal
    return {
        name: (draw(size=shape).astype(np.float32), draw(size=shape[0]).astype(np.float32))
        for name, shape in shapes.items()
    }


def expected(x=X, seed=0):
    """What each layer returns in eval mode, in float64."""
    (w1, b1), (scale, shift), (w2, b2) = weights(seed).values()
    first = x.astype(np.float64) @ w1.T + b1
    centred = first - first.mean(-1, keepdims=True)
    normed = centred / np.sqrt(centred.var(-1, keepdims=True) + EPSILON) * scale + shift
    return {"fc1": first, "norm": normed, "drop": np.tanh(normed), "fc2": np.tanh(normed) @ w2.T + b2}


def only(tree):
    (array,) = (leaf for leaf in tree.values() if isinstance(leaf, Array) and leaf.data.ndim)
    return array


def gap(tree, values):
    return measure(only(tree), Array(values, "")).relative


def saved_values(runner):
    return {
        path: attribute.read(None)
        for path, attribute in runner.model_state().attributes.items()
        if attribute.saved
    }


class Contract:
    lacks = frozenset()
    """Any of "operators", "perturbation", "sampler", "compile" and "environment"."""
    epsilon_name = "epsilon"
    state_format = "torch"
    """The name under which the `state-dict` check asks for the framework's own checkpoint."""

    def runner(self, *, seed=0, epsilon=EPSILON):
        """The net with `weights(seed)`, in eval mode."""
        raise NotImplementedError

    def inputs(self, array):
        return Inputs((array,))

    def outputs(self, runner, x=X):
        run = runner.run(self.inputs(x))
        assert run.failure is None
        return run.outputs

    def run(self, plan, runner=None):
        run = (runner or self.runner()).run(self.inputs(X), plan)
        assert run.failure is None
        return run

    def refuses(self, step, attempt):
        if step in self.lacks:
            with pytest.raises(NotApplicable):
                attempt()
        return step in self.lacks

    def test_a_run_gives_the_outputs_and_the_same_bits_again(self):
        runner = self.runner()
        first = self.outputs(runner)
        assert runner.info.dtype == only(first).dtype == "float32"
        assert gap(first, expected()["fc2"]) < 1e-5
        assert same_tree(first, self.outputs(runner))
        assert runner.info.is_module and not runner.info.exported and not runner.training

    def test_each_layer_is_recorded_in_order(self):
        root = self.run(Plan(layers=True)).root
        assert [call.key for call in root.children] == [CallKey(name, 0) for name in LAYERS]
        assert np.array_equal(only(root.inputs).data, X)
        assert np.array_equal(only(root.children[0].inputs).data, X)
        for call in root.children:
            assert gap(call.outputs, expected()[call.key.path]) < 1e-5

    def test_a_float64_run_loses_the_rounding(self):
        runner = self.runner()
        before = self.outputs(runner)
        assert gap(self.run(Plan("float64"), runner).outputs, expected()["fc2"]) < 1e-12
        after = self.outputs(runner)
        assert same_tree(before, after) and only(after).dtype == "float32"

    def test_a_float64_run_rounds_its_constants_when_asked(self):
        rounded = self.run(Plan("float64", round_to="float16")).outputs
        assert 1e-6 < gap(rounded, expected()["fc2"]) < 1e-2

    def test_a_perturbation_moves_the_result_by_about_one_rounding(self):
        if "perturbation" in self.lacks:
            assert not self.run(Plan("float64")).arithmetic.constants
            return
        assert (
            1e-9
            < gap(self.run(Plan("float64", perturbation=Perturbation(0))).outputs, expected()["fc2"])
            < 1e-5
        )
        spared = Perturbation(0, self.run(Plan("float64")).arithmetic.constants)
        assert gap(self.run(Plan("float64", perturbation=spared)).outputs, expected()["fc2"]) < 1e-12

    def test_operators_hold_what_the_layers_return(self):
        operators = self.run(Plan("float64", layers=True, operators=True)).operators
        if "operators" in self.lacks:
            assert not operators
            return
        for name in ("fc1", "norm", "fc2"):
            values = [op.value for op in operators if op.key.path == name and op.value]
            assert min(measure(value, Array(expected()[name], "")).relative for value in values) < 1e-12
        assert all(parent < index for index, op in enumerate(operators) for parent in op.parents)

    def test_a_layer_can_be_fed_swapped_and_stopped_at(self):
        theirs = self.run(Plan(layers=True), self.runner(seed=1)).calls()
        key, (w2, b2) = CallKey("fc2", 0), weights()["fc2"]
        fed = self.run(Plan(layers=True, edits=Edits(feed={key: theirs[key].inputs})))
        assert gap(fed.outputs, expected(seed=1)["drop"] @ w2.T + b2) < 1e-5
        swapped = self.run(Plan(layers=True, edits=Edits(swap={key: theirs[key].outputs})))
        assert same_tree(swapped.outputs, theirs[key].outputs)
        assert gap(swapped.calls()[key].outputs, expected()["fc2"]) < 1e-5
        stopped = self.run(Plan(layers=True, until=CallKey("norm", 0)))
        assert [call.key.path for call in stopped.root.children] == ["fc1", "norm"]

    def test_the_model_state_holds_the_weights_and_the_settings(self):
        runner = self.runner()
        self.outputs(runner)
        model_state = runner.model_state()
        assert {"", *LAYERS} <= model_state.layer_types.keys()
        parameters = [
            attribute
            for attribute in model_state.attributes.values()
            if attribute.role == "parameter" and attribute.read(None)
        ]
        assert all(attribute.saved for attribute in parameters)
        for name, arrays in weights().items():
            held = [
                only(attribute.read(None)).data.ravel()
                for attribute in parameters
                if attribute.module == name
            ]
            assert sorted(np.concatenate(held)) == sorted(np.concatenate([a.ravel() for a in arrays]))
        (epsilon,) = model_state.attributes[f"norm.{self.epsilon_name}"].read(None).values()
        assert epsilon.data == EPSILON

    def test_the_judge_names_a_changed_setting_and_clears_its_twin(self):
        def outcome(epsilon):
            sides = (Side(s, self.inputs(X)) for s in (self.runner(), self.runner(epsilon=epsilon)))
            return compare_steady_sides(*sides)

        assert outcome(EPSILON).status == "identical"
        (fault,) = outcome(1.1 * EPSILON).faults
        assert (fault.where, fault.confirmed) == (f"norm.{self.epsilon_name}", True)

    def test_draws_follow_the_mode_and_the_seed(self):
        runner = self.runner()
        steady, training = self.outputs(runner), runner.in_train_mode()
        drawn = self.outputs(training)
        assert training.training and not runner.training
        assert not same_tree(drawn, steady)
        assert same_tree(drawn, self.outputs(training))
        assert not same_tree(drawn, self.outputs(training.with_seed(1)))
        assert same_tree(steady, self.outputs(training.in_eval_mode()))
        assert same_tree(steady, self.outputs(runner.with_seed(1)))
        assert same_tree(steady, self.outputs(runner.after_mode_switch()))

    def test_samples_follow_the_seed_and_move_on(self):
        def sampled():
            with self.runner().rng_watcher(self.inputs(X), training=True) as rng_watcher:
                return [rng_watcher.sample(Take(seed)) for seed in (1, None, 1, 2)]

        if not self.refuses("sampler", sampled):
            first, following, again, other = sampled()
            assert same_tree(first.result, again.result)
            assert not same_tree(first.result, following.result) and not same_tree(first.result, other.result)
            assert [(d.site.module, d.rate) for d in first.dropouts if d.drew is not False] == [("drop", 0.5)]

    def test_its_own_checkpoint_brings_a_trained_model_back(self, tmp_path):
        runner = self.runner()
        before = self.outputs(runner)
        trained = runner.trained(self.inputs(X), 1, train_mode=True, gradients=True)
        assert not same_tree(self.outputs(trained), before)
        trained.save(self.state_format, tmp_path / "checkpoint")
        fresh, _ = runner.fresh(None)
        assert not same_tree(self.outputs(fresh), before)
        loaded = fresh.load(self.state_format, tmp_path / "checkpoint", trained.modes)
        assert (loaded.missing, loaded.unexpected) == ([], [])
        assert same_tree(self.outputs(loaded.runner), self.outputs(trained))
        assert same_tree(self.outputs(runner), before)

    def test_steps_leave_no_mark(self):
        runner, x = self.runner(), X.copy()
        before, generators = saved_values(runner), (random.getstate(), np.random.get_state()[1].tolist())
        runner.in_train_mode().after_calls(self.inputs(x), 2).run(self.inputs(x), Plan(layers=True))
        runner.trained(self.inputs(x), 1, train_mode=False, gradients=False)
        after = saved_values(runner)
        assert before.keys() == after.keys() and all(same_tree(before[p], after[p]) for p in before)
        assert generators == (random.getstate(), np.random.get_state()[1].tolist())
        assert np.array_equal(x, X)

    def test_inputs_can_be_edited(self):
        runner = self.runner()
        (path,) = runner.run(self.inputs(X)).root.inputs
        edited = runner.edited_inputs(self.inputs(X), {path: Array(X[::-1].copy(), "float32")})
        assert gap(runner.run(edited).outputs, expected()["fc2"][::-1]) < 1e-5

    def test_what_the_model_raises_is_a_failure_with_a_place(self):
        failure = self.runner().run(self.inputs(X[:, :3].copy())).failure
        assert failure.where == "fc1" and failure.error

    def test_the_compiled_model_agrees(self):
        def compiled_outputs():
            with self.runner().converter().compiled(Compilation("eager")) as compiled:
                return self.outputs(compiled)

        if not self.refuses("compile", compiled_outputs):
            assert gap(compiled_outputs(), expected()["fc2"]) < 1e-5

    def test_the_environment_is_plain_text(self):
        runner = self.runner()
        if "environment" in self.lacks:
            assert not hasattr(runner, "environment")
            return
        environment = runner.environment()
        assert environment and all(isinstance(text, str) for entry in environment.items() for text in entry)
