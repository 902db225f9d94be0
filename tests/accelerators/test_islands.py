"""Models with a part that has no float64 form. Triton, ctypes, torchao and bitsandbytes are the real ones."""

import copy
import ctypes
import importlib

import marks
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from nets import Apply, Attention, Decoder, gist, mlps, only_finding, rows, statuses, tokens
from torch import nn
from versions import torch_from

import stillsame


@torch.library.custom_op("stillsame_tests::attention16", mutates_args=())
def attention16(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float) -> torch.Tensor:
    if q.dtype not in (torch.float16, torch.bfloat16):
        raise RuntimeError("this kernel takes 16-bit floats only")
    return F.scaled_dot_product_attention(q.float(), k.float(), v.float(), None, 0, True, scale=scale).to(
        q.dtype
    )


class Flash(Attention):
    stretch = 1

    def mix(self, q, k, v):
        return attention16(q, k, v, self.stretch * q.shape[-1] ** -0.5)


def flash(model):
    model = copy.deepcopy(model)
    for block in model.blocks:
        block.attn.__class__ = Flash
    return model


@pytest.fixture(params=[torch.bfloat16, torch.float16], ids=str)
def eager(request):
    return Decoder().to(request.param).eval()


def test_a_16_bit_kernel_is_the_same_as_eager_attention(eager):
    for a, b in ((eager, flash(eager)), (flash(eager), eager)):
        report = stillsame.compare(a, b, tokens())
        assert report.verdict == "same", report
        assert "stillsame_tests::attention16" in " ".join(report.notes)


@pytest.mark.parametrize("both", [False, True])
def test_a_redrawn_weight_is_found_beside_a_16_bit_kernel(eager, both):
    b = flash(eager)
    b.blocks[1].attn.v.weight.data.normal_()
    report = stillsame.compare(flash(eager) if both else eager, b, tokens())
    assert gist(report) == ("parameter", "blocks.1.attn.v.weight", True)


@pytest.mark.parametrize("both", [False, True])
def test_a_16_bit_kernel_does_not_cover_for_a_slip_far_below_its_rounding(eager, both):
    a, b, c = flash(eager) if both else eager, flash(eager), flash(eager)
    b.blocks[1].norm2.eps = 1e-3
    assert gist(stillsame.compare(a, b, tokens())) == ("setting", "blocks.1.norm2.eps", True)
    c.blocks[0].mlp[1] = Apply(lambda x: F.gelu(x, approximate="tanh")).eval()
    report = stillsame.compare(a, c, tokens())
    assert gist(report) == ("activation-variant", "blocks.0.mlp.1", True)
    assert "b computes the tanh form" in report.findings[0].message


@pytest.mark.parametrize("kernels", ["a", "b", "ab"])
def test_a_16_bit_kernel_does_not_cover_for_a_weight_of_little_effect(eager, kernels):
    eager.blocks[2].attn.out.weight.data *= 2**-7
    a, b = (flash(eager) if side in kernels else copy.deepcopy(eager) for side in "ab")
    b.blocks[2].attn.v.bias.data.zero_()
    assert gist(stillsame.compare(a, b, tokens())) == ("parameter", "blocks.2.attn.v.bias", True)


@pytest.mark.parametrize("shift", [0.01, 0.02, 0.04, 0.08])
def test_a_fault_that_shows_only_in_a_later_kernel_is_not_laid_to_it(shift):
    a = Decoder().eval()
    a.blocks[1].attn.q.weight.data *= 8
    a.blocks[0].attn.out.weight.data *= 8
    b = flash(a.bfloat16())
    b.blocks[0].mlp[0].bias.data[:16] += shift * 10
    assert gist(stillsame.compare(a, b, tokens())) == ("parameter", "blocks.0.mlp.0.bias", True)


def test_traces_do_not_blame_a_16_bit_kernel(eager, tmp_path):
    x, redrawn = tokens(), flash(eager)
    redrawn.blocks[1].attn.v.weight.data.normal_()
    for name, model in {"eager": eager, "flash": flash(eager), "redrawn": redrawn}.items():
        stillsame.record(model, x, tmp_path / name)
    assert stillsame.diff(tmp_path / "eager", tmp_path / "flash").verdict == "inconclusive"
    report = stillsame.diff(tmp_path / "eager", tmp_path / "redrawn")
    assert report.findings[0].where == "blocks.1.attn.v.weight"


