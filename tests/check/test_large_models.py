"""Large weights are shared, reused or marked where small ones are copied. The verdicts must be the same."""

import copy

import pytest
import torch
from nets import gist, mlp, rows, statuses, tokens
from torch import nn

import stillsame
from stillsame.backends.torch.state import snapshot


@pytest.fixture(autouse=True)
def _every_model_is_large(monkeypatch):
    monkeypatch.setattr(snapshot, "LARGEST_COPY", 32)
    monkeypatch.setattr(snapshot, "LARGE_TENSOR", 32)


def checked(model, inputs, **options):
    before = copy.deepcopy(model.state_dict())
    report = stillsame.check(model, inputs, **options)
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())
    return report


class Moving(nn.Linear):
    def __init__(self, before=None, after=None):
        super().__init__(8, 8)
        self.steps = before, after

    def _apply(self, function):
        before, after = self.steps
        if before:
            before(self.weight.data)
        super()._apply(function)
        if after:
            after(self.weight.data)
        return self


def halve(weight):
    weight.mul_(0.5)


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_move_that_writes_into_the_weights(when):
    report = checked(mlp(Moving(**{when: halve})), rows(), checks="device,dtype")
    assert gist(report) == ("not-restored", "1.weight", True)
    assert statuses(report) == {"device": "differs", "dtype": "differs"}
    assert checked(mlp(Moving(**{when: torch.sum})), rows(), checks="device,dtype").verdict == "same"


class KeepsWide(nn.Linear):
    """A cast leaves it holding the wide weight, which it uses from then on."""

    def __init__(self):
        super().__init__(8, 8)
        self.kept = None

    def _apply(self, function):
        super()._apply(function)
        if self.weight.dtype == torch.float64:
            self.kept = self.weight.data
        return self

    def forward(self, x):
        return x @ (self.weight if self.kept is None else self.kept).to(x).T + self.bias


def test_a_wide_weight_that_the_model_keeps_has_its_values():
    assert checked(mlp(KeepsWide()), rows(), checks="dtype").verdict == "same"


def test_a_copy_that_shares_memory_with_its_original():
    class Sharing(nn.Linear):
        def __deepcopy__(self, memo):
            twin = nn.Linear(8, 8).train(self.training)
            twin.weight.data, twin.bias.data = self.weight.data, self.bias.data.clone()
            return twin

    assert gist(checked(mlp(Sharing(8, 8)), rows(), checks="deepcopy"))[0] == "shared-with-original"
    assert checked(mlp(nn.Linear(8, 8)), rows(), checks="deepcopy").verdict == "same"


def test_each_format_is_loaded_into_an_instance_of_its_own(monkeypatch):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        vocab_size=50, n_embd=16, n_layer=1, n_head=2, n_positions=16, bos_token_id=0, eos_token_id=0
    )
    model, inputs = transformers.GPT2LMHeadModel(config).eval(), {"input_ids": tokens()}
    assert checked(model, inputs, checks="state-dict,safetensors,training").verdict == "same"

    class Deaf(type(model.transformer.h[0].mlp.c_fc)):
        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            if metadata:  # which only torch's own format keeps
                super()._load_from_state_dict(state, prefix, metadata, *rest)

    monkeypatch.setattr(transformers.models.gpt2.modeling_gpt2, "Conv1D", Deaf)
    model = transformers.GPT2LMHeadModel(config).eval()
    report = checked(model, inputs, checks="state-dict,safetensors")
    assert statuses(report) == {"state-dict": "identical", "safetensors": "differs"}


class Frozen(nn.Linear):
    """Its checkpoint holds the weight that it was built with."""

    def __init__(self):
        super().__init__(8, 8)
        self.first = self.weight.tolist()

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight"] = torch.tensor(self.first)


def test_training_moves_large_weights():
    report = checked(mlp(Frozen()), rows(), checks="state-dict,training")
    assert statuses(report) == {"state-dict": "identical", "training": "differs"}
    assert gist(report) == ("not-restored", "1.weight", True)
