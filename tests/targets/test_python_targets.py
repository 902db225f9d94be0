import pickle
import random

import pytest
import torch
from targets.target_fixtures import MLP, write

from stillsame import UsageError
from stillsame.targets.load import load_pair, load_target
from stillsame.targets.spec import parse_target
from stillsame.targets.target import Trust

pytestmark = pytest.mark.usefixtures("workspace")


def load(text):
    return load_target(parse_target(text), Trust())


@pytest.mark.parametrize("text", ["mlp.py:build,width=5", "mlp:build,width=5"])
def test_files_and_modules_give_models_that_pickle(text):
    target = load(text)
    assert pickle.loads(pickle.dumps(target.model)).first.out_features == 5
    assert target.inputs.shape == (3, 4)


def test_an_unseeded_function_builds_the_same_twice_and_fresh_does_not():
    before = torch.get_rng_state()
    a, b = load("mlp.py:build"), load("mlp.py:build")
    assert torch.equal(a.model.first.weight, b.model.first.weight)
    assert not torch.equal(a.model.first.weight, a.fresh().first.weight)
    assert torch.equal(before, torch.get_rng_state())


def test_a_dict_gives_its_functions():
    write(
        "full.py",
        "import mlp\ndef build(): return dict(model=mlp.bare(), fresh=mlp.bare, reset=id, save=print)",
    )
    target = load("full.py:build")
    assert (target.fresh.__name__, target.reset, target.save, target.load) == ("bare", id, print, None)


def test_two_checkouts_each_import_their_own_siblings():
    for folder, layer in (("old", "ReLU"), ("new", "GELU")):
        write(f"{folder}/layers.py", f"from torch.nn import {layer} as Act")
        write(f"{folder}/parts/norm.py", f"NAME = {folder!r}")
        write(
            f"{folder}/net.py",
            "from layers import Act\nfrom parts.norm import NAME\nbuild = lambda: (Act(), NAME)",
        )
    old, new = load("old/net.py:build"), load("new/net.py:build")
    assert (type(old.model), old.inputs) == (torch.nn.ReLU, "old")
    assert (type(new.model), new.inputs) == (torch.nn.GELU, "new")


def test_a_file_in_a_package_may_import_relatively():
    write("src/pack/__init__.py", "")
    write("src/pack/inner.py", MLP)
    write("src/pack/net.py", "from .inner import build")
    assert type(load("src/pack/net.py:build").model).__module__ == "pack.inner"


def test_a_file_named_like_a_module_in_use_leaves_that_module_alone():
    write("models/random.py", MLP)
    model = load("models/random.py:build").model
    assert type(pickle.loads(pickle.dumps(model))) is type(model)
    assert __import__("random") is random


def test_a_script_that_parses_arguments_does_not_see_ours():
    write("script.py", "import argparse\nargparse.ArgumentParser().parse_args()\nfrom mlp import build")
    assert load("script.py:build").inputs is not None


def test_one_shared_model_cannot_stand_for_two_settings():
    write("shared.py", "import mlp\nMODEL = mlp.bare()\ndef build(): return MODEL")
    torch.save(load("mlp.py:bare").model.state_dict(), "w.pt")
    specs = parse_target("shared.py:build"), parse_target("shared.py:build,weights=w.pt")
    with pytest.raises(UsageError, match="anew on each call"):
        load_pair(specs, Trust(), (None, None))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mlp.py:biuld", "no function 'biuld'. Did you mean 'build'"),
        ("mlp.py:build,widht=3", "no argument 'widht'. Did you mean 'width'"),
        ("mlp.py:build,bias=False", "Write bias=false"),
        ("absent.module:build", "no module absent"),
        ("odd.py:needs", "needs the argument depth"),
        ("odd.py:instance", "is a Net, not a function"),
        ("odd.py:nothing", "returned no model"),
        ("odd.py:three", "returned 3 values"),
        ("odd.py:misspelt", "Did you mean 'inputs'"),
    ],
)
def test_mistakes(text, message):
    write(
        "odd.py",
        """
        from mlp import bare
        instance = bare()
        def needs(depth): return bare()
        def nothing(): bare()
        def three(): return bare(), 1, 2
        def misspelt(): return {"model": bare(), "input": 1}
        """,
    )
    with pytest.raises(UsageError, match=message):
        load(text)
