"""Layers are aligned by their values, and the cause is named."""

import copy
import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from nets import (
    HEADS,
    Apply,
    Decoder,
    convnet,
    decoders,
    gist,
    images,
    mlp,
    only_finding,
    reason,
    rows,
    tokens,
)
from torch import nn

import stillsame


def flat_port(model, **slips):
    """`Decoder` as one function, sequence-first and with no module calls at all."""
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}

    def linear(x, name):
        return F.linear(x, slips.get(name, torch.clone)(weights[f"{name}.weight"]), weights[f"{name}.bias"])

    def norm(x, name):
        return F.layer_norm(
            x, x.shape[-1:], weights[f"{name}.weight"], weights[f"{name}.bias"], slips.get("eps", 1e-5)
        )

    def run(ids):
        x = slips.get("embedded", torch.clone)(weights["embed.weight"][ids.T])
        for block in (f"blocks.{number}" for number in range(len(weights) // 16)):
            h = norm(x, f"{block}.norm1")
            q, k, v = (
                linear(h, f"{block}.attn.{name}").unflatten(-1, (HEADS, -1)).permute(1, 2, 0, 3)
                for name in slips.get("order", "qkv")
            )
            mixed = F.scaled_dot_product_attention(q, k, v, **slips.get("attention", {"is_causal": True}))
            x = x + linear(mixed.permute(2, 0, 1, 3).flatten(2), f"{block}.attn.out")
            h = slips.get("activation", F.gelu)(linear(norm(x, f"{block}.norm2"), f"{block}.mlp.0"))
            x = x + slips.get("branch", torch.clone)(linear(h, f"{block}.mlp.3"))
        return linear(norm(x, "norm"), "head").transpose(0, 1)

    return run


SLIPS = {
    "quick GELU": (
        {"activation": lambda x: x * (1.702 * x).sigmoid()},
        "activation-variant",
        "blocks.0.mlp.1",
    ),
    "epsilon": ({"eps": 1e-6}, "norm-epsilon", "blocks.0.norm1"),
    "scaled embeddings": ({"embedded": lambda x: x * 4}, "constant-factor", "embed"),
    "offset": ({"activation": lambda x: F.gelu(x) + 0.25}, "constant-offset", "blocks.0.mlp.1"),
    "attention scale": ({"attention": {"is_causal": True, "scale": 0.2}}, "constant-factor", "blocks.0.attn"),
    "no mask": ({"attention": {}}, "mask-convention", "blocks.0.attn"),
    "mask off by one": (
        {"attention": {"attn_mask": torch.ones(10, 10).tril(1).bool()}},
        "mask-convention",
        "blocks.0.attn",
    ),
    "k and v swapped": ({"order": "qvk"}, "projection-order", "blocks.0.attn"),
    "transposed": ({"blocks.1.attn.out": torch.t}, "transposed-weights", "blocks.1.attn.out"),
    "reshaped": ({"blocks.2.mlp.0": lambda w: w.T.reshape(w.shape)}, "transposed-weights", "blocks.2.mlp.0"),
    "hidden cast": ({"branch": lambda x: x.half().float()}, "precision-cast", "blocks.0.mlp.3"),
    "a weight a little off": (
        {"blocks.1.attn.k": lambda w: w + 1e-4 * w.flip(0)},
        "computation",
        "blocks.1.attn.k",
    ),
    "another weight": ({"blocks.1.mlp.3": lambda w: w.flip(1).sin()}, "computation", "blocks.1.mlp.3"),
    "an odd activation": ({"activation": lambda x: x * x.sin()}, "computation", "blocks.0.mlp.1"),
}


def test_a_right_port_is_the_same():
    model = Decoder().eval()
    assert stillsame.compare(model, flat_port(model), tokens()).verdict == "same"


@pytest.mark.parametrize(("slips", "kind", "where"), SLIPS.values(), ids=SLIPS)
def test_a_slip_is_located_and_named(slips, kind, where):
    model = Decoder().eval()
    assert gist(stillsame.compare(model, flat_port(model, **slips), tokens())) == (kind, where, True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_both_epsilons_are_given_whichever_side_has_the_modules(dtype):
    model = Decoder().eval().to(dtype)
    port = flat_port(model, eps=1e-12)
    finding = stillsame.compare(model, port, tokens()).findings[0]
    assert (finding.where, finding.evidence["a"], finding.evidence["b"]) == ("blocks.0.norm1", 1e-5, 1e-12)
    finding = stillsame.compare(port, model, tokens()).findings[0]
    assert (finding.where, finding.evidence["a"], finding.evidence["b"]) == ("blocks.0.norm1", 1e-12, 1e-5)
    assert finding.message == "the norm's epsilon is 1e-05 in b and 1e-12 in a"


def test_where_no_cause_fits_the_operators_and_the_size_are_given():
    model = Decoder().eval()
    report = stillsame.compare(model, flat_port(model, activation=lambda x: x * x.sin()), tokens())
    evidence = only_finding(report).evidence
    assert (evidence["operators"], evidence["other_operators"]) == (["gelu"], ["sin", "mul"])
    assert evidence["layer_gap"] > 0.1
    assert "layers of a had no match" in report.notes[0]


def test_two_faults_are_both_reported():
    model = Decoder().eval()
    port = flat_port(model, activation=F.relu, **{"blocks.1.attn.v": lambda w: w * 1.01 + 0.01})
    report = stillsame.compare(model, port, tokens())
    assert [(f.where, f.confirmed) for f in report.findings] == [
        ("blocks.0.mlp.1", True),
        ("blocks.1.attn.v", True),
    ]


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(8, 12), nn.Linear(8, 12), nn.Linear(12, 4)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


def test_gate_and_up_in_the_wrong_order():
    model = nn.Sequential(nn.Linear(8, 8), Gated()).eval()

    def port(first, second):
        weight, bias = torch.cat([first.weight, second.weight]), torch.cat([first.bias, second.bias])
        fused = Apply(lambda x: F.linear(x, weight.detach(), bias.detach()).chunk(2, -1))
        gating = Apply(lambda parts: F.silu(parts[0]) * parts[1])
        return nn.Sequential(nn.Sequential(model[0], fused, gating, model[1].down))

    assert stillsame.compare(model, port(model[1].gate, model[1].up), rows()).verdict == "same"
    report = stillsame.compare(model, port(model[1].up, model[1].gate), rows(), names={"0": "0.0"})
    assert gist(report) == ("projection-order", "1", True)
    assert report.findings[0].message == "b uses up and gate where a uses gate and up"


def renamed(model):
    return nn.Sequential(*(nn.Sequential(copy.deepcopy(layer)) for layer in [nn.Identity(), *model])).eval()


def test_features_permuted_for_one_layer_only():
    model = mlp(nn.Tanh())
    port, order = Apply(lambda x: 0), torch.randperm(8)
    (w1, b1, w2, b2) = (p.detach().clone() for p in model.parameters())
    port.function = lambda x: F.linear(F.linear(x, w1[order], b1[order]).tanh(), w2[:, order], b2)
    assert stillsame.compare(model, port, rows()).verdict == "same"
    port.function = lambda x: F.linear(F.linear(x, w1[order], b1[order]).tanh(), w2, b2)
    assert gist(stillsame.compare(model, port, rows())) == ("permuted-weights", "0", True)


def test_weights_of_one_name_are_told_transposed_or_permuted():
    a, b = decoders()
    weight = b.blocks[1].attn.out.weight
    weight.data = weight.data.T.clone()
    assert gist(stillsame.compare(a, b, tokens())) == ("transposed-weights", "blocks.1.attn.out.weight", True)
    weight.data = weight.data.flip(0)
    assert only_finding(stillsame.compare(a, b, tokens())).kind == "permuted-weights"


def test_another_layout_with_its_own_inputs_and_another_padding():
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 4, 3, padding=1), nn.Flatten()
    ).eval()
    x = images()

    def port(mode):
        w1, b1, w2, b2 = (p.detach().clone() for p in model.parameters())

        def run(channels_last):
            h = F.conv2d(channels_last.permute(0, 3, 1, 2), w1, b1, padding=1).relu()
            return F.conv2d(F.pad(h, (1, 1, 1, 1), mode), w2, b2).flatten(1)

        return run

    assert stillsame.compare(model, port("constant"), x, inputs_b=x.permute(0, 2, 3, 1)).verdict == "same"
    report = stillsame.compare(model, port("reflect"), x, inputs_b=x.permute(0, 2, 3, 1))
    assert gist(report) == ("padding-convention", "2", True)


def test_a_map_lets_attributes_be_named():
    a = convnet()
    b = nn.Sequential(nn.Sequential(*copy.deepcopy(a)[:3]), *copy.deepcopy(a)[3:])
    b[0][1].running_var *= 2
    names = {"0": "0.0", "1": "0.1", "2": "0.2", "3": "1", "4": "2", "5": "3"}
    assert gist(stillsame.compare(a, b, images(), names=names)) == ("buffer", "1.running_var", True)
    with pytest.raises(stillsame.UsageError, match=r"b has no such module\. Did you mean '0\.1'"):
        stillsame.compare(a, b, images(), names={"1": "0.11"})


def test_names_that_match_by_chance_do_not_mislead():
    a = mlp(nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, 8), nn.GELU())
    b = renamed(a)
    assert stillsame.compare(a, b, rows()).verdict == "same"
    b[5][0].approximate = "tanh"
    assert gist(stillsame.compare(a, b, rows())) == ("activation-variant", "4", True)


