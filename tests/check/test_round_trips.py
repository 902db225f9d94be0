"""Faults of saving, copying and moving, each beside its sound twin."""

import copy
import threading
import types
import warnings

import pytest
import torch
from nets import Decoder, convnet, gist, images, mlp, only_finding, reason, rows, statuses, tokens
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import stillsame

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")


class Shifted(nn.Module):
    """Adds a random vector, kept in one of the ways that people keep one."""

    def __init__(self, how):
        super().__init__()
        self.how, shift = how, torch.randn(8)
        if how in ("buffer", "unsaved buffer"):
            self.register_buffer("shift", shift, persistent=how == "buffer")
        else:
            self.shift = {
                "tensor": shift,
                "array": shift.numpy(),
                "number": float(shift[0]),
                "dict": {"value": shift},
                "list of parameters": [nn.Parameter(shift)],
                "parameter list": nn.ParameterList([shift]),
                "object": types.SimpleNamespace(value=shift),
            }[how]
        self._unused = torch.randn(3)

    def forward(self, x):
        shift = self.shift["value"] if self.how == "dict" else getattr(self.shift, "value", self.shift)
        return x + torch.as_tensor(shift[0] if "list" in self.how else shift).to(x)


@pytest.mark.parametrize(
    "how", ["unsaved buffer", "tensor", "array", "number", "dict", "list of parameters", "object"]
)
def test_state_that_is_never_saved_is_one_finding(how):
    report = stillsame.check(mlp(Shifted(how)), rows(), fresh=lambda: mlp(Shifted(how)))
    assert gist(report) == ("unsaved-state", "1.shift.value" if how == "object" else "1.shift", True)
    assert report.findings[0].evidence["checks"] == ["state-dict", "safetensors", "hdf5", "training"]


@pytest.mark.parametrize("how", ["buffer", "parameter list"])
def test_saved_state_comes_back(how):
    report = stillsame.check(mlp(Shifted(how)), rows(), fresh=lambda: mlp(Shifted(how)))
    assert report.verdict == "same"
    assert {name for name, status in statuses(report).items() if status == "skipped"} == {
        "pretrained",
        "checkpoint",
        "padding",
        "generation",
        "replicas",
        "compile",
    }


def test_without_fresh_the_report_says_what_it_could_not_prove():
    report = stillsame.check(mlp(Shifted("unsaved buffer")), rows())
    assert report.verdict == "same"
    assert "proves less" in report.notes[0]
    assert "depend on 1.shift, which no checkpoint holds" in report.notes[1]
    assert only_finding(stillsame.check(mlp(Shifted("list of parameters")), rows())).where == "1.shift"


def test_a_fresh_that_repeats_the_weights_proves_less():
    model = mlp()
    assert "proves less" in stillsame.check(model, rows(), fresh=lambda: copy.deepcopy(model)).notes[0]


class Stack(nn.Module):
    def __init__(self, container):
        super().__init__()
        self.first, self.layers = nn.Linear(8, 8), container([nn.Linear(8, 8)])

    def forward(self, x):
        return self.layers[0](self.first(x))


def test_layers_in_a_plain_list():
    assert gist(stillsame.check(Stack(list), rows(), fresh=lambda: Stack(list))) == (
        "unsaved-state",
        "layers[0].weight",
        True,
    )
    assert stillsame.check(Stack(nn.ModuleList), rows(), fresh=lambda: Stack(nn.ModuleList)).verdict == "same"


def test_a_setting_changed_after_construction():
    model = mlp(nn.LayerNorm(8))
    model[1].eps = 1e-3
    assert gist(stillsame.check(model, rows(), fresh=lambda: mlp(nn.LayerNorm(8)))) == (
        "unsaved-state",
        "1.eps",
        True,
    )


class Symmetric(nn.Module):
    def __init__(self, noise=False):
        super().__init__()
        self.register_buffer("scale", torch.rand(()) + 0.5, persistent=not noise)

    def forward(self, weight):
        return (weight + weight.T) * self.scale


