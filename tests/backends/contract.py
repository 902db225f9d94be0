"""What every back end owes the core. Subclass `Contract` as `TestYours`, and say how to build one net.

The net is fc1 (4 to 6), norm (a layer norm), tanh, drop (dropout at 0.5) and fc2 (6 to 3), with the layers
under those paths. Each class below tests one flag of `RunnerInfo` or one capability, and its tests run
where the runner declares that.
"""

import functools
import random
from dataclasses import replace

import numpy as np
import pytest

import stillsame
from stillsame.backends.registry import Opened
from stillsame.core import capabilities
from stillsame.core.capabilities.conversion import Compilation, Convertible
from stillsame.core.capabilities.differentiation import INPUTS, Differentiable, Wanted
from stillsame.core.capabilities.rng import RngPlan
from stillsame.core.gap import measure
from stillsame.core.run import CallKey, OperatorKey
from stillsame.core.runner import Edits, Inputs, Perturbation, Plan, Rewrite
from stillsame.core.values import Array, same_tree
from stillsame.errors import NotApplicable

LAYERS = ["fc1", "norm", "drop", "fc2"]
EPSILON = 2**-10  # ONNX and MXNet keep it in float32
OPERATORS = Plan("float64", layers=True, operators=True)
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


def generators():
    return random.getstate(), np.random.get_state()[1].tolist()


def saved_values(runner):
    return {
        path: attribute.read(None)
        for path, attribute in runner.model_state().attributes.items()
        if attribute.saved
    }


def declares(runner, need):
    return getattr(runner.info, need) if isinstance(need, str) else isinstance(runner, need)


def given(*needs, may_decline=False):
    """Runs a class's tests where the runner declares these flags and capabilities.

    `may_decline` is for a step that a back end can take with only some of its models.
    """

    def guarded(group, test):
        @functools.wraps(test)
        def run(self, *args, **kwargs):
            runner = self.runner()
            if lacking := [getattr(need, "__name__", need) for need in needs if not declares(runner, need)]:
                self.skip(group, f"{runner.info.name} does not declare {lacking[0]}")
            try:
                test(self, *args, **kwargs)
            except NotApplicable as reason:
                if not may_decline:
                    raise
                self.skip(group, str(reason))

        return run

    def decorate(group):
        for name, test in list(vars(group).items()):
            if name.startswith("test_"):
                setattr(group, name, guarded(group, test))
        return group

    return decorate


class Backend:
    """How to build the net, and what the back end calls its parts."""

    epsilon_name = "epsilon"
    state_format = "torch"
    """The name under which the `state-dict` check asks for the framework's own checkpoint."""
    exported = False
    promised = ()
    """The classes that must run, so that a declaration cannot be lost unnoticed."""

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

    def compared(self, a, b):
        return stillsame.compare(Opened(a), Opened(b), self.inputs(X).args)

    def skip(self, group, reason):
        assert group not in self.promised, reason
        pytest.skip(reason)


class Runs(Backend):
    """The bare `Runner`."""

    def test_a_run_gives_the_outputs_and_the_same_bits_again(self):
        runner = self.runner()
        first = self.outputs(runner)
        assert runner.info.dtype == only(first).dtype == "float32"
        assert gap(first, expected()["fc2"]) < 1e-5
        assert same_tree(first, self.outputs(runner))
        assert runner.info.is_module and not capabilities.is_training(runner)
        assert runner.info.exported == self.exported

    def test_a_run_leaves_no_mark(self):
        runner, x = self.runner(), X.copy()
        before = generators()
        self.outputs(runner, x)
        assert before == generators() and np.array_equal(x, X)

    def test_what_the_model_raises_is_a_failure(self):
        runner = self.runner()
        assert runner.run(self.inputs(X[:, :3].copy())).failure.error
        assert gap(self.outputs(runner), expected()["fc2"]) < 1e-5

    def test_a_plan_is_served_or_refused(self):
        runner = self.runner()
        rewrites = {OperatorKey("fc1", "absent", 0): Rewrite()}
        plans = {
            "float64": [Plan("float64"), Plan("plain")],
            "layers": [Plan(layers=True), Plan(edits=Edits(swap={CallKey("fc2", 0): {}}))],
            "operators": [Plan(operators=True)],
            "editable": [Plan(operators=True, edits=Edits(rewrites=rewrites))],
            "backward": [Plan(backward=True)],
        }
        for flag, asking in plans.items():
            if declares(runner, flag):
                assert runner.info.refusal(asking[0]) is None
                continue
            for plan in asking:
                with pytest.raises(NotApplicable, match=runner.info.name):
                    runner.run(self.inputs(X), plan)

    def test_compare_tells_other_weights_from_a_twin(self):
        assert self.compared(self.runner(), self.runner()).verdict == "same"
        assert self.compared(self.runner(), self.runner(seed=1)).verdict == "differs"


