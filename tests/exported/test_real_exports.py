"""Pretrained models against their ONNX files. Each is exported once."""

import pytest

pytest.importorskip("onnxruntime")

import numpy as np
import onnxruntime
import torch
from exported.exporting import to_onnx

import stillsame

pytestmark = [pytest.mark.hub, pytest.mark.slow]

GPT2 = "distilbert/distilgpt2"
RESNET = "microsoft/resnet-50"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = ["The lighthouse keeper counted 147 ships in March.", "Why does bread rise?"]


def export_gpt2(path, **settings):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(GPT2, use_cache=False, **settings).eval()
    ids = torch.arange(100, 114).reshape(2, 7)
    inputs = {"input_ids": ids, "attention_mask": (ids < 112).long()}
    axes = {name: {0: "batch", 1: "length"} for name in inputs}
    return to_onnx(model, (), path, kwargs=inputs, dynamo=True, dynamic_shapes=axes)


def test_distilgpt2_is_the_same_as_its_export(command, workspace):
    outcome = command("compare", f"hf:{GPT2}", str(export_gpt2(workspace / "gpt2.onnx")))
    assert outcome.code == 0
    assert "in float64" in outcome.out


def test_distilgpt2_differs_from_the_export_with_exact_gelu(command, workspace):
    file = export_gpt2(workspace / "gelu.onnx", activation_function="gelu")
    outcome = command("compare", f"hf:{GPT2}", str(file), "--json")
    finding = outcome.report["findings"][0]
    assert (outcome.code, finding["kind"]) == (1, "activation-variant")
    assert finding["where"] == "transformer.h.0.mlp.act"
    assert all(word in finding["message"] for word in ("GELU", "tanh", "exact"))


def test_resnet_is_the_same_as_its_export(command, workspace):
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained(RESNET).eval()
    file = to_onnx(model, (torch.randn(1, 3, 224, 224),), workspace / "resnet.onnx", dynamo=True)
    outcome = command("compare", f"hf:{RESNET}", str(file))
    assert outcome.code == 0
    assert "does not run in float64 (" not in outcome.out


def test_minilm_is_the_same_as_the_file_that_others_published(command):
    from huggingface_hub import hf_hub_download
    from transformers import AutoModel, AutoTokenizer

    file = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    outcome = command("compare", f"hf:{MINILM}", file, "--json")
    assert (outcome.code, outcome.report["verdict"]) == (0, "same")
    assert any("pooling was not compared" in note for note in outcome.report["notes"])

    model = AutoModel.from_pretrained(MINILM).eval()
    inputs = dict(AutoTokenizer.from_pretrained(MINILM)(SENTENCES, padding=True, return_tensors="pt"))
    (lost,) = stillsame.compare(model, file, inputs).findings
    assert (lost.kind, "pooler_output" in lost.message) == ("output-structure", True)
    assert stillsame.compare(model, file, inputs, accept="output-structure").verdict == "same"

    # The same question with no stillsame: the file is as near to the exact result as PyTorch is.
    real = inputs["attention_mask"].bool().numpy()
    (published,) = onnxruntime.InferenceSession(file).run(None, {k: v.numpy() for k, v in inputs.items()})
    with torch.no_grad():
        native, exact = (
            model.to(d)(**inputs).last_hidden_state.numpy() for d in (torch.float32, torch.float64)
        )
    own, its = (np.linalg.norm((x - exact)[real]) / np.linalg.norm(exact[real]) for x in (native, published))
    assert its < 3 * own < 1e-5