def applied(utility):
    def build():
        model = mlp(nn.Tanh())
        utility(model[0])
        return model

    return build


UTILITIES = {
    "weight norm": parametrizations.weight_norm,
    "old weight norm": nn.utils.weight_norm,
    "spectral norm": parametrizations.spectral_norm,
    "old spectral norm": nn.utils.spectral_norm,
    "orthogonal": parametrizations.orthogonal,
    "pruning": lambda layer: prune.random_unstructured(layer, "weight", 0.3),
    "parametrization": lambda layer: parametrize.register_parametrization(layer, "weight", Symmetric()),
}


@pytest.mark.parametrize("training", [False, True], ids=["eval", "training"])
@pytest.mark.parametrize("utility", UTILITIES.values(), ids=UTILITIES)
def test_torchs_utilities_are_sound_where_the_loader_applies_them_too(utility, training):
    build = applied(utility)
    report = stillsame.check(build().train(training), rows(), fresh=build)
    assert report.verdict == "same", report


@pytest.mark.parametrize("utility", UTILITIES.values(), ids=UTILITIES)
def test_a_loader_that_forgets_the_utility(utility):
    finding = only_finding(stillsame.check(applied(utility)().eval(), rows(), fresh=lambda: mlp(nn.Tanh())))
    assert (finding.kind, finding.where) == ("missing-keys", "0.weight")


def test_a_parametrization_with_an_unsaved_draw():
    build = applied(
        lambda layer: parametrize.register_parametrization(layer, "weight", Symmetric(noise=True))
    )
    assert gist(stillsame.check(build(), rows(), fresh=build)) == (
        "unsaved-state",
        "0.parametrizations.weight.0.scale",
        True,
    )


class ReadsPrunedWeight(nn.Module):
    """Pruning refreshes `weight` in a pre-hook, which reading it directly never fires."""

    def __init__(self, calls):
        super().__init__()
        self.calls, self.layer = calls, prune.identity(nn.Linear(8, 4), "weight")

    def forward(self, x):
        return self.layer(x) if self.calls else x @ self.layer.weight.to(x).T


def test_a_pruned_weight_that_is_read_without_a_call():
    def check(calls):
        return stillsame.check(
            ReadsPrunedWeight(calls).eval(), rows(), fresh=lambda: ReadsPrunedWeight(calls)
        )

    assert gist(check(calls=False))[1:] == ("layer.weight", True)
    assert check(calls=True).verdict == "same"


class LazyShift(nn.modules.lazy.LazyModuleMixin, nn.Module):
    def __init__(self, saved):
        super().__init__()
        self.register_buffer("shift", nn.UninitializedBuffer(), persistent=saved)

    def initialize_parameters(self, x):
        if self.has_uninitialized_params():
            self.shift.materialize(x.shape[-1:])
            self.shift.copy_(torch.randn(x.shape[-1], generator=torch.Generator().manual_seed(id(self))))

    def forward(self, x):
        return x + self.shift


def test_lazy_layers():
    def build():
        return nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), LazyShift(saved=True)).eval()

    model = build()
    assert stillsame.check(model, rows(), fresh=build).verdict == "same"
    assert nn.parameter.is_lazy(model[0].weight)
    model = mlp(LazyShift(saved=False))
    model(rows())
    finding = only_finding(stillsame.check(model, rows(), fresh=lambda: mlp(LazyShift(saved=False))))
    assert (finding.where, finding.confirmed) == ("1.shift", True)


def tied(how):
    model = Decoder(depth=1).eval()
    model.head.weight = model.embed.weight if how == "object" else nn.Parameter(model.embed.weight.data)
    return model


def test_a_tie_through_storage_breaks_once_moved_and_trained():
    assert stillsame.check(tied("object"), tokens(), fresh=lambda: tied("object")).verdict == "same"
    report = stillsame.check(tied("storage"), tokens(), fresh=lambda: tied("storage"))
    assert gist(report) == ("not-restored", "embed.weight", True)
    assert report.findings[0].check == "training"


