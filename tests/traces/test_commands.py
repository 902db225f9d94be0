import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import stillsame

VERSION_1 = Path(__file__).with_name("version-1.trace")
MODEL = """
import torch
from traces.trace_nets import stack

def build(seed=0, **settings):
    return stack(**settings), torch.randn(2, 5, 16, generator=torch.Generator().manual_seed(seed))

def nested():
    return lambda parts, scale, extra: (parts["x"] * scale + parts["rest"][0], str(extra), parts["rest"][1])
"""


@pytest.fixture(autouse=True)
def _model(workspace):
    Path("model.py").write_text(MODEL)


def test_record_then_diff(command):
    assert command("record", "model.py:build", "-o", "old.trace").out.startswith(
        "Wrote old.trace: 12 layer calls"
    )
    written = command("record", "model.py:build,eps=0.001", "-o", "new.trace", "--full", "--json").report
    assert written["bytes"] == Path("new.trace").stat().st_size > Path("old.trace").stat().st_size
    assert command("diff", "old.trace", "old.trace").code == 0
    outcome = command("diff", "old.trace", "new.trace")
    assert outcome.code == 1
    assert "setting eps is 1e-05 in old.trace and 0.001 in new.trace" in outcome.out
    accepted = command("diff", "old.trace", "new.trace", "--accept", "setting", "--json").report
    assert (accepted["verdict"], accepted["findings"][0]["accepted"]) == ("inconclusive", True)


def test_other_inputs_are_refused_until_those_of_the_trace_are_replayed(command):
    command("record", "model.py:build", "-o", "old.safetensors")
    command("record", "model.py:build,seed=1", "-o", "new.trace")
    outcome = command("diff", "old.safetensors", "new.trace")
    assert (outcome.code, outcome.out) == (2, "")
    assert "--inputs old.safetensors" in outcome.err
    command("record", "model.py:build,seed=1", "-o", "new.trace", "--inputs", "old.safetensors")
    assert command("diff", "old.safetensors", "new.trace").code == 0


def test_nested_inputs_are_replayed(command):
    inputs = {"x": torch.ones(3, dtype=torch.bfloat16), "rest": [torch.arange(3), "text"]}, 0.5, None
    namespace = {}
    exec(MODEL, namespace)
    stillsame.record(namespace["nested"](), inputs, "old.trace")
    assert command("record", "model.py:nested", "-o", "new.trace", "--inputs", "old.trace").code == 0
    assert stillsame.diff("old.trace", "new.trace").checks[0].status == "identical"


def test_inputs_that_cannot_be_replayed_say_so(command):
    stillsame.record(nn.GRU(4, 4), nn.utils.rnn.pack_sequence([torch.ones(3, 4)]), "old.trace")
    assert stillsame.diff("old.trace", "old.trace")
    outcome = command("record", "model.py:build", "-o", "new.trace", "--inputs", "old.trace")
    assert outcome.code == 2
    assert "cannot be replayed" in outcome.err


def test_diff_loads_no_framework():
    code = (
        "import sys; from stillsame.cli import main; code = main(['diff', sys.argv[1], sys.argv[1]]);"
        "sys.exit(code or any(name in sys.modules for name in ('torch', 'jax', 'keras', 'onnx')))"
    )
    done = subprocess.run([sys.executable, "-c", code, VERSION_1], capture_output=True, text=True)
    assert (done.returncode, done.stdout.split(":")[0]) == (0, "SAME"), done.stderr


@pytest.mark.hub
def test_a_trace_of_distilgpt2_is_small_and_catches_small_changes():
    from transformers import AutoModelForCausalLM

    ids = torch.randint(50257, (1, 128))

    def recorded(name, **settings):
        model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=torch.float32, **settings)
        stillsame.record(model, ids, name)
        return stillsame.diff("eager", name)

    recorded("eager", attn_implementation="eager")
    assert Path("eager").stat().st_size < 10**6
    assert recorded("fused", attn_implementation="sdpa").checks[0].status == "rounding"
    assert recorded("gelu", activation_function="gelu").findings[0].where == "transformer.h.0.mlp.act"
    assert recorded("eps", layer_norm_epsilon=1.1e-5).findings[0].where == "transformer.h.0.ln_1.eps"
