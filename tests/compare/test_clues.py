"""A difference with no name of its own still says what to change."""

import copy
import json
import sys
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from exported.exporting import to_onnx
from nets import only_finding
from torch import nn

import stillsame
from stillsame.cli.entry import main

X = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))


class Net(nn.Module):
    def __init__(self, middle=None):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.conv, self.middle, self.fc = nn.Conv2d(3, 6, 3, 2, 1), middle or nn.Tanh(), nn.Linear(96, 10)
        self.eval()

    def forward(self, x):
        return self.fc(self.middle(self.conv(x)).flatten(1))


def like(model, kind, path=""):
    changed = copy.deepcopy(model)
    changed.get_submodule(path).__class__ = kind
    return changed


def finding(a, b, x=X):
    report = stillsame.compare(a, b, x)
    print(report)
    assert only_finding(report).confirmed
    return only_finding(report)


def lines_of(found):
    return [(label, text.partition(": ")[2]) for label, text in found.evidence["example"]]


class Resize(nn.Module):
    corners = False

    def forward(self, x):
        return F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=self.corners)[..., 2:6, 2:6]


class ResizeAtCorners(Resize):
    corners = True


class OverChannels(nn.Module):
    def forward(self, x):
        x = 2 * x
        return x.softmax(1)


class OverChannelsToo(nn.Module):
    def forward(self, x):
        """Spelled otherwise."""
        return torch.softmax(x + x, dim=-3)


class OverColumns(nn.Module):
    def forward(self, x):
        # A comment is no difference.
        x = 2 * x
        return x.softmax(-1)


def test_an_axis_is_named_with_the_lines_that_differ():
    assert stillsame.compare(Net(OverChannels()), Net(OverChannelsToo()), X).verdict == "same"
    found = finding(Net(OverChannels()), Net(OverColumns()))
    assert found.where == "middle" and found.evidence["arguments"] == {"axis": [1, 3]}
    assert lines_of(found) == [("in a", "return x.softmax(1)"), ("in b", "return x.softmax(-1)")]


class Norm(nn.Module):
    def forward(self, x):
        return x / (x.square().mean(-1, keepdim=True) + 1e-3).sqrt()


class NormWithEpsilonOutside(nn.Module):
    def forward(self, x):
        return x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-3)


class NormOfSums(nn.Module):
    def forward(self, x):
        return x / (x.abs().sum(-1, keepdim=True) + 1e-3).sqrt()


def normed(before, after):
    """Each norm's class has one name, as in two versions of a library."""
    torch.manual_seed(0)
    before, after = (type("Norm", (kind,), {})() for kind in (before, after))
    return nn.Sequential(OrderedDict(before=before, fc=nn.Linear(8, 8), after=after))


def test_one_edited_line_is_one_finding_whatever_the_layers_are_called():
    found = finding(normed(Norm, Norm), normed(NormWithEpsilonOutside, NormWithEpsilonOutside))
    assert (found.where, found.evidence["also_at"]) == ("before", ["after"])
    two = stillsame.compare(normed(Norm, Norm), normed(NormWithEpsilonOutside, NormOfSums), X)
    assert [found.where for found in two.findings] == ["before", "after"]


class Bounded(nn.Module):
    def forward(self, x):
        return x.clamp(min=-1).softmax(1)


class BoundedOverColumns(nn.Module):
    def forward(self, x):
        return x.clamp(-1, torch.inf).softmax(-1)


class RewrittenOverColumns(nn.Module):
    def forward(self, x):
        powers = x.clamp(-1, 1e4).exp()
        return powers / powers.sum(-1, keepdim=True)


def test_an_argument_that_changes_nothing_is_not_the_fix():
    found = finding(Net(Bounded()), Net(BoundedOverColumns()))
    assert found.evidence["arguments"] == {"axis": [1, 3]} and "axis" in found.fix
    found = finding(Net(Bounded()), Net(RewrittenOverColumns()))
    assert "among other changes" in found.message and "clamp" not in found.fix