def small_gpt2():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        vocab_size=50, n_embd=16, n_layer=2, n_head=2, n_positions=16, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config).eval()


def with_adapter(base, **settings):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        r=2, target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False, **settings
    )
    return peft.get_peft_model(copy.deepcopy(base), config).eval()


def with_saved_adapter(base, path):
    return pytest.importorskip("peft").PeftModel.from_pretrained(copy.deepcopy(base), path)


def test_a_peft_adapter_is_sound():
    base = small_gpt2()
    report = stillsame.check(
        with_adapter(base),
        {"input_ids": tokens()},
        fresh=lambda: with_adapter(small_gpt2()),
        save=lambda model, path: model.save_pretrained(path),
        load=lambda path: with_saved_adapter(base, path),
    )
    assert (report.verdict, statuses(report)["checkpoint"]) == ("same", "identical")


def test_a_merged_adapter_is_applied_twice_after_loading():
    model = with_adapter(small_gpt2())
    model.merge_adapter()
    report = stillsame.check(
        model, {"input_ids": tokens()}, fresh=lambda: with_adapter(small_gpt2()), checks="state-dict"
    )
    assert gist(report) == (
        "unsaved-state",
        "base_model.model.transformer.h.0.attn.c_attn.merged_adapters",
        True,
    )


def test_an_adapter_checkpoint_leaves_out_a_norm_that_was_unfrozen():
    base = small_gpt2()
    model = with_adapter(base)
    model.transformer.ln_f.requires_grad_(True)
    report = stillsame.check(
        model,
        {"input_ids": tokens()},
        save=lambda model, path: model.save_pretrained(path),
        load=lambda path: with_saved_adapter(base, path),
    )
    assert gist(report) == ("not-restored", "base_model.model.transformer.ln_f.weight", True)
    assert report.findings[0].check == "training"


def test_a_transformers_model_is_rebuilt_from_its_config():
    model = small_gpt2()
    report = stillsame.check(model, {"input_ids": tokens()})
    assert (report.verdict, statuses(report)["pretrained"], report.notes) == ("same", "identical", [])
    model.transformer.h[1].mlp.act = nn.ReLU()
    assert only_finding(stillsame.check(model, {"input_ids": tokens()})).where == "transformer.h.1.mlp.act"


def loader(path):
    model = convnet()
    model.load_state_dict(torch.load(path), strict=False)
    return model.train()


def own_checkpoint(save, load=loader):
    return stillsame.check(convnet(), images(), save=save, load=load, checks="checkpoint")


def test_your_own_checkpoint_code():
    assert statuses(own_checkpoint(lambda model, path: torch.save(model.state_dict(), path))) == {
        "checkpoint": "identical"
    }
    report = own_checkpoint(lambda model, path: torch.save(dict(model.named_parameters()), path))
    assert gist(report) == ("not-restored", "1.running_mean", True)


def test_a_save_that_harms_the_original():
    def save(model, path):
        torch.save(model.state_dict(), path)
        model.train()

    finding = only_finding(own_checkpoint(save))
    assert (finding.kind, finding.where, finding.evidence["when"]) == (
        "mode-changed",
        "",
        "after saving alone",
    )


def test_a_load_that_raises_is_a_finding_and_a_save_that_raises_is_undecided():
    assert only_finding(own_checkpoint(lambda model, path: None)).kind == "load-fails"
    report = own_checkpoint(lambda model, path: 1 / 0)
    assert report.verdict == "inconclusive"
    assert "ZeroDivisionError" in reason(report, "checkpoint")


def test_a_load_into_the_very_model_leaves_no_mark_and_proves_less():
    model = convnet()
    before = model[0].weight.clone()

    def load(path):
        model.load_state_dict(torch.load(path))
        return model

    def save(model, path):
        torch.save({key: value.half() for key, value in model.state_dict().items()}, path)

    report = stillsame.check(model, images(), save=save, load=load, checks="checkpoint")
    assert only_finding(report).where == "0.weight"
    assert "proves less" in report.notes[0]
    assert torch.equal(model[0].weight, before)
    assert stillsame.check(model, images(), save=save, load=load, checks="checkpoint", tolerance=1e-2)


