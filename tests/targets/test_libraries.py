"""Folders of sentence-transformers, PEFT, timm and diffusers, each loaded by its own library."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from targets.target_fixtures import save_tokenizer
from targets.test_pretrained import load, made_for

import stillsame
from stillsame import UsageError

pytestmark = pytest.mark.usefixtures("workspace")


def edited(folder, file, **changes):
    path = Path(shutil.copytree(folder, f"{folder}-edited"), file)
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))
    return f"{folder}-edited"


@pytest.fixture
def sentences(save_tiny):
    library = pytest.importorskip("sentence_transformers")
    save_tokenizer(folder := save_tiny("LlamaForCausalLM"))
    model = library.SentenceTransformer(folder, device="cpu", local_files_only=True)
    model.tokenizer.pad_token = "<pad>"
    model.save("sentences", create_model_card=False)
    return "sentences"


def test_a_sentence_model_gives_the_librarys_embedding(sentences):
    model = load(f"{sentences},rms_norm_eps=0.5").model
    ids = model.tokenizer(["one two three"], return_tensors="pt")["input_ids"]
    assert torch.equal(
        model(input_ids=ids)["sentence_embedding"][0], model.encode("one two three", convert_to_tensor=True)
    )
    assert model.transformers_model.norm.variance_epsilon == 0.5


def test_other_pooling_is_named(sentences):
    assert stillsame.compare(sentences, shutil.copytree(sentences, "copy")).verdict == "same"
    report = stillsame.compare(sentences, edited(sentences, "1_Pooling/config.json", pooling_mode="max"))
    assert report.verdict == "differs"
    assert "pooling" in report.findings[0].message


def test_a_copy_that_lost_its_pooling_is_not_the_same(sentences):
    copy = shutil.copytree(sentences, "copy", ignore=shutil.ignore_patterns("modules.json"))
    report = stillsame.compare(sentences, copy)
    assert report.verdict == "inconclusive" and "copy has no modules.json" in str(report)
    assert stillsame.compare(f"{sentences},library=transformers", copy).verdict == "same"


def test_against_its_transformer_alone_the_pooling_is_said_to_be_left_out(sentences):
    report = stillsame.compare(sentences, f"{sentences},library=transformers")
    assert report.verdict == "same"
    assert any("pooling was not compared" in note for note in report.notes)


def save_lora(base, dtype=torch.float32, **settings):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False, **settings)
    model = peft.get_peft_model(load(base).model.to(dtype), config)
    model.save_pretrained("lora")
    model.merge_and_unload().save_pretrained("merged")


def test_an_adapter_is_its_merged_model_and_not_its_base(save_tiny):
    save_lora(base := save_tiny("LlamaForCausalLM"))
    assert stillsame.compare("lora", "merged").verdict == "same"
    assert "layers.0.self_attn.q_proj" in stillsame.compare("lora", base).findings[0].where
    scaled = stillsame.compare(edited("lora", "adapter_config.json", lora_alpha=9), "merged")
    assert "layers.0.self_attn.q_proj" in scaled.findings[0].where


@pytest.mark.parametrize(
    ("change", "fix"), [({"lora_alpha": 9}, "lora_alpha to 8"), ({"use_rslora": True}, "use_rslora to false")]
)
def test_a_changed_scaling_names_its_key_in_the_adapters_config(save_tiny, change, fix):
    save_lora(save_tiny("LlamaForCausalLM"))
    other = edited("lora", "adapter_config.json", **change)
    (finding,) = stillsame.compare("lora", other, checks="outputs").findings
    assert (finding.kind, finding.fix) == ("setting", f"Set {fix} in the adapter_config.json of b.")


def test_a_merge_in_bfloat16_is_named(save_tiny):
    save_lora(save_tiny("LlamaForCausalLM"), torch.bfloat16)
    report = stillsame.compare("lora,dtype=bfloat16", "merged,dtype=bfloat16")
    assert report.verdict == "same"
    assert any("merge's rounding" in note for note in report.notes)


def test_an_adapter_whose_keys_do_not_fit_is_a_finding(save_tiny):
    save_lora(save_tiny("LlamaForCausalLM"))
    assert load("lora").findings == []
    file = "lora/adapter_model.safetensors"
    renamed = {f"module.{key}": value for key, value in safetensors.torch.load_file(file).items()}
    safetensors.torch.save_file(renamed, file)
    assert [finding.kind for finding in load("lora").findings] == ["missing-keys", "unexpected-keys"]


def test_an_adapters_base_can_be_given(save_tiny):
    save_lora(base := save_tiny("LlamaForCausalLM"))
    moved = edited("lora", "adapter_config.json", base_model_name_or_path="/no/such/folder")
    with pytest.raises(UsageError, match="base=FOLDER"):
        load(moved)
    assert load(f"{moved},base={base}").findings == []


BLOCKS = {"block_out_channels": (8, 8), "layers_per_block": 1, "norm_num_groups": 4, "sample_size": 8}
DOWN_UP = {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"), "up_block_types": ("UpBlock2D",) * 2}
TRANSFORMER = {"num_layers": 1, "num_attention_heads": 1, "attention_head_dim": 12, "in_channels": 4}
TEXT = {"joint_attention_dim": 6, "pooled_projection_dim": 5}
DIFFUSERS = {
    "UNet2DConditionModel": {**BLOCKS, **DOWN_UP, "cross_attention_dim": 6, "attention_head_dim": 2},
    "AutoencoderKL": {"block_out_channels": (8,), "norm_num_groups": 4},
    "DiTTransformer2DModel": {**TRANSFORMER, "sample_size": 4},
    "SD3Transformer2DModel": {**TRANSFORMER, **TEXT, "sample_size": 4, "caption_projection_dim": 12},
    "FluxTransformer2DModel": {**TRANSFORMER, **TEXT, "num_single_layers": 1, "axes_dims_rope": (4, 4, 4)},
}


def save_diffusers(name, folder="model"):
    getattr(pytest.importorskip("diffusers"), name)(**DIFFUSERS[name]).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("name", DIFFUSERS)
def test_made_inputs_run_a_diffusers_model(name):
    target = load(save_diffusers(name))
    assert type(target.model).__name__ == name
    assert target.model(**made_for(target).first)[0].isfinite().all()


def test_a_diffusers_setting_is_named():
    unet = save_diffusers("UNet2DConditionModel", "pipeline/unet")
    assert stillsame.compare(unet, "pipeline,subfolder=unet").verdict == "same"
    assert stillsame.compare(unet, f"{unet},norm_eps=0.01").findings[0].where.endswith("norm1.eps")
    with pytest.raises(UsageError, match="Did you mean 'norm_eps'"):
        load(f"{unet},norm_esp=0.01")
    Path("pipeline/model_index.json").write_text('{"unet": ["diffusers", "UNet2DConditionModel"]}')
    with pytest.raises(UsageError, match="subfolder=unet"):
        load("pipeline")


@pytest.mark.timm
def test_a_timm_model_is_judged_with_its_classifier():
    timm = pytest.importorskip("timm")
    model = timm.create_model("test_resnet", num_classes=5)
    timm.models._hub.save_for_hf(model, "a", safe_serialization=True)
    assert stillsame.compare("a", shutil.copytree("a", "copy")).verdict == "same"
    model.fc.bias.data[0] += 0.01
    timm.models._hub.save_for_hf(model, "b", safe_serialization=True)
    assert stillsame.compare("a", "b").findings[0].where == "fc.bias"
