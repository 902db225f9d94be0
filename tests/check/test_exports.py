"""The checks that export a model to a file and run that."""

import importlib.util
import logging
import tempfile
import warnings

import pytest
import torch
from nets import Apply, Decoder, convnet, gist, images, mlp, only_finding, reason, rows, statuses, tokens
from torch import nn
from versions import torch_from

import stillsame
from stillsame.checks.varying import other_sizes, other_values
from stillsame.core.values import Array

FORMATS = ["export", "torchscript", "onnx"]
NEEDS_ONNX = pytest.mark.skipif(not importlib.util.find_spec("onnxscript"), reason="needs the onnx extra")
IS_EXPORTING = torch_from("2.7", "torch.compiler.is_exporting")
ONNX = pytest.param("onnx", marks=NEEDS_ONNX)


def traced(model, inputs, **options):
    return stillsame.check(model, inputs, checks="torchscript", **options)


@pytest.mark.parametrize("check", ["export", "torchscript", ONNX])
def test_a_sound_model_is_the_same_at_other_values_and_sizes(check):
    report = stillsame.check(Decoder(1), tokens(), checks=check, dynamic_axes={"ids": [0, -1]})
    assert report.verdict == "same", report
    assert all(words in reason(report, check) for words in ("other values", "size 1 in", "size 16 in"))


@pytest.mark.parametrize("check", ["export", "torchscript", ONNX])
def test_an_export_leaves_no_mark(check, capfd, tmp_path, monkeypatch):
    model, inputs = convnet().train(), images()
    state = {key: value.clone() for key, value in model.state_dict().items()}
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    filters, draws = list(warnings.filters), torch.get_rng_state()
    report = stillsame.check(model, inputs, checks=check)
    assert report.verdict == "same", report
    assert "no axis was declared dynamic" in reason(report, check)
    assert all(module.training for module in model.modules())
    assert all(torch.equal(value, state[key]) for key, value in model.state_dict().items())
    assert torch.equal(draws, torch.get_rng_state())
    assert (warnings.filters, logging.root.manager.disable) == (filters, logging.NOTSET)
    assert tuple(capfd.readouterr()) == ("", "")
    assert [path for path in tmp_path.rglob("*") if path.is_file() or "stillsame" in path.name] == []


def test_they_are_left_out_unless_asked_for():
    report = stillsame.check(mlp(), rows())
    assert statuses(report)["compile"] == "skipped"
    assert not statuses(report).keys() & set(FORMATS)
    assert all(words in reason(report, "compile") for words in (*FORMATS, "--checks"))


class ClearsPadding(nn.Module):
    def __init__(self, always):
        super().__init__()
        self.always = always

    def forward(self, x, real):
        if self.always or not real.all():
            x = x * real[..., None]
        return x


class Pooler(nn.Module):
    def __init__(self, always):
        super().__init__()
        self.project, self.clear, self.head = nn.Linear(4, 4), ClearsPadding(always), nn.Linear(4, 2)

    def forward(self, x, lengths=None, attention_mask=None):
        real = attention_mask if lengths is None else torch.arange(x.shape[1]) < lengths[:, None]
        return self.head(self.clear(self.project(x), real).sum(1))


@pytest.mark.parametrize(
    "unpadded", [{"lengths": torch.full((3,), 7)}, {"attention_mask": torch.ones(3, 7, dtype=torch.long)}]
)
def test_a_branch_on_padding_that_the_example_did_not_take(unpadded):
    inputs = {"x": torch.randn(3, 7, 4), **unpadded}
    assert traced(Pooler(always=True), inputs, dynamic_axes={"x": [0]} | dict.fromkeys(unpadded, (0,)))
    finding = only_finding(traced(Pooler(always=False), inputs))
    assert (finding.kind, finding.where) == ("baked-branch", "clear")
    assert "other padding" in finding.evidence["when"]


def test_a_branch_on_values():
    model = mlp(Apply(lambda x: x / x.abs().max() if x.abs().max() > 4 else x))
    assert "other values" in only_finding(traced(model, rows())).evidence["when"]
    assert traced(mlp(Apply(lambda x: x / x.abs().max().clamp(min=4))), rows())


def test_the_users_batches_are_run():
    model = nn.Sequential(Apply(lambda x: x * 0 if x[0, 0] == 99 else x), mlp())
    assert traced(model, rows(), batches=[rows()])
    report = traced(model, rows(), batches=[rows(), torch.full((16, 8), 99.0)])
    assert "batches[1]" in only_finding(report).evidence["when"]


