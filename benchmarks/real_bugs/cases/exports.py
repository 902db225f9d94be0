"""ONNX files that the exporter, an optimiser or ONNX Runtime got wrong."""

from real_bugs.case import Case, Command, require, require_gaps
from real_bugs.plain import built, first_output, gap
from real_bugs.releases import INSTALLED, inside

PYTORCH = "https://github.com/pytorch/pytorch/issues"


def _export(target, path, **options):
    import torch

    model, x = built(target)
    torch.onnx.export(model, (x,), path, input_names=["x"], **options)


def _gap_to_model(target, path, optimised=True):
    import onnxruntime

    model, x = built(target)
    options = onnxruntime.SessionOptions()
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return gap(
        first_output(model, x), onnxruntime.InferenceSession(path, options).run(None, {"x": x.numpy()})[0]
    )


def _exported_gap(target, path, **options):
    _export(target, path, **options)
    return _gap_to_model(target, path)


class Export(Case):
    """The file that torch.onnx.export writes under `bad` is not the model."""

    network: str
    bad, fixed = "onnxscript062", INSTALLED
    opset = None
    place = r"^middle\b"

    @property
    def bug(self):
        return Command(f"compare networks.py:{self.network} bug.onnx")

    @property
    def twin(self):
        return None if self.fixed is None else Command(f"compare networks.py:{self.network} twin.onnx")

    def prove(self):
        files = {"bug.onnx": self.bad} | ({} if self.fixed is None else {"twin.onnx": self.fixed})
        target = f"networks.py:{self.network}"
        return require_gaps(
            *(inside(on, _exported_gap, target, path, opset_version=self.opset) for path, on in files.items())
        )


class BicubicCoefficient(Export):
    """Antialiased bicubic resizing is exported with the coefficient -0.75, where PyTorch takes -0.5."""

    report = f"{PYTORCH}/177138"
    network, cause = "resizing,mode=bicubic", (r"cubic_coeff_a|coefficient",)


class AntialiasReadsOutside(Export):
    """Antialiased resizing is exported without exclude_outside, so the borders are weighted otherwise."""

    report = f"{PYTORCH}/183546"
    network, cause = "resizing,mode=bilinear", (r"exclude_outside",)


class PixelUnshuffleOrder(Export):
    """PixelUnshuffle is exported as SpaceToDepth, which orders the channels otherwise."""

    report = "https://github.com/microsoft/onnxscript/issues/2891"
    network, cause = "unshuffling", (r"\border\b|permut",)


class GruResetGateTooEarly(Export):
    """A GRU is exported without linear_before_reset."""

    report = "https://github.com/microsoft/onnxscript/issues/2852"
    network, cause = "recurrent", (r"linear_before_reset",)


class AveragePoolPastTheEdge(Export):
    """With ceil_mode, the windows that hang over the edge are divided by their whole size."""

    report = f"{PYTORCH}/183528"
    bad, opset = "ort1201", 18
    network, cause = "rounding_up", (r"(ceil_mode|count_include_pad) (of|is)",)
    bug = Command("compare networks.py:rounding_up bug.onnx", bad)


class RuntimeFusesPadIntoAverage(Case):
    """ONNX Runtime folds a Pad into the AveragePool after it, which then does not count the zeros."""

    report = "https://github.com/microsoft/onnxruntime/issues/22177"
    bug, twin = (
        Command("compare networks.py:padded_average model.onnx", on) for on in ("ort1201", INSTALLED)
    )
    place, cause = r"^middle\b", (r"optimis|optimiz|fus(ed|ion)",)

    def prove(self):
        target = "networks.py:padded_average"
        inside(INSTALLED, _export, target, "model.onnx", opset_version=18)
        return require_gaps(
            *(inside(each.on, _gap_to_model, target, "model.onnx") for each in (self.bug, self.twin))
        )


def _optimised_gap(target, step, **options):
    import onnx
    import onnxoptimizer

    _export(target, "model.onnx", **options)
    onnx.save(onnxoptimizer.optimize(onnx.load("model.onnx"), [step]), "optimised.onnx")
    return _gap_to_model(target, "optimised.onnx", optimised=False)


class OptimiserFoldsZerosIntoMaxPool(Case):
    """onnxoptimizer folds a Pad of zeros into MaxPool, whose own padding never wins the maximum."""

    report = "https://github.com/onnxsim/onnxsim/issues/290"
    bug = Command("compare networks.py:padded_maximum optimised.onnx")
    place, cause = r"^middle\b", (r"\bpads\b|zeros",)

    def prove(self):
        target = "networks.py:padded_maximum"
        return require_gaps(inside("onnxoptimizer042", _optimised_gap, target, "fuse_pad_into_pool"))


def _slimmed_gap(target, path):
    import onnxslim

    onnxslim.slim("model.onnx", path)
    return _gap_to_model(target, path)


class SlimMixesUpSlices(Case):
    """onnxslim joins slices of slices, and gives their new bounds one name, so several take the same."""

    report = "https://github.com/inisis/OnnxSlim/issues/277"
    bug, twin = (Command(f"compare networks.py:slicing {name}.onnx") for name in ("bug", "twin"))
    place, cause = r"^middle\b", (r"slice", r"\bstart|channels|axis 1")

    def prove(self):
        target = "networks.py:slicing"
        inside(INSTALLED, _export, target, "model.onnx")
        bug = inside("onnxslim082", _slimmed_gap, target, "bug.onnx")
        return require_gaps(bug, inside("onnxslim084", _slimmed_gap, target, "twin.onnx"))


class SoundBatchNormFolded(Case):
    """No bug: folding a batch norm into the convolution before it changes the outputs by rounding alone."""

    report = "https://github.com/onnx/optimizer/issues/255"
    twin = Command("compare model.onnx optimised.onnx --inputs x.npy")

    def prove(self):
        size = inside("onnxoptimizer042", _folded_gap)
        return require(0 < size < 1e-5, f"outputs off by {size:.2g}")


def _folded_gap():
    import numpy as np

    target = "networks.py:normalised"
    np.save("x.npy", built(target)[1].numpy())
    return _optimised_gap(target, "fuse_bn_into_conv", optimize=False)
