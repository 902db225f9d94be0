"""What accelerators are documented to do, rebuilt on the CPU. test_on_device.py tries the real ones."""

import copy
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from nets import Apply, gist, mlp, mlps, reason, rows, statuses
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import stillsame
from stillsame.backends.torch import private
from stillsame.backends.torch.devices import moves
from stillsame.backends.torch.runner import TorchRunner
from stillsame.backends.torch.state.placement import Placement
from stillsame.core.runner import Inputs

aten = torch.ops.aten


class Tf32(TorchDispatchMode):
    """cuDNN's default: float32 convolutions round their operands to 10 bits of mantissa."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if (
            private.uses_tf32("conv")
            and operator is aten.convolution.default
            and args[0].dtype == torch.float32
        ):
            bits = (tensor.contiguous().view(torch.int32) for tensor in args[:2])
            args = (*(((t + 0x1000) & ~0x1FFF).view(torch.float32) for t in bits), *args[2:])
        return operator(*args, **(kwargs or {}))


def with_batch_norms_folded():
    blocks = ((nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()) for _ in range(8))
    model = nn.Sequential(*(layer for block in blocks for layer in block))
    with torch.no_grad():
        for _ in range(30):
            model(torch.randn(4, 16, 6, 6))
    folded = copy.deepcopy(model.eval())
    for i in range(0, 24, 3):
        folded[i], folded[i + 1] = nn.utils.fuse_conv_bn_eval(folded[i], folded[i + 1]), nn.Identity().eval()
    return model, folded


def test_tf32_is_rounding_and_no_cover():
    (model, folded), x = with_batch_norms_folded(), torch.randn(4, 16, 12, 12)
    with Tf32():
        assert stillsame.compare(model, folded, x).verdict == "same"
        other = copy.deepcopy(model)
        other[4].eps = 2e-5
        assert gist(stillsame.compare(model, other, x)) == ("setting", "4.eps", True)


def test_tf32_on_one_side_is_named():
    conv, x = nn.Conv1d(32, 32, 1), torch.randn(4, 32, 16)
    product = Apply(lambda x: conv.weight[..., 0] @ x + conv.bias[:, None])
    with Tf32():
        report = stillsame.compare(nn.Sequential(product), nn.Sequential(conv), x)
    assert gist(report)[:2] == ("precision-cast", "0") and "tf32" in str(report)


@pytest.mark.parametrize("level", ["highest", "high", "medium"])
def test_with_tf32_off_torchs_switches_still_work_and_are_put_back(level):
    def switches():
        cudnn = torch.backends.cudnn
        kinds = map(private.uses_tf32, ("matmul", "conv", "rnn"))
        return (
            cudnn.allow_tf32,
            torch.backends.cuda.matmul.allow_tf32,
            torch.get_float32_matmul_precision(),
            *kinds,
        )

    torch.set_float32_matmul_precision(level)
    try:
        before = switches()
        with private.without_tf32():
            assert switches() == (False, False, "highest", False, False, False)
            with torch.backends.cudnn.flags(enabled=False):  # as transformers' CTC loss does
                assert not torch.backends.cudnn.enabled
        assert switches() == before
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_healthy_model_passes_inside_autocast():
    def build():
        return nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 32))

    model, x = build().eval(), torch.randn(4, 32)
    with torch.autocast("cpu", torch.bfloat16):
        before = model(x)
        assert stillsame.check(model, x, fresh=build).verdict == "same"
        assert torch.is_autocast_cache_enabled() and torch.equal(model(x), before)


class NoFloat64(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if any(value is torch.float64 for value in (*args, *(kwargs or {}).values())):
            raise TypeError("this device has no float64")
        return operator(*args, **(kwargs or {}))


def test_with_no_float64_anywhere_a_setting_is_still_found():
    a, b = mlps(nn.LayerNorm(8), nn.LayerNorm(8, eps=1e-2))
    with NoFloat64():
        assert gist(stillsame.compare(a, b, rows())) == ("setting", "1.eps", True)


def test_a_device_without_float64_gets_its_float64_run_from_the_cpu():
    if not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"):
        pytest.skip("this torch cannot register a device from Python")
    script = Path(__file__).with_name("second_device.py")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    outcomes = json.loads(done.stdout)
    assert outcomes["rewrite"][0] == "same" and "in float64" in outcomes["rewrite"][2]
    assert outcomes["slip"][:2] == ["differs", ["norm.eps"]]
    assert outcomes["random"][0] == "inconclusive" and "different random numbers" in outcomes["random"][2]
    assert outcomes["stays"]


class FusedDropout(TorchDispatchMode):
    """On CUDA a thread takes 16 bytes, so elements of another size get other draws."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is not aten.native_dropout.default:
            return operator(*args, **(kwargs or {}))
        x, rate, _ = args
        draws = torch.rand(x.numel(), dtype=torch.float32).view(-1, 16 // x.element_size()).T.reshape(x.shape)
        return x * (draws > rate) / (1 - rate), draws > rate


def test_a_fused_dropout_does_not_cover_for_a_cast():
    def dropping(change):
        return Apply(lambda x: change(torch.native_dropout(x, 0.5, True)[0]))

    sound, cast = dropping(lambda x: x * 3 / 3), dropping(lambda x: x.half().float())
    with FusedDropout():
        report = stillsame.compare(*mlps(dropping(lambda x: x), sound), rows())
        assert report.verdict == "same" and "rounding alone gives" in reason(report, "outputs")
        assert float(reason(report, "outputs").split("rounding alone gives ")[1].split(";")[0]) < 1e-6
        assert gist(stillsame.compare(*mlps(dropping(lambda x: x), cast), rows()))[:2] == (
            "precision-cast",
            "1",
        )


@pytest.fixture
def elsewhere(monkeypatch):
    """Makes the CPU the real second device too, and gives a layer that knows if it has been moved."""
    monkeypatch.setattr(moves, "real_device_for", lambda model: torch.device("cpu"))

    class Moved(Apply):
        moves = 0

        def _apply(self, *arguments):
            self.moves += 1
            return super()._apply(*arguments)

        def forward(self, x):
            return self.function(x, self.moves % 2)

    return Moved


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (
            NotImplementedError("The operator 'aten::histc' is not currently implemented for the MPS device"),
            "inconclusive",
        ),
        (ValueError("Pointer argument (at 0) cannot be accessed from Triton (cpu tensor?)"), "inconclusive"),
        (RuntimeError("Expected all tensors to be on the same device"), "differs"),
    ],
)
def test_a_kernel_that_the_other_device_lacks_is_no_finding(elsewhere, error, status):
    def kernel(x, moved):
        if moved:
            raise error
        return x

    report = stillsame.check(mlp(elsewhere(kernel)), rows(), checks=["device"])
    assert report.verdict == status and str(error) in str(report), report


