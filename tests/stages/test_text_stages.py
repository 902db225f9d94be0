"""The tokenizer, the chat template, the generation config and the config of two saved language models."""

import json

import pytest
import torch
import transformers
from stages.saved_models import ADDS_BOS, TEMPLATE, places, statuses
from stages.saved_models import language_model as saved_language_model

import stillsame
from stillsame.portable.stages.configs import Config
from stillsame.report import Finding
from stillsame.stages.config import Experiments, Outcome
from stillsame.stages.judge import judge_stages, with_config
from stillsame.stages.probes import Probes
from stillsame.stages.source import Description, PartialSource, Record
from stillsame.targets.load import load_target
from stillsame.targets.spec import parse_target
from stillsame.targets.stages import stages_of
from stillsame.targets.target import Trust

LOWER_CASE = {"tokenizer.json": {"normalizer": {"type": "Lowercase"}}}


def drop_a_rare_merge(saved):
    saved["model"]["merges"] = [pair for pair in saved["model"]["merges"] if "".join(pair) != "zygomorphic"]


def swap_two_rare_ids(saved):
    vocab = saved["model"]["vocab"]
    vocab["zygomorphic"], vocab["Ġzygomorphic"] = vocab["Ġzygomorphic"], vocab["zygomorphic"]


def strip_before_a_token(saved):
    saved["added_tokens"][3]["lstrip"] = True


def test_files_that_are_written_otherwise_are_no_change(language_model, edited):
    copy = edited(
        language_model,
        {
            "chat_template.jinja": "{# a comment #}" + TEMPLATE.replace("m.role", "m['role']"),
            "tokenizer.json": {"normalizer": {"type": "Sequence", "normalizers": []}},
            "config.json": {"transformers_version": "4.0.0"},
            "generation_config.json": {
                "eos_token_id": [2],
                "transformers_version": "4.0.0",
                "temperature": 0.6,
            },
        },
    )
    report = stillsame.compare(language_model, copy)
    assert report.verdict == "same"
    found = statuses(report)
    assert {found[name] for name in ("tokenizer", "chat-template", "generation-config", "config")} == {
        "identical"
    }
    assert "though they differ in chat_template" in str(report)


@pytest.mark.parametrize(
    ("file", "change", "setting", "shown"),
    [
        ("tokenizer.json", {"post_processor": ADDS_BOS}, "post_processor", "'<|im_start|>' 'He' 'llo'"),
        ("tokenizer.json", drop_a_rare_merge, "merges", "'zygomorphic'"),
        ("tokenizer.json", swap_two_rare_ids, "vocab", "zygomorphic"),
        ("tokenizer.json", strip_before_a_token, "added_tokens", "' <image>'"),
        ("tokenizer.json", {"decoder": None}, "decoder", "decode to a different text"),
        ("tokenizer_config.json", {"padding_side": "left"}, "padding_side", 'side "left"'),
        ("tokenizer_config.json", {"truncation_side": "left"}, "truncation_side", 'side "left"'),
        ("tokenizer_config.json", {"model_max_length": 77}, "model_max_length", "77"),
        ("tokenizer_config.json", {"eos_token": "<|endoftext|>"}, "eos_token", "'<|endoftext|>' [0]"),
    ],
)
def test_a_tokenizers_setting_is_named_and_proven(language_model, edited, file, change, setting, shown):
    report = stillsame.compare(language_model, edited(language_model, {file: change}), checks="tokenizer")
    assert places(report) == [(f"tokenizer.{setting}", True)]
    assert shown in str(report)
    assert list(statuses(report)) == ["tokenizer"]


def test_a_tokenizer_with_no_limit_is_called_that(language_model, edited):
    free = edited(language_model, {"tokenizer_config.json": {"model_max_length": int(1e30)}})
    short = edited(language_model, {"tokenizer_config.json": {"model_max_length": 77}})
    (finding,) = stillsame.compare(short, free, checks="tokenizer").findings
    assert "is 77 in a and unlimited in b" in finding.message
    assert finding.evidence["example"] == [["a", "at most 77 tokens"], ["b", "no limit"]]


def test_the_shortest_text_is_shown_with_its_effect(language_model, edited):
    (finding,) = stillsame.compare(language_model, edited(language_model, LOWER_CASE)).findings
    assert len(finding.evidence["text"]) == 1
    assert finding.evidence["text"].isupper()
    assert finding.evidence["predictions"]["kl"] > 0


