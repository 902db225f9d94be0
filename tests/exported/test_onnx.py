"""ONNX files on ONNX Runtime, each fault beside a sound twin."""

import pytest

pytest.importorskip("onnxruntime")

import numpy as np
import onnx
import torch
from exported.exporting import Block, block_inputs, to_onnx, write_graph
from onnx import TensorProto, helper
from torch import nn

import stillsame
from stillsame.backends.registry import runner_for
from stillsame.core.run import INPUT, Operand
from stillsame.core.runner import Inputs, Plan

EXPORTERS = pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
ROW = (TensorProto.FLOAT, ["rows", 4])


def gap(array, exact):
    return np.linalg.norm(array - exact) / np.linalg.norm(exact)


def only_output(run):
    assert run.failure is None
    (leaf,) = run.outputs.values()
    return leaf.data


@EXPORTERS
def test_an_export_is_the_same_however_its_inputs_are_given(tmp_path, dynamo):
    x, scale = block_inputs()
    file = to_onnx(Block(), (x, scale), tmp_path / "m.onnx", dynamo=dynamo)
    for inputs in (x, scale), {"x": x, "scale": scale}, {"scale": scale, "x": x}:
        assert stillsame.compare(Block(), file, inputs).verdict == "same"
        assert stillsame.compare(str(file), Block(), inputs).verdict == "same"


@EXPORTERS
def test_another_activation_is_found_at_its_module(tmp_path, dynamo):
    inputs = block_inputs()
    file = to_onnx(Block("tanh"), inputs, tmp_path / "m.onnx", dynamo=dynamo)
    finding = stillsame.compare(Block(), file, inputs).findings[0]
    assert (finding.where, finding.kind) == ("act", "activation-variant")


def test_two_files_are_judged_against_each_other(tmp_path):
    inputs = block_inputs()
    fused = to_onnx(Block(), inputs, tmp_path / "fused.onnx", opset_version=20)
    spelt_out = to_onnx(Block(), inputs, tmp_path / "old.onnx", opset_version=13)
    changed = to_onnx(Block(eps=1e-3), inputs, tmp_path / "eps.onnx", opset_version=13)
    assert stillsame.compare(fused, spelt_out, inputs).verdict == "same"
    assert stillsame.compare(fused, changed, inputs).verdict == "differs"


class PowerNorm(nn.Module):
    def __init__(self, power):
        super().__init__()
        self.power = power
        self.weight, self.bias = nn.Parameter(torch.rand(8) + 0.5), nn.Parameter(torch.rand(8))

    def forward(self, x):
        centred = x - x.mean(-1, keepdim=True)
        return (
            centred / (centred.pow(self.power).mean(-1, keepdim=True) + 1e-5).sqrt() * self.weight + self.bias
        )


@pytest.mark.parametrize("power", [2, 4])
def test_a_fault_of_the_optimiser_is_told_from_one_of_the_file(tmp_path, power):
    # ONNX Runtime 1.32 fuses this into a layer norm without looking at the exponent.
    model, x = PowerNorm(power).eval(), torch.randn(4, 8)
    file = to_onnx(model, (x,), tmp_path / "m.onnx")
    optimised = only_output(runner_for(file, "b").run(Inputs((x,))))
    report = stillsame.compare(model, file, x)
    if power == 2:
        assert report.verdict == "same"
    elif gap(optimised, model(x).detach().numpy()) < 1e-5:
        pytest.skip("this ONNX Runtime has mended its fusion")
    else:
        assert [(f.kind, f.confirmed) for f in report.findings] == [("fused-path", True)]
        assert "ONNX Runtime" in report.findings[0].message


class Scaled(nn.Module):
    def __init__(self, through):
        super().__init__()
        self.through, self.weight = through, nn.Parameter(torch.linspace(1, 2, 8))

    def forward(self, x):
        return (x * self.weight).to(self.through).float() + 1


def test_a_narrow_cast_in_the_file_is_found(tmp_path):
    model, x = Scaled(torch.float32), torch.randn(16, 8)
    sound, narrow = (to_onnx(Scaled(d), (x,), tmp_path / f"{d}.onnx") for d in (torch.float64, torch.float16))
    assert stillsame.compare(model, sound, x).verdict == "same"
    report = stillsame.compare(model, narrow, x)
    assert report.verdict == "differs"
    assert "float16" in report.findings[0].message


def test_a_half_precision_file_is_rounding_and_a_changed_one_is_not(tmp_path):
    inputs = block_inputs(32)
    halves = tuple(x.half() for x in inputs)
    sound = to_onnx(Block().half(), halves, tmp_path / "sound.onnx")
    changed = to_onnx(Block(eps=0.1).half(), halves, tmp_path / "changed.onnx")
    assert stillsame.compare(Block(), sound, inputs).verdict == "same"
    assert stillsame.compare(Block(), changed, inputs).verdict == "differs"


