"""Ports whose author also chose other steps: the harmless differences must not draw the blame."""

import pytest
import torch
import torch.nn.functional as F
from nets import gist, only_finding
from torch import nn

import stillsame

WIDTH, HEADS = 16, 2


def heads(x):
    return x.unflatten(-1, (HEADS, -1)).transpose(1, 2)


class CrossBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(WIDTH), nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)

    def forward(self, x, memory):
        x = x.tanh()
        return x + self.attention(self.norm(x), memory, memory, need_weights=False)[0]


class SplitCrossBlock(nn.Module):
    def __init__(self, original, after_norm=False):
        super().__init__()
        self.after_norm, fused = after_norm, original.attention
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        parts = zip(fused.in_proj_weight.chunk(3), fused.in_proj_bias.chunk(3), strict=True)
        for layer, (weight, bias) in zip((self.q, self.k, self.v), parts, strict=True):
            layer.load_state_dict({"weight": weight, "bias": bias})
        self.o.load_state_dict(fused.out_proj.state_dict())

    def forward(self, x, memory):
        h = F.layer_norm(x := x.tanh(), (WIDTH,))
        scores = heads(self.q(h)) @ heads(self.k(memory)).mT / (WIDTH // HEADS) ** 0.5
        mixed = (scores.softmax(-1) @ heads(self.v(memory))).transpose(1, 2).flatten(2)
        return (h if self.after_norm else x) + self.o(mixed)


def cross_report(stale=None, **options):
    port = SplitCrossBlock(model := CrossBlock().eval(), **options)
    if stale:
        port.get_submodule(stale).weight.data += 0.01 * torch.randn(WIDTH, WIDTH)
    return stillsame.compare(model, port, (torch.randn(2, 5, WIDTH), torch.randn(2, 7, WIDTH)))


def test_split_projections_are_the_same():
    assert cross_report().verdict == "same"


@pytest.mark.parametrize(("layer", "rows"), [("q", "0:16"), ("k", "16:32"), ("v", "32:48")])
def test_a_stale_weight_is_held_against_its_rows_of_the_fused_one(layer, rows):
    finding = only_finding(cross_report(layer))
    assert (finding.where, finding.confirmed) == ("attention", True)
    assert f"{layer}.weight differs: its copy in a, attention.in_proj_weight[{rows}]" in finding.message
    assert finding.fix.endswith("into b.")


def test_a_layer_that_uses_the_weights_of_a_child_that_it_never_calls():
    assert gist(cross_report("o")) == ("computation", "attention", True)


def test_a_residual_from_the_wrong_place_names_both_places():
    finding = only_finding(cross_report(after_norm=True))
    assert "the add here is given the input of norm in a, and the result of norm in b" in finding.message
    assert finding.confirmed and "test_rewritten_ports.py:" in finding.fix


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = (
            nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 12), nn.Tanh(), nn.Linear(12, 4))
            for _ in range(2)
        )

    def forward(self, x):
        return 1.7 * self.left(x) @ self.right(x).T


class ScaledLast(nn.Module):
    def __init__(self, original):
        super().__init__()
        self.towers = nn.ModuleList(Towers().children())
        for own, tower in zip(self.towers, original.children(), strict=True):
            own.load_state_dict(tower.state_dict())

    def forward(self, x):
        return self.towers[0](x) @ self.towers[1](x).T * 1.7


def test_a_harmless_difference_in_one_branch_is_not_blamed_for_a_fault_in_another():
    port, x = ScaledLast(model := Towers()), torch.randn(6, 8)
    assert stillsame.compare(model, port, x).verdict == "same"
    nn.init.normal_(port.towers[1][2].weight)
    assert gist(stillsame.compare(model, port, x)) == ("computation", "right.2", True)


