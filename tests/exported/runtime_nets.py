"""A small ResNet with its late faults, and the tests that every runtime's files have to pass."""

import functools

import pytest
import torch
from torch import nn

import stillsame

IMAGES = torch.randn(2, 3, 12, 12, generator=torch.Generator().manual_seed(1))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.act = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()
        self.norm.running_var.uniform_(0.5, 2)
        self.norm.running_mean.normal_(0, 0.2)

    def forward(self, x):
        return x + self.act(self.norm(self.conv(x)))


class SmallResNet(nn.Module):
    def __init__(self):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.stem = nn.Conv2d(3, 8, 3)
            self.blocks = nn.ModuleList([Residual(), Residual()])
            self.head = nn.Conv2d(8, 4, 1)
        self.eval()

    def forward(self, images):
        x = self.stem(images)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def changed(fault):
    net = SmallResNet()
    if fault == "activation":
        net.blocks[1].act = nn.LeakyReLU(0.1)
    elif fault == "weight":
        net.blocks[1].conv.weight.data[:2] *= 1.2
    return net


PLACES = {"activation": "blocks.1.act", "weight": "blocks.1.conv"}


@functools.cache
def _converted(convert, path, fault):
    return convert(changed(fault), (IMAGES,), path)


class RuntimeTests:
    """A subclass gives the converter, the suffix and the extra."""

    convert = suffix = extra = None
    shows_layers = True

    @pytest.fixture
    def file(self, tmp_path_factory):
        folder = tmp_path_factory.getbasetemp()
        return lambda fault=None: _converted(
            type(self).convert, folder / f"resnet-{fault}{self.suffix}", fault
        )

    def test_a_conversion_with_the_defaults_is_the_same(self, file):
        report = stillsame.compare(SmallResNet(), file(), IMAGES)
        assert report.verdict == "same" and self.extra in " ".join(report.environments["b"]).replace("_", "")

    @pytest.mark.parametrize("fault", PLACES)
    def test_a_late_fault_differs_and_is_named_where_layers_show(self, file, fault):
        report = stillsame.compare(SmallResNet(), file(fault), IMAGES)
        assert report.verdict == "differs"
        if self.shows_layers:
            assert [(f.where, f.confirmed) for f in report.findings] == [(PLACES[fault], True)]

    def test_sound_blocks_after_the_fault_are_not_named(self, file):
        net = SmallResNet()
        net.blocks[0].conv.weight.data[:2] *= 1.2
        (finding,) = stillsame.compare(net, file(), IMAGES).findings
        assert finding.where == ("blocks.0.conv" if self.shows_layers else None)
        assert "also_at" not in finding.evidence

    def test_a_file_cut_short_is_called_damaged(self, file, tmp_path):
        content = file().read_bytes()
        (cut := tmp_path / f"cut{self.suffix}").write_bytes(content[: len(content) // 2])
        with pytest.raises(stillsame.UsageError, match=r"cut\.\w+ .*damaged"):
            stillsame.compare(SmallResNet(), cut, IMAGES)