def test_a_quantised_file_needs_a_tolerance(tmp_path):
    from onnxruntime.quantization import quantize_dynamic

    inputs = block_inputs(32)
    quantize_dynamic(to_onnx(Block(), inputs, tmp_path / "m.onnx"), tmp_path / "int8.onnx")
    assert stillsame.compare(Block(), tmp_path / "int8.onnx", inputs).verdict == "differs"
    assert stillsame.compare(Block(), tmp_path / "int8.onnx", inputs, tolerance=0.05).verdict == "same"


def test_bfloat16_goes_in_and_out(tmp_path):
    nodes = [helper.make_node("Transpose", ["x"], ["y"])]
    form = (TensorProto.BFLOAT16, [4, 4])
    file = write_graph(tmp_path / "m.onnx", nodes, {"x": form}, {"y": form})
    x = torch.randn(4, 4).bfloat16()
    assert stillsame.compare(lambda x: x.T, file, x).verdict == "same"
    assert stillsame.compare(lambda x: x, file, x).verdict == "differs"


def convolutional():
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, stride=2, padding=1), nn.GELU(), nn.Conv2d(4, 4, 2, padding="same", groups=2),
        nn.MaxPool2d(2), nn.Upsample(scale_factor=2), nn.Flatten(), nn.Linear(64, 5),
    ).eval()  # fmt: skip


@pytest.mark.parametrize("external", [False, True], ids=["inside", "external"])
@pytest.mark.parametrize(("kept", "limit"), [(3, 1e-14), (7, 1e-7)], ids=["exact", "with-pooling"])
def test_the_float64_run_of_convolutions_is_exact(tmp_path, external, kept, limit):
    model, x = convolutional()[:kept].eval(), torch.randn(2, 2, 8, 8)
    file = to_onnx(model, (x,), tmp_path / "m.onnx", opset_version=20)
    if external:
        onnx.save(onnx.load(file), file, save_as_external_data=True, location="weights", size_threshold=100)
    assert stillsame.compare(model, file, x).verdict == "same"
    wide = only_output(runner_for(file, "b").run(Inputs((x,)), Plan("float64")))
    assert gap(wide, model.double()(x.double()).detach().numpy()) < limit


def test_branches_are_widened_too(tmp_path):
    def branch(name, op):
        three = helper.make_node("Constant", [], [f"{name}3"], value_float=3.0)
        result = helper.make_tensor_value_info(name, *ROW)
        return helper.make_graph([three, helper.make_node(op, ["x", f"{name}3"], [name])], name, [], [result])

    nodes = [
        helper.make_node(
            "If", ["flag"], ["y"], then_branch=branch("t", "Div"), else_branch=branch("e", "Mul")
        )
    ]
    file = write_graph(tmp_path / "m.onnx", nodes, {"x": ROW, "flag": (TensorProto.BOOL, [])}, {"y": ROW})
    x = torch.randn(2, 4)
    run = runner_for(file, "b").run(Inputs((x, True)), Plan("float64", operators=True))
    assert np.array_equal(only_output(run), x.double().numpy() / 3)
    assert set(run.operators[-1].parents) == {0, 1}


@EXPORTERS
@pytest.mark.parametrize("precision", ["native", "float64"])
def test_operators_carry_values_and_module_paths(tmp_path, dynamo, precision):
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList([Block()])

        def forward(self, x, scale):
            return self.blocks[0](x, scale)

    model, inputs = Outer().eval(), block_inputs()
    file = to_onnx(model, inputs, tmp_path / "m.onnx", dynamo=dynamo, opset_version=20)
    operators = runner_for(file, "b").run(Inputs(inputs), Plan(precision, operators=True)).operators
    assert [(op.key.path, op.key.name, op.parents) for op in operators] == [
        ("", INPUT, ()),
        ("", INPUT, ()),
        ("blocks.0.first", "Gemm", (0,)),
        ("blocks.0.norm", "LayerNormalization", (2,)),
        ("blocks.0.act", "Gelu", (3,)),
        ("blocks.0.last", "Gemm", (4,)),
        ("blocks.0", "Mul", (5, 1)),
    ]
    assert operators[2].arguments["B"] == Operand(None, (16, 8))
    assert operators[3].arguments["epsilon"] == pytest.approx(1e-5)
    assert gap(operators[2].value.data, model.blocks[0].first(inputs[0]).detach().numpy()) < 1e-6