def test_one_cause_does_not_hide_another(language_model, edited):
    changes = {
        **LOWER_CASE,
        "tokenizer_config.json": {"padding_side": "left"},
        "config.json": {"rms_norm_eps": 0.1},
    }
    copy = edited(language_model, changes)
    report = stillsame.compare(language_model, copy)
    assert {finding.where for finding in report.findings[:2]} == {
        "tokenizer.normalizer",
        "tokenizer.padding_side",
    }
    assert report.findings[2].evidence["settings"] == {"rms_norm_eps": [1e-6, 0.1]}

    accepted = stillsame.compare(
        language_model, copy, accept=["tokenizer:*.normalizer", report.findings[2].kind]
    )
    assert [finding.where for finding in accepted.findings if not finding.accepted] == [
        "tokenizer.padding_side"
    ]
    assert "matched no finding" not in str(accepted)


def source(folder):
    return stages_of(load_target(parse_target(str(folder)), Trust()))


def test_the_users_text_and_chat_show_what_the_built_in_ones_do_not(language_model, edited):
    replace = {"type": "Replace", "pattern": {"String": "qqq"}, "content": "q"}
    template = TEMPLATE.replace("m.role", "m.role | replace('critic', 'user')")
    a = source(language_model)
    b = source(
        edited(language_model, {"tokenizer.json": {"normalizer": replace}, "chat_template.jinja": template})
    )
    assert not any(result.findings for result in judge_stages(a, b).values())
    results = judge_stages(
        a, b, Probes(texts=["an aqqqua park"], chats=[[{"role": "critic", "content": "Hm"}]])
    )
    assert results["tokenizer"].findings[0].evidence["text"] == "qqq"
    assert ["chat", "with your chat 1"] in results["chat-template"].findings[0].evidence["example"]


@pytest.mark.parametrize(
    ("template", "shown"),
    [
        (TEMPLATE.replace("assistant\n{% endif", "assistant {% endif"), "'<|im_start|>assistant '"),
        (TEMPLATE.replace("m.content", "m.content | trim"), "with spaces around a message"),
        (TEMPLATE + "{{ tools | tojson if tools }}", "with tools"),
        (TEMPLATE.replace("in messages", "in messages if m.role != 'system'"), "with a system message"),
        (None, "it has no chat template"),
        ("{{ messages.append(1) }}", "SecurityError"),
    ],
)
def test_another_template_is_shown_as_a_diff(language_model, edited, template, shown):
    copy = edited(language_model, {"chat_template.jinja": template})
    report = stillsame.compare(language_model, copy, checks=["chat-template"])
    assert places(report) == [("chat-template.chat_template", True)]
    assert shown in str(report)


def test_a_side_that_shows_only_part_of_its_stages(language_model):
    words = transformers.AutoTokenizer.from_pretrained(language_model)

    def server(first):
        def chat(request):
            text = words.apply_chat_template(request.pop("messages"), tokenize=False, **request)
            return {"text": text, "ids": first + words.encode(text)}

        return PartialSource(split=words.encode, encode=lambda text: first + words.encode(text), chat=chat)

    healthy, doubling = (judge_stages(source(language_model), server(first)) for first in ([], [1]))
    assert [healthy[name].status for name in ("tokenizer", "chat-template")] == ["identical"] * 2
    assert [finding.where for finding in doubling["tokenizer"].findings] == ["tokenizer.special_tokens"]
    assert [finding.kind for finding in doubling["chat-template"].findings] == ["doubled-bos"]


def test_a_tokenizer_that_does_not_load_is_undecided_and_one_that_is_absent_is_skipped(
    language_model, edited
):
    broken = stillsame.compare(language_model, edited(language_model, {"tokenizer.json": "{"}))
    assert (broken.verdict, statuses(broken)["tokenizer"]) == ("inconclusive", "inconclusive")
    bare = edited(language_model, {"tokenizer.json": None, "tokenizer_config.json": None})
    absent = stillsame.compare(language_model, bare)
    assert (absent.verdict, statuses(absent)["tokenizer"]) == ("same", "skipped")
    assert stillsame.compare(language_model, bare, checks="tokenizer").verdict == "inconclusive"


