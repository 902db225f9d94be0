"""Checkpoints as they are saved, and as they get damaged."""

import json
import os
import tracemalloc
import zipfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn

import stillsame
from stillsame.cli import main


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 4))
    save_file(model.state_dict(), "a.safetensors")
    return model


def sharded(state, save=save_file, suffix="safetensors"):
    places = {key: f"part-{key[0]}.{suffix}" for key in state}
    for name in set(places.values()):
        save({key: value for key, value in state.items() if places[key] == name}, name)
    Path(index := f"model.{suffix}.index.json").write_text(json.dumps({"weight_map": places}))
    return index


def saved(content, name="b.pt", **options):
    torch.save(content, name, **options)
    return name


def rezipped(name, change=lambda name, data: data, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(name) as archive:
        members = {member: archive.read(member) for member in archive.namelist()}
    with zipfile.ZipFile(name, "w", compression) as archive:
        for member, data in members.items():
            archive.writestr(member, change(member, data))
    return name


def training(state):
    optimizer = torch.optim.Adam([weight := nn.Parameter(torch.ones(3))])
    weight.sum().backward()
    optimizer.step()
    return {"epoch": 3, "loss": torch.tensor(0.5), "model": state, "optimizer": optimizer.state_dict()}


FORMS = {
    "pth": lambda state: saved(state, "b.pth"),
    "bin": lambda state: saved(state, "pytorch_model.bin"),
    "legacy": lambda state: saved(state, _use_new_zipfile_serialization=False),
    "compressed": lambda state: rezipped(saved(state), compression=zipfile.ZIP_DEFLATED),
    "training": lambda state: saved(training(state)),
    "lightning": lambda state: saved({"state_dict": {f"net.{k}": v for k, v in state.items()}}, "b.ckpt"),
    "shards": sharded,
    "pickled shards": lambda state: sharded(state, torch.save, "bin"),
    "in memory": training,
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_a_checkpoint_is_read(model, form):
    state = model.state_dict()
    assert stillsame.compare("a.safetensors", FORMS[form](state)).checks[0].status == "identical"
    assert stillsame.summary(FORMS[form](state)).parameters == 72 + 32 + 36
    state["2.bias"] = state["2.bias"] + 1
    (finding,) = stillsame.compare(Path("a.safetensors"), FORMS[form](state)).findings
    assert (finding.kind, finding.where) == ("weights-changed", "2.bias")


def test_several_state_dicts_in_one_file(model):
    state = model.state_dict()
    average = state | {"2.bias": state["2.bias"] + 1}
    both = saved({"model": state, "ema": average})
    assert "Not compared: 'ema'" in str(stillsame.compare("a.safetensors", both))
    assert stillsame.compare("a.safetensors", f"{both},entry=ema").findings[0].where == "2.bias"
    assert stillsame.compare(both, {"model": state, "ema": state}).findings[0].where == "ema.2.bias"
    with pytest.raises(stillsame.UsageError, match="Did you mean 'ema'"):
        stillsame.compare("a.safetensors", f"{both},entry=em")


def test_ties_that_save_model_dropped_are_known(model):
    tied = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    tied[1].weight = tied[0].weight
    save_model(tied, "tied.safetensors")
    assert stillsame.compare("tied.safetensors", {k: v.clone() for k, v in tied.state_dict().items()})
    assert stillsame.summary("tied.safetensors").parameters == 64 + 16


def test_the_command(model, capsys):
    save_file({k: v.bfloat16() if v.ndim else v for k, v in model.state_dict().items()}, "b.safetensors")
    assert main(["compare", "a.safetensors", "b.safetensors"]) == 0
    assert "float32 in a is bfloat16 in b" in capsys.readouterr().out
    model[0].weight.data[0, 0] = torch.nan
    assert main(["compare", "a.safetensors", saved(model.state_dict()), "--html", "r.html"]) == 1
    assert "b has NaN in 1 of 64 values" in Path("r.html").read_text()
    capsys.readouterr()
    assert main(["summary", "b.pt"]) == 0
    text = capsys.readouterr().out
    assert "weight [4, 8]" in text and "NaN or infinity in 0.weight" in text and "eval mode" not in text
    for arguments in (["check", "b.pt"], ["compare", "b.pt", "b.pt", "--gradients"]):
        assert main(arguments) == 2
        assert "weights=b.pt" in capsys.readouterr().err


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_nothing_is_unpickled_without_trust(model, capsys):
    file = saved({"model": model.state_dict(), "extra": Payload()})
    for arguments in (["compare", "a.safetensors", file], ["summary", file]):
        assert main(arguments) == 2
        assert "--trust-pickle" in capsys.readouterr().err and not Path("ran").exists()
    assert main(["compare", "a.safetensors", file, "--trust-pickle"]) == 0
    assert Path("ran").exists()
    assert main(["compare", "a.safetensors", saved(model), "--trust-pickle"]) == 0


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_torchscript_file_is_still_a_model(model):
    torch.jit.save(torch.jit.script(model.eval()), "script.pt")
    assert stillsame.compare(model, "script.pt", torch.randn(2, 8)).checks[0].name == "outputs"
    assert stillsame.compare("a.safetensors", "script.pt").checks[0].status == "identical"


def test_a_saved_transformers_model_against_a_checkpoint(model):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=20, n_positions=8)
    gpt = transformers.GPT2LMHeadModel(config)
    full = saved(gpt.state_dict())
    gpt.bfloat16().save_pretrained("narrow")
    assert stillsame.compare("narrow/model.safetensors", "narrow").checks[0].status == "identical"
    assert stillsame.compare(full, "hf:narrow").checks[0].status == "rounding"
    assert not stillsame.compare(saved(transformers.GPT2LMHeadModel(config).state_dict()), "narrow")


@pytest.mark.hub
@pytest.mark.slow
def test_a_published_file_with_old_causal_masks_is_its_model():
    file = pytest.importorskip("huggingface_hub").hf_hub_download(
        "distilbert/distilgpt2", "model.safetensors"
    )
    report = stillsame.compare(file, "hf:distilbert/distilgpt2")
    assert report.checks[0].status == "identical" and "transformer.h.*.attn.bias" in str(report)


def edited(name, change):
    Path(name).write_bytes(change(Path(name).read_bytes()))
    return name


def index_with(state, **places):
    index = Path(sharded(state))
    listed = json.loads(index.read_text())["weight_map"] | places
    index.write_text(json.dumps({"weight_map": {key: name for key, name in listed.items() if name}}))
    return str(index)


def flipped_bit(state):
    values = state["0.weight"].numpy().tobytes()
    return edited(saved(state), lambda data: data.replace(values, bytes([values[0] ^ 1]) + values[1:]))


DAMAGE = {
    "cut short": (lambda _: edited("a.safetensors", lambda data: data[:-9]), "damaged"),
    "huge header": (lambda _: edited("a.safetensors", lambda data: b"\xff" * 7 + data[7:]), "damaged"),
    "false shape": (lambda _: edited("a.safetensors", lambda d: d.replace(b"[8,8]", b"[9,8]")), "damaged"),
    "key twice": (lambda _: edited("a.safetensors", lambda d: d.replace(b"2.bias", b"0.bias")), "damaged"),
    "web page": (lambda _: edited("a.safetensors", lambda _: b"<html>404</html>"), "not a checkpoint"),
    "pointer": (lambda _: edited("a.safetensors", lambda _: b"version https://git-lfs"), "git lfs pull"),
    "empty": (lambda _: edited("a.safetensors", lambda _: b""), "is empty"),
    "absent": (lambda _: "none.safetensors", "There is no file"),
    "cut archive": (lambda state: edited(saved(state), lambda data: data[:-99]), "cut short"),
    "flipped bit": (flipped_bit, "damaged"),
    "short record": (
        lambda state: rezipped(
            saved(state), lambda name, data: data[:8] if name.endswith("data/0") else data
        ),
        "damaged",
    ),
    "no tensors": (lambda _: saved({"epoch": 3}), "holds no state_dict"),
    "lost shard": (
        lambda state: index_with(state, x="gone.safetensors"),
        "gone.safetensors, which is missing",
    ),
    "false index": (lambda state: index_with(state, x="part-0.safetensors"), "holds no such key"),
    "short index": (lambda state: index_with(state, **{"0.bias": None}), "does not place there"),
    "other folder": (lambda state: index_with(state, x="../a.safetensors"), "no shard in its folder"),
    "cut index": (lambda state: edited(sharded(state), lambda data: data[:-5]), "damaged"),
    "argument": (lambda _: "a.safetensors,dtype=float16", "takes no dtype="),
}


@pytest.mark.parametrize(("damage", "words"), DAMAGE.values(), ids=DAMAGE)
def test_a_bad_file_gets_a_clear_error(model, damage, words):
    with pytest.raises(stillsame.UsageError, match=words):
        stillsame.compare(model, damage(model.state_dict()))


def test_memory_stays_below_one_tensor(model):
    state = {f"{n}.weight": torch.randn(4096, 1024) for n in range(2)}
    save_file(state, "a.safetensors")
    save_file({key: value + 0.01 * torch.randn_like(value) for key, value in state.items()}, "b.safetensors")
    stillsame.compare(model, model.state_dict())  # so that imports are not counted
    tracemalloc.start()
    report = stillsame.compare("a.safetensors", "b.safetensors")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert report.verdict == "differs" and peak < state["0.weight"].nbytes / 2