def test_a_model_that_cannot_be_copied_gets_the_other_checks():
    def build():
        model = mlp(Shifted("unsaved buffer"))
        model.lock = threading.Lock()
        return model

    report = stillsame.check(build(), rows(), fresh=build)
    assert (statuses(report)["pickle"], statuses(report)["deepcopy"]) == ("skipped", "skipped")
    assert "lock" in reason(report, "deepcopy")
    assert (only_finding(report).where, statuses(report)["dtype"]) == ("1.shift", "identical")


class Forgetful(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = 2.0

    def __getstate__(self):
        return {**super().__getstate__(), "scale": 1.0}

    def forward(self, x):
        return x * self.scale


def test_state_lost_in_pickling():
    report = stillsame.check(mlp(Forgetful()), rows())
    assert gist(report) == ("not-restored", "1.scale", True)
    assert report.findings[0].evidence["checks"] == ["pickle", "deepcopy", "training"]


def test_a_copy_that_is_bound_to_its_original():
    model = mlp(nn.Linear(8, 8))
    forward = model[1].forward
    model[1].forward = lambda x: forward(x)
    assert gist(stillsame.check(model, rows(), checks="deepcopy")) == (
        "shared-with-original",
        "1.forward",
        True,
    )
    model[1].forward = types.MethodType(lambda self, x: nn.Linear.forward(self, x), model[1])
    assert stillsame.check(model, rows(), checks="deepcopy").verdict == "same"


class Caching(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.doubled = None

    def train(self, mode=True):
        self.doubled = None
        return super().train(mode)

    def forward(self, x):
        if self.doubled is None or self.training:
            self.doubled = 2 * self.weight
        return x @ self.doubled.to(x)


@pytest.mark.parametrize("fresh", [None, lambda: mlp(Caching())], ids=["alone", "with fresh"])
def test_a_stale_cache_is_laid_to_the_live_model(fresh):
    model = mlp(Caching())
    with torch.no_grad():
        model(rows())
        assert stillsame.check(model, rows(), fresh=fresh).verdict == "same"
        model[1].weight.mul_(1.1)
    report = stillsame.check(model, rows(), fresh=fresh)
    assert gist(report) == ("stale-cache", "1.doubled", True)
    assert "the live model is the wrong one" in report.findings[0].message


def test_a_move_that_draws_again():
    class Redrawn(Shifted):
        def _apply(self, function):
            self.shift = torch.randn(8)
            return super()._apply(function)

    report = stillsame.check(mlp(Redrawn("buffer")), rows(), checks="device,dtype")
    assert gist(report) == ("not-restored", "1.shift", True)
    assert statuses(report) == {"device": "differs", "dtype": "differs"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_other_dtypes_are_sound(dtype):
    model = Decoder(depth=1).eval().to(dtype)
    assert stillsame.check(model, tokens(), fresh=lambda: Decoder(depth=1).to(dtype)).verdict == "same"


def test_a_model_with_no_gradient_is_still_moved_off_its_start():
    class Deciding(nn.Linear):
        def forward(self, x):
            return super().forward(x).argmax(-1)

    report = stillsame.check(Deciding(8, 4), rows(), fresh=lambda: Deciding(8, 4))
    assert (report.verdict, statuses(report)["training"]) == ("same", "identical")
    assert "moved at random" in report.notes[0]


def test_a_quantised_model_is_sound():
    def build():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.ao.quantization.quantize_dynamic(mlp(nn.ReLU()))

    report = stillsame.check(build(), rows(), fresh=build, accept="batch-dependence")
    assert (report.verdict, statuses(report)["state-dict"]) == ("same", "identical"), report


def test_a_plain_function_gets_the_checks_that_apply():
    ran = {
        name for name, status in statuses(stillsame.check(torch.tanh, rows())).items() if status != "skipped"
    }
    assert ran == {"inputs", "repeat", "batch", "seeding", "cost"}
