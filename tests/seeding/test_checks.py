"""The `seeding` and `cost` checks of `check`."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from nets import Apply, gist, mlp, only_finding, reason, rows, statuses
from torch import nn
from versions import torch_from

import stillsame


def checked(model, inputs=None, checks=("seeding", "cost")):
    return stillsame.check(model, rows() if inputs is None else inputs, checks=checks)


class Masked(nn.Module):
    """A dropout with a source of its choice."""

    def __init__(self, source, always=False):
        super().__init__()
        self.source, self.always, self.generator = source, always, None

    def forward(self, x):
        if not (self.training or self.always):
            return x
        return x * (torch.rand(x.shape, generator=self.source(self)) > 0.2)


def kept(layer):
    layer.generator = layer.generator or torch.Generator().manual_seed(5)
    return layer.generator


def rebuilt(layer):
    return torch.Generator().manual_seed(random.getrandbits(31))


def fixed(layer):
    return torch.Generator().manual_seed(5)


def shared(layer):
    return None


@pytest.mark.parametrize(
    ("source", "kind"),
    [
        (kept, "ignores-seed"),
        (fixed, "constant-seed"),
        (lambda layer: torch.manual_seed(5), "global-reseeded"),
        (lambda layer: torch.manual_seed(torch.initial_seed()), "global-reseeded"),
        (lambda layer: torch.Generator().manual_seed(torch.initial_seed()), "repeated-draws"),
    ],
)
def test_a_fault_that_only_training_mode_shows_is_one_finding(source, kind):
    assert gist(checked(mlp(Masked(source), nn.Dropout()))) == (kind, "1", True)


def test_a_sound_model_costs_five_calls():
    calls = iter(range(100))
    report = checked(mlp(Masked(shared), nn.Dropout(), Apply(lambda x: (next(calls), x)[1])))
    assert (statuses(report), report.notes) == ({"seeding": "identical", "cost": "identical"}, [])
    assert next(calls) == 1 + 5  # `check` itself makes the first


def test_layers_with_one_fault_are_one_finding():
    finding = only_finding(checked(mlp(Masked(kept), Masked(shared), Masked(kept))))
    assert (finding.where, finding.evidence["also_at"]) == ("1", ["3"])


class OwnNoise(nn.Module):
    def __init__(self, new):
        super().__init__()
        self.source = None if new else np.random.default_rng(0)

    def forward(self, x):
        return x + (self.source or np.random.default_rng()).random()


@pytest.mark.parametrize("new", [False, True], ids=["kept", "new on each call"])
def test_a_cause_that_repeat_finds_too_is_one_finding(new):
    finding = only_finding(checked(mlp(OwnNoise(new)), checks=["repeat", "seeding", "cost"]))
    assert finding.evidence["checks"][:2] == ["repeat", "seeding"]


def test_state_that_training_changes_is_no_fault():
    model = mlp(nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)), nn.BatchNorm1d(8), nn.Dropout())
    nn.init.normal_(model[1].parametrizations.weight.original)
    assert checked(model).verdict == "same"


def test_a_constant_that_eval_mode_draws_too_is_only_noted():
    report = checked(mlp(Masked(fixed, always=True), nn.Dropout()))
    assert report.verdict == "same"
    assert any("A buffer would save" in note for note in report.notes)


def test_a_model_that_refuses_the_inputs_in_training_mode():
    report = checked(mlp(nn.BatchNorm1d(8)), torch.randn(1, 8))
    assert statuses(report) == {"seeding": "inconclusive", "cost": "identical"}
    assert "more than 1 value" in reason(report, "seeding")
    assert "not counted in training mode" in report.notes[0]


@pytest.mark.filterwarnings("ignore:dropout option")
@pytest.mark.parametrize("layer", [nn.GRU, nn.LSTM, nn.RNN])
def test_a_single_recurrent_layer_has_no_dropout(layer):
    def model(layers, rate):
        return mlp(layer(8, 8, layers, dropout=rate), Apply(lambda out: out[0]), nn.Dropout())

    finding = only_finding(checked(model(1, 0.5)))
    assert (finding.kind, finding.where, finding.evidence["rate"]) == ("dead-dropout", "1", 0.5)
    assert "only between stacked layers" in finding.message
    assert checked(model(2, 0.5)).verdict == checked(model(1, 0.0)).verdict == "same"


class Functional(nn.Module):
    def __init__(self, acts):
        super().__init__()
        self.acts, self.dropout = acts, 0.3

    def forward(self, x):
        return F.dropout(x, self.dropout, training=self.training and self.acts)


class Fused(nn.Module):
    """Its dropout module is never called, and neither are the rates of `spare` used."""

    def __init__(self, acts):
        super().__init__()
        self.acts, self.attention_dropout, self.spare, self.spare_dropout = acts, 0.3, nn.Dropout(), 0.1

    def forward(self, x):
        rate = self.attention_dropout if self.training and self.acts else 0.0
        return F.scaled_dot_product_attention(x[None], x[None], x[None], dropout_p=rate)[0]


class LockedDropout(nn.Module):
    def __init__(self, acts):
        super().__init__()
        self.acts, self.p, self.mask = acts, 0.3, torch.ones(8)

    def forward(self, x):
        return x * (torch.rand(8) > self.p if self.training and self.acts else self.mask)


@pytest.mark.parametrize("layer", [Functional, Fused, LockedDropout])
def test_a_rate_that_never_reaches_a_draw(layer):
    assert gist(checked(mlp(layer(acts=False), nn.Dropout())))[:2] == ("dead-dropout", "1")
    assert checked(mlp(layer(acts=True))).verdict == "same"


class Forgetful(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.use, self.drop = use, nn.Dropout(0.3)

    def forward(self, x):
        dropped = self.drop(x)
        if self.use == "kept":
            self.latest = dropped
        return torch.tensor(dropped.tolist()) if self.use == "read" else x + 1


def test_a_dropout_whose_result_is_thrown_away():
    finding = only_finding(checked(mlp(Forgetful(None), nn.Dropout())))
    assert (finding.kind, finding.where) == ("dead-dropout", "1.drop")
    assert "never used" in finding.message
    assert checked(mlp(Forgetful("kept"))).verdict == checked(mlp(Forgetful("read"))).verdict == "same"


def test_dropout_ahead_of_weights_that_start_at_zero_is_sound():
    model = mlp(nn.Dropout())
    nn.init.zeros_(model[2].weight)
    assert checked(model).verdict == "same"


def test_what_reset_does_is_not_the_models_cost():
    layer = Masked(kept)

    def reset(model):
        kept(layer).manual_seed(random.getrandbits(31))

    assert stillsame.check(mlp(layer), rows(), checks="seeding,cost", reset=reset).verdict == "same"


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
def test_stock_layers_with_dropout_are_sound():
    encoder = nn.TransformerEncoderLayer(8, 2, 16)
    assert checked(mlp(encoder, nn.Dropout(0.0), nn.AlphaDropout(0.1), nn.Dropout(1.0))).verdict == "same"
    assert checked(torch.jit.script(mlp(nn.Dropout()).train())).verdict == "same"


def test_a_dropout_that_rebuilds_its_generator_on_every_call():
    report = checked(mlp(Masked(rebuilt)))
    assert statuses(report) == {"seeding": "identical", "cost": "differs"}
    finding = only_finding(report)
    assert (finding.kind, finding.where, finding.evidence["per_call"]) == ("reseeds-every-call", "1", 1)
    assert "training mode" in finding.evidence["when"]
    assert checked(mlp(Masked(kept)), checks=["cost"]).verdict == "same"


class Counting(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step = step

    def forward(self, x):
        self.step += 1
        return x + 0 * self.step


@torch_from("2.7", "before, this model is compiled only twice")
@pytest.mark.parametrize("whole", [True, False], ids=["model", "layer"])
def test_a_model_that_recompiles_on_every_call(whole):
    def compiled(step):
        if whole:
            return torch.compile(Counting(step), backend="eager")
        return mlp(torch.compile(Counting(step), backend="eager"))

    torch.compiler.reset()
    faulty, code = compiled(0), Counting.forward.__code__
    with torch._dynamo.config.patch(cache_size_limit=1):
        for _ in range(3):  # the compiler gives up, and from then on compiles nothing
            faulty(rows())
    finding = only_finding(checked(faulty, checks=["cost"]))
    assert (finding.kind, finding.where) == ("recompiles-every-call", "" if whole else "1")
    assert "step" in finding.message
    assert Counting.forward.__code__ is code
    assert checked(compiled(torch.zeros(()))).verdict == "same"


def test_transformers_with_layerdrop_and_spec_augment_are_sound():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 16}
    convolutions = {
        "conv_dim": [8],
        "conv_stride": [4],
        "conv_kernel": [4],
        "num_conv_pos_embedding_groups": 2,
    }
    speech = transformers.Wav2Vec2Config(**sizes, **convolutions, layerdrop=0.4, mask_time_prob=0.3)
    assert checked(transformers.Wav2Vec2Model(speech).eval(), torch.randn(2, 200)).verdict == "same"
    text = transformers.BertModel(transformers.BertConfig(**sizes, vocab_size=20)).eval()
    assert checked(text, torch.randint(20, (2, 6))).verdict == "same"