@pytest.mark.parametrize(
    "wrap",
    [nn.DataParallel, lambda model: torch.compile(model, backend="eager")],
    ids=["parallel", "compile"],
)
def test_a_wrapper_is_looked_through(wrap):
    a, b = decoders()
    assert stillsame.compare(a, wrap(b), tokens()).verdict == "same"
    b.blocks[1].norm2.eps = 1e-3
    assert only_finding(stillsame.compare(wrap(a), wrap(b), tokens())).where == "blocks.1.norm2.eps"


def test_torchscript_is_located_by_the_other_sides_names():
    a, b = decoders()
    b.blocks[1].mlp[1] = nn.GELU("tanh")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        traced = torch.jit.trace(b, tokens())
    assert gist(stillsame.compare(traced, a, tokens())) == ("activation-variant", "blocks.1.mlp.1", True)


def test_the_work_grows_linearly_with_depth():
    def module_calls(depth):
        model, calls = Decoder(depth).eval(), []
        model.blocks[0].register_forward_hook(lambda *_: calls.append(1))
        report = stillsame.compare(model, flat_port(model, activation=lambda x: x * x.sin()), tokens())
        assert len(only_finding(report).evidence["also_at"]) == depth - 1
        return len(calls)

    assert module_calls(12) <= module_calls(3) + 2  # runs of the model, each linear itself


