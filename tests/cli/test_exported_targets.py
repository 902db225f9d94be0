import json
from pathlib import Path

import numpy as np
import pytest
import torch
from exported.exporting import to_onnx, to_program, to_script
from targets.target_fixtures import write
from torch import nn

from stillsame.targets.load import load_target
from stillsame.targets.spec import parse_target
from stillsame.targets.target import Trust

FORMATS = pytest.mark.parametrize(
    ("export", "name"), [(to_onnx, "m.onnx"), (to_program, "m.pt2"), (to_script, "m.pt")]
)


def loaded(text):
    return load_target(parse_target(text), Trust())


def export_mlp(export, name):
    target = loaded("mlp.py:build")
    return str(export(target.model, (target.inputs,), Path(name)))


@FORMATS
def test_a_file_on_either_side(command, export, name):
    export_mlp(export, name)
    assert command("compare", "mlp.py:build", name).code == 0
    assert command("compare", name, "mlp.py:build").code == 0
    outcome = command("compare", "mlp.py:build,approximate=tanh", name, "--json")
    assert (outcome.code, outcome.err) == (1, "")
    assert outcome.report["findings"][0]["where"] == "act"


@FORMATS
def test_files_alone_need_inputs(command, export, name):
    export_mlp(export, name)
    for arguments in ("compare", name, name), ("check", name):
        outcome = command(*arguments)
        assert outcome.code == 2 and "--inputs" in outcome.err
    np.save("x.npy", np.random.default_rng(0).normal(size=(3, 4)))
    write("x.json", json.dumps([[1, 2, 3, 4]] * 3))
    assert command("compare", name, name, "--inputs", "x.npy").code == 0
    assert command("compare", name, name, "--inputs", "x.json").code == 0
    assert command("check", name, "--inputs", "x.npy").code == 0


def test_summary_lists_a_program_and_refuses_a_graph(command):
    assert command("summary", export_mlp(to_program, "m.pt2"), "--json").report["parameters"] == 58
    outcome = command("summary", export_mlp(to_onnx, "m.onnx"))
    assert outcome.code == 2 and "cannot list the graph in m.onnx" in outcome.err


def test_inputs_given_twice_go_to_each_side(command):
    write("layouts.py", "def rows(): return lambda x: x.sum(1)\ndef columns(): return lambda x: x.sum(0)")
    x = np.arange(9.0).reshape(3, 3)
    np.save("x.npy", x)
    np.save("t.npy", x.T)
    both = ("compare", "layouts.py:rows", "layouts.py:columns", "--inputs", "x.npy")
    assert command(*both).code == 1
    assert command(*both, "--inputs", "t.npy").code == 0
    assert command(*both, "--inputs", "t.npy", "--inputs", "t.npy").code == 2


@pytest.mark.parametrize(
    ("content", "code", "words"),
    [
        ('{"first": "0", "act": "1", "last": "2"}', 1, "first at act"),
        ('{"absent": "0"}', 2, "absent"),
        ('["first"]', 2, "does not map names"),
        ("{", 2, "is not valid JSON"),
    ],
)
def test_a_map_of_names(command, content, code, words):
    write(
        "port.py",
        "import mlp, torch\ndef build(): return torch.nn.Sequential(*mlp.Net(8, 'tanh').children()).eval()",
    )
    write("map.json", content)
    outcome = command("compare", "mlp.py:build", "port.py:build", "--map", "map.json")
    assert outcome.code == code
    assert words in outcome.out + outcome.err


class Deployed(nn.Module):
    """As export tools wrap a decoder: every optional input is demanded, and the cache goes in and out."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, position_ids, past):
        output = self.model(
            input_ids, attention_mask=attention_mask, position_ids=position_ids, use_cache=True
        )
        return output.logits, torch.cat([past, output.past_key_values.layers[0].keys], dim=2)


@pytest.mark.parametrize(("settings", "code"), [("", 0), (",layer_norm_epsilon=0.001", 1)])
def test_made_inputs_suit_the_file(command, save_tiny, settings, code):
    folder = save_tiny()
    ids = torch.arange(3, 13).reshape(2, 5)
    inputs = ids, torch.ones_like(ids), torch.arange(5).repeat(2, 1), torch.ones(2, 2, 3, 8)
    to_onnx(
        Deployed(loaded(f"{folder},attn_implementation=eager").model).eval(),
        inputs,
        "m.onnx",
        dynamo=True,
        input_names=["input_ids", "attention_mask", "position_ids", "past_key_values.0.key"],
        output_names=["logits", "present.0.key"],
        dynamic_shapes=(None, None, None, {2: "past"}),
    )
    outcome = command("compare", folder + settings, "m.onnx", "--json")
    assert (outcome.code, outcome.err) == (code, "")
    notes = " ".join(outcome.report["notes"])
    assert "input_ids [2, 5]" in notes and "also needs position_ids and past_key_values.0.key" in notes


def test_a_transformers_model_against_its_program(command, save_tiny):
    folder = save_tiny()
    ids = torch.arange(3, 13).reshape(2, 5)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}
    to_program(loaded(folder).model, (), Path("m.pt2"), inputs)
    assert command("compare", "m.pt2", folder).code == 0
    assert command("compare", f"{folder},activation_function=relu", "m.pt2").code == 1
