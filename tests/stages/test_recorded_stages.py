"""The stages in traces, and in another interpreter."""

import sys
from dataclasses import replace

import pytest
import torch
from stages.saved_models import ADDS_BOS, TEMPLATE, places, statuses
from stages.test_text_stages import drop_a_rare_merge

import stillsame
from stillsame.api.compare_models import Options
from stillsame.api.compare_targets import Comparison, compare_targets
from stillsame.cli.jobs import record_target
from stillsame.targets.spec import parse_target
from stillsame.targets.target import Trust
from stillsame.traces.file import read_trace, write_trace

BOS = {"tokenizer.json": {"post_processor": ADDS_BOS}}


def recorded(folder, inputs=None, name=None):
    trace = folder.with_name(f"{name or folder.name}.trace")
    record_target(
        parse_target(str(folder)),
        trace,
        full=False,
        device=None,
        python=None,
        inputs_file=inputs,
        trust=Trust(),
    )
    return trace


@pytest.fixture(scope="module")
def original(language_model):
    return recorded(language_model)


def test_a_copy_is_the_same_on_another_day(language_model, edited, tmp_path):
    dated = edited(language_model, {"chat_template.jinja": "{{ strftime_now('%Y %f') }}" + TEMPLATE})
    stillsame.record(str(dated), None, tmp_path / "again.trace")
    report = stillsame.diff(recorded(dated), tmp_path / "again.trace")
    assert report.verdict == "same"
    assert statuses(report).keys() == {"tokenizer", "chat-template", "outputs", "generation-config", "config"}


def test_other_ids_for_one_text_are_a_finding_and_the_network_is_still_judged(
    original, language_model, edited
):
    trace = recorded(edited(language_model, BOS))
    report = stillsame.diff(original, trace)
    assert places(report) == [("tokenizer.post_processor", False)]
    assert statuses(report)["outputs"] == "identical"
    assert stillsame.diff(original, trace, accept="tokenizer").verdict == "same"

    both = recorded(edited(language_model, {**BOS, "config.json": {"rms_norm_eps": 0.1}}))
    assert [finding.check for finding in stillsame.diff(original, both).findings] == ["tokenizer", "outputs"]


def test_replaying_the_first_traces_ids_does_not_hide_the_tokenizer(original, language_model, edited):
    report = stillsame.diff(original, recorded(edited(language_model, BOS), original))
    assert places(report) == [("tokenizer.post_processor", False)]


@pytest.mark.parametrize(
    ("file", "change", "where"),
    [
        ("tokenizer.json", drop_a_rare_merge, "tokenizer.merges"),
        ("chat_template.jinja", TEMPLATE + " ", "chat-template.chat_template"),
        ("generation_config.json", {"eos_token_id": 0}, "generation-config.eos_token_id"),
    ],
)
def test_a_trace_names_the_setting(original, language_model, edited, file, change, where):
    assert places(stillsame.diff(original, recorded(edited(language_model, {file: change})))) == [
        (where, False)
    ]


def test_a_trace_shows_another_image_mean(image_model, edited):
    copy = edited(image_model, {"preprocessor_config.json": {"image_mean": [0.5] * 3}})
    report = stillsame.diff(recorded(image_model), recorded(copy))
    assert places(report) == [("preprocessing.image_mean", False)]
    assert statuses(report)["outputs"] == "identical"


def test_traces_of_other_texts_are_refused(original, language_model, tmp_path):
    (tmp_path / "prompts.txt").write_text("Hello, world")
    with pytest.raises(stillsame.UsageError, match="Record both on the same texts"):
        stillsame.diff(original, recorded(language_model, tmp_path / "prompts.txt", "prompted"))


def test_a_trace_without_stages_says_which_it_lacks(original, language_model, edited, tmp_path):
    old = tmp_path / "old.trace"
    write_trace(replace(read_trace(original), stages=None, origin=None, spare=None), old)
    report = stillsame.diff(old, original)
    assert (report.verdict, statuses(report)["tokenizer"]) == ("same", "skipped")
    assert "old.trace was recorded without this stage" in str(report)
    assert "Only the networks were compared" in str(stillsame.diff(old, old))
    with pytest.raises(stillsame.UsageError, match="the tokenizers differ") as refusal:
        stillsame.diff(old, recorded(edited(language_model, BOS)))
    assert "old.trace" not in str(refusal.value).partition("tokenizers differ")[2]


def test_another_interpreter_runs_its_own_stages(language_model, edited):
    changes = {**BOS, "generation_config.json": {"eos_token_id": 0}, "config.json": {"hidden_act": "relu"}}
    specs = parse_target(str(language_model)), parse_target(str(edited(language_model, changes)))
    before = torch.get_rng_state()
    report = compare_targets(Comparison(specs, Options(), pythons=(None, sys.executable)))
    assert [finding.check for finding in report.findings] == ["tokenizer", "outputs", "generation-config"]
    assert report.findings[0].confirmed
    assert "with the hidden_act of a, b agrees with it" in str(report)
    assert torch.equal(before, torch.get_rng_state())
