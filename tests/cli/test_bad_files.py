"""A file that cannot serve is named, with its cause, before any model is loaded."""

from pathlib import Path

import pytest
import torch
from targets.target_fixtures import save_tokenizer, write

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 12\n"
NEVER = "never.py:build"


@pytest.fixture(autouse=True)
def _never(workspace):
    write("never.py", "raise RuntimeError('the model was loaded')")


def assert_named_as_a_pointer(outcome, name):
    assert outcome.code == 2 and f"{name} is a Git LFS pointer" in outcome.err, outcome.err
    assert "--trust-pickle" not in outcome.err


@pytest.mark.parametrize(
    "arguments",
    [
        f"check {NEVER}",
        f"summary {NEVER}",
        f"record {NEVER} -o a.trace",
        f"compare {NEVER} {NEVER}",
        f"compare {NEVER} {NEVER} --inputs sound.json",
        f"bisect {NEVER} --git . --good a --bad b",
    ],
)
@pytest.mark.parametrize("name", ["absent.npy", "x.npz", "x.json", "x.safetensors", "x.xlsx"])
def test_bad_inputs_are_refused_first(command, arguments, name):
    write("sound.json", "[[1, 2]]")
    if name != "absent.npy":
        write(name, "[[1, 2")
    outcome = command(*arguments.split(), "--inputs", name)
    assert outcome.code == 2 and name in outcome.err and "was loaded" not in outcome.err


def test_sound_inputs_let_the_model_load(command):
    assert "was loaded" in command("check", NEVER, "--inputs", str(write("x.json", "[[1, 2]]"))).err


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *((f"w.{kind}", f"check {NEVER},weights={{}}") for kind in ("bin", "safetensors")),
        *((f"x.{kind}", f"check {NEVER} --inputs {{}}") for kind in ("txt", "npz", "json", "trace")),
        ("map.json", f"compare {NEVER} {NEVER} --map {{}}"),
        ("model.onnx", f"compare {NEVER} {{}}"),
        ("a.trace", "diff {0} {0}"),
    ],
)
def test_a_git_lfs_pointer_is_named(command, name, arguments):
    assert_named_as_a_pointer(command(*arguments.format(write(name, POINTER)).split()), name)


@pytest.mark.parametrize(
    ("name", "beside"),
    [
        ("model.safetensors", "README.md"),
        ("pytorch_model.bin", "README.md"),
        ("model-00002-of-00002.safetensors", "model.safetensors.index.json"),
    ],
)
def test_a_pointer_in_a_models_folder_is_named(command, name, beside):
    for file, text in {"config.json": "{}", beside: "{}", name: POINTER}.items():
        write(f"clone/{file}", text)
    assert_named_as_a_pointer(command("check", "clone"), name)


def test_a_pointer_matters_only_where_it_is_read(command, save_tiny):
    save_tokenizer(folder := save_tiny())
    for name in ("pytorch_model.bin", "model.fp16.safetensors", "tokenizer.json"):
        write(f"{folder}/{name}", POINTER)
    outcome = command("summary", folder, "--json")
    assert outcome.code == 0 and "tokenizer.json is a Git LFS pointer" in str(outcome.report["notes"])
    prompts = str(write("prompts.txt", "one two"))
    assert_named_as_a_pointer(command("summary", folder, "--inputs", prompts), "tokenizer.json")


def test_a_pointer_for_a_graphs_weights_is_named(command):
    onnx = pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [3, 512]) for name in "xy")
    bias = onnx.numpy_helper.from_array(torch.ones(512).numpy(), "b")
    graph = onnx.helper.make_graph([onnx.helper.make_node("Add", ["x", "b"], ["y"])], "g", [x], [y], [bias])
    model = onnx.helper.make_model(graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 17)])
    onnx.save(model, "m.onnx", save_as_external_data=True, location="m.onnx.data")
    write("add.py", "import torch\ndef build(): return lambda x: x + 1, torch.ones(3, 512)")
    assert command("compare", "add.py:build", "m.onnx").code == 0
    Path("m.onnx.data").write_text(POINTER)
    assert_named_as_a_pointer(command("compare", "add.py:build", "m.onnx"), "m.onnx.data")
