import inspect
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from nets import Apply, Decoder, gist, mlp, only_finding, reason, rows, statuses, tokens
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_packed_sequence

import stillsame
from stillsame.backends.torch.devices import moves

MADE, LEFT, MISMATCH = "cpu-tensor-in-forward", "left-behind-by-move", "device-mismatch"
GLOBAL_TABLE = torch.linspace(0, 1, 8)


@pytest.fixture(autouse=True)
def _no_real_device(request, monkeypatch):
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(moves, "real_device_for", lambda model: None)


def check(model, inputs, **options):
    return stillsame.check(model, inputs, checks="device", **options)


def assert_sound(model, inputs, **options):
    report = check(model, inputs, **options)
    assert statuses(report) == {"device": "identical"}, report


def line_of(holder, text):
    lines, first = inspect.getsourcelines(holder)
    return f"test_device.py:{first + next(i for i, line in enumerate(lines) if text in line)}"


def assigned(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def summed(x, total):
    total += x.sum()
    return x * total


TWINS = {
    "factory": (MADE, lambda x: x + torch.ones(8), lambda x: x + torch.ones(8, device=x.device)),
    "device string": (
        MADE,
        lambda x: x + torch.ones(8, device="cpu"),
        lambda x: x + torch.ones(8, device=str(x.device)),
    ),
    "derived": (
        MADE,
        lambda x: x * (torch.arange(16)[:, None] * torch.ones(8)).sin(),
        lambda x: x * (torch.arange(16)[:, None] * torch.ones(8)).sin().to(x),
    ),
    "from numpy": (
        MADE,
        lambda x: x + torch.from_numpy(np.ones(8, "float32")),
        lambda x: x + torch.from_numpy(np.ones(8, "float32")).type_as(x),
    ),
    "legacy constructor": (MADE, lambda x: x + torch.Tensor(8).zero_(), lambda x: x + x.new(8).zero_()),
    "noise": (MADE, lambda x: x + torch.randn(x.shape), lambda x: x + torch.randn_like(x)),
    "one element": (MADE, lambda x: x * torch.tensor([2.0]), lambda x: x * torch.tensor(2.0)),
    "size on the device": (
        MADE,
        lambda x: x + torch.arange(x.new_tensor(8).long()),
        lambda x: x + torch.arange(x.new_tensor(8).long(), device=x.device),
    ),
    "stacked scalar": (
        MADE,
        lambda x: x * torch.stack([x.sum(), torch.tensor(1.0)]).sum(),
        lambda x: x * torch.stack([x.sum(), x.new_ones(())]).sum(),
    ),
    "running total": (MADE, lambda x: summed(x, torch.zeros(())), lambda x: summed(x, x.new_zeros(()))),
    "mask": (
        MADE,
        lambda x: x.masked_fill(torch.arange(8) > 3, 0),
        lambda x: assigned(x, (slice(None), torch.arange(8) > 3), 0),
    ),
    "index": (MADE, lambda x: x.index_select(0, torch.arange(4)), lambda x: x[torch.arange(4)]),
    "indexed table": (
        MADE,
        lambda x: torch.eye(8)[x.argmax(1)].to(x),
        lambda x: torch.eye(8)[x.argmax(1).cpu()].to(x),
    ),
    "assigned rows": (
        MADE,
        lambda x: assigned(x, torch.arange(2), torch.ones(2, 8)),
        lambda x: assigned(x, slice(2), torch.ones(2, 8)),
    ),
    "convolution": (
        MADE,
        lambda x: F.conv1d(x[:, None], torch.ones(1, 1, 3), padding=1)[:, 0],
        lambda x: F.conv1d(x[:, None], x.new_ones(1, 1, 3), padding=1)[:, 0],
    ),
    "branch on the data": (
        MADE,
        lambda x: x + torch.ones(8) if x.abs().sum() > 0 else x,
        lambda x: x + torch.ones(8) if x.abs().sum() < 0 else x,
    ),
    "branch on the device": (
        MADE,
        lambda x: x + (torch.ones(8) if x.is_cuda else 1),
        lambda x: x + (torch.ones(8).cuda() if x.is_cuda else torch.ones(8)),
    ),
    "global": (LEFT, lambda x: x + GLOBAL_TABLE, lambda x: x + GLOBAL_TABLE.to(x.device)),
    "cpu": (MISMATCH, lambda x: x.cpu().relu(), lambda x: x.cpu().relu().to(x.device)),
    "legacy type": (MISMATCH, lambda x: x.type(torch.FloatTensor), lambda x: x.type(x.type())),
    "numpy": (
        MISMATCH,
        lambda x: x * float(x.detach().numpy().max()),
        lambda x: x * float(x.detach().cpu().numpy().max()),
    ),
}


@pytest.mark.parametrize("name", TWINS)
def test_a_stray_tensor_is_found_and_its_twin_is_not(name):
    kind, faulty, sound = TWINS[name]
    assert gist(check(mlp(Apply(faulty)), rows())) == (kind, "1", True)
    assert_sound(mlp(Apply(sound)), rows())


def under_autocast(x):
    with torch.autocast(x.device.type, dtype=torch.bfloat16):
        return (x @ x.T @ x).float()


ALLOWED = {
    "scalars": lambda x: torch.where(x > 0, x, torch.tensor(0.0)).masked_fill(x > 1, torch.tensor(1.0)),
    "copy": lambda x: torch.empty_like(x).copy_(torch.empty(x.shape).copy_(x)),
    "shapes": lambda x: x.view(torch.tensor([16]), -1).expand_as(torch.ones(16, 8)),
    "autocast": under_autocast,
    "vmap": lambda x: torch.vmap(lambda row: row * row.new_ones(8))(x),
    "parameter": lambda x: x + nn.Parameter(x.data * 2),
    "sparse": lambda x: torch.eye(16, device=x.device).to_sparse() @ x,
    "forced numpy": lambda x: torch.as_tensor(x.numpy(force=True), device=x.device),
}


@pytest.mark.parametrize("name", ALLOWED)
def test_what_cuda_allows_is_allowed(name):
    assert_sound(mlp(Apply(ALLOWED[name])), rows())


class Shift(nn.Module):
    def __init__(self, follows=False):
        super().__init__()
        self.follows = follows

    def forward(self, x):
        shift = torch.ones(8, device=x.device if self.follows else None)
        return self.add(x, shift)

    def add(self, x, shift):
        return x + shift


def test_one_line_in_many_blocks_is_one_finding_at_that_line():
    finding = only_finding(check(mlp(Shift(True), Shift(), Shift(), Shift()), rows()))
    assert (finding.where, finding.evidence["also_at"]) == ("2", ["3", "4"])
    assert finding.source == line_of(Shift, "torch.ones")
    assert finding.evidence["raises_at"] == line_of(Shift, "x + shift")
    assert (finding.evidence["when"], finding.evidence["layer_type"]) == ("on another device", "Shift")


class Table(nn.Module):
    def __init__(self, registered=False):
        super().__init__()
        if registered:
            self.register_buffer("table", torch.randn(8), persistent=False)
        else:
            self.table = torch.randn(8)

    def forward(self, x):
        return x + self.table * torch.ones(8, device=self.table.device)


class Parts(nn.Module):
    def __init__(self, holder):
        super().__init__()
        self.parts = holder([nn.Linear(8, 8), nn.Linear(8, 8)])

    def forward(self, x):
        return self.parts[1](self.parts[0](x))


class Cached(nn.Module):
    def __init__(self, by_device):
        super().__init__()
        self.by_device, self.memo = by_device, {}

    def forward(self, x):
        key = x.device if self.by_device else "any"
        return x + self.memo.setdefault(key, x.new_ones(8))


def test_a_plain_attribute_is_left_behind():
    report = check(mlp(Table()), rows())
    assert gist(report) == (LEFT, "1.table", True)
    assert report.findings[0].source == line_of(Table, "self.table = ")
    assert_sound(mlp(Table(registered=True)), rows())


def test_layers_in_a_plain_list_are_left_behind():
    assert gist(check(Parts(list).eval(), rows())) == (LEFT, "parts[0].weight", True)
    assert_sound(Parts(nn.ModuleList).eval(), rows())


def test_a_cache_filled_earlier_is_left_behind():
    faulty, sound = mlp(Cached(by_device=False)), mlp(Cached(by_device=True))
    assert_sound(faulty, rows())
    faulty(rows()), sound(rows())
    assert gist(check(faulty, rows())) == (LEFT, "1.memo", True)
    assert_sound(sound, rows())


def test_two_faults_are_both_reported():
    report = check(mlp(Table(), Shift()), rows())
    assert [(f.kind, f.where, f.confirmed) for f in report.findings] == [
        (LEFT, "1.table", True),
        (MADE, "2", True),
    ]


def test_a_tensor_needed_on_both_devices_is_not_confirmed():
    def both(x):
        scale = torch.ones(8)
        return x * scale * float(scale.numpy().sum())

    assert gist(check(mlp(Apply(both)), rows())) == (MADE, "1", False)


class Recurrent(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.embed, self.rnn, self.run = nn.Embedding(50, 8), nn.GRU(8, 8, batch_first=True), run

    def forward(self, ids, lengths):
        return self.run(self.rnn, self.embed(ids), ids, lengths)


def packed(x, lengths):
    return pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)


def mean_over_time(rnn, x, lengths, move):
    out, lengths = pad_packed_sequence(rnn(packed(x, lengths))[0], batch_first=True)
    return out.sum(1) / move(lengths)[:, None]


RECURRENT = {
    "initial state": (
        MADE,
        lambda rnn, x, ids, lengths: rnn(x, torch.zeros(1, 3, 8))[0],
        lambda rnn, x, ids, lengths: rnn(x, x.new_zeros(1, 3, 8))[0],
    ),
    "lengths from the tokens": (
        MISMATCH,
        lambda rnn, x, ids, lengths: rnn(packed(x, (ids >= 0).sum(1)))[1],
        lambda rnn, x, ids, lengths: rnn(packed(x, (ids >= 0).sum(1).cpu()))[1],
    ),
    "lengths as an input": (
        MISMATCH,
        lambda rnn, x, ids, lengths: rnn(packed(x, lengths.to(x.device)))[1],
        lambda rnn, x, ids, lengths: rnn(packed(x, lengths))[1],
    ),
    "unpacked lengths": (
        MADE,
        lambda rnn, x, ids, lengths: mean_over_time(rnn, x, lengths, lambda t: t),
        lambda rnn, x, ids, lengths: mean_over_time(rnn, x, lengths, lambda t: t.to(x.device)),
    ),
}


@pytest.mark.parametrize("name", RECURRENT)
def test_recurrent_layers(name):
    kind, faulty, sound = RECURRENT[name]
    inputs = (tokens(), torch.tensor([4, 10, 7]))
    assert gist(check(Recurrent(faulty).eval(), inputs)) == (kind, "", True)
    assert_sound(Recurrent(sound).eval(), inputs)


class Jitter(Shift):
    def forward(self, x):
        return super().forward(x) if self.training else x


def test_a_fault_that_waits_for_training_mode():
    finding = only_finding(check(mlp(Jitter()), rows()))
    assert (finding.where, finding.evidence["when"]) == ("1", "on another device, in training mode")
    assert_sound(mlp(Jitter(follows=True)), rows())


def test_a_mode_that_fails_at_home_too_is_no_device_fault():
    assert_sound(mlp(nn.BatchNorm1d(8)), rows()[:1])


class Rescaled(nn.Linear):
    def __init__(self, factor):
        super().__init__(8, 8)
        self.factor = factor

    def _apply(self, *args, **kwargs):
        self.weight.data = self.weight.data * self.factor
        return super()._apply(*args, **kwargs)


def test_a_move_that_changes_the_model():
    finding = only_finding(check(mlp(Rescaled(2)), rows()))
    assert finding.where == "1.weight"
    assert finding.evidence["when"] == "after a move to another device and back"
    assert_sound(mlp(Rescaled(1)), rows())


def pruned():
    return prune.l1_unstructured(nn.Linear(8, 8), "weight", 0.5)


def old_weight_norm():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return nn.utils.weight_norm(nn.Linear(8, 8))


def sequences():
    return torch.randn(5, 3, 8)


STOCK = {
    "decoder": lambda: (Decoder(1), tokens()),
    "transformer": lambda: (nn.Transformer(8, 2, 1, 1, 16, batch_first=True), (sequences(), sequences())),
    "lstm": lambda: (nn.LSTM(8, 8, 2, dropout=0.1, bidirectional=True), sequences()),
    "packed": lambda: (nn.GRU(8, 8), pack_sequence([torch.randn(n, 8) for n in (2, 4)], False)),
    "attention": lambda: (nn.MultiheadAttention(8, 2), (sequences(),) * 3),
    "bag": lambda: (nn.EmbeddingBag(50, 8), (tokens().flatten(), torch.tensor([0, 7]))),
    "weight norm": lambda: (mlp(old_weight_norm(), parametrizations.weight_norm(nn.Linear(8, 8))), rows()),
    "spectral norm": lambda: (
        mlp(nn.utils.spectral_norm(nn.Linear(8, 8)), parametrizations.spectral_norm(nn.Linear(8, 8))),
        rows(),
    ),
    "pruning": lambda: (mlp(pruned()), rows()),
    "lazy": lambda: (mlp(nn.LazyLinear(8), nn.LazyBatchNorm1d()), rows()),
    "compiled": lambda: (torch.compile(mlp(), backend="eager"), rows()),
}


@pytest.mark.parametrize("name", STOCK)
def test_torchs_own_layers_are_sound(name):
    model, inputs = STOCK[name]()
    assert_sound(model.eval(), inputs)


def shifted(x):
    return x + torch.ones(8, device=x.device)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "build", [lambda: torch.jit.script(mlp()), lambda: mlp(Apply(torch.jit.script(shifted)))]
)
def test_torchscript_is_skipped_with_the_reason(build):
    report = check(build(), rows())
    assert statuses(report) == {"device": "skipped"}
    assert "TorchScript" in reason(report, "device")


