"""The finding names the innermost module where the difference is made."""

import copy
import inspect
import math
import os

import numpy as np
import pytest
import sympy
import torch
from nets import (
    Apply,
    Block,
    Decoder,
    FusedAttention,
    decoders,
    gist,
    mlp,
    mlps,
    only_finding,
    rows,
    statuses,
    tokens,
)
from torch import nn

import stillsame


def test_a_weight_is_named_with_both_values():
    a, b = decoders()
    with torch.no_grad():
        a.blocks[1].attn.v.weight[2, 3], b.blocks[1].attn.v.weight[2, 3] = 0.25, 0.5
    finding = only_finding(stillsame.compare(a, b, tokens()))
    assert (finding.kind, finding.where, finding.confirmed) == ("parameter", "blocks.1.attn.v.weight", True)
    assert "[2, 3]: 0.25 in a and 0.5 in b" in finding.message


def test_a_setting_in_every_block_is_one_finding():
    a, b = decoders()
    for block in b.blocks:
        block.norm2.eps = 1e-6
    finding = only_finding(stillsame.compare(a, b, tokens()))
    assert (finding.where, finding.evidence["a"], finding.evidence["b"]) == ("blocks.0.norm2.eps", 1e-5, 1e-6)
    assert finding.evidence["also_at"] == ["blocks.1.norm2.eps", "blocks.2.norm2.eps"]


def test_two_independent_faults_come_in_execution_order():
    a, b = decoders()
    b.blocks[2].norm1.eps = 0.5
    b.blocks[0].mlp[1] = nn.SiLU()
    report = stillsame.compare(a, b, tokens())
    assert [(f.where, f.confirmed) for f in report.findings] == [
        ("blocks.0.mlp.1", True),
        ("blocks.2.norm1.eps", True),
    ]


def test_another_checkpoint_is_one_finding():
    finding = only_finding(stillsame.compare(Decoder().eval(), Decoder().eval(), tokens()))
    assert (finding.where, finding.confirmed) == ("embed.weight", True)
    assert len(finding.evidence["also_at"]) > 10


def test_a_tied_weight_is_one_finding():
    a = Decoder().eval()
    a.head.weight = a.embed.weight
    b = copy.deepcopy(a)
    with torch.no_grad():
        b.embed.weight.mul_(1.01)
    assert gist(stillsame.compare(a, b, tokens())) == ("parameter", "embed.weight", True)


def test_a_forgotten_eval_is_named():
    a, b = decoders()
    finding = only_finding(stillsame.compare(a, b.train(), tokens()))
    assert (finding.kind, finding.where, finding.confirmed) == ("mode", "blocks.0.mlp.2.training", True)
    assert "training mode in b" in finding.message


def test_a_hook_is_named():
    a, b = decoders()
    b.blocks[1].mlp.register_forward_hook(lambda module, args, output: output * 0.9)
    assert gist(stillsame.compare(a, b, tokens())) == ("hook", "blocks.1.mlp._forward_hooks", True)


def test_an_output_doubled_after_the_last_layer():
    class Doubling(Decoder):
        def forward(self, ids):
            return 2 * super().forward(ids)

    a, b = decoders()
    b.__class__ = Doubling
    assert only_finding(stillsame.compare(a, b, tokens())).where == ""


class Rescaling(Block):
    def forward(self, x):
        x = x + 0.5 * self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


def test_a_parents_code_between_its_children_is_given_with_file_and_line():
    a, b = decoders()
    a.blocks[1].__class__ = Rescaling
    finding = only_finding(stillsame.compare(a, b, tokens()))
    assert (finding.where, finding.confirmed) == ("blocks.1", True)
    assert "blocks.1.norm2" in finding.message
    assert finding.source == f"test_place.py:{inspect.getsourcelines(Rescaling.forward)[1] + 2}"


def test_a_fault_in_a_parent_does_not_hide_one_in_its_later_child():
    a, b = decoders()
    b.blocks[1].__class__ = Rescaling
    b.blocks[1].mlp[1] = nn.ReLU()
    assert [f.where for f in stillsame.compare(a, b, tokens()).findings] == ["blocks.1", "blocks.1.mlp.1"]


def test_a_difference_that_does_no_harm_is_not_blamed():
    a, b = decoders()
    with torch.no_grad():
        for block in b.blocks:
            block.attn.k.bias += 1  # softmax cancels it
            for projection in (block.attn.q, block.attn.k):  # the order within a head is free
                for tensor in (projection.weight, projection.bias):
                    tensor[[0, 1]] = tensor[[1, 0]]
        assert stillsame.compare(a, b, tokens()).verdict == "same"
        b.blocks[1].attn.out.weight.mul_(1.001)
    assert gist(stillsame.compare(a, b, tokens())) == ("parameter", "blocks.1.attn.out.weight", True)


def test_an_input_that_differs_to_no_effect_does_not_shift_the_blame():
    class Masked(nn.Module):
        def __init__(self, fill, scale):
            super().__init__()
            self.fill, self.inner = fill, Apply(lambda x, mask: (x * scale + mask).softmax(-1))

        def forward(self, x):
            return self.inner(x, torch.tensor([0.0] * 7 + [self.fill]))

    assert only_finding(stillsame.compare(Masked(-1e9, 1), Masked(-1e4, 2), rows())).where == "inner.function"


def test_a_module_called_twice():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.between = nn.Linear(8, 8), nn.Tanh()

        def forward(self, x):
            return self.layer(self.between(self.layer(x)))

    a = Twice().eval()
    b = copy.deepcopy(a)
    b.between = nn.Sigmoid()
    assert gist(stillsame.compare(a, b, rows())) == ("activation-variant", "between", True)


