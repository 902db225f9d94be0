import pytest

pytestmark = pytest.mark.hub

GPT2 = "hf:distilbert/distilgpt2"
SMOL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"


def inputs_for(base, folder):
    """One short text in bfloat16, whose products are very slow on a CPU without AVX-512."""
    if "bfloat16" not in base:
        return []
    (folder / "text.txt").write_text("The river was high that spring.\n")
    return ["--inputs", str(folder / "text.txt")]


@pytest.mark.parametrize("base", [GPT2, f"{GPT2},dtype=bfloat16"])
def test_exact_gelu_differs_at_the_first_activation(command, base, tmp_path):
    other = f"{base},activation_function=gelu"
    outcome = command("compare", base, other, *inputs_for(base, tmp_path), "--json")
    assert (outcome.code, outcome.err) == (1, "")
    assert outcome.report["findings"][0]["where"] == "transformer.h.0.mlp.act"


@pytest.mark.parametrize("base", [GPT2, f"{GPT2},dtype=bfloat16", pytest.param(SMOL, marks=pytest.mark.slow)])
def test_fused_attention_is_rounding_alone(command, base, tmp_path):
    sides = f"{base},attn_implementation=eager", f"{base},attn_implementation=sdpa"
    outcome = command("compare", *sides, *inputs_for(base, tmp_path))
    assert (outcome.code, outcome.err) == (0, "")
    assert outcome.out.startswith("SAME: rounding alone")


@pytest.mark.slow
def test_another_epsilon_differs_at_the_first_norm(command):
    outcome = command("compare", SMOL, f"{SMOL},rms_norm_eps=1e-6", "--json")
    assert outcome.code == 1
    assert outcome.report["findings"][0]["where"].startswith("model.layers.0.input_layernorm")


@pytest.mark.parametrize(
    "name",
    [
        "distilbert/distilgpt2",
        pytest.param("distilbert/distilbert-base-uncased", marks=pytest.mark.slow),
        pytest.param("microsoft/resnet-50", marks=pytest.mark.slow),
        pytest.param("openai/whisper-tiny", marks=pytest.mark.slow),
    ],
)
def test_sound_models_pass_check(command, name):
    outcome = command("check", f"hf:{name}", "--json")
    assert (outcome.code, outcome.report["verdict"], outcome.err) == (0, "same", "")
    assert not any("The inputs are seeded" in note for note in outcome.report["notes"])
