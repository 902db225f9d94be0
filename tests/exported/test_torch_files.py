"""Programs from torch.export, and TorchScript files."""

import pytest
import torch
from exported.exporting import Block, block_inputs, to_onnx, to_program, to_script
from torch import nn

import stillsame

WRITERS = pytest.mark.parametrize("write", [to_program, to_script])


@WRITERS
def test_the_format_is_told_by_content_and_inputs_go_by_name(tmp_path, write):
    x, scale = block_inputs()
    file = write(Block(), (x, scale), tmp_path / "model.bin")
    state = torch.get_rng_state()
    for inputs in (x, scale), {"scale": scale, "x": x}, {"x": x, "scale": scale}:
        assert stillsame.compare(Block(), file, inputs).verdict == "same"
    assert torch.equal(torch.get_rng_state(), state)


@WRITERS
def test_another_activation_is_found_at_its_module(tmp_path, write):
    inputs = block_inputs()
    finding = stillsame.compare(Block(), write(Block("tanh"), inputs, tmp_path / "m"), inputs).findings[0]
    assert (finding.where, finding.kind) == ("act", "activation-variant")


@WRITERS
def test_formats_are_judged_against_each_other(tmp_path, write):
    inputs = block_inputs()
    graph = to_onnx(Block(), inputs, tmp_path / "m.onnx")
    assert stillsame.compare(write(Block(), inputs, tmp_path / "sound"), graph, inputs).verdict == "same"
    changed = write(Block(eps=1e-3), inputs, tmp_path / "changed")
    assert stillsame.compare(changed, graph, inputs).verdict == "differs"


@WRITERS
def test_a_missing_input_is_a_mistake(tmp_path, write):
    file = write(Block(), block_inputs(), tmp_path / "m")
    with pytest.raises(stillsame.UsageError, match="the inputs lack scale"):
        stillsame.compare(lambda x: x, file, {"x": torch.ones(4, 8)})


class Switched(Block):
    def forward(self, x, scale, negate=False):
        return super().forward(-x if negate else x, scale)


@pytest.fixture
def program():
    x, scale = block_inputs()
    rows = {0: torch.export.Dim("rows", max=64)}
    shapes = {"x": rows, "scale": rows, "negate": None}
    return torch.export.export(Switched(), (x,), {"scale": scale, "negate": False}, dynamic_shapes=shapes)


def test_a_program_in_memory_supplies_the_arguments_that_it_fixed(program):
    x, scale = block_inputs(7)
    assert stillsame.compare(Switched(), program, (x, scale)).verdict == "same"
    assert stillsame.compare(Switched(), program, (x, scale, True)).verdict == "differs"
    assert stillsame.compare(Switched(), program, block_inputs(65)).verdict == "differs"


def test_check_and_summary_take_a_saved_program(program, tmp_path):
    file, inputs = tmp_path / "m.pt2", block_inputs(3)
    torch.export.save(program, file)
    report = stillsame.check(file, inputs)
    assert report.verdict == "same", report
    summary = stillsame.summary(file, inputs)
    assert (summary.parameters, summary.complete) == (sum(p.numel() for p in Block().parameters()), True)


class Branching(nn.Module):
    def forward(self, x):
        return x * 2 if x.sum() > 0 else x - 1


def test_a_traced_branch_differs_and_a_scripted_one_does_not(tmp_path):
    traced = to_script(Branching(), (torch.ones(3),), tmp_path / "traced.pt")
    torch.jit.script(Branching()).save(str(tmp_path / "scripted.pt"))
    assert stillsame.compare(Branching(), tmp_path / "scripted.pt", -torch.rand(3)).verdict == "same"
    assert stillsame.compare(Branching(), traced, -torch.rand(3)).verdict == "differs"
