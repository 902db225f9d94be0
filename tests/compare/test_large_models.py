"""What saves memory and time on large models must not change a verdict."""

import copy
import errno
import gc
import tempfile
import tracemalloc

import numpy as np
import pytest
import torch
from nets import Apply, decoders, gist, only_finding, statuses, tokens
from torch import nn

import stillsame
from stillsame.backends.torch.float64 import products
from stillsame.backends.torch.runner import TorchRunner
from stillsame.core import spill
from stillsame.core.blocks import BLOCK
from stillsame.core.gap import measure
from stillsame.core.runner import Inputs, Plan
from stillsame.core.shared_work import sharing
from stillsame.core.values import Array, same_leaf

WIDTH = 384


def wide():
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, 4 * WIDTH)).eval()
    assert products.is_large_weight(model[0].weight)
    return model


def in_float64(model, x):
    return TorchRunner.of(model, None).run(Inputs.of(x), Plan("float64")).outputs[""].data


@pytest.mark.parametrize("shape", [(5, WIDTH), (2, 3, WIDTH), (WIDTH,)])
def test_products_in_blocks_are_those_of_a_float64_copy(shape):
    model, x = wide(), torch.randn(shape)
    expected = copy.deepcopy(model).double()(x.double()).detach().numpy()
    with sharing():
        for _ in range(2):
            np.testing.assert_allclose(in_float64(model, x), expected, rtol=0, atol=1e-13)


def one_element(model, x):
    model[2].weight.data[7, 9] += 1e-6


def two_swapped(model, x):
    model[2].weight.data[0, :2] = model[2].weight.data[0, :2].flip(0)


def transposed(model, x):
    model[0].weight.data = model[0].weight.data.T


def tiny_step_in_the_input(model, x):
    x[1, 1] += 1e-9


@pytest.mark.parametrize("change", [one_element, two_swapped, transposed, tiny_step_in_the_input])
def test_a_shared_product_is_not_reused_after_a_change(change):
    model, x = wide(), torch.randn(4, WIDTH, dtype=torch.float64)
    run = Apply(nn.Sequential(Apply(lambda x: x.float()), model))
    with sharing():
        before = in_float64(run, x)
        change(model, x)
        after = in_float64(run, x)
    assert not np.array_equal(before, after)
    np.testing.assert_array_equal(after, in_float64(run, x))


def test_a_scale_folded_into_a_large_weight_is_rounding_and_a_wrong_one_is_not():
    a = nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), Apply(lambda x: x * 0.3))
    b, x = nn.Sequential(copy.deepcopy(a[0]), nn.Identity()), torch.randn(8, WIDTH)
    b[0].weight.data *= 0.3
    assert statuses(stillsame.compare(a, b, x)) == {"outputs": "rounding"}
    b[0].weight.data *= 1 + 1e-5
    found = stillsame.compare(a, b, x).findings  # with the fold wrong, both its halves are changes
    assert [(finding.where, finding.confirmed) for finding in found] == [("0.weight", True), ("1", True)]


@pytest.fixture
def all_spilled(monkeypatch):
    monkeypatch.setattr(spill, "IN_MEMORY", 0)
    monkeypatch.setattr(spill, "SMALLEST_SPILLED", 1)


def no_room(*_, **__):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.usefixtures("all_spilled")
@pytest.mark.parametrize("room", [True, False], ids=["on disk", "with a full disk"])
def test_spilled_runs_give_the_same_verdicts(room, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    if not room:
        monkeypatch.setattr(spill._Store, "_spilled", no_room)
    (a, b), ids = decoders(), tokens()
    assert statuses(stillsame.compare(a, b, ids)) == {"outputs": "rounding"}
    b.blocks[1].mlp[1].approximate = "tanh"
    assert gist(stillsame.compare(a, b, ids)) == ("setting", "blocks.1.mlp.1.approximate", True)
    assert not list(tmp_path.iterdir())


def test_the_layers_results_are_not_all_in_memory(monkeypatch):
    monkeypatch.setattr(spill, "IN_MEMORY", 0)
    layers, x = 40, torch.randn(512, 256)
    a = nn.Sequential(*(nn.Softsign() for _ in range(layers)))
    b = nn.Sequential(*a[:-1], nn.Tanh())
    stillsame.compare(a, b, x[:2])  # imports
    tracemalloc.start()
    try:
        assert only_finding(stillsame.compare(a, b, x)).where == str(layers - 1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < layers * x.nbytes


@pytest.mark.usefixtures("all_spilled")
def test_a_kept_array_outlives_its_source_and_its_neighbours():
    source = np.arange(24.0).reshape(4, 6)
    kept, neighbour = spill.kept(source.T), spill.kept(source + 1)
    source[:] = 0
    del neighbour
    gc.collect()
    spill.note_read(2**40)
    np.testing.assert_array_equal(kept, np.arange(24.0).reshape(4, 6).T)


@pytest.mark.parametrize("fill", [0.5, -1e9, -np.inf, np.nan])
def test_a_gap_in_the_last_block_is_measured_beside_fills_in_the_first(fill):
    x = np.random.default_rng(0).normal(size=(7, BLOCK // 2))
    x[0, :5] = fill
    y = np.asfortranarray(x)
    a, b = Array(x, "float64"), Array(y, "float64")
    assert same_leaf(a, b)
    y[-1, -1] += 0.25
    assert not same_leaf(a, b)
    gap = measure(a, b)
    assert gap.distance == pytest.approx(0.25)
    assert gap.scale == pytest.approx(np.linalg.norm(x[np.abs(x) < 10]), rel=1e-4)
    assert not measure(a, b, np.arange(7)[:, None] < 6)


class Merging(nn.Linear):
    """Writes into its weight as its mode changes, as LoRA layers do."""

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data += -1 if mode else self.on_eval
        return super().train(mode)


@pytest.mark.parametrize(("on_eval", "verdict"), [(1, "same"), (2, "differs")])
def test_a_mode_switch_that_writes_gets_weights_of_its_own(on_eval, verdict):
    model = Merging(8, 8)
    model.on_eval, model.weight.data = on_eval, torch.randint(9, (8, 8)).float()
    before = model.eval().weight.clone()
    assert stillsame.check(model, torch.randn(4, 8), checks="state").verdict == verdict
    assert torch.equal(model.weight, before)
