"""`check` and `summary` take the targets that the command takes."""

import pytest
import torch

import stillsame

pytestmark = pytest.mark.usefixtures("workspace")


def test_check_takes_a_targets_inputs_or_the_callers():
    assert stillsame.check("mlp.py:build,width=3", checks="repeat,safetensors").verdict == "same"
    assert stillsame.check("mlp.py:bare", torch.ones(2, 4), checks="repeat").verdict == "same"
    assert stillsame.check("mlp.py:build", torch.ones(2, 5), checks="repeat").findings[0].where == "first"
    with pytest.raises(stillsame.UsageError, match="gives no inputs"):
        stillsame.check("mlp.py:bare")


def test_inputs_are_made_for_a_saved_model(save_tiny):
    folder = save_tiny("LlamaForCausalLM")
    assert stillsame.check(folder, checks="padding").verdict == "same"
    assert "[3, 24, 60]" in str(stillsame.summary(folder))
    assert "[1, 5, 60]" in str(stillsame.summary(folder, torch.arange(5)[None]))
