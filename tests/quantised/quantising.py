"""Small models, faults to plant in them, and the real quantisers."""

import copy

import pytest
import torch
from exported.exporting import to_onnx
from torch import nn
from torch.ao import quantization

import stillsame

ROWS = torch.randn(32, 64, generator=torch.Generator().manual_seed(1))
IMAGES = torch.randn(4, 3, 12, 12, generator=torch.Generator().manual_seed(1))


def seeded(build):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return build().eval()


def mlp():
    return seeded(
        lambda: nn.Sequential(
            nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 32)
        )
    )


def convnet(activation=nn.ReLU):
    net = seeded(
        lambda: nn.Sequential(
            nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), activation(), nn.MaxPool2d(2), nn.Conv2d(16, 8, 3)
        )
    )
    net[1].running_var.copy_(torch.linspace(0.01, 1, 16))
    net[1].running_mean.copy_(torch.linspace(-0.2, 0.2, 16))
    return net


def barely_scaling_norms():
    """Folding them moves no weight by a step. Quantisers fold the first two, and keep the last."""
    net = seeded(
        lambda: nn.Sequential(
            *(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()),
            *(nn.Conv2d(8, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(512, 16), nn.BatchNorm1d(16)),
        )
    )
    net[4].running_var.copy_(torch.linspace(1, 1.0001, 8))
    return net


def swap_weights(net):
    net[0].weight, net[3].weight = net[3].weight, net[0].weight


# Each moves the outputs of `mlp` by less than any of the quantisers does, the swap apart.
FAULTS = {
    "weight": (lambda net: net[3].weight.data.mul_(1.004), "3"),
    "bias": (lambda net: net[3].bias.data.add_(5e-4), "3"),
    "activation": (lambda net: setattr(net[2], "approximate", "tanh"), "2"),
    "epsilon": (lambda net: setattr(net[1], "eps", 1e-4), "1"),
    "swap": (swap_weights, "0"),
}


def with_fault(name):
    net = mlp()
    FAULTS[name][0](net)
    return net


def dynamic(net, **options):
    return quantization.quantize_dynamic(net, **options)


def static(net, x, fuse=None):
    net = quantization.fuse_modules(net, fuse) if fuse else copy.deepcopy(net)
    wrapped = quantization.QuantWrapper(net).eval()
    wrapped.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
    observed = quantization.prepare(wrapped)
    observed(x)
    return quantization.convert(observed)


def by_torchao(net, config="Int8WeightOnlyConfig", **options):
    torchao = pytest.importorskip("torchao.quantization")
    torchao.quantize_(net, getattr(torchao, config)(**options))
    return net


def by_bitsandbytes(net, layer="Linear4bit", **options):
    kind = getattr(pytest.importorskip("bitsandbytes").nn, layer)
    for place, old in enumerate(net):
        if isinstance(old, nn.Linear):
            net[place] = kind(old.in_features, old.out_features, **options)
            net[place].load_state_dict(old.state_dict())
    return net.to("cpu").eval()


def onnx_dynamic(net, x, folder, **options):
    source = to_onnx(net, (x,), folder / "float.onnx", input_names=["x"])
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(source, folder / "int8.onnx", reduce_range=True, **options)
    return folder / "int8.onnx"


def onnx_static(net, x, folder, form="QDQ", dynamo=False, **options):
    source = to_onnx(net, (x,), folder / "float.onnx", dynamo=dynamo, input_names=["x"])
    from onnxruntime.quantization import CalibrationDataReader, QuantFormat, QuantType, quantize_static

    class Reader(CalibrationDataReader):
        batches = iter([{"x": x.numpy()}])

        def get_next(self):
            return next(self.batches, None)

    kind = QuantType.QInt8 if form == "QDQ" else QuantType.QUInt8
    quantize_static(
        source,
        folder / "int8.onnx",
        Reader(),
        QuantFormat[form],
        reduce_range=True,
        activation_type=kind,
        **options,
    )
    return folder / "int8.onnx"


def judged(source, quantised, x):
    return stillsame.compare(source, quantised, x, accept="quantisation")


def assert_healthy(report):
    assert report.verdict == "same", report
    (finding,) = report.findings
    assert (finding.kind, finding.confirmed) == ("quantisation", True)
    return finding


def fault_in(report):
    """The first finding beside the quantisation."""
    assert report.verdict == "differs" and report.findings[-1].kind == "quantisation", report
    return report.findings[0]