class ScaledTable(nn.Embedding):
    factor = 1

    def forward(self, ids):
        return super().forward(ids) * self.factor


@pytest.mark.parametrize("factor", [1, 3])
def test_a_merged_weight_is_not_called_a_stale_copy(factor):
    """The adapter of an embedding keeps its weights in a ParameterDict, and knows nothing of the factor."""
    peft = pytest.importorskip("peft")
    base = nn.Sequential(
        OrderedDict(table=ScaledTable(16, 8), **{f"fc{n}": nn.Linear(8, 8) for n in range(6)})
    )
    base.table.factor = factor
    config = peft.LoraConfig(target_modules=["table"], r=1, lora_alpha=1, init_lora_weights=False)
    adapted = peft.get_peft_model(base, config).eval()
    adapted.base_model.model.table.lora_embedding_B["default"].data /= 4
    report = stillsame.compare(adapted, copy.deepcopy(adapted).merge_and_unload(), torch.arange(16)[None])
    assert ["table" in found.where for found in report.findings] == [True] * (factor > 1), report
    assert "its copy" not in str(report)


def test_an_argument_is_named_where_the_source_is_equal():
    found = finding(Net(Resize()), Net(ResizeAtCorners()))
    assert "align_corners of upsample_bilinear2d is False in a and True in b" in found.message
    assert "example" not in found.evidence


@pytest.mark.parametrize(
    ("sound", "faulty", "arguments"),
    [
        (Resize, ResizeAtCorners, {"align_corners": [False, True]}),
        (OverChannels, OverColumns, {"axis": [1, 3]}),
    ],
)
def test_the_arguments_of_a_graph_are_held_against_the_models(sound, faulty, arguments, tmp_path):
    assert (
        stillsame.compare(Net(sound()), to_onnx(Net(sound()), (X,), tmp_path / "a.onnx"), X).verdict == "same"
    )
    found = finding(Net(sound()), to_onnx(Net(faulty()), (X,), tmp_path / "b.onnx"))
    assert (found.where, found.evidence["arguments"]) == ("middle", arguments)


class Cubic(nn.Module):
    def forward(self, x):
        return F.interpolate(x, scale_factor=2, mode="bicubic")[..., 2:6, 2:6]


def test_a_graph_that_resizes_with_another_coefficient(tmp_path):
    onnx = pytest.importorskip("onnx")
    path = to_onnx(Net(Cubic()), (X,), tmp_path / "m.onnx")
    assert stillsame.compare(Net(Cubic()), path, X).verdict == "same"
    graph = onnx.load(path)
    (resize,) = (node for node in graph.graph.node if node.op_type == "Resize")
    next(given for given in resize.attribute if given.name == "cubic_coeff_a").f = -0.5
    onnx.save(graph, path)
    assert finding(Net(Cubic()), path).evidence["arguments"] == {"cubic_coeff_a": [-0.75, -0.5]}


def test_a_gru_that_is_exported_with_the_other_reset_gate(tmp_path):
    onnx = pytest.importorskip("onnx")

    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.gru = nn.Linear(8, 8), nn.GRU(8, 6)

        def forward(self, x):
            return self.gru(self.first(x))[0]

    model, x = Tagger().eval(), X[0]
    path = to_onnx(model, (x,), tmp_path / "m.onnx")
    assert stillsame.compare(model, path, x).verdict == "same"
    graph = onnx.load(path)
    (node,) = (node for node in graph.graph.node if node.op_type == "GRU")
    next(given for given in node.attribute if given.name == "linear_before_reset").i = 0
    onnx.save(graph, path)
    found = stillsame.compare(model, path, x).findings[0]
    assert (found.where, found.evidence["arguments"]) == ("gru", {"linear_before_reset": [1, 0]})


class Quarters(nn.Module):
    def __init__(self, *corners):
        super().__init__()
        self.corners = [divmod(corner, 2) for corner in corners]

    def forward(self, x):
        return torch.cat([x[..., row::2, column::2] for row, column in self.corners], 1)