def test_sums_in_another_order_do_not_drop_the_comparison_of_two_devices(elsewhere):
    def atomic(scale):
        def add(x, moved):
            terms = (x[..., None] * torch.linspace(0, 1, 64, dtype=x.dtype))[..., torch.randperm(64)]
            return terms.sum(-1) * (scale if moved else 1)

        return mlp(elsewhere(add))

    assert stillsame.check(atomic(1), rows(), checks=["device"]).verdict == "same"
    assert stillsame.check(atomic(1.001), rows(), checks=["device"]).verdict == "differs"
    noisy = mlp(elsewhere(lambda x, moved: F.dropout(x)))
    assert "draws random numbers" in str(stillsame.check(noisy, rows(), checks=["device"]))


def test_recurrent_layers_go_backward_in_eval_mode_without_cudnn():
    class Cudnn(nn.GRU):
        def forward(self, x):
            y = super().forward(x)[0]
            if y.requires_grad and torch.backends.cudnn.enabled and not self.training:
                y.register_hook(
                    lambda _: pytest.fail("cudnn RNN backward can only be called in training mode")
                )
            return y

    a = Cudnn(8, 8).eval()
    assert (
        statuses(stillsame.compare(a, copy.deepcopy(a), rows(), gradients=True))["gradients"] == "identical"
    )
    assert torch.backends.cudnn.enabled


def test_off_the_cpu_compiled_code_stays_compiled_and_indices_are_still_checked():
    watched = []

    def miscompiling(graph, example):
        def run(*values):
            watched.append(torch._C._len_torch_dispatch_stack())
            return [2 * result for result in graph(*values)]

        return run

    model, ids = nn.Embedding(8, 4), torch.tensor([1, 2])
    with private.forgotten_afterwards():
        runner = TorchRunner(torch.compile(nn.Sequential(model), backend=miscompiling))
        vars(runner)["placement"] = Placement(torch.float32, torch.device("cuda"))
        assert (runner.run(Inputs((ids,))).outputs[""].data == 2 * model(ids).detach().numpy()).all()
        assert runner.run(Inputs((ids + 7,))).failure.evidence
    assert watched == [0]


def test_only_gloo_gets_a_short_timeout(monkeypatch, tmp_path):
    """NCCL would end the process."""
    dist = torch.distributed
    dist.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        gloo = dist.group.WORLD._get_backend(torch.device("cpu"))
        before = gloo.options._timeout
        with private.limited_waits(5):
            assert gloo.options._timeout.total_seconds() == 5
        monkeypatch.setattr(dist, "ProcessGroupGloo", ())
        with private.limited_waits(5):
            assert gloo.options._timeout == before
    finally:
        monkeypatch.undo()
        dist.destroy_process_group()