def test_nodes_out_of_order_are_listed_as_they_run(tmp_path):
    nodes = [helper.make_node("Exp", ["n"], ["y"]), helper.make_node("Neg", ["x"], ["n"])]
    file = write_graph(tmp_path / "m.onnx", nodes, {"x": ROW}, {"y": ROW})
    run = runner_for(file, "b").run(Inputs((torch.ones(1, 4),)), Plan(operators=True))
    assert [op.key.name for op in run.operators] == [INPUT, "Neg", "Exp"]


def test_outputs_keep_the_graphs_order(tmp_path):
    nodes = [helper.make_node("Neg", ["x"], ["z"]), helper.make_node("Abs", ["x"], ["a"])]
    file = write_graph(tmp_path / "m.onnx", nodes, {"x": ROW}, {"z": ROW, "a": ROW})
    x = torch.randn(3, 4)
    assert stillsame.compare(lambda x: (-x, x.abs()), file, x).verdict == "same"
    assert stillsame.compare(lambda x: (x.abs(), -x), file, x).verdict == "differs"


@pytest.fixture
def lookup(tmp_path):
    table = torch.randn(5, 4)
    nodes = [helper.make_node("Gather", ["table", "ids"], ["y"], name="/embed/Gather")]
    ids, y = (TensorProto.INT32, ["rows", 3]), (TensorProto.FLOAT, ["rows", 3, 4])
    return table, write_graph(tmp_path / "m.onnx", nodes, {"ids": ids}, {"y": y}, {"table": table.numpy()})


def test_integer_widths_follow_the_graph_and_dropped_inputs_are_fine(lookup):
    table, file = lookup
    ids = torch.tensor([[0, 4, 2]])

    def model(unused, ids):
        return table[ids]

    assert stillsame.compare(model, file, {"unused": torch.ones(2), "ids": ids}).verdict == "same"
    assert stillsame.compare(lambda a, b: table[b], file, (torch.ones(2), ids)).verdict == "same"
    assert stillsame.compare(file, file, ids.numpy()).verdict == "same"


def test_an_integer_is_not_wrapped_to_fit(lookup):
    table, file = lookup
    report = stillsame.compare(lambda ids: table[ids % 2**32], file, torch.tensor([[0, 1, 2**32]]))
    assert report.verdict == "differs"


def test_a_missing_input_is_a_mistake(tmp_path):
    x, scale = block_inputs()
    file = to_onnx(Block(), (x, scale), tmp_path / "m.onnx", input_names=["x", "scale"])

    def model(x, scale=1, other=None):
        return Block()(x, scale)

    for inputs in x, {"x": x}, {"x": x, "other": scale}:
        with pytest.raises(stillsame.UsageError, match="b cannot be called: the inputs lack scale"):
            stillsame.compare(model, file, inputs)


def test_a_wrong_rank_is_a_mistake(lookup):
    with pytest.raises(stillsame.UsageError, match="needs 2 axes"):
        stillsame.compare(lookup[1], lookup[1], torch.tensor([0, 1, 2]))


def test_a_fixed_size_is_a_finding_and_a_dynamic_one_is_not(tmp_path):
    names = {"input_names": ["x", "scale"]}
    fixed = to_onnx(Block(), block_inputs(), tmp_path / "fixed.onnx", **names)
    axes = {"x": [0], "scale": [0]}
    dynamic = to_onnx(Block(), block_inputs(), tmp_path / "dynamic.onnx", dynamic_axes=axes, **names)
    assert stillsame.compare(Block(), dynamic, block_inputs(7)).verdict == "same"
    report = stillsame.compare(Block(), fixed, block_inputs(7))
    assert report.verdict == "differs"
    assert "Got: 7 Expected: 4" in report.findings[0].message


def test_masked_positions_are_not_judged_when_the_file_comes_first(tmp_path):
    nodes = [helper.make_node("Neg", ["x"], ["y"])]
    inputs = {"x": ROW, "attention_mask": (TensorProto.INT64, ["rows", 4])}
    file = write_graph(tmp_path / "m.onnx", nodes, inputs, {"y": ROW})
    given = torch.randn(2, 4), torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0]])
    assert stillsame.compare(file, lambda a, b: -a * b, given).verdict == "same"
    assert stillsame.compare(file, lambda a, b: -a * b.flip(0), given).verdict == "differs"


@pytest.mark.parametrize(("mixes", "status"), [(False, "identical"), (True, "differs")])
def test_check_runs_what_applies_to_a_file(tmp_path, mixes, status):
    nodes = [helper.make_node("Softmax", ["x"], ["y"], axis=0 if mixes else 1)]
    file = write_graph(tmp_path / "m.onnx", nodes, {"x": ROW}, {"y": ROW})
    statuses = {c.name: c.status for c in stillsame.check(file, torch.randn(3, 4), batch_axis=0).checks}
    assert (statuses["repeat"], statuses["batch"], statuses["state-dict"]) == ("identical", status, "skipped")