@pytest.mark.parametrize(("corners", "words"), [((3, 2, 1, 0), "reordered"), ((0, 1, 2, 2), "18 to 23")])
def test_a_layer_that_only_moves_values_is_blamed_for_its_order(corners, words, tmp_path):
    found = finding(Net(Quarters(0, 1, 2, 3)), to_onnx(Net(Quarters(*corners)), (X,), tmp_path / "m.onnx"))
    assert found.where == "middle" and words in found.message


class Clamping(nn.Conv2d):
    def forward(self, x):
        return super().forward(x).clamp(max=0.5)


class ClampingFirst(nn.Tanh):
    def forward(self, x):
        return super().forward(x.clamp(max=0.5))


@pytest.mark.parametrize(("kind", "layer"), [(Clamping, "conv"), (ClampingFirst, "middle")])
def test_an_extra_step_is_placed_in_the_module_that_the_export_names(kind, layer, tmp_path):
    found = finding(Net(), to_onnx(like(Net(), kind, layer), (X,), tmp_path / "m.onnx"))
    assert (found.where, found.evidence["between"]) == (layer, ["conv", "middle"])


class Scaled(nn.Tanh):
    def forward(self, x):
        return 0.125 * super().forward(x)


def diff(a, b, x, folder, **options):
    for name, model in (("a", a), ("b", b)):
        stillsame.record(model, x, folder / name, **options)
    report = stillsame.diff(folder / "a", folder / "b")
    print(report)
    return report.findings[0]


def test_two_traces_tell_as_much_as_they_hold(tmp_path):
    assert diff(Net(), Net(Scaled()), X, tmp_path).evidence["relation"]["factor"] == 0.125
    biased = like(Net(), BiasTwice, "conv")
    assert "relation" not in diff(Net(), biased, X, tmp_path).evidence
    assert diff(Net(), biased, X, tmp_path, full=True).evidence["relation"]["how"] == "channel-offset"


class BiasTwice(nn.Conv2d):
    def forward(self, x):
        return super().forward(x) + self.bias[:, None, None]


class NoBias(nn.Conv2d):
    def forward(self, x):
        return self._conv_forward(x, self.weight, None)


def test_an_offset_for_each_channel_names_the_bias():
    found = finding(Net(), like(Net(), BiasTwice, "conv"))
    assert found.where == "conv" and "the offsets are conv.bias of a" in found.message
    assert "larger by 1 in b" in found.fix
    assert "self.bias[:, None, None]" in lines_of(found)[0][1]
    assert finding(Net(), like(Net(), NoBias, "conv")).kind == "lost-bias"


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("conv.weight", lambda w: 0.5 * w + 0.01, "is 0.5 times that of a plus 0.01"),
        ("fc.weight", lambda w: w * torch.linspace(1, 2, 10)[:, None], "one factor for each row"),
        ("fc.weight", lambda w: w + 0.01 * w.flip(0), "is off by a relative 1.0e-2"),
    ],
)
def test_a_graphs_constants_are_held_against_the_weights(name, change, words, tmp_path):
    stale = Net()
    stale.get_parameter(name).data = change(stale.get_parameter(name).data)
    found = finding(Net(), to_onnx(stale, (X,), tmp_path / "m.onnx"))
    assert f"the weight {name} differs" in found.message and words in found.message


def test_weights_that_an_export_folded_are_not_blamed(tmp_path):
    norm = nn.BatchNorm2d(6)
    norm.running_var.uniform_(0.5, 2)
    norm.weight.data[0] = 0
    model, stale = Net(norm), Net(copy.deepcopy(norm))
    stale.middle.running_mean += torch.linspace(-1, 1, 6)
    found = finding(model, to_onnx(stale, (X,), tmp_path / "m.onnx"))
    assert found.evidence["relation"]["how"] == "channel-offset" and "conv.weight" not in found.message