def test_a_wrong_16_bit_kernel_is_blamed(eager):
    b = flash(eager)
    b.blocks[2].attn.mix = lambda q, k, v: attention16(q, k, v, 8.0)
    assert only_finding(stillsame.compare(eager, b, tokens())).where.startswith("blocks.2.attn")


@pytest.mark.parametrize("both", [False, True])
def test_what_attention_cancels_is_no_finding_beside_a_kernel(eager, both):
    b = flash(eager)
    b.blocks[0].attn.k.bias.data *= 1.02
    b.blocks[2].attn.k.bias.data.zero_()
    b.blocks[1].attn.v.weight.data *= 2
    b.blocks[1].attn.v.bias.data *= 2
    b.blocks[1].attn.out.weight.data /= 2
    assert stillsame.compare(flash(eager) if both else eager, b, tokens()).verdict == "same"


def test_a_16_bit_kernel_gets_16_bits_under_autocast():
    a = Decoder().eval()
    b = flash(a)
    with torch.autocast("cpu", torch.bfloat16):
        report = stillsame.compare(a, b, tokens())
    assert report.verdict == "same", report
    assert "attention16 (bfloat16)" in " ".join(report.notes)


def test_a_custom_operator_that_writes_its_result_sees_only_native_tensors():
    seen = set()

    @torch.library.custom_op("stillsame_tests::silu_into", mutates_args=["out"])
    def silu_into(x: torch.Tensor, out: torch.Tensor, scale: float) -> None:
        seen.update((x.dtype, out.dtype, torch.zeros(1).dtype))
        out.copy_(x * x.sigmoid() * scale)

    def layer(scale):
        return Apply(lambda x: (silu_into(x, out := torch.empty_like(x), scale), out)[1])

    assert statuses(stillsame.compare(*mlps(nn.SiLU(), layer(1)), rows())) == {"outputs": "rounding"}
    assert only_finding(stillsame.compare(*mlps(nn.SiLU(), layer(1.0001)), rows())).where == "1"
    assert seen == {torch.float32}


@pytest.fixture
def norms(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    pytest.importorskip("triton")
    return importlib.reload(importlib.import_module("accelerators.triton_norm"))


def normed(norm, last=False):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64), norm(), *[nn.Linear(64, 64)][last:]).eval()


@pytest.mark.parametrize("last", [False, True])
def test_a_triton_kernel_is_neither_blamed_nor_a_cover(norms, last):
    plain, fused, shifted = (normed(norm, last) for norm in (norms.Norm, norms.FusedNorm, norms.FusedNorm))
    shifted[0].bias.data += 1e-3
    before = marks.of_model(fused)
    for seed in range(6):
        x = torch.randn(4, 64, generator=torch.Generator().manual_seed(seed))
        report = stillsame.compare(plain, fused, x)
        assert report.verdict == "same", report
        assert "Cancellation" not in str(report)
        for a in (plain, fused):
            assert gist(stillsame.compare(a, shifted, x)) == ("parameter", "0.bias", True)
    assert marks.of_model(fused) == before


@torch_from("2.7", "the Triton of 2.6 has an interpreter that copies its results back in float32")
@pytest.mark.parametrize("last", [False, True])
def test_all_but_a_triton_kernel_runs_in_float64(norms, last):
    plain, fused = (normed(norm, last) for norm in (norms.Norm, norms.FusedNorm))
    for seed in range(6):
        x = torch.randn(4, 64, generator=torch.Generator().manual_seed(seed))
        assert "does not run in float64" not in str(stillsame.compare(plain, fused, x))


def test_a_wrong_triton_kernel_is_blamed(norms):
    x = torch.randn(4, 64) * 0.01  # the kernel's epsilon is 1e-6
    plain = normed(norms.Norm)
    plain[1].forward = lambda x: F.rms_norm(x, [64], plain[1].weight, 1e-4)
    assert only_finding(stillsame.compare(plain, normed(norms.FusedNorm), x)).where == "1"


def test_a_triton_kernel_is_judged_through_traces_and_checks(norms, tmp_path):
    x = torch.randn(4, 64)
    for name in ("Norm", "FusedNorm"):
        stillsame.record(normed(getattr(norms, name)), x, tmp_path / name)
    assert stillsame.diff(tmp_path / "Norm", tmp_path / "FusedNorm").verdict == "same"
    assert stillsame.check(normed(norms.FusedNorm), x, checks=["batch", "repeat"]).verdict == "same"