def test_an_output_overwritten_in_place_later():
    a = mlp(nn.ReLU(inplace=True))
    b = copy.deepcopy(a)
    b[1] = nn.LeakyReLU(inplace=True)
    assert only_finding(stillsame.compare(a, b, rows())).where == "1"


def test_the_first_nan_is_located():
    a, b = mlps(nn.Identity(), Apply(torch.sqrt))
    assert gist(stillsame.compare(a, b, rows())) == ("non-finite", "1", True)


def test_another_shape_is_located():
    a = nn.Sequential(nn.Conv1d(2, 2, 3), nn.ReLU()).eval()
    b = copy.deepcopy(a)
    b[0].padding = (1,)
    assert gist(stillsame.compare(a, b, torch.randn(2, 2, 9))) == ("setting", "0.padding", True)
    b = nn.Sequential(a[0], nn.MaxPool1d(2))
    assert gist(stillsame.compare(a, b, torch.randn(2, 2, 9))) == ("shape", "1", True)


def test_modules_behind_a_function_or_in_a_plain_list_are_found():
    a, b = decoders()
    b.norm.eps = 1e-3
    assert (
        only_finding(stillsame.compare(lambda ids: a(ids)[0], lambda ids: b(ids)[0], tokens())).where
        == "norm.eps"
    )

    class Listed(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.parts = [inner]

        def forward(self, ids):
            return self.parts[0](ids)

    assert only_finding(stillsame.compare(Listed(a), Listed(b), tokens())).where == "parts[0].norm.eps"


def test_torchscript_is_judged_though_hooks_never_fire():
    a, b = decoders()
    assert stillsame.compare(a, torch.jit.trace(b, tokens()), tokens()).verdict == "same"
    b.blocks[0].mlp[1] = nn.GELU("tanh")
    assert stillsame.compare(a, torch.jit.trace(b, tokens()), tokens()).verdict == "differs"


def test_a_fault_that_only_a_later_batch_shows():
    a, b = mlps(nn.Identity(), nn.Hardtanh(-50, 50))
    assert stillsame.compare(a, b, rows()).verdict == "same"
    assert only_finding(stillsame.compare(a, b, rows(), batches=[rows(), 1000 * rows()])).where == "1"


def test_the_effect_on_predictions_is_given():
    a, b = decoders()
    b.blocks[0].mlp[1] = nn.Tanh()
    ids = tokens()
    effect = only_finding(stillsame.compare(a, b, ids)).evidence["predictions"]
    with torch.no_grad():
        p, q = a(ids).log_softmax(-1), b(ids).log_softmax(-1)
    assert (effect["changed"], effect["total"]) == (int((p.argmax(-1) != q.argmax(-1)).sum()), 30)
    assert math.isclose(effect["kl"], (p.exp() * (p - q)).sum(-1).mean(), rel_tol=1e-3)


@pytest.mark.parametrize("noisy_side", [0, 1])
def test_a_model_that_disagrees_with_itself_is_reported_as_that(noisy_side):
    noisy = Apply(lambda x: x + int.from_bytes(os.urandom(4), "big") / 2**32)
    sides = mlps(noisy, nn.Identity()) if noisy_side == 0 else mlps(nn.Identity(), noisy)
    report = stillsame.compare(*sides, rows())
    assert gist(report) == ("unrepeatable", "1", True)
    assert statuses(report) == {"repeat": "differs", "outputs": "inconclusive"}


class Carrying(nn.Module):
    memory = 0.0

    def __init__(self):
        super().__init__()
        self.memory = 0.0

    def forward(self, x):
        self.memory = x + self.memory
        return self.memory


def test_carried_state_needs_reset():
    a = mlp(Carrying())
    b = copy.deepcopy(a)
    assert gist(stillsame.compare(a, b, rows())) == ("drift", "1.memory", True)
    assert (
        stillsame.compare(a, b, rows(), reset=lambda model: setattr(model[1], "memory", 0.0)).verdict
        == "same"
    )


def test_a_side_that_raises_is_a_finding():
    class Broken(FusedAttention):
        def mix(self, q, k, v):
            raise RuntimeError("no kernel")

    a, b = decoders()
    b.blocks[1].attn.__class__ = Broken
    finding = only_finding(stillsame.compare(a, b, tokens()))
    assert (finding.kind, finding.where) == ("raises", "blocks.1.attn")
    assert finding.message == "b raises RuntimeError: no kernel"
    assert not any("stillsame/backends" in frame for frame in finding.evidence["traceback"])


def test_a_result_that_is_put_in_shows_the_dtype_of_the_one_it_replaces():
    class Shifted(nn.Identity):
        def forward(self, x):
            return x + 0.01

    class Noting(nn.Module):
        def forward(self, x):
            seen.add(x.dtype)
            return 2 * x

    seen, a, b = set(), nn.Sequential(nn.Identity(), Noting()), nn.Sequential(Shifted(), Noting())
    assert gist(stillsame.compare(a, b, rows()))[1:] == ("0", True)
    assert seen == {torch.float32}


def test_an_attribute_that_cannot_be_copied_or_written():
    a, b = mlps(nn.ReLU(), nn.ReLU())
    a[1].bound, b[1].bound = sympy.Integer(0), sympy.Rational(1, 3)
    a[1].make = b[1].make = np.random.default_rng  # compiled by Cython
    b[0].bias.data += 1
    assert gist(stillsame.compare(a, b, rows())) == ("parameter", "0.bias", True)
