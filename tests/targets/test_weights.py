from pathlib import Path

import pytest
import safetensors.torch
import torch
from targets.target_fixtures import write

from stillsame import UsageError
from stillsame.targets.load import load_target
from stillsame.targets.spec import parse_target
from stillsame.targets.target import Trust

pytestmark = pytest.mark.usefixtures("workspace")


def load(text, **trust):
    return load_target(parse_target(text), Trust(**trust))


@pytest.fixture
def state(workspace):
    return {key: value + 1 for key, value in load("mlp.py:build").model.state_dict().items()}


@pytest.mark.parametrize(
    "save",
    [
        torch.save,
        safetensors.torch.save_file,
        lambda state, path: torch.save({"epoch": 3, "rng": torch.ones(2), "net": state}, path),
    ],
    ids=["torch", "safetensors", "training checkpoint"],
)
def test_a_checkpoint_is_loaded_whatever_its_extension(state, save):
    save(state, "w.ckpt")
    target = load("mlp.py:build,weights=w.ckpt")
    assert target.findings == []
    assert torch.equal(target.model.last.bias, state["last.bias"])


def test_keys_that_do_not_fit_are_findings_and_the_rest_is_loaded(state):
    del state["last.bias"]
    torch.save({**state, "first.bias": torch.ones(9), "extra": torch.ones(1)}, "w.pt")
    target = load("mlp.py:build,weights=w.pt")
    assert [(finding.check, finding.kind, finding.where) for finding in target.findings] == [
        ("state-dict", "weight-shape", "first.bias"),
        ("state-dict", "missing-keys", "last.bias"),
        ("state-dict", "unexpected-keys", "extra"),
    ]
    assert torch.equal(target.model.last.weight, state["last.weight"])


def test_a_wrappers_prefix_is_named(state):
    torch.save({f"module.{key}": value for key, value in state.items()}, "w.pt")
    assert "Remove the prefix 'module.'" in load("mlp.py:build,weights=w.pt").findings[0].fix


def test_tied_weights_held_once_are_not_missing(save_tiny):
    folder = save_tiny()
    weights = f"weights={folder}/model.safetensors"
    assert load(f"{folder},{weights}").findings == []
    (untied,) = load(f"{folder},tie_word_embeddings=false,{weights}").findings
    assert (untied.kind, untied.where) == ("missing-keys", "lm_head.weight")


def test_nothing_is_unpickled_without_trust(state):
    class Marker:
        def __reduce__(self):
            return Path.touch, (Path("unpickled"),)

    torch.save({"net": state, "marker": Marker()}, "w.pt")
    with pytest.raises(UsageError, match="--trust-pickle"):
        load("mlp.py:build,weights=w.pt")
    assert not Path("unpickled").exists()
    assert load("mlp.py:build,weights=w.pt", pickle=True).findings == []
    assert Path("unpickled").exists()


def test_damaged_and_foreign_files(state):
    torch.save(state, "w.pt")
    Path("w.pt").write_bytes(Path("w.pt").read_bytes()[:200])
    write("empty.safetensors", "")
    torch.save(torch.ones(3), "tensor.pt")
    for name, message in (
        ("w.pt", "damaged"),
        ("empty.safetensors", "damaged"),
        ("tensor.pt", "no state_dict"),
    ):
        with pytest.raises(UsageError, match=message):
            load(f"mlp.py:build,weights={name}")
