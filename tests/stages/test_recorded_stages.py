"""The stages in traces, and in another interpreter."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import transformers
from stages.saved_models import ADDS_BOS, SIZES, TEMPLATE, places, statuses
from stages.test_text_stages import drop_a_rare_merge

import stillsame
from stillsame.api.compare_models import Options
from stillsame.api.compare_targets import Comparison, compare_targets
from stillsame.cli import main
from stillsame.cli.jobs import record_target
from stillsame.portable.stages.files import ModelFiles
from stillsame.portable.stages.model import ModelStages
from stillsame.report import CheckResult
from stillsame.stages.config import DEFAULT_DTYPE
from stillsame.stages.judge import with_config
from stillsame.stages.live import LiveSource
from stillsame.stages.probes import Probes
from stillsame.stages.recording import record_stages
from stillsame.stages.source import Record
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


def test_a_differing_setting_leads_the_fix(original, language_model, edited):
    trace = recorded(edited(language_model, {"config.json": {"rms_norm_eps": 0.1}}))
    (finding,) = stillsame.diff(original, trace).findings
    assert finding.fix.startswith("First make the configs agree in rms_norm_eps") and not finding.confirmed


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


def test_a_text_late_in_the_file_is_recorded_too(language_model, edited, tmp_path, monkeypatch):
    monkeypatch.setattr("stillsame.targets.inputs.choose._MOST_PROBES", 1)
    (tmp_path / "prompts.txt").write_text("Hello\nan aqqqua park")
    rule = {"type": "Replace", "pattern": {"String": "qqq"}, "content": "q"}
    copies = edited(language_model), edited(language_model, {"tokenizer.json": {"normalizer": rule}})
    (finding,) = stillsame.diff(*(recorded(copy, tmp_path / "prompts.txt") for copy in copies)).findings
    assert finding.evidence["text"] == "an aqqqua park"


@pytest.mark.parametrize(
    ("by_user", "dtype", "loaded"),
    [(False, "float32", "float16"), (True, "float16", "float16"), (True, "float32", None)],
)
def test_the_default_dtype_counts_unless_the_users_code_chose_one(tmp_path, by_user, dtype, loaded):
    model = transformers.BertModel(transformers.BertConfig(vocab_size=8, **SIZES)).half()
    model.save_pretrained(tmp_path)
    stages = ModelStages(
        model.to(getattr(torch, dtype)), ModelFiles(str(tmp_path), {}), default_dtype=True, by_user=by_user
    )
    here = record_stages(LiveSource(stages.describe, stages.ask, stages.model_with), Probes())
    older = Record(
        {"config": replace(here.describe("config"), library="transformers 4.57.6")},
        {"config": {DEFAULT_DTYPE.key: {"saved": "float16", "loaded": "float32"}}},
    )
    _, results = with_config(stillsame.Report([CheckResult("outputs", "identical")]), older, here)
    assert [(f.kind, f.evidence["b"]) for f in results["config"].findings] == [
        ("default-dtype", loaded)
    ] * bool(loaded)


@pytest.mark.slow
def test_bisect_finds_the_commit_that_changed_the_template(language_model, edited, monkeypatch, capsys):
    def git(*words):
        identity = "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"
        return subprocess.run(["git", *identity, *words], check=True, capture_output=True, text=True).stdout

    folder = edited(language_model)
    monkeypatch.chdir(folder.parent)
    git("init")
    commits = []
    for template in (TEMPLATE, "{# note #}" + TEMPLATE, TEMPLATE + " "):
        (folder / "chat_template.jinja").write_text(template)
        git("add", ".")
        git("commit", "-m", "Edit the template")
        commits.append(git("rev-parse", "HEAD").strip())
    assert main(["bisect", folder.name, "--git", ".", "--good", commits[0], "--bad", "HEAD", "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert report["bisect"]["first_bad"] == commits[2]
    assert report["findings"][0]["where"] == "chat-template.chat_template"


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
    assert "once b has the hidden_act of a, they agree" in str(report)
    assert torch.equal(before, torch.get_rng_state())