def test_a_batch_of_another_size_gets_its_own_export_unless_the_axis_is_dynamic():
    model, batches = mlp(Apply(lambda x: x / len(x))), [torch.randn(5, 8)]
    report = traced(model, rows(), batches=batches)
    assert report.verdict == "same"
    assert "1 more export" in report.notes[0]
    finding = only_finding(traced(model, rows(), batches=batches, dynamic_axes={0: [0]}))
    assert (finding.kind, finding.confirmed) == ("baked-shape", True)


@pytest.mark.parametrize("baked", [lambda x: x / len(x), lambda x: x + torch.arange(len(x))[:, None]])
def test_a_size_baked_into_a_trace(baked):
    finding = only_finding(traced(mlp(Apply(baked)), rows(), dynamic_axes={0: [0]}))
    assert (finding.kind, finding.confirmed) == ("baked-shape", True)
    assert "size 25 in place of 16" in finding.evidence["when"]
    assert traced(mlp(Apply(lambda x: x / x.shape[0])), rows(), dynamic_axes={0: [0]})


def test_a_size_that_an_exported_program_guards_against():
    model = mlp(Apply(lambda x: x * 2 if x.shape[0] > 20 else x))
    finding = only_finding(stillsame.check(model, rows(), checks="export", dynamic_axes={0: [0]}))
    assert (finding.kind, finding.confirmed) == ("baked-shape", True)


def test_a_baked_shape_is_not_confirmed_if_exporting_again_does_not_help():
    model = mlp(Apply(lambda x: x * 2 if len(x) > 20 and not torch.jit.is_tracing() else x))
    finding = only_finding(traced(model, rows(), dynamic_axes={0: [0]}))
    assert (finding.kind, finding.confirmed) == ("baked-shape", False)


@pytest.mark.parametrize("check", ["export", ONNX])
def test_an_example_of_one_row_can_have_a_dynamic_batch(check):
    report = stillsame.check(mlp(), rows()[:1], checks=check, dynamic_axes={0: [0]})
    assert report.verdict == "same", report
    assert "size 2 in place of 1" in reason(report, check)


@pytest.mark.parametrize("check", ["export", ONNX])
@IS_EXPORTING
def test_code_that_acts_otherwise_when_exported(check):
    model = mlp(Apply(lambda x: x.relu() if torch.compiler.is_exporting() else nn.functional.gelu(x)))
    assert gist(stillsame.check(model, rows(), checks=check)) == ("activation-variant", "1", True)


@pytest.mark.parametrize("check", ["export", ONNX])
def test_a_refusal_is_inconclusive_in_one_line(check, capfd):
    report = stillsame.check(mlp(Apply(lambda x: x if x.sum() > 0 else -x)), rows(), checks=check)
    assert (report.verdict, report.findings) == ("inconclusive", [])
    assert "refuses the model" in reason(report, check)
    assert "data-dependent" in reason(report, check)
    assert "\n" not in reason(report, check)
    assert tuple(capfd.readouterr()) == ("", "")


@NEEDS_ONNX
def test_a_missing_extra_names_the_remedy(monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name: None if name == "onnxscript" else find(name)
    )
    report = stillsame.check(mlp(), rows(), checks="onnx")
    assert report.verdict == "inconclusive"
    assert "needs onnxscript. Run: pip install 'stillsame[onnx]'" in reason(report, "onnx")


class Table:
    values = None


class CachesTable(nn.Module):
    def __init__(self, while_exporting):
        super().__init__()
        self.table, self.while_exporting = Table(), while_exporting

    def forward(self, x):
        values = torch.arange(8.0).cos() if self.table.values is None else self.table.values
        if self.while_exporting or not torch.compiler.is_exporting():
            self.table.values = values
        return x * values


@IS_EXPORTING
def test_a_cache_left_holding_a_fake_tensor():
    model = mlp(CachesTable(while_exporting=True))
    report = stillsame.check(model, rows(), checks="export")
    assert report.verdict == "differs", report
    assert report.findings[0].where.startswith("1.table")
    assert model[1].table.values is None
    assert stillsame.check(mlp(CachesTable(while_exporting=False)), rows(), checks="export")


class KeepsLast(nn.Module):
    def __init__(self):
        super().__init__()
        self.last = Table()

    def forward(self, x):
        self.last.values = x.detach()
        return x


def test_a_fake_tensor_that_the_next_call_overwrites_is_no_harm():
    assert stillsame.check(mlp(KeepsLast()), rows(), checks="export")


