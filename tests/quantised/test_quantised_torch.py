"""torch.ao, torchao and bitsandbytes: the quantiser's error is one finding, and each fault another."""

from collections import OrderedDict
from functools import partial

import pytest
import torch
from quantised.quantising import (
    FAULTS,
    IMAGES,
    ROWS,
    assert_healthy,
    barely_scaling_norms,
    by_bitsandbytes,
    by_torchao,
    convnet,
    dynamic,
    fault_in,
    judged,
    mlp,
    seeded,
    static,
    with_fault,
)
from torch import nn
from torch.ao import quantization

import stillsame

pytestmark = pytest.mark.filterwarnings("ignore")

QUANTISERS = {
    "dynamic": dynamic,
    "torchao": by_torchao,
    "nf4": partial(by_bitsandbytes, quant_type="nf4", compress_statistics=False),
}
MORE = {
    "per channel": partial(dynamic, qconfig_spec={nn.Linear: quantization.per_channel_dynamic_qconfig}),
    "float16": partial(dynamic, dtype=torch.float16),
    "torchao activations": partial(by_torchao, config="Int8DynamicActivationInt8WeightConfig"),
    "torchao float8": partial(by_torchao, config="Float8WeightOnlyConfig"),
    "torchao int4": partial(by_torchao, config="IntxWeightOnlyConfig", weight_dtype=torch.int4),
    "fp4, doubly": partial(by_bitsandbytes, quant_type="fp4", compute_dtype=torch.bfloat16),
    "llm.int8": partial(by_bitsandbytes, layer="Linear8bitLt", has_fp16_weights=False, threshold=6.0),
}


@pytest.mark.parametrize("name", [*QUANTISERS, *MORE])
def test_a_healthy_model_has_one_finding_before_and_after_its_first_call(name):
    model = (QUANTISERS | MORE)[name](mlp())
    finding = assert_healthy(judged(mlp(), model, ROWS))
    assert {layer["where"] for layer in finding.evidence["added_errors"]} == {"0", "3", "5"}
    assert finding.evidence["predictions"]["total"] == len(ROWS)
    model(ROWS)  # bitsandbytes repacks its weights then
    assert_healthy(judged(model, mlp(), ROWS))


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("name", QUANTISERS)
def test_a_fault_below_the_quantisers_error_is_a_second_finding(name, fault):
    finding = fault_in(judged(mlp(), QUANTISERS[name](with_fault(fault)), ROWS))
    assert finding.where.partition(".")[0] == FAULTS[fault][1] and finding.confirmed


def test_a_wrong_scale_and_zero_point_are_named():
    scaled, shifted = by_torchao(mlp()), by_torchao(mlp(), "IntxWeightOnlyConfig")
    scaled[3].weight.scale.mul_(1.02)
    shifted[3].weight.zero_point.add_(1)
    for model, words in ((scaled, "wrong scale"), (shifted, "wrong zero point")):
        finding = fault_in(judged(mlp(), model, ROWS))
        assert (finding.kind, finding.where, words in finding.message) == ("parameter", "3.weight", True)


def test_a_kernel_that_is_off_is_found_on_its_own_input():
    class Off(torch.ao.nn.quantized.dynamic.Linear):
        def forward(self, x):
            return super().forward(x) * 1.15

    model = dynamic(mlp())
    model[3].__class__ = Off
    finding = fault_in(judged(mlp(), model, ROWS))
    assert (finding.kind, finding.where) == ("computation", "3")


def test_a_weight_that_is_never_read_does_not_count():
    def with_spare(factor):
        net = mlp()
        net[2].spare = seeded(lambda: nn.Linear(64, 64))
        net[2].spare.weight.data.mul_(factor)
        return net

    assert_healthy(judged(with_spare(1), dynamic(with_spare(1.1)), ROWS))


def test_recurrent_layers_and_embeddings():
    def build():
        return seeded(lambda: nn.Sequential(nn.Embedding(50, 32), nn.LSTM(32, 32, 2, batch_first=True)))

    spec = {
        nn.Embedding: quantization.float_qparams_weight_only_qconfig,
        nn.LSTM: quantization.default_dynamic_qconfig,
    }
    tokens, faulty = torch.arange(48).view(4, 12), build()
    faulty[1].weight_hh_l1.data.mul_(1.01)
    assert "cosine" in assert_healthy(judged(build(), dynamic(build(), qconfig_spec=spec), tokens)).evidence
    assert fault_in(judged(build(), dynamic(faulty, qconfig_spec=spec), tokens)).where == "1.weight_hh_l1"