@given("float64")
class InFloat64(Backend):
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
        arithmetic = self.run(Plan("float64")).arithmetic
        if not arithmetic.constants:  # a graph cannot move them, and must say that it is not all float64
            assert self.exported and arithmetic.partly_native
            return
        assert (
            1e-9
            < gap(self.run(Plan("float64", perturbation=Perturbation(0))).outputs, expected()["fc2"])
            < 1e-5
        )
        spared = Perturbation(0, arithmetic.constants)
        assert gap(self.run(Plan("float64", perturbation=spared)).outputs, expected()["fc2"]) < 1e-12


@given("layers")
class ShowsLayers(Backend):
    def test_each_layer_is_recorded_in_order(self):
        root = self.run(Plan(layers=True)).root
        assert [call.key for call in root.children] == [CallKey(name, 0) for name in LAYERS]
        assert np.array_equal(only(root.inputs).data, X)
        assert np.array_equal(only(root.children[0].inputs).data, X)
        for call in root.children:
            assert gap(call.outputs, expected()[call.key.path]) < 1e-5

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

    def test_a_failure_has_its_place(self):
        failure = self.runner().run(self.inputs(X[:, :3].copy())).failure
        assert failure.where == "fc1" and failure.error

    def test_compare_names_a_changed_setting_and_clears_its_twin(self):
        assert [check.status for check in self.compared(self.runner(), self.runner()).checks] == ["identical"]
        (finding,) = self.compared(self.runner(), self.runner(epsilon=1.1 * EPSILON)).findings
        assert (finding.where, finding.confirmed) == (f"norm.{self.epsilon_name}", True)


@given("operators")
class ShowsOperators(Backend):
    def test_operators_hold_what_the_layers_return(self):
        runner = self.runner()
        plan, most = (OPERATORS, 1e-12) if runner.info.float64 else (Plan(operators=True), 1e-6)
        operators = self.run(runner.info.visible(plan), runner).operators
        for name in ("fc1", "norm", "fc2"):
            values = [
                Array(op.value.data.ravel(), "") for op in operators if op.key.path == name and op.value
            ]
            assert (
                min(measure(value, Array(expected()[name].ravel(), "")).relative for value in values) < most
            )
        assert all(parent < index for index, op in enumerate(operators) for parent in op.parents)


@given("editable")
class RewritesOperators(Backend):
    def test_a_rewritten_result_reaches_the_outputs(self):
        runner = self.runner()
        plan = runner.info.visible(OPERATORS)
        key = [op.key for op in self.run(plan, runner).operators if op.key.path == "fc2" and op.value][-1]
        edits = Edits(rewrites={key: Rewrite(result=lambda seen: 2 * seen.value)})
        assert gap(self.run(replace(plan, edits=edits), runner).outputs, 2 * expected()["fc2"]) < 1e-12


@given("backward")
class GoesBackward(Backend):
    def test_a_backward_pass_changes_no_output(self):
        runner = self.runner()
        assert gap(self.run(Plan(backward=True), runner).outputs, expected()["fc2"]) < 1e-5
        assert gap(self.outputs(runner), expected()["fc2"]) < 1e-5


@given(capabilities.Inspectable)
class Inspects(Backend):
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


@given(capabilities.Renamable)
class Renames(Backend):
    def test_a_renamed_layer_goes_by_its_new_path(self):
        runner = self.runner()
        run = self.run(Plan(layers=True), runner.renamed({"fc2": "head"}))
        assert gap(run.calls()[CallKey("head", 0)].outputs, expected()["fc2"]) < 1e-5
        assert CallKey("fc2", 0) in self.run(Plan(layers=True), runner).calls()


@given(capabilities.BindsInputs)
class BindsInputs(Backend):
    def test_inputs_can_be_edited(self):
        runner = self.runner()
        (path,) = runner.run(self.inputs(X)).root.inputs
        edited = runner.edited_inputs(self.inputs(X), {path: Array(X[::-1].copy(), "float32")})
        assert gap(runner.run(edited).outputs, expected()["fc2"][::-1]) < 1e-5

    def test_a_missing_argument_is_a_mistake_in_the_call(self):
        runner = self.runner()
        assert runner.call_mistake(Inputs(), runner.run(Inputs()).failure.error, rank=False)
        narrow = self.inputs(X[:, :3].copy())
        assert runner.call_mistake(narrow, runner.run(narrow).failure.error, rank=False) is None