def needs_a_kernel(x):
    if x.is_cuda:
        raise ImportError("no fused kernel")
    return x


def test_cuda_only_code_is_skipped_and_hides_no_stray():
    report = check(mlp(Apply(needs_a_kernel)), rows())
    assert statuses(report) == {"device": "skipped"}
    assert "no fused kernel" in reason(report, "device")
    assert gist(check(mlp(Apply(needs_a_kernel), Shift()), rows())) == (MADE, "2", True)


def cpu_only(x):
    if not x.is_cpu:
        raise ImportError("no fused kernel")
    return x


def test_another_failure_on_the_simulated_device_is_inconclusive():
    report = check(mlp(Apply(cpu_only)), rows())
    assert (report.verdict, report.findings) == ("inconclusive", [])
    assert "no fused kernel" in reason(report, "device")


def test_a_model_on_several_devices_is_skipped():
    model = mlp()
    model[0].register_buffer("spare", torch.ones(1, device="meta"))
    assert "spread over cpu and meta" in reason(check(model, rows()), "device")


def test_the_simulation_leaves_no_mark():
    model = mlp(Table(), Cached(by_device=True))

    def marks():
        memory = [tensor.data_ptr() for tensor in (*model.parameters(), model[1].table)]
        return memory, dict(model[2].memo), torch.backends.cudnn.enabled, torch.cuda.is_initialized()

    before = marks()
    assert check(model, rows()).verdict == "differs"
    assert marks() == before
    assert model[0].weight.device.type == "cpu"