@pytest.mark.parametrize(
    ("change", "setting", "shown"),
    [
        ({"eos_token_id": 0}, "eos_token_id", "b runs on past 2"),
        ({"eos_token_id": [2, 7]}, "eos_token_id", "a runs on past 7"),
        ({"do_sample": True}, "do_sample", "one prompt and one seed"),
    ],
)
def test_other_generation_defaults_are_named_and_proven(language_model, edited, change, setting, shown):
    before = torch.get_rng_state()
    report = stillsame.compare(language_model, edited(language_model, {"generation_config.json": change}))
    assert places(report) == [(f"generation-config.{setting}", True)]
    assert shown in str(report)
    assert torch.equal(before, torch.get_rng_state())


def test_a_default_that_no_short_text_shows_still_counts(language_model, edited):
    copy = edited(language_model, {"generation_config.json": {"max_new_tokens": 300}})
    assert places(stillsame.compare(language_model, copy)) == [("generation-config.max_new_tokens", False)]


def test_each_setting_of_the_config_matters_or_has_no_effect(language_model, edited):
    idle = {"attention_dropout": 0.5}
    report = stillsame.compare(language_model, edited(language_model, {"config.json": idle}))
    assert (report.verdict, statuses(report)["config"]) == ("same", "skipped")
    assert "no effect on these inputs" in str(report)

    report = stillsame.compare(
        language_model, edited(language_model, {"config.json": {**idle, "hidden_act": "relu"}})
    )
    (finding,) = report.findings
    assert finding.evidence["settings"] == {"hidden_act": ["silu", "relu"]}
    assert " of a, they agree" in finding.evidence["config"]
    assert finding.fix == 'Set hidden_act to "silu" in the config of b.'
    reason = next(check.reason for check in report.checks if check.name == "config")
    assert "attention_dropout" in reason.partition("no effect on")[2]
    json.dumps(report.to_dict(), allow_nan=False)


def test_a_window_that_only_the_code_of_a_reads_is_named(tmp_path, edited, monkeypatch):
    """As between two releases, of which one ignores the setting."""
    windowed = saved_language_model(tmp_path / "a", "mistral", sliding_window=40)
    plain = edited(windowed, {"config.json": {"sliding_window": None, "attention_dropout": 0.5}})
    changed = Config.changed

    def ignoring_in_b(self, settings):
        is_b = self.settings()["sliding_window"] is None
        return changed(self, {**settings, "sliding_window": None} if is_b else settings)

    monkeypatch.setattr(Config, "changed", ignoring_in_b)
    report = stillsame.compare(windowed, plain)
    (finding,) = report.findings
    assert (finding.check, finding.evidence["settings"]) == ("length", {"sliding_window": [40, None]})
    assert finding.fix == "Set sliding_window to null in the config of a."
    no_effect = next(check.reason for check in report.checks if check.name == "config").partition(
        "no effect"
    )[2]
    assert "attention_dropout" in no_effect
    assert "sliding_window" not in no_effect


@pytest.mark.parametrize("ignores", ["a", "b", None])
def test_a_setting_that_fused_attention_ignores_is_named(tmp_path, monkeypatch, ignores):
    sizes = {"vocab_size": 64, "n_embd": 16, "n_head": 2, "n_layer": 2, "initializer_range": 0.2}
    config = transformers.GPT2Config(**sizes, scale_attn_by_inverse_layer_idx=True)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    if ignores:
        functions = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
        fused = functions["sdpa"]
        monkeypatch.setitem(functions, "sdpa", lambda *given, scaling, **more: fused(*given, **more))
    kinds = ("sdpa", "eager") if ignores == "a" else ("eager", "sdpa")
    sides = (f"{tmp_path},attn_implementation={kind}" for kind in kinds)
    report = stillsame.compare(*sides, checks=["outputs", "config"])
    said = [finding.message.partition(",")[0] for finding in report.findings if finding.confirmed]
    assert said == [f"{ignores} ignores scale_attn_by_inverse_layer_idx"] * bool(ignores)
    assert bool(report) == (not ignores)