@given(capabilities.DescribesEnvironment)
class DescribesEnvironment(Backend):
    def test_the_environment_is_plain_text(self):
        environment = self.runner().environment()
        assert environment and all(isinstance(text, str) for entry in environment.items() for text in entry)


@given(capabilities.Stateful)
class KeepsState(Backend):
    def test_a_steady_model_is_the_same_after_each_step(self):
        runner = self.runner()
        steady, called = self.outputs(runner), runner.after_calls(self.inputs(X), 2)
        for later in (called, runner.with_seed(1), runner.in_eval_mode(), runner.frozen()):
            assert same_tree(steady, self.outputs(later)) and not later.training


@given(capabilities.Timed)
class Times(Backend):
    def test_a_call_takes_time(self):
        assert self.runner().seconds(self.inputs(X))[""] > 0


@given(capabilities.HasStructure)
class HasStructure(Backend):
    def test_the_structure_lists_the_layers_and_weights(self):
        runner = self.runner()
        self.outputs(runner)
        structure = runner.structure()
        assert weights().keys() <= structure.layers.keys()
        assert sum(tensor.trainable for tensor in structure.tensors.values()) == 6


@given(capabilities.Trainable)
class Trains(Backend):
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
        with self.runner().rng_watcher(self.inputs(X), training=True) as rng_watcher:
            first, following, again, other = (rng_watcher.sample(RngPlan(seed)) for seed in (1, None, 1, 2))
        assert same_tree(first.result, again.result)
        assert not same_tree(first.result, following.result) and not same_tree(first.result, other.result)
        assert [(d.site.module, d.rate) for d in first.dropouts if d.drew is not False] == [("drop", 0.5)]

    def test_steps_leave_no_mark(self):
        runner, x = self.runner(), X.copy()
        before, states = saved_values(runner), generators()
        runner.in_train_mode().after_calls(self.inputs(x), 2).run(self.inputs(x), Plan(layers=True))
        runner.trained(self.inputs(x), 1, train_mode=False, gradients=False)
        after = saved_values(runner)
        assert before.keys() == after.keys() and all(same_tree(before[p], after[p]) for p in before)
        assert states == generators()
        assert np.array_equal(x, X)


@given(capabilities.Saveable)
class Saves(Backend):
    def test_its_own_checkpoint_brings_the_model_back(self, tmp_path):
        runner = self.runner()
        before, saved = self.outputs(runner), runner
        if isinstance(runner, capabilities.Trainable):
            saved = runner.trained(self.inputs(X), 1, train_mode=True, gradients=True)
            assert not same_tree(self.outputs(saved), before)
        saved.save(self.state_format, tmp_path / "checkpoint")
        fresh, _ = runner.fresh(None)
        assert not same_tree(self.outputs(fresh), before)
        loaded = fresh.load(self.state_format, tmp_path / "checkpoint", capabilities.modes_of(saved))
        assert (loaded.missing, loaded.unexpected) == ([], [])
        assert same_tree(self.outputs(loaded.runner), self.outputs(saved))
        assert same_tree(self.outputs(runner), before)


@given(capabilities.Copyable, may_decline=True)
class Copies(Backend):
    def test_a_deep_copy_shares_nothing_with_the_model(self):
        runner = self.runner()
        before = self.outputs(runner)
        assert all(same_tree(self.outputs(copy), before) for copy in runner.deep_copies())


@given(capabilities.Movable)
class Moves(Backend):
    def test_a_wider_dtype_and_back_changes_nothing(self):
        runner = self.runner()
        assert same_tree(self.outputs(runner.moved("dtype")), self.outputs(runner))


@given(Convertible, may_decline=True)
class Compiles(Backend):
    def test_the_compiled_model_agrees(self):
        with self.runner().converter().compiled(Compilation("eager")) as compiled:
            assert gap(self.outputs(compiled), expected()["fc2"]) < 1e-5


@given(Differentiable)
class Differentiates(Backend):
    def test_gradients_repeat_and_follow_the_weights(self):
        def gradients(seed):
            return self.outputs(self.runner(seed=seed).backward(Wanted(())))[INPUTS].data

        first = gradients(0)
        assert first.size == X.size and first.any()
        assert np.array_equal(first, gradients(0)) and not np.array_equal(first, gradients(1))


GROUPS = tuple(Backend.__subclasses__())


class Contract(*GROUPS):
    pass