class FreezesWhenTraced(nn.Linear):
    def forward(self, x):
        if torch.jit.is_tracing():
            self.weight.requires_grad = False
        return super().forward(x)


def test_harm_that_leaves_the_outputs_alone():
    model = mlp(FreezesWhenTraced(8, 8))
    assert gist(traced(model, rows()))[:2] == ("requires-grad-changed", "1.weight")
    assert model[1].weight.requires_grad


class Structured(nn.Linear):
    def forward(self, pair, *, scale, mode):
        y = super().forward(pair["x"]) * scale + pair["shift"]
        return {"parts": [None, *(y + k for k in range(12))], "count": 3, "all": getattr(y, mode)()}


@pytest.mark.parametrize("check", ["export", "torchscript", ONNX])
def test_nested_and_keyword_inputs_and_outputs_that_are_not_tensors(check):
    inputs = {"pair": {"x": rows(), "shift": rows()}, "scale": 0.5, "mode": "relu"}
    report = stillsame.check(Structured(8, 8), inputs, checks=check, dynamic_axes={"pair": [0]})
    assert report.verdict == "same", report
    assert any("count" in note and "not compared" in note for note in report.notes)


def test_a_plain_function_and_a_model_that_came_compiled():
    model = mlp()
    assert traced(lambda x: model(x).softmax(-1), rows())
    assert traced(torch.compile(model, backend="eager"), rows())


def test_a_transformers_model_with_its_cache():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=50, n_positions=32)
    inputs = {"input_ids": tokens(), "attention_mask": torch.ones(3, 10, dtype=torch.long)}
    axes = dict.fromkeys(inputs, (0, 1))
    report = stillsame.check(transformers.GPT2LMHeadModel(config), inputs, checks="export", dynamic_axes=axes)
    assert report.verdict == "same", report
    assert "other padding" in reason(report, "export")


def test_made_inputs_that_the_model_does_not_take_are_dropped():
    report = traced(nn.Sequential(Apply(torch.log), mlp()), rows().abs(), dynamic_axes={0: [1]})
    assert reason(report, "torchscript") == (
        "tried the given inputs and small positive values; the model takes no other size"
    )


def test_a_model_that_is_random_in_eval_mode_is_undecided_and_an_export_is_skipped():
    assert statuses(traced(mlp(Apply(nn.functional.dropout)), rows())) == {"torchscript": "inconclusive"}
    program = torch.export.export(mlp(), (rows(),)).module()
    assert statuses(traced(program, rows())) == {"torchscript": "skipped"}


@pytest.mark.parametrize(
    ("axes", "words"),
    [
        ([0], "Map inputs"),
        ({"x": [0]}, "are input"),
        ({1: [0]}, "names 1"),
        ({0: 0}, "list"),
        ({0: [2]}, "axis 2"),
    ],
)
def test_mistaken_dynamic_axes(axes, words):
    with pytest.raises(stillsame.UsageError, match=words):
        traced(mlp(), rows(), dynamic_axes=axes)


def test_made_inputs_stay_valid():
    lengths = torch.tensor([10, 7, 2])
    given = {
        "ids": tokens() + 5,
        "position_ids": torch.arange(10).expand(3, 10),
        "lengths": lengths,
        "attention_mask": (torch.arange(10) < lengths[:, None]).flip(1).long(),
        "key_padding_mask": torch.zeros(3, 10),
    }
    arrays = {name: Array(tensor.numpy(), "") for name, tensor in given.items()}
    axes = {name: tuple(range(tensor.ndim)) for name, tensor in given.items()}
    made = dict([*other_values(arrays), *other_sizes(arrays, axes)])
    assert len(made) == 7
    for values in made.values():
        new = {name: torch.tensor(array.data) for name, array in {**arrays, **values}.items()}
        count, width = new["ids"].shape
        assert given["ids"].min() <= new["ids"].min() and new["ids"].max() <= given["ids"].max()
        assert torch.equal(new["position_ids"], torch.arange(width).expand(count, width))
        assert new["lengths"].min() >= 1 and new["lengths"].max() == width
        assert torch.equal(
            new["attention_mask"].flip(1).bool(), torch.arange(width) < new["lengths"][:, None]
        )
        assert set(new["key_padding_mask"].unique().tolist()) <= {0, -torch.inf}
    assert made["no padding"]["attention_mask"].data.all()
    assert made["other padding"]["key_padding_mask"].data.any()