class TwoConvolutions(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv1d(4, 4, 3, padding=1), nn.Conv1d(4, 4, 3, padding=1)
        self.gate = nn.Tanh()

    def forward(self, x):
        return x + self.gate(self.conv2(self.conv1(x).relu()))


def test_an_extra_step_is_not_listed_where_both_sides_take_it():
    model, x = nn.Sequential(*(TwoConvolutions() for _ in range(3))), torch.randn(2, 4, 9)
    weights = [[tensor.detach().clone() for tensor in block.parameters()] for block in model]

    def port(x, extra):
        for w1, b1, w2, b2 in weights:
            x = x + extra(F.conv1d(F.conv1d(x, w1, b1, padding=1).relu(), w2, b2, padding=1)).tanh()
        return x

    assert stillsame.compare(model, lambda x: port(x, torch.clone), x).verdict == "same"
    finding = only_finding(stillsame.compare(model, lambda x: port(x, torch.relu), x))
    assert (finding.where, finding.evidence["also_at"]) == ("0.conv2", ["1.conv2", "2.conv2"])


def frequencies(base):
    return base ** -(torch.arange(0, WIDTH, 2) / WIDTH)


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("steps", frequencies(1e4))

    def forward(self, x):
        angles = torch.outer(torch.arange(x.shape[1]).to(x), self.steps).repeat(1, 2)
        return x * angles.cos() + torch.cat([-x[..., WIDTH // 2 :], x[..., : WIDTH // 2]], -1) * angles.sin()


def rotary_port(model, base, *, table):
    def run(x):
        angles = torch.outer(torch.arange(12).to(x), steps)
        cos, sin = tables if table else (angles.cos(), angles.sin())
        one, two = F.linear(x, *weights[:2]).chunk(2, -1)
        return F.linear(torch.cat([one * cos - two * sin, two * cos + one * sin], -1), *weights[2:])

    weights = [tensor.detach().clone() for tensor in model.parameters()]
    angles = torch.outer(torch.arange(12.0), steps := frequencies(base))
    tables = angles.cos(), angles.sin()
    return run


@pytest.mark.parametrize(("base", "table"), [(25_000, False), (500_000, True)])
def test_another_rotary_base_is_named(base, table):
    model, x = nn.Sequential(nn.Linear(8, WIDTH), Rotary(), nn.Linear(WIDTH, 4)), torch.randn(2, 12, 8)
    assert stillsame.compare(model, rotary_port(model, 1e4, table=table), x).verdict == "same"
    finding = only_finding(stillsame.compare(model, rotary_port(model, base, table=table), x))
    assert (finding.kind, finding.where, finding.confirmed) == ("rotary-base", "1", True)
    assert f"is 10,000 in a and {base:,} in b" in finding.message


class Padded(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.act, self.last = nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 4)

    def forward(self, x, attention_mask):
        return self.last(self.act(self.first(x)))


def test_extra_steps_are_placed_though_the_padded_positions_differ_throughout():
    model, mask = Padded(), torch.tensor([[1] * 6, [1] * 4 + [0] * 2])
    weights = [tensor.detach().clone() for tensor in model.parameters()]

    def port(extra):
        def run(x, attention_mask):
            h = extra(F.linear(x * attention_mask[..., None], *weights[:2]))
            return F.linear(h.tanh(), *weights[2:])

        return run

    inputs = {"x": torch.randn(2, 6, 8), "attention_mask": mask}
    assert stillsame.compare(model, port(torch.clone), inputs).verdict == "same"
    finding = only_finding(stillsame.compare(model, port(lambda h: h.clamp(-0.5, 0.5)), inputs))
    assert (finding.where, finding.confirmed) == ("first", True) and "clamp" in finding.message


def test_a_term_that_the_port_computes_before_the_layer_is_no_step_after_it():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4)), torch.randn(6, 8)
    weights = [tensor.detach().clone() for tensor in model.parameters()]

    def port(x):
        term = 0.01 * x.view(2, 3, 8).sin()
        h = F.linear(x.flatten().clone().view(6, 8), *weights[:2])
        return F.linear(torch.maximum(h, term.view(6, 8)), *weights[2:])

    assert gist(stillsame.compare(model, port, x)) == ("computation", "1", True)
