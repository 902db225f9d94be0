"""LiteRT and ExecuTorch files and objects. `python scripts/dev.py edge` runs these."""

import numpy as np
import pytest
import torch
from exported.exporting import to_executorch, to_litert
from exported.runtime_nets import IMAGES, RuntimeTests, SmallResNet, changed
from torch import nn

import stillsame

pytestmark = pytest.mark.edge


class TestLiteRt(RuntimeTests):
    convert, suffix, extra = to_litert, ".tflite", "litert"

    def test_an_interpreter_keeps_its_tensors(self, file):
        interpreter = pytest.importorskip("ai_edge_litert.interpreter").Interpreter(file())
        interpreter.allocate_tensors()
        ends = [end["index"] for end in (*interpreter.get_input_details(), *interpreter.get_output_details())]
        interpreter.set_tensor(ends[0], np.ones(IMAGES.shape, np.float32))
        interpreter.invoke()
        before = list(map(interpreter.get_tensor, ends))
        assert stillsame.compare(SmallResNet(), interpreter, IMAGES).verdict == "same"
        assert stillsame.compare(changed("weight"), interpreter, IMAGES).verdict == "differs"
        assert all(map(np.array_equal, before, map(interpreter.get_tensor, ends)))

    def test_a_channels_last_conversion_in_memory(self):
        litert_torch = pytest.importorskip("litert_torch")
        turned = litert_torch.to_channel_last_io(SmallResNet(), args=[0], outputs=[0]).eval()
        converted = litert_torch.convert(turned, (IMAGES.permute(0, 2, 3, 1).contiguous(),))
        report = stillsame.compare(SmallResNet(), converted, IMAGES)
        assert report.verdict == "same" and "Channels were moved" in " ".join(report.notes)
        assert stillsame.compare(changed("weight"), converted, IMAGES).findings[0].where == "blocks.1.conv"

    def test_a_size_that_the_file_fixes_is_said(self, file):
        (finding,) = stillsame.compare(SmallResNet(), file(), IMAGES[:1]).findings
        assert "takes [2, 3, 12, 12]" in finding.message

    @pytest.mark.parametrize("recipe", ["dynamic_wi8_afp32", "static_wi8_ai8"])
    def test_int8_is_quantisation_and_hides_no_gross_fault(self, file, tmp_path, recipe):
        library = pytest.importorskip("ai_edge_quantizer")
        quantiser = library.Quantizer(str(file()), getattr(library.recipe, recipe)())
        batches = {"serving_default": [{"args_0": IMAGES.numpy()}]}
        ranges = quantiser.calibrate(batches) if quantiser.need_calibration else None
        quantiser.quantize(ranges).export_model(str(path := tmp_path / "int8.tflite"))
        assert [f.kind for f in stillsame.compare(SmallResNet(), path, IMAGES).findings] == ["quantisation"]
        faulty = SmallResNet()
        faulty.blocks[1].act = nn.Tanh()
        assert stillsame.compare(faulty, path, IMAGES, accept="quantisation").verdict == "differs"


class Weighted(nn.Module):
    def forward(self, first, second, factor=1, flip=False):
        return (first - factor * second) * (-1 if flip else 1)


class TestExecuTorch(RuntimeTests):
    convert, suffix, extra = to_executorch, ".pte", "executorch"
    shows_layers = False

    def test_keywords_go_by_name_and_fixed_ones_need_not_be_given(self, tmp_path):
        tensors = {"second": torch.randn(4, 8), "first": torch.randn(4, 8)}
        path = to_executorch(
            Weighted(), (), tmp_path / "m.pte", kwargs={**tensors, "factor": 1, "flip": False}
        )
        assert stillsame.compare(Weighted(), path, (tensors["first"], tensors["second"])).verdict == "same"
        assert stillsame.compare(Weighted(), path, {**tensors, "flip": True}).verdict == "differs"

    def test_a_fault_of_the_size_of_16_bit_rounding_differs(self, file):
        net = SmallResNet()
        net.head.weight.data *= 1.003
        assert stillsame.compare(net, file(), IMAGES).verdict == "differs"

    def test_another_method_and_another_size(self, file):
        with pytest.raises(stillsame.UsageError, match=r"no method 'decode'.*forward"):
            stillsame.compare(SmallResNet(), f"{file()},method=decode", IMAGES)
        (finding,) = stillsame.compare(SmallResNet(), file(), IMAGES[:1]).findings
        assert "exported for input_0 [2, 3, 12, 12]" in finding.message
