import json
import sys
from pathlib import Path

import pytest
import torch
from targets.target_fixtures import TINY_MODELS, save_tokenizer, write

from stillsame import UsageError
from stillsame.targets.inputs.choose import choose_inputs
from stillsame.targets.load import load_target
from stillsame.targets.spec import parse_target
from stillsame.targets.target import Trust


def load(text, **trust):
    return load_target(parse_target(text), Trust(**trust))


def made_for(target):
    return choose_inputs([target], None, Trust())


def edit_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def test_task_head_eval_mode_and_float32_unless_asked(save_tiny):
    folder = save_tiny(dtype=torch.bfloat16)
    model = load(folder).model
    assert (type(model).__name__, model.training, model.dtype) == ("GPT2LMHeadModel", False, torch.float32)
    assert load(f"hf:{folder},dtype=float16").model.dtype == torch.float16


def test_settings_reach_the_layers(save_tiny):
    model = load(f"{save_tiny()},layer_norm_epsilon=1,attn_implementation=eager").model
    assert (model.transformer.ln_f.eps, model.config._attn_implementation) == (1.0, "eager")


@pytest.mark.parametrize("argument", ["text_config.layer_norm_eps=0.5", 'text_config={"layer_norm_eps":0.5}'])
def test_nested_settings(save_tiny, argument):
    model = load(f"{save_tiny('CLIPModel')},{argument}").model
    assert (model.text_model.final_layer_norm.eps, model.vision_model.post_layernorm.eps) == (0.5, 1e-5)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("activation_fuction=gelu", "Did you mean 'activation_function'"),
        ("attn_implementaton=eager", "Did you mean 'attn_implementation'"),
        ("activation=gelu", "Did you mean 'activation_function'"),
        ("eps=1", "Did you mean 'layer_norm_epsilon'"),
        ("activation_function=gleu", "Did you mean 'gelu'"),
        ("attn_implementation=spda", "Did you mean 'sdpa'"),
        ("attn_implementation=owner/kernel", "--trust-remote-code"),
        ("trust_remote_code=true", "--trust-remote-code"),
        ("dtype=bflaot16", "Did you mean 'bfloat16'"),
        ("scale_attn_weights=False", "takes true or false"),
        ("layer_norm_epsilon=small", "takes a number"),
        ("n_head=3", "could not be built"),
        ("n_embd=32", "do not fit its settings"),
        ("to_dict=1", "not a setting"),
    ],
)
def test_wrong_arguments_are_refused(save_tiny, argument, message):
    with pytest.raises(UsageError, match=message):
        load(f"{save_tiny()},{argument}")


def test_a_leftover_in_the_config_is_said_to_be_one(save_tiny):
    edit_config(folder := save_tiny(), leftover=1)
    assert "does not declare leftover" in load(f"{folder},leftover=2").notes[0]


def test_weights_that_the_checkpoint_lacks_are_seeded_and_noted(save_tiny):
    text = f"{save_tiny()},n_layer=3"
    first = load(text)
    torch.rand(1)
    second = load(text)
    assert torch.equal(*(target.model.transformer.h[2].mlp.c_fc.weight for target in (first, second)))
    assert "drawn at random" in first.notes[0]


@pytest.mark.parametrize("architectures", [None, ["ViTModel"]])
def test_a_head_that_the_config_does_not_name_is_kept(save_tiny, architectures):
    edit_config(folder := save_tiny("ViTForImageClassification"), architectures=architectures)
    target = load(folder)
    assert (type(target.model).__name__, target.findings) == ("ViTForImageClassification", [])


def test_a_head_that_no_class_fits_is_a_finding(save_tiny):
    model = load(save_tiny()).model.transformer
    model.save_pretrained("bare")
    assert not load("bare,n_layer=1").findings
    model.value_head = torch.nn.Linear(16, 1)
    model.save_pretrained("valued")
    (finding,) = load("valued").findings
    assert (finding.kind, finding.where) == ("unexpected-keys", "value_head.weight")


def test_pickled_weights_need_trust(save_tiny):
    state = load(folder := save_tiny()).model.state_dict()
    torch.save(state, Path(folder, "pytorch_model.bin"))
    Path(folder, "model.safetensors").rename("elsewhere")
    with pytest.raises(UsageError, match="--trust-pickle"):
        load(folder)
    assert torch.equal(load(folder, pickle=True).model.lm_head.weight, state["lm_head.weight"])


def test_a_models_own_code_needs_trust(save_tiny, workspace, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(workspace / "modules"))
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit_config(folder := save_tiny(), model_type="own", architectures=["OwnModel"], auto_map=auto_map)
    write(
        f"{folder}/own.py",
        """
        from transformers import GPT2Config, GPT2LMHeadModel
        open("ran", "w").close()
        class OwnConfig(GPT2Config):
            model_type = "own"
        class OwnModel(GPT2LMHeadModel):
            config_class = OwnConfig
        """,
    )
    with pytest.raises(UsageError, match="--trust-remote-code"):
        load(folder)
    assert not Path("ran").exists()
    assert type(load(folder, remote_code=True).model).__name__ == "OwnModel"


def test_the_missing_extra_is_named(save_tiny, monkeypatch):
    folder = save_tiny()
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UsageError, match="hf extra"):
        load(folder)


@pytest.mark.parametrize("architecture", TINY_MODELS)
def test_made_inputs_run_without_a_tokenizer_or_processor(save_tiny, architecture):
    target = load(f"{save_tiny(architecture)},dtype=bfloat16")
    inputs, again = made_for(target).first, made_for(target).first
    assert target.model(**inputs)[0].isfinite().all()
    assert all(torch.equal(inputs[name], again[name]) for name in inputs)
    assert len(inputs[target.model.main_input_name].unique()) > 5
    assert {value.dtype for value in inputs.values()} <= {torch.bfloat16, torch.int64}


@pytest.mark.parametrize("with_tokenizer", [False, True])
def test_made_text_has_unequal_lengths_padded_on_the_right(save_tiny, with_tokenizer):
    folder = save_tiny("LlamaForCausalLM")
    if with_tokenizer:
        save_tokenizer(folder)
    chosen = made_for(load(folder))
    assert chosen.first["attention_mask"].tolist() == [[1] * n + [0] * (24 - n) for n in (24, 15, 7)]
    assert any("random tokens" in note for note in chosen.notes) != with_tokenizer