def by_address(scale):
    def run(x):
        out = torch.zeros(2, *x.shape, dtype=x.dtype)
        half = out[1]  # a view, so the write has to reach its base
        assert half.element_size() == 4
        source, target = ((ctypes.c_float * x.numel()).from_address(t.data_ptr()) for t in (x, half))
        np.multiply(np.tanh(np.ctypeslib.as_array(source)), np.float32(scale), np.ctypeslib.as_array(target))
        return out.sum(0)

    return Apply(run)


def test_code_that_takes_an_address_reads_and_writes_the_dtype_that_it_was_told():
    report = stillsame.compare(*mlps(nn.Tanh(), by_address(1)), rows())
    assert report.verdict == "same" and "native code (float32)" in str(report), report
    assert only_finding(stillsame.compare(*mlps(nn.Tanh(), by_address(1.0001)), rows())).where == "1"


class Extension(nn.Module):
    """Like a pybind11 function, it takes the tensor past every mode, and refuses all but float32."""

    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(8, 8), nn.LayerNorm(8)

    def forward(self, x):
        self.capsule, out = torch.utils.dlpack.to_dlpack(self.first(x)), np.empty(x.shape, np.float32)
        np.tanh(np.from_dlpack(self), out=out, casting="no")
        return self.norm(torch.from_numpy(out))

    def __dlpack__(self, **options):
        return vars(self).pop("capsule")


def test_a_layer_whose_extension_refuses_float64_runs_natively_and_the_rest_does_not():
    class Plain(Extension):
        def forward(self, x):
            return self.norm(2 * torch.sigmoid(2 * self.first(x)) - 1)

    a, b = mlps(Extension(), Extension())
    b.load_state_dict(a.requires_grad_(False).state_dict())
    a[1].__class__ = Plain
    report = stillsame.compare(a, b, rows())
    assert report.verdict == "same" and "Extension (float32)" in str(report), report
    b[1].norm.eps = 1.1e-5
    assert gist(stillsame.compare(a, b, rows())) == ("setting", "1.norm.eps", True)


class Float8Linear(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.randn(16, 16).to(torch.float8_e4m3fn))

    def forward(self, x):
        one = torch.ones(())
        return torch._scaled_mm(x.to(torch.float8_e4m3fn), self.weight.t(), one, one, out_dtype=x.dtype)


@torch_from("2.7", "a float8 product on the CPU")
def test_a_float8_product_runs_natively_and_excuses_nothing():
    a = nn.Sequential(nn.Linear(16, 16), nn.SiLU(), Float8Linear(), nn.LayerNorm(16), nn.SiLU()).eval()
    b, x = copy.deepcopy(a), torch.randn(16, 16)
    b[1], b[4] = (Apply(lambda x: x * x.sigmoid()).eval() for _ in range(2))
    report = stillsame.compare(a, b, x)
    assert statuses(report) == {"outputs": "rounding"} and not report.notes, report
    b[3].eps = 1e-2
    assert gist(stillsame.compare(a, b, x)) == ("setting", "3.eps", True)


def quantised(how):
    model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.SiLU(), nn.Linear(64, 64)).eval()
    if how == "nf4":
        layer = pytest.importorskip("bitsandbytes").nn.Linear4bit(64, 64, quant_type="nf4")
        model[0] = layer.to("cpu").eval()
    else:
        torchao = pytest.importorskip("torchao.quantization")
        torchao.quantize_(model, getattr(torchao, how)())
    return model


@pytest.mark.parametrize("how", ["Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig", "nf4"])
def test_quantised_layers_do_not_keep_a_model_from_float64(how):
    a, x = quantised(how), torch.randn(8, 64)
    b = nn.Sequential(a[0], copy.deepcopy(a[1]), Apply(lambda x: x * x.sigmoid()), a[3]).eval()
    for report in (stillsame.compare(a, b, x), stillsame.check(a, x, checks=["batch"])):
        assert report.verdict == "same" and "run in float64" not in str(report), report
    b[1].eps = 1e-3
    assert gist(stillsame.compare(a, b, x)) == ("setting", "1.eps", True)
