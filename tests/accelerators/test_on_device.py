"""What test_rebuilt_on_cpu.py rebuilds, on a real CUDA or MPS device: `python scripts/dev.py test -m gpu`."""

import copy
import importlib

import pytest
import torch
import torch.nn.functional as F
from accelerators.test_rebuilt_on_cpu import with_batch_norms_folded
from nets import Apply, Attention, Decoder, decoders, gist, mlp, mlps, reason, rows, tokens
from torch import nn

import stillsame

pytestmark = pytest.mark.gpu

DEVICE = "cuda" if torch.cuda.is_available() else "mps"
cuda = pytest.mark.skipif(DEVICE != "cuda", reason="it needs CUDA")


def compared(a, b, x, **options):
    return stillsame.compare(a.to(DEVICE), b.to(DEVICE), x.to(DEVICE), **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_float64_tells_a_rewrite_from_a_slip(dtype):
    a, b = (model.to(dtype) for model in decoders())
    report = compared(a, b, tokens())
    assert report.verdict == "same" and "in float64" in reason(report, "outputs"), report
    b.blocks[1].norm2.eps = 1e-3
    assert gist(compared(a, b, tokens())) == ("setting", "blocks.1.norm2.eps", True)


def test_a_healthy_model_passes_every_check():
    report = stillsame.check(Decoder().to(DEVICE).eval(), tokens().to(DEVICE), fresh=Decoder)
    assert report.verdict == "same", report


def test_folding_batch_norm_is_harmless_with_the_default_tf32():
    assert compared(*with_batch_norms_folded(), torch.randn(4, 16, 32, 32)).verdict == "same"


def test_a_model_that_sets_cudnns_flags_passes_the_device_check():
    def flagged(x):
        with torch.backends.cudnn.flags(enabled=False):
            return x.tanh()

    assert stillsame.check(mlp(Apply(flagged)), rows(), checks=["device"]).verdict == "same"


def test_autocast_is_rounding():
    with torch.autocast(DEVICE, torch.float16):
        assert compared(*decoders(), tokens()).verdict == "same"


@cuda
def test_flash_attention_is_neither_blamed_nor_a_cover():
    class Flash(Attention):
        def mix(self, q, k, v):
            with nn.attention.sdpa_kernel(nn.attention.SDPBackend.FLASH_ATTENTION):
                return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("flash attention needs Ampere or later")
    a = Decoder().half().eval()
    b = copy.deepcopy(a)
    for block in b.blocks:
        block.attn.__class__ = Flash
    assert compared(a, b, tokens()).verdict == "same"
    b.blocks[1].norm2.eps = 1e-3
    assert gist(compared(a, b, tokens())) == ("setting", "blocks.1.norm2.eps", True)


@cuda
def test_a_compiled_triton_kernel_is_neither_blamed_nor_a_cover():
    pytest.importorskip("triton")
    norms, x = importlib.reload(importlib.import_module("accelerators.triton_norm")), torch.randn(4, 64)
    a = nn.Sequential(nn.Linear(64, 64), norms.Norm(), nn.Linear(64, 64)).eval()
    b = copy.deepcopy(a)
    b[1].__class__ = norms.FusedNorm
    assert compared(a, b, x).verdict == "same"
    b[0].bias.data += 1e-3
    assert gist(compared(a, b, x)) == ("parameter", "0.bias", True)


def test_dropout_does_not_cover_for_a_cast():
    a, b = mlps(Apply(F.dropout), Apply(lambda x: F.dropout(x).half().float()))
    assert compared(a, b, torch.randn(256, 8)).verdict != "same"


def test_an_operator_that_one_device_lacks_is_no_finding():
    library = torch.library.Library("stillsame_on_device", "DEF")
    library.define("negated(Tensor x) -> Tensor")
    library.impl("negated", torch.neg, DEVICE.upper())
    model = mlp(Apply(lambda x: torch.ops.stillsame_on_device.negated(x))).to(DEVICE)
    assert stillsame.check(model, rows().to(DEVICE), checks=["device"]).verdict == "inconclusive"


def test_atomic_sums_do_not_drop_the_comparison_with_the_cpu():
    def summed(x):
        many = x.repeat(512, 1)
        return torch.zeros_like(x).index_add(0, torch.arange(len(many), device=x.device) % 3, many)

    report = stillsame.check(mlp(Apply(summed)).to(DEVICE), rows().to(DEVICE), checks=["device"])
    assert report.verdict == "same" and "random numbers" not in str(report), report


def test_a_recurrent_layer_goes_backward_in_eval_mode():
    a = nn.GRU(8, 8).eval()
    assert compared(a, copy.deepcopy(a), rows(), gradients=True).verdict == "same"


def test_a_miscompile_is_found_and_the_model_stays_compiled():
    def doubling(graph, example):
        return lambda *values: [2 * result for result in graph(*values)]

    model, ids = nn.Sequential(nn.Embedding(50, 8)).to(DEVICE), tokens().to(DEVICE)
    compiled = torch.compile(copy.deepcopy(model), backend=doubling)
    assert stillsame.compare(model, compiled, ids).verdict == "differs"
    assert torch.equal(compiled(ids), 2 * model(ids))


@cuda
def test_a_model_is_judged_as_a_device_map_places_it(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model, ids = Decoder().eval(), tokens().cuda()
    places = {"embed": 0, "blocks.0": torch.cuda.device_count() - 1, "blocks.1": "cpu", "blocks.2": "disk"}
    spread = accelerate.dispatch_model(
        copy.deepcopy(model), {**places, "norm": 0, "head": 0}, main_device=0, offload_dir=tmp_path
    )
    assert stillsame.compare(model.cuda(), spread, ids).verdict == "same"
    assert stillsame.check(spread, ids).verdict == "same"
    model.blocks[2].norm1.bias.data += 0.01
    assert gist(stillsame.compare(model, spread, ids)) == ("parameter", "blocks.2.norm1.bias", True)


@cuda
def test_round_trips_hold_at_most_two_more_copies_of_the_weights():
    def build():
        return nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(16))).cuda()

    model, x = build().eval(), torch.randn(2, 2048, device="cuda")
    model(x)
    size, before = sum(p.nbytes for p in model.parameters()), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    assert stillsame.check(model, x, checks=["state-dict", "safetensors", "deepcopy"]).verdict == "same"
    assert torch.cuda.max_memory_allocated() - before < 2.5 * size