def test_a_stale_weight_is_named_though_a_norm_is_folded_into_it(tmp_path):
    norm = nn.BatchNorm2d(6)
    norm.running_var.uniform_(0.5, 2)
    model, stale = Net(norm), Net(copy.deepcopy(norm))
    stale.conv.weight.data += 1e-3 * torch.randn_like(stale.conv.weight)
    found = finding(model, to_onnx(stale, (X,), tmp_path / "m.onnx"))
    assert "the weight conv.weight differs" in found.message and "current weights" in found.fix


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.down, self.up = base, nn.Linear(16, 2, bias=False), nn.Linear(2, 16)

    def forward(self, x):
        return self.base(x) + 4 * self.up(self.down(x))

    def merged(self, bias_factor):
        layer = copy.deepcopy(self.base)
        layer.weight.data += 4 * self.up.weight @ self.down.weight
        layer.bias.data += bias_factor * self.up.bias
        return layer


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.value = Adapted(nn.Linear(16, 16)), Adapted(nn.Linear(16, 16))

    def forward(self, x):
        return F.layer_norm(x + F.scaled_dot_product_attention(self.query(x), x, self.value(x)), [16])


def merged(model, bias_factor):
    model = copy.deepcopy(model)
    for block in model.base:
        block.query, block.value = block.query.merged(bias_factor), block.value.merged(bias_factor)
    return model.base


def test_a_merge_that_leaves_the_bias_unscaled():
    torch.manual_seed(0)
    model, x = (
        nn.Sequential(OrderedDict(base=nn.Sequential(*(Block() for _ in range(6))))).eval(),
        torch.randn(1, 2, 8, 16),
    )
    assert stillsame.compare(model, merged(model, 4), x).verdict == "same"
    found = finding(model, merged(model, 1), x)
    assert found.message == "a multiplies up.bias by 4, and b by 1"
    places = {found.where, *found.evidence["also_at"]}
    assert places == {f"base.{block}.{layer}" for block in range(6) for layer in ("query", "value")}
    del model.base[1:]
    report = stillsame.compare(merged(model, 1), model, x)
    assert "the offsets are 3 times base.0.query.up.bias of b" in report.findings[0].message


def wrapped(model):
    return nn.Sequential(OrderedDict(base=model)).eval()


def test_an_adapter_against_its_base_has_more_layers():
    base, x = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 4)).eval(), torch.randn(8, 16)
    assert stillsame.compare(wrapped(base), base, x).verdict == "same"
    found = finding(wrapped(nn.Sequential(Adapted(base[0]), *base[1:])), base, x)
    assert found.where == "base.0" and "only a has the weights of base.0.down and base.0.up" in found.message


def test_a_weight_that_differs_says_what_it_is_tied_to():
    model = nn.Sequential(nn.Embedding(10, 8), nn.Tanh(), nn.Linear(8, 10, bias=False)).eval()
    tied = copy.deepcopy(model)
    tied[2].weight = tied[0].weight
    found = finding(wrapped(model), tied, torch.arange(10)[None])
    assert found.where == "base.2" and "in b it is tied to 0.weight" in found.message


