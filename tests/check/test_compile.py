"""The `compile` check, and the narrowing of a compiled model's fault to a stage and a module."""

import copy

import pytest
import torch
import torch._inductor.config
from nets import Apply, gist, mlp, only_finding, reason, rows
from torch import nn
from torch._dynamo.testing import CompileCounter

import stillsame


def compiled(model, **options):
    return stillsame.check(model, rows(), checks="compile", **options)


@pytest.fixture
def no_code_generation(monkeypatch):
    """Inductor takes seconds a graph, and has no part in these faults."""
    monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", up_to_aot_autograd)


def up_to_aot_autograd(self, graph, example, **options):
    return torch._dynamo.lookup_backend("aot_eager")(graph, example)


class Halves(nn.Module):
    def __init__(self, when_compiled=0.5):
        super().__init__()
        self.when_compiled = when_compiled

    def forward(self, x):
        return x * self.when_compiled if torch.compiler.is_compiling() else x / 2


def nested(*layers):
    return mlp(nn.Sequential(nn.ReLU(), *layers))


def stage_and_gist(report):
    return only_finding(report).evidence["stage"], *gist(report)


def test_a_sound_model_is_the_same_and_keeps_no_mark(capfd):
    model = nested(Halves(), nn.Tanh()).train()
    before = [dict(vars(module)) for module in model.modules()]
    report = compiled(model)
    assert report.verdict == "same", report
    assert "other values" in reason(report, "compile")
    assert [vars(module) for module in model.modules()] == before
    assert tuple(capfd.readouterr()) == ("", "")


def test_a_fault_of_graph_capture(no_code_generation):
    report = compiled(nested(Halves(), Halves(0.51)))
    assert stage_and_gist(report) == ("eager", "fused-path", "1.2", True)


def test_one_fault_in_several_places_is_one_finding(no_code_generation):
    report = compiled(nested(Halves(0.6), Halves(), Halves(0.6)))
    assert stage_and_gist(report) == ("eager", "fused-path", "1.1", True)
    assert report.findings[0].evidence["also_at"] == ["1.3"]


def _double(x: torch.Tensor) -> None:
    x.mul_(2)


torch.library.custom_op("stillsame_tests::declared", _double, mutates_args=["x"])
torch.library.custom_op("stillsame_tests::undeclared", _double, mutates_args=[]).register_fake(lambda x: None)


class Doubles(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.operator = getattr(torch.ops.stillsame_tests, name)

    def forward(self, x):
        x = x + 1
        self.operator(x)
        return x


def test_an_operator_that_hides_its_write_is_a_fault_of_aot_autograd(no_code_generation):
    assert stage_and_gist(compiled(nested(Doubles("undeclared")))) == ("aot_eager", "fused-path", "1.1", True)
    assert compiled(nested(Doubles("declared")))


def test_a_hidden_write_reaches_the_float64_run_too():
    model = nested(Doubles("undeclared"))
    other = copy.deepcopy(model)
    other[1][1] = Apply(lambda x: (x + 1) / 3 * 6)
    assert stillsame.compare(model, other, rows()).verdict == "same"
    other[1][1] = Apply(lambda x: x + 1)
    assert stillsame.compare(model, other, rows()).verdict == "differs"


def test_two_faults_of_two_stages(no_code_generation):
    report = compiled(nested(Halves(0.6), Doubles("undeclared")))
    found = [(f.evidence["stage"], f.where, f.confirmed) for f in report.findings]
    assert found == [("eager", "1.1", True), ("aot_eager", "1.2", True)]


def tanh_to_sigmoid(graph):
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.tanh.default):
        node.target = torch.ops.aten.sigmoid.default


def test_a_wrong_pass_is_a_fault_of_inductor():
    with torch._inductor.config.patch(post_grad_custom_post_pass=tanh_to_sigmoid):
        report = compiled(nested(nn.Tanh()))
    assert stage_and_gist(report) == ("inductor", "fused-path", "1.1", True)