@pytest.mark.parametrize("fuse", [None, [["0", "1", "2"]]])
def test_static_quantisation(fuse):
    source, faulty = nn.Sequential(OrderedDict(module=convnet())), convnet()
    faulty[4].bias.data.add_(1e-3)
    assert_healthy(judged(source, static(convnet(), IMAGES, fuse), IMAGES))
    assert fault_in(judged(source, static(faulty, IMAGES, fuse), IMAGES)).where.startswith("module.4")


@pytest.mark.parametrize(("factor", "words"), [(0.1, "are clipped"), (30, "few of its levels")])
def test_a_wrong_activation_scale_is_found(factor, words):
    model = static(convnet(), IMAGES)
    model.module[4].scale *= factor
    finding = fault_in(judged(convnet(), model, IMAGES))
    assert (finding.kind, finding.where, words in finding.message) == ("activation-range", "module.4", True)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.skip = convnet(), seeded(lambda: nn.Conv2d(3, 8, 8, 2))
        self.eval()

    def forward(self, x):
        return (self.body(x) + self.skip(x)).relu()


def by_fx(net):
    from torch.ao.quantization.quantize_fx import convert_fx, prepare_fx

    mapping = quantization.get_default_qconfig_mapping(torch.backends.quantized.engine)
    observed = prepare_fx(net, mapping, (IMAGES,))
    observed(IMAGES)
    return convert_fx(observed)


@pytest.mark.parametrize(
    "quantise",
    [by_fx, partial(static, x=IMAGES), partial(static, x=IMAGES, fuse=[["0", "1", "2"]]), dynamic],
    ids=["all folded", "none folded", "one folded", "dynamic"],
)
def test_a_batch_norm_that_scales_by_less_than_a_step(quantise):
    def build():
        return barely_scaling_norms()[: None if quantise in (by_fx, dynamic) else -1]

    assert_healthy(judged(build(), quantise(build()), IMAGES))
    faulty = build()
    faulty[7].bias.data.add_(1e-3)
    assert fault_in(judged(build(), quantise(faulty), IMAGES)).where.removeprefix("module.").startswith("7")


def test_fx_mode():
    model, faulty = by_fx(Residual()), Residual()
    faulty.skip.bias.data.add_(1e-3)
    assert_healthy(judged(Residual(), model, IMAGES))
    assert fault_in(judged(Residual(), by_fx(faulty), IMAGES)).where == "skip.bias"
    next(scale for name, scale in model.named_buffers() if "input_scale" in name).mul_(0.1)
    assert fault_in(judged(Residual(), model, IMAGES)).kind == "activation-range"


def test_a_quantised_layer_inside_another():
    def build():
        return seeded(lambda: nn.TransformerEncoderLayer(64, 4, 64, batch_first=True))

    for quantise in (dynamic, by_torchao):
        assert_healthy(judged(build(), quantise(build()), ROWS.view(4, 8, 64)[0]))


def test_a_model_that_is_one_layer():
    assert_healthy(judged(mlp()[0], by_torchao(mlp())[0], ROWS))


def test_a_quantiser_that_cannot_be_taken_out_is_no_pass():
    report = judged(mlp(), torch.jit.script(dynamic(mlp())), ROWS)
    assert report.verdict == "inconclusive" and not report.findings[0].confirmed, report


@pytest.mark.parametrize("name", [*QUANTISERS, "llm.int8", "static"])
def test_check_has_no_false_alarm_and_leaves_no_mark(name):
    quantise = partial(static, x=ROWS) if name == "static" else (QUANTISERS | MORE)[name]
    model = quantise(mlp())
    report = stillsame.check(model, ROWS)
    assert report.verdict != "differs", report
    assert torch.equal(model(ROWS), quantise(mlp())(ROWS))


@pytest.fixture
def llama(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = transformers.LlamaConfig(num_hidden_layers=3, **sizes)
    seeded(lambda: transformers.LlamaForCausalLM(config)).save_pretrained(tmp_path)
    return lambda **options: transformers.LlamaForCausalLM.from_pretrained(tmp_path, **options).eval()


TOKENS = {"input_ids": torch.arange(16).view(2, 8) * 3}


def test_a_healthy_bitsandbytes_model_is_not_called_broken(llama):
    pytest.importorskip("bitsandbytes")
    from transformers import BitsAndBytesConfig

    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
    )
    model = llama(dtype=torch.bfloat16, quantization_config=config, device_map="cpu")
    assert_healthy(judged(llama(dtype=torch.bfloat16), model, TOKENS))
    report = stillsame.check(model, TOKENS)
    assert report.verdict != "differs", report


def test_a_torchao_model_can_be_judged(llama):
    model = by_torchao(llama())
    assert_healthy(judged(llama(), model, TOKENS))
    model.model.layers[1].input_layernorm.weight.data *= 1.5
    assert fault_in(judged(llama(), model, TOKENS)).where == "model.layers.1.input_layernorm.weight"
