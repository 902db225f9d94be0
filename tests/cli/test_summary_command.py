import numpy as np
import pytest
import torch


def test_the_tree_is_printed(command):
    outcome = command("summary", "mlp.py:build", "--device", "cpu")
    assert (outcome.code, outcome.err) == (0, "")
    assert "first (Linear)  [3, 8]" in outcome.out
    assert "first" not in command("summary", "mlp.py:build", "--depth", "0").out


def test_a_target_without_inputs_still_gets_its_summary(command):
    outcome = command("summary", "mlp.py:bare", "--json")
    assert (outcome.code, outcome.report["parameters"], outcome.report["shapes"]) == (0, 58, "not-run")
    assert "--inputs" in outcome.report["notes"][0]


def test_inputs_come_from_a_file(command):
    np.save("x.npy", np.ones((7, 4)))
    report = command("summary", "mlp.py:bare", "--inputs", "x.npy", "--json").report
    assert report["layers"][0]["outputs"] == [{"name": "", "shape": [7, 2], "dtype": "float32"}]


def test_a_checkpoint_that_does_not_fit_is_flagged(command):
    torch.save({"first.bias": torch.zeros(8)}, "part.pt")
    outcome = command("summary", "mlp.py:build,weights=part.pt", "--json")
    assert outcome.code == 0
    assert "first.weight" in str(outcome.report["flags"])


@pytest.mark.parametrize(
    "arguments",
    [
        ["absent.py:build"],
        ["mlp.py:build", "--inputs", "absent.npy"],
        ["mlp.py:build", "--inputs", "other.npz"],
        ["mlp.py:build", "--depth", "-1"],
        ["mlp.py:build", "--device", "nowhere"],
        ["mlp.py:build", "--checks", "repeat"],
    ],
    ids=" ".join,
)
def test_a_mistake_exits_with_2(command, arguments):
    np.savez("other.npz", y=np.ones((7, 4)))
    outcome = command("summary", *arguments)
    assert (outcome.code, outcome.out) == (2, "")
    assert outcome.err.startswith("error:")


@pytest.mark.parametrize(
    "architecture", ["T5ForConditionalGeneration", "CLIPModel", "WhisperForConditionalGeneration"]
)
def test_a_saved_folder_gets_inputs_made_for_it(command, save_tiny, architecture):
    report = command("summary", save_tiny(architecture), "--json").report
    assert (report["shapes"], report["complete"]) == ("inferred", True), report["notes"]
    assert report["layers"][0]["outputs"]


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("distilbert/distilgpt2", 81_912_576),
        ("distilbert/distilbert-base-uncased", 66_985_530),
        ("microsoft/resnet-50", 25_557_032),
        ("openai/whisper-tiny", 37_760_640),
    ],
)
def test_real_models_need_no_real_run(command, name, parameters):
    outcome = command("summary", f"hf:{name}", "--json")
    assert outcome.code == 0
    assert [outcome.report[key] for key in ("parameters", "shapes", "complete")] == [
        parameters,
        "inferred",
        True,
    ]
