"""int8 ONNX files from ONNX Runtime's own quantisers."""

from functools import partial

import pytest
import torch
from quantised.quantising import (
    FAULTS,
    IMAGES,
    ROWS,
    assert_healthy,
    barely_scaling_norms,
    convnet,
    fault_in,
    judged,
    mlp,
    onnx_dynamic,
    onnx_static,
    seeded,
    with_fault,
)
from torch import nn

import stillsame

onnx = pytest.importorskip("onnx")
pytestmark = pytest.mark.filterwarnings("ignore")

QUANTISERS = {"dynamic": onnx_dynamic, "QDQ": partial(onnx_static, per_channel=True)}
MORE = {"QOperator": partial(onnx_static, form="QOperator")}


@pytest.mark.parametrize(
    ("build", "x"), [(mlp, ROWS), (convnet, IMAGES), (partial(convnet, nn.ReLU6), IMAGES)]
)
@pytest.mark.parametrize("name", [*QUANTISERS, *MORE])
def test_a_healthy_file_has_one_finding_against_the_model_and_its_export(name, build, x, tmp_path):
    file = (QUANTISERS | MORE)[name](build(), x, tmp_path)
    finding = assert_healthy(judged(build(), file, x))
    weighted = {path for path, layer in build().named_children() if isinstance(layer, nn.Linear | nn.Conv2d)}
    assert weighted <= {layer["where"] for layer in finding.evidence["added_errors"]}
    assert_healthy(judged(tmp_path / "float.onnx", file, x))


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("name", QUANTISERS)
def test_a_fault_below_the_quantisers_error_is_a_second_finding(name, fault, tmp_path):
    finding = fault_in(judged(mlp(), QUANTISERS[name](with_fault(fault), ROWS, tmp_path), ROWS))
    assert finding.where.partition(".")[0] == FAULTS[fault][1], finding


def test_a_fault_in_an_int8_file_is_told_from_its_quantisation(tmp_path):
    quantise = partial(onnx_static, x=IMAGES, folder=tmp_path, per_channel=True)
    assert fault_in(judged(convnet(), quantise(convnet(partial(nn.LeakyReLU, 0.3))), IMAGES)).where == "2"
    # The quantiser drops a ReLU and ends the range at zero, which must not cover for a ReLU too many.
    assert fault_in(judged(convnet(nn.Identity), quantise(convnet()), IMAGES)).kind != "activation-range"


@pytest.mark.parametrize("name", [*QUANTISERS, *MORE])
def test_a_batch_norm_that_scales_by_less_than_a_step(name, tmp_path):
    quantise = partial((QUANTISERS | MORE)[name], x=IMAGES, folder=tmp_path)
    assert_healthy(judged(barely_scaling_norms(), quantise(barely_scaling_norms()), IMAGES))
    faulty = barely_scaling_norms()
    faulty[8].bias.data.add_(1e-3)
    assert fault_in(judged(barely_scaling_norms(), quantise(faulty), IMAGES)).where.startswith("8")


class Positioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.positions, self.body = seeded(lambda: nn.Embedding(50, 64)), mlp()
        self.eval()

    def forward(self, x):
        return self.body(x + self.positions(torch.arange(32)))


def test_a_lookup_that_the_exporter_folded_is_traced(tmp_path):
    file = onnx_static(Positioned(), ROWS, tmp_path, dynamo=True)
    assert "Gather" not in {node.op_type for node in onnx.load(file).graph.node}
    assert_healthy(judged(Positioned(), file, ROWS))


def test_the_scale_that_a_row_of_zeros_gets_excuses_nothing(tmp_path):
    faulty = mlp()
    faulty[3].weight.data[7] = 0
    file = onnx_dynamic(faulty, ROWS, tmp_path, per_channel=True)
    assert fault_in(judged(mlp(), file, ROWS)).where == "3.weight"
    assert_healthy(judged(faulty, file, ROWS))


def edited(file, change):
    model = onnx.load(file)
    change(model.graph, {tensor.name: tensor for tensor in model.graph.initializer})
    onnx.save(model, file)
    return file


def times(tensor, factor, name=None):
    return onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor) * factor, name or tensor.name)


def test_a_wrong_weight_scale_is_named_through_a_folded_batch_norm(tmp_path):
    def change(graph, held):
        conv = next(node for node in graph.node if node.op_type == "Conv")
        scale = held[next(node for node in graph.node if node.output[0] == conv.input[1]).input[1]]
        scale.CopyFrom(times(scale, 1.03))

    finding = fault_in(judged(convnet(), edited(onnx_static(convnet(), IMAGES, tmp_path), change), IMAGES))
    assert finding.where == "0.weight" and "1.03 times" in finding.message and finding.confirmed


def test_an_activation_that_is_read_with_another_scale_is_found(tmp_path):
    def change(graph, held):
        last = [node for node in graph.node if node.op_type == "Gemm"][-1]
        reader = next(node for node in graph.node if node.output[0] == last.input[0])
        graph.initializer.append(times(held[reader.input[1]], 1.001, "other"))
        reader.input[1] = "other"

    assert fault_in(judged(mlp(), edited(onnx_static(mlp(), ROWS, tmp_path), change), ROWS)).where in (
        "4",
        "5",
    )


def test_calibration_on_other_data_is_found(tmp_path):
    finding = fault_in(judged(mlp(), onnx_static(mlp(), ROWS / 5, tmp_path), ROWS))
    assert finding.kind == "activation-range"
    other = torch.randn(32, 64, generator=torch.Generator().manual_seed(2))
    report = judged(mlp(), onnx_static(mlp(), other, tmp_path), ROWS)
    assert_healthy(report)
    assert "pass the calibrated range" in " ".join(report.notes)


def test_weights_that_cannot_be_traced_are_no_pass_and_no_alarm(tmp_path):
    model = mlp()
    model[3].weight.data *= 2
    model[3].register_forward_pre_hook(lambda layer, given: given[0] / 2)
    report = judged(model, onnx_dynamic(mlp(), ROWS, tmp_path), ROWS)
    assert report.verdict == "inconclusive" and "could not be matched" in str(report), report


def test_an_unknown_operator_is_no_pass_and_no_alarm(tmp_path):
    model = seeded(lambda: nn.LSTM(64, 16))
    report = judged(model, onnx_dynamic(model, ROWS[:, None], tmp_path), ROWS[:, None])
    assert report.verdict == "inconclusive" and "DynamicQuantizeLSTM" in str(report)


@pytest.mark.hub
@pytest.mark.slow
def test_minilm_has_one_finding_with_the_cosine():
    from huggingface_hub import hf_hub_download

    file = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    report = stillsame.compare("hf:sentence-transformers/all-MiniLM-L6-v2", file)
    (finding,) = report.findings
    assert (finding.kind, finding.confirmed) == ("quantisation", True)
    assert 0.95 < finding.evidence["cosine"]["mean"] < 1 and "mean cosine similarity" in str(report)