def test_the_real_path_with_the_cpu_standing_in(monkeypatch):
    monkeypatch.setattr(moves, "real_device_for", lambda model: torch.device("cpu"))
    before = torch.backends.cudnn.allow_tf32
    report = check(Decoder(1), tokens())
    assert report.verdict == "same"
    assert any("TF32" in note for note in report.notes)
    assert torch.backends.cudnn.allow_tf32 == before


@pytest.mark.gpu
def test_a_real_device_agrees_with_the_cpu():
    report = check(Decoder().eval(), tokens())
    assert report.verdict == "same", report
    assert any("TF32" in note for note in report.notes)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["factory", "convolution", "global", "cpu", "numpy"])
def test_a_real_device_refuses_what_the_simulation_does(name):
    kind, faulty, sound = TWINS[name]
    assert gist(check(mlp(Apply(faulty)), rows())) == (kind, "1", True)
    assert not check(mlp(Apply(sound)), rows()).findings


def test_a_move_there_and_back_gives_each_tensor_memory_of_its_own():
    model = mlp(nn.Linear(8, 8), nn.LazyBatchNorm1d())
    model[1].weight = nn.Parameter(model[0].weight.data)
    model[1].bias = model[0].bias
    before = model[0].weight.data
    moves.there_and_back(model)
    assert len({before.data_ptr(), model[0].weight.data_ptr(), model[1].weight.data_ptr()}) == 3
    assert torch.equal(model[1].weight, before)
    assert model[1].bias is model[0].bias
    assert model(rows()).shape == (16, 4)


class PicksKernels(nn.Linear):
    def train(self, mode=True):
        if self.weight.is_cuda:
            self.capability = torch.cuda.get_device_capability()
        return super().train(mode)


def test_a_mode_switch_may_ask_the_cuda_runtime():
    assert_sound(PicksKernels(8, 8).eval(), rows())
