import json
from dataclasses import asdict

import pytest
from targets.target_fixtures import write

from stillsame import UsageError
from stillsame.targets.spec import TargetSpec, parse_target

pytestmark = pytest.mark.usefixtures("workspace")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("mlp.py:build", TargetSpec("file", "mlp.py", "build")),
        ("a.b:Net.small,n=4", TargetSpec("module", "a.b", "Net.small", {"n": 4})),
        (
            "hf:owner/name,eps=1e-6,act=gelu",
            TargetSpec("pretrained", "owner/name", None, {"eps": 1e-6, "act": "gelu"}),
        ),
    ],
)
def test_forms(text, expected):
    assert parse_target(text) == expected


def test_values_are_json_or_text_and_may_hold_commas():
    spec = parse_target('mlp.py:build,sizes=[8,4],map={"a":1,"b":2},s="x,y=1",on=false,v=1.2.3,url=a:b=c')
    assert spec.arguments == {
        "sizes": [8, 4],
        "map": {"a": 1, "b": 2},
        "s": "x,y=1",
        "on": False,
        "v": "1.2.3",
        "url": "a:b=c",
    }


def test_an_existing_path_wins_over_splitting_at_commas():
    write("lr=0.1,seed=2/config.json", "{}")
    write("lr=0.1,seed=2/m.py", "")
    write("lr=0.1,seed=2/w.pt", "")
    assert parse_target("lr=0.1,seed=2,n=1") == TargetSpec("pretrained", "lr=0.1,seed=2", None, {"n": 1})
    assert parse_target("lr=0.1,seed=2/m.py:f,weights=lr=0.1,seed=2/w.pt,n=1") == TargetSpec(
        "file", "lr=0.1,seed=2/m.py", "f", {"n": 1}, "lr=0.1,seed=2/w.pt"
    )


def test_a_spec_survives_json():
    spec = parse_target("mlp.py:build,sizes=[8,4],weights=mlp.py")
    assert TargetSpec(**json.loads(json.dumps(asdict(spec)))) == spec


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("absent.py:build", "no file absent.py"),
        ("mlp.py", "mlp.py:build"),
        ("owner/name", "write hf:owner/name"),
        ("hf:", "needs a model's name"),
        (".", "no config.json"),
        ("", "names no function"),
        ("mlp.py:build,deep", "name=value"),
        ("mlp.py:build,n=1,n=2", "given twice"),
        ("mlp.py:build,n=[1,2", "not valid JSON"),
        ("mlp.py:build,weights=absent.pt", "not a file"),
    ],
)
def test_mistakes(text, message):
    with pytest.raises(UsageError, match=message):
        parse_target(text)


@pytest.mark.parametrize("name", ["m.onnx", "M.ONNX", "a,b.onnx", "model"])
def test_an_exported_file_is_a_target_that_takes_only_its_own_arguments(name):
    write(name, "\x08\x09")
    assert (parse_target(name).kind, parse_target(name).location) == ("exported", name)
    with pytest.raises(UsageError, match="takes no argument named depth"):
        parse_target(f"{name},depth=2")


def test_a_folder_of_shards_names_its_index(tmp_path):
    for name in ("one.safetensors", "two.safetensors"):
        (tmp_path / name).touch()
    with pytest.raises(UsageError, match=r"no config.json. Give one written by save_pretrained\(\).$"):
        parse_target(str(tmp_path))
    (tmp_path / "model.safetensors.index.json").write_text("{}")
    with pytest.raises(UsageError, match=r"only its weights, give .*model\.safetensors\.index\.json"):
        parse_target(str(tmp_path))