class PaddedWithOnes(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(F.pad(x, [1] * 4, value=1), self.weight, self.bias, 2)


def test_a_difference_at_the_border_points_to_the_padding():
    found = finding(Net(), like(Net(), PaddedWithOnes, "conv"))
    assert found.evidence["relation"]["how"] == "border" and "padding" in found.fix


class Port(nn.Module):
    """`Net` under other names."""

    def __init__(self, net, between, columns=slice(None)):
        super().__init__()
        self.features, self.head = nn.Sequential(net.conv, net.middle), copy.deepcopy(net.fc)
        self.head.weight.data, self.between = self.head.weight.data[:, columns], between
        self.eval()

    def forward(self, x):
        return self.head(self.between(self.features(x)).flatten(1))


def channels_last(x):
    return x.permute(0, 2, 3, 1)


def test_a_port_that_flattens_in_another_order_is_blamed_between_the_layers():
    columns = channels_last(torch.arange(96).view(1, 6, 4, 4)).flatten()
    assert stillsame.compare(Net(), Port(Net(), channels_last, columns), X).verdict == "same"
    found = finding(Net(), Port(Net(), channels_last))
    assert (found.where, found.evidence["between"]) == ("", ["middle", "fc"])
    assert "a block of [6, 16] is flattened as [16, 6]" in found.message


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.across, self.along = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.along(self.across(x).mT).tanh()


def test_a_missing_transpose_is_blamed_between_the_layers_of_each_block():
    model = nn.Sequential(Mixer(), Mixer()).eval()

    def port(turn):
        def run(x):
            for block in model:
                x = F.linear(x, block.across.weight, block.across.bias)
                x = F.linear(turn(x), block.along.weight, block.along.bias).tanh()
            return x

        return run

    assert stillsame.compare(model, port(lambda x: x.transpose(1, 2)), X[0]).verdict == "same"
    found = finding(model, port(lambda x: x), X[0])
    assert (found.where, found.evidence["also_at"]) == ("0", ["1"])
    assert "between 0.across and 0.along" in found.message and "axes 1 and 2 swapped" in found.message


class ChannelsLast(Net):
    def forward(self, x):
        return self.fc(self.middle(self.conv(x)).permute(0, 2, 3, 1).flatten(1))


def test_under_one_name_the_input_of_the_next_layer_tells():
    found = finding(Net(), like(Net(), ChannelsLast))
    assert found.where == "" and "flattened as [16, 6]" in found.message
    assert "permute(0, 2, 3, 1)" in lines_of(found)[1][1]


def test_the_setting_is_blamed_and_not_what_was_computed_from_it(tmp_path):
    transformers = pytest.importorskip("transformers")

    def llama(**settings):
        torch.manual_seed(0)
        sizes = {"hidden_size": 32, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
        return transformers.LlamaModel(transformers.LlamaConfig(vocab_size=20, **sizes, **settings)).eval()

    ids = torch.arange(12)[None]
    for settings, name in [
        ({"rope_theta": 500.0}, "config.rope_parameters"),
        ({"rms_norm_eps": 1e-3}, "config.rms_norm_eps"),
        ({"hidden_act": "gelu"}, "config.hidden_act"),
    ]:
        found = finding(llama(), llama(initializer_range=0.02, bos_token_id=5, **settings), ids)
        assert found.evidence["built_from"] == [name] and found.fix.startswith(f"Set {name} ")
        if "hidden_act" not in settings:
            assert diff(llama(), llama(**settings), ids, tmp_path).evidence["built_from"] == [name]
    edited = llama(bos_token_id=5)
    edited.config.pad_token_id = 1  # the parent's constructor reads it, but not for this layer
    edited.config.dtype = torch.float32  # this layer's has only a keyword of that name
    edited.rotary_emb.inv_freq *= 2
    found = finding(llama(), edited, ids)
    assert "built_from" not in found.evidence and "2 times" in found.message


VERSION = """
import torch
from torch import nn

class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.out, self.scaling = nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 16), 0.25

    def forward(self, x):
        q = self.q(x){}
        return self.out(nn.functional.scaled_dot_product_attention(q, self.k(x), x))

def build():
    return nn.Sequential(Attention()).eval(), torch.randn(1, 2, 5, 16)
"""


def test_in_another_interpreter_the_operators_and_lines_are_shown_too(tmp_path, capsys):
    for name, more in (("old", ""), ("new", " * self.scaling")):
        (tmp_path / f"{name}.py").write_text(VERSION.format(more))
    targets = (f"{tmp_path / name}.py:build" for name in ("old", "new"))
    main(["compare", *targets, "--python", "-", "--python", sys.executable, "--json"])
    (found,) = json.loads(capsys.readouterr().out)["findings"]
    assert "0.25" in found["message"]
    assert ["in b", "new.py:11: q = self.q(x) * self.scaling"] in found["evidence"]["example"]


class Mixing(nn.Tanh):
    def forward(self, x):
        return super().forward(x) @ x


def test_only_the_models_own_operators_are_listed():
    model = nn.Sequential(nn.Tanh(), nn.Sigmoid())
    assert finding(model, like(model, Mixing, "0")).message.endswith("only b runs bmm")
