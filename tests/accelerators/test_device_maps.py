"""Models as the real accelerate loads them: offloaded, or spread over several devices."""

import copy

import pytest
import torch
from nets import Decoder, gist, statuses, tokens

import stillsame
from stillsame.backends.torch.runner import TorchRunner

accelerate = pytest.importorskip("accelerate")
transformers = pytest.importorskip("transformers")

TOKENS = {"input_ids": torch.arange(16).view(2, 8) * 3}
REST = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    torch.manual_seed(0)
    kind = transformers.LlamaForCausalLM
    kind(transformers.LlamaConfig(num_hidden_layers=2, **sizes)).save_pretrained(folder)

    def load(layers=None, **options):
        if layers:
            options.update(device_map={**REST, "model.layers": layers}, offload_folder=folder / "offload")
        return kind.from_pretrained(folder, **options).eval()

    return load


def state(model):
    hooks = [getattr(module, "_hf_hook", None) for module in model.modules()]
    return (
        [(id(p), p.device, p.dtype, p.requires_grad) for p in model.parameters()],
        [
            {name: id(value) for name, value in vars(held).items()}
            for held in (*model.modules(), *filter(None, hooks))
        ],
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_offloaded_weights_are_the_same_weights(llama, dtype):
    offloaded = llama("disk", dtype=dtype)
    before = state(offloaded)
    assert statuses(stillsame.compare(llama(dtype=dtype), offloaded, TOKENS))["outputs"] == "identical"
    report = stillsame.compare(llama(dtype=dtype, attn_implementation="eager"), offloaded, TOKENS)
    assert statuses(report)["outputs"] == "rounding" and not report.notes, report
    assert state(offloaded) == before


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_weight_is_blamed_whichever_side_is_offloaded(llama, dtype):
    offloaded, changed = llama("disk", dtype=dtype), llama(dtype=dtype)
    changed.model.layers[1].mlp.up_proj.weight.data[3] += 0.01
    before = state(offloaded)
    for sides in ((offloaded, changed), (changed, offloaded)):
        assert gist(stillsame.compare(*sides, TOKENS)) == (
            "parameter",
            "model.layers.1.mlp.up_proj.weight",
            True,
        )
    assert state(offloaded) == before
    assert torch.equal(offloaded(**TOKENS).logits, llama(dtype=dtype)(**TOKENS).logits)


@pytest.mark.parametrize("how", ["cpu", "disk", "whole blocks"])
def test_any_module_can_be_offloaded(how, tmp_path):
    model, x = Decoder(2).eval(), tokens()
    model.head.weight = model.embed.weight
    offloaded = copy.deepcopy(model)
    if how == "cpu":
        accelerate.cpu_offload(offloaded, "cpu")
    else:
        accelerate.disk_offload(
            offloaded, tmp_path, "cpu", preload_module_classes=["Block"] * (how != "disk")
        )
    assert stillsame.compare(model, offloaded, x).verdict == "same"
    assert stillsame.check(offloaded, x).verdict == "same"
    model.blocks[1].norm1.bias.data += 0.01
    assert gist(stillsame.compare(model, offloaded, x)) == ("parameter", "blocks.1.norm1.bias", True)


def test_a_patched_forward_shows_through_the_hooks():
    model = Decoder(1).eval()
    patched = copy.deepcopy(model)
    patched.blocks[0].norm1.forward = lambda x: x
    accelerate.cpu_offload(patched, "cpu")
    finding = stillsame.compare(model, patched, tokens()).findings[0]
    assert (finding.where, finding.confirmed) == ("blocks.0.norm1.forward", True)


def test_check_runs_what_an_offloaded_model_allows_and_says_what_it_does_not(llama):
    offloaded = llama("disk")
    before, report = state(offloaded), stillsame.check(offloaded, TOKENS)
    assert report.verdict == "same", report
    done = {name for name, status in statuses(report).items() if status != "skipped"}
    assert {"repeat", "pretrained", "state", "batch", "generation"} <= done, report
    assert "offloaded" in str(report)
    assert stillsame.check(offloaded, TOKENS, checks=["state-dict"]).verdict == "inconclusive"
    assert state(offloaded) == before


def test_a_model_with_the_hooks_of_several_devices_is_reloaded_with_them(llama):
    """With one device here, accelerate has to be made to add them."""
    spread = accelerate.dispatch_model(llama(), {**REST, "model.layers": "cpu"}, force_hooks=True)
    assert hasattr(spread.model.layers[0], "_hf_hook")
    report = stillsame.check(
        spread, TOKENS, checks=["state-dict", "pretrained", "deepcopy", "dtype", "training"]
    )
    assert set(statuses(report).values()) == {"identical"}, report
    new, _ = TorchRunner(spread).fresh(llama)
    assert new.model is not spread and hasattr(new.model.model.layers, "_hf_hook")


def test_an_offloaded_model_is_recorded_with_its_weights(llama, tmp_path):
    changed = llama()
    changed.model.layers[0].mlp.up_proj.weight.data *= 1.01
    for name, model in {"plain": llama(), "offloaded": llama("disk"), "changed": changed}.items():
        stillsame.record(model, TOKENS, tmp_path / name)
    assert stillsame.diff(tmp_path / "plain", tmp_path / "offloaded").verdict == "same"
    finding = stillsame.diff(tmp_path / "offloaded", tmp_path / "changed").findings[0]
    assert finding.where == "model.layers.0.mlp.up_proj.weight"


def test_the_summary_of_an_offloaded_model_is_that_of_the_model(llama):
    offloaded = llama("disk")
    before = state(offloaded)
    text, plain = (str(stillsame.summary(model, TOKENS)) for model in (offloaded, llama()))
    assert [line for line in text.splitlines() if line and "offloaded" not in line] == list(
        filter(None, plain.splitlines())
    )
    assert "offloaded 18 tensors" in text
    assert state(offloaded) == before