@pytest.mark.parametrize(
    ("old", "moved"),
    [
        ({"rope_theta": 1e4}, True),
        ({"rope_theta": 1e4, "rope_parameters.rope_theta": 5e5}, True),
        ({"rope_theta": 5e5}, False),
        ({"vision_config.rope_theta": 1e4}, False),
    ],
)
def test_a_setting_that_a_release_moved_is_compared(old, moved):
    new = {"rope_parameters.rope_theta": 5e5}
    a, b = (Record({"config": Description(s, f"transformers {v}")}, {}) for s, v in ((new, 5), (old, 4)))
    experiments = Experiments(
        lambda side, given: Outcome(*[(side, given) == (1, {"rope_theta": 5e5})] * 2), None
    )
    networks = stillsame.Report(
        [], [Finding(check="outputs", kind="buffer", where="inv_freq", message="", fix="")]
    )
    (finding,) = with_config(networks, a, b, experiments=experiments)[0].findings
    assert (finding.confirmed, finding.fix.startswith("Set rope_theta to 500000.0")) == (moved, moved)


def test_a_cause_that_changes_ordinary_text_comes_first(language_model, edited):
    rare = {"type": "Replace", "pattern": {"String": "\t"}, "content": " "}
    copy = edited(language_model, {"tokenizer.json": {"normalizer": rare, "post_processor": ADDS_BOS}})
    report = stillsame.compare(language_model, copy, checks=["tokenizer"])
    assert [finding.where for finding in report.findings] == [
        "tokenizer.post_processor",
        "tokenizer.normalizer",
    ]


def test_a_setting_is_not_blamed_for_other_weights(language_model, edited):
    copy = edited(language_model)
    model = transformers.AutoModelForCausalLM.from_pretrained(language_model, attention_dropout=0.5)
    model.model.norm.weight.data = model.model.norm.weight.data * 2
    model.save_pretrained(copy)
    (finding,) = stillsame.compare(language_model, copy).findings
    assert (finding.where, finding.evidence.get("settings")) == ("model.norm.weight", None)


def test_a_check_that_compare_lacks_is_refused(language_model):
    with pytest.raises(stillsame.UsageError, match="Did you mean 'tokenizer'"):
        stillsame.compare(language_model, language_model, checks=["tokeniser"])


def test_a_generation_config_that_is_cut_short_is_not_passed_over(language_model, edited):
    report = stillsame.compare(language_model, edited(language_model, {"generation_config.json": '{"eos'}))
    assert statuses(report)["generation-config"] == "inconclusive"
    assert "generation_config.json is not valid JSON" in str(report)


def test_a_missing_package_does_not_hide_why_a_tokenizer_cannot_be_loaded(language_model, monkeypatch):
    def error_type():
        raise ImportError("requires protobuf")

    def load(*args, **options):
        try:
            raise AttributeError("'list' object has no attribute 'keys'")
        except error_type():  # as transformers 4 does
            pass

    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", load)
    report = stillsame.compare(language_model, language_model, torch.tensor([[3, 4, 5]]))
    assert statuses(report)["tokenizer"] == "inconclusive"
    assert "no attribute 'keys'; while handling that, ImportError" in str(report)


def test_totals_say_that_they_leave_out_a_changed_tokenizer(language_model, edited, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("One Two\nThree\n")
    for copy, said in ((edited(language_model, LOWER_CASE), True), (language_model, False)):
        report = stillsame.compare(language_model, copy, prompts)
        assert any("leave out the change in the tokenizer" in note for note in report.notes) is said


@pytest.mark.parametrize(("saved", "too_old"), [("5.1.0", True), ("4.40.0", False), ("6.0.0", False)])
def test_a_release_older_than_the_files_is_not_the_one_to_pin(saved, too_old):
    a, b = (
        Record(
            {
                "config": Description(
                    {"rope_theta": theta}, f"transformers {v}", None, f"transformers {saved}"
                )
            },
            {},
        )
        for theta, v in ((1e4, "4.46.3"), (5e5, "5.1.0"))
    )
    experiments = Experiments(lambda side, given: Outcome(True, True), None)
    found = Finding(check="outputs", kind="buffer", where="inv_freq", message="", fix="")
    (finding,) = with_config(stillsame.Report([], [found]), a, b, experiments=experiments)[0].findings
    assert ("4.46.3 is too old" in finding.fix, "pin transformers 4.46.3" in finding.fix) == (
        too_old,
        not too_old,
    )