def outlier_model():
    model = mlp(nn.ReLU(), nn.Linear(8, 8), nn.ReLU())
    with torch.no_grad():
        model[2].weight[0, 0], model[0].bias[0] = 30, -100  # it sets the scale, and never fires
    return model


def test_layers_are_ranked_by_the_error_that_quantising_adds():
    model = outlier_model()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        quantised = torch.ao.quantization.quantize_dynamic(model)
    x = rows()
    finding = only_finding(stillsame.compare(model, quantised, x))
    assert (finding.kind, finding.where) == ("quantisation", "0")
    assert finding.evidence["added_errors"][0]["where"] == "2"
    assert finding.evidence["predictions"]["total"] == 16
    report = stillsame.compare(model, quantised, x, tolerance=2 * finding.evidence["gap"])
    assert report.verdict == "same"
    assert "top-1 predictions changed" in reason(report, "outputs")
    assert "the most error are 2 (" in report.notes[0]
    assert stillsame.compare(model, quantised, x, tolerance=finding.evidence["gap"] / 2).verdict == "differs"


def test_layers_are_ranked_by_the_error_that_a_cast_adds():
    model = mlp(nn.ReLU(), Apply(lambda x: (x * math.pi * 8).sin()))
    report = stillsame.compare(model, copy.deepcopy(model).bfloat16(), rows())
    assert report.verdict == "same"
    assert any("the most error are 2 (" in note for note in report.notes)
