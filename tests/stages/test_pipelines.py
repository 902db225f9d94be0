"""From the command line: saved models with equal weights that answer the same text or picture otherwise."""

import json

import pytest
from stages import saved_models
from stages.saved_models import ADDS_BOS, TEMPLATE

from stillsame.cli import main


@pytest.fixture
def compare(capsys):
    def run(*words):
        """The exit code, and the findings as lower-case text."""
        code = main(["compare", *map(str, words), "--json"])
        return code, json.dumps(json.loads(capsys.readouterr().out)["findings"]).lower()

    return run


@pytest.mark.parametrize(
    ("model", "file", "change", "word"),
    [
        (
            "language_model",
            "chat_template.jinja",
            "{% for m in messages %}[INST] {{ m.content }}{% endfor %}",
            "template",
        ),
        ("language_model", "tokenizer.json", {"post_processor": ADDS_BOS}, "<|im_start|>"),
        ("language_model", "generation_config.json", {"eos_token_id": 0}, "eos_token_id"),
        (
            "embedding_model",
            "1_Pooling/config.json",
            {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False},
            "pooling",
        ),
        ("image_model", "preprocessor_config.json", {"image_mean": [0.5] * 3}, "image_mean"),
    ],
)
def test_an_edit_beside_the_weights_is_named(request, compare, edited, model, file, change, word):
    if model == "embedding_model":
        pytest.importorskip("sentence_transformers")
    folder = request.getfixturevalue(model)
    code, findings = compare(folder, edited(folder, {file: change}))
    assert code == 1
    assert word in findings


def test_a_template_that_renders_alike_is_no_change(compare, edited, language_model):
    assert compare(
        language_model, edited(language_model, {"chat_template.jinja": "{# note #}" + TEMPLATE})
    ) == (0, "[]")


def test_a_window_that_short_inputs_never_reach(compare, edited, tmp_path):
    a = saved_models.language_model(tmp_path / "a", "mistral", sliding_window=None, use_cache=False)
    b = edited(a, {"config.json": {"sliding_window": 256}})
    code, findings = compare(a, b)
    assert code == 1
    assert "once b has the sliding_window of a, they agree" in findings
    assert compare(a, b, "--checks", "outputs,config") == (0, "[]")