def test_a_fault_at_another_size_alone(no_code_generation):
    def scale(x):
        return x * 2 if torch.compiler.is_compiling() and x.shape[0] > 20 else x

    assert compiled(mlp(Apply(scale)))
    finding = only_finding(compiled(mlp(Apply(scale)), dynamic_axes={0: [0]}))
    assert (finding.kind, finding.where, finding.confirmed) == ("fused-path", "1", True)


class WakesUp(nn.Linear):
    def forward(self, x):
        if torch.compiler.is_compiling():
            self.training = True
        return super().forward(x)


def test_harm_to_the_original(no_code_generation):
    model = mlp(WakesUp(8, 8))
    assert gist(compiled(model))[:2] == ("mode-changed", "1")
    assert not model[1].training


def test_a_plain_function(no_code_generation):
    sound, faulty = nested(Halves()), nested(Halves(0.6))
    assert compiled(lambda x: sound(x).softmax(-1))
    assert gist(compiled(lambda x: faulty(x).softmax(-1))) == ("fused-path", "1.1", True)


def test_nothing_compiled_is_not_the_same():
    with torch.compiler.set_stance("force_eager"):
        report = compiled(mlp())
    assert report.verdict == "inconclusive"
    assert "compiled nothing" in reason(report, "compile")


def test_a_compiler_that_fails_is_inconclusive_even_if_errors_are_suppressed(monkeypatch):
    def broken(*args, **options):
        raise RuntimeError("no C++ compiler")

    monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", broken)
    with torch._dynamo.config.patch(suppress_errors=True):
        report = compiled(mlp())
    assert (report.verdict, report.findings) == ("inconclusive", [])
    assert "no C++ compiler" in reason(report, "compile")


def test_the_recompile_limit_does_not_hide_a_fault(no_code_generation):
    model = mlp(Apply(lambda x: x * 2 if torch.compiler.is_compiling() and x.ndim == 3 else x))
    with torch._dynamo.config.patch(cache_size_limit=1):
        assert compiled(model, batches=[rows()[None]]).verdict == "differs"
        assert torch._dynamo.config.cache_size_limit == 1


class Breaks(nn.Linear):
    def forward(self, x):
        x = super().forward(x)
        torch._dynamo.graph_break()
        return x.sin()


def test_the_users_compiled_code_is_kept_and_none_is_added(no_code_generation):
    model, counter = Breaks(8, 8), CompileCounter()
    assert compiled(model, dynamic_axes={0: [0]})
    assert torch._dynamo.eval_frame._debug_get_cache_entry_list(Breaks.forward.__code__) == []
    own = torch.compile(model, backend=counter)
    own(rows())
    frames = counter.frame_count
    assert compiled(model, dynamic_axes={0: [0]})
    own(rows())
    assert counter.frame_count == frames == 2
    own(rows()[:5])  # it would not recompile, had it learned from the check that this axis varies
    assert counter.frame_count > frames


def wrong_backend(graph, example):
    for node in graph.graph.find_nodes(op="call_function", target=torch.tanh):
        node.target = torch.sigmoid
    graph.recompile()
    return graph


def as_a_whole(model):
    return torch.compile(model, backend=wrong_backend)


def one_child(model):
    model[1] = torch.compile(model[1], backend=wrong_backend)
    return model


def in_place(model):
    model[1][1].compile(backend=wrong_backend)
    return model


@pytest.mark.parametrize("compile_", [as_a_whole, one_child, in_place])
def test_a_side_that_came_compiled_is_narrowed_with_its_own_back_end(compile_):
    a = nested(Apply(lambda x: torch.tanh(x)))
    (finding,) = stillsame.compare(a, compile_(copy.deepcopy(a)), rows()).findings
    assert (finding.evidence["stage"], finding.where, finding.confirmed) == ("inductor", "1.1", True)


def test_other_findings_are_not_narrowed():
    findings = stillsame.compare(mlp(), torch.compile(mlp(), backend="eager"), rows()).findings
    assert {finding.kind for finding in findings} == {"parameter"}
    assert not any("stage" in finding.evidence for finding in findings)
