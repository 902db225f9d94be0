"""Loops that can be judged by their text alone, as another engine's would be."""

import random

import numpy as np
import pytest
from generation.samplers import (
    PROMPT,
    VOCABULARY,
    best,
    loop,
    min_p,
    model,
    next_logits,
    only,
    penalty,
    pick,
    softmax,
    temperature,
    top_k,
    top_p,
    without,
)

import stillsame

START = len(PROMPT)


def checked(generate, samples=1024, **settings):
    return stillsame.check_generation(model, PROMPT, generate=generate, samples=samples, **settings)


def order_as_rank(k):
    return lambda logits, ids: only(logits, np.argsort(-logits) < k)


def place_among_best(k):
    return lambda logits: pick(-np.sort(-logits)[:k])


def edited(generate, edit):
    return lambda prompt: edit(generate(prompt))


def reseeding(generate):
    def reseeded(prompt):
        np.random.seed(3)
        return generate(prompt)

    return reseeded


def one_number_a_text(prompt):
    uniform = np.random.random()
    return loop(choose=lambda logits: pick(logits, uniform))(prompt)


def best_first(prompt):
    return loop()([*prompt, best(next_logits(prompt))])


K6 = loop(top_k(6))
HOT = loop(temperature(0.7))

# name: the settings, a sound loop, a faulty one, the kind, and words of the message
FAULTS = {
    "top-k one short": ({"top_k": 6}, K6, loop(top_k(5)), "filter-boundary", "keeps 5 tokens"),
    "top-k one over": ({"top_k": 6}, K6, loop(top_k(7)), "filter-boundary", "keeps 7 tokens"),
    "top-k ignored": ({"top_k": 6}, K6, loop(), "setting-ignored", "top_k=6"),
    "argsort for ranks": ({"top_k": 6}, K6, loop(order_as_rank(6)), "argsort-as-rank", "argsort"),
    "rank for token": ({"top_k": 6}, K6, loop(choose=place_among_best(6)), "rank-as-token", "its id"),
    "hidden top-k": ({}, loop(), loop(top_k(5)), "other-setting", "top_k=5"),
    "hidden top-p": ({}, loop(), loop(top_p(0.8)), "other-setting", "top_p=0.8"),
    "nucleus short": (
        {"top_p": 0.8},
        loop(top_p(0.8)),
        loop(top_p(0.8, -1)),
        "filter-boundary",
        "leaves out",
    ),
    "nucleus over": ({"top_p": 0.8}, loop(top_p(0.8)), loop(top_p(0.8, 1)), "filter-boundary", "one more"),
    "top-p before heat": (
        {"temperature": 1.5, "top_p": 0.7},
        loop(temperature(1.5), top_p(0.7)),
        loop(top_p(0.7), temperature(1.5)),
        "filter-order",
        "top_p is applied before temperature",
    ),
    "top-p before top-k": (
        {"top_k": 6, "top_p": 0.8},
        loop(top_k(6), top_p(0.8)),
        loop(top_p(0.8), top_k(6)),
        "filter-order",
        "top_p is applied before top_k",
    ),
    "min-p before heat": (
        {"temperature": 0.6, "min_p": 0.1},
        loop(temperature(0.6), min_p(0.1)),
        loop(min_p(0.1), temperature(0.6)),
        "filter-order",
        "min_p is applied before temperature",
    ),
    "heat twice": ({"temperature": 0.7}, HOT, loop(temperature(0.49)), "temperature", "applied twice"),
    "heat inverted": ({"temperature": 0.7}, HOT, loop(temperature(1 / 0.7)), "temperature", "multiplied"),
    "heat ignored": ({"temperature": 0.7}, HOT, loop(), "setting-ignored", "temperature=0.7"),
    "other heat": ({}, loop(), loop(temperature(1.6)), "temperature", "about 1."),
    "softmax twice": ({}, loop(), loop(lambda logits, ids: softmax(logits)), "temperature", "softmax"),
    "greedy for sampling": ({"top_k": 6}, K6, loop(choose=best), "temperature", "always takes"),
    "sampling for greedy": ({"temperature": 0}, loop(choose=best), loop(), "temperature", "samples"),
    "penalty without sign": (
        {"top_k": 30, "temperature": 2.0, "repetition_penalty": 4.0},
        loop(penalty(4), temperature(2), top_k(30)),
        loop(penalty(4, signed=False), temperature(2), top_k(30)),
        "repetition-penalty",
        "negative logits",
    ),
    "penalty spares prompt": (
        {"top_k": 4, "repetition_penalty": 1.5},
        loop(penalty(1.5), top_k(4)),
        loop(penalty(1.5, start=START), top_k(4)),
        "repetition-penalty",
        "prompt",
    ),
    "hidden penalty": ({"top_k": 6}, K6, loop(penalty(1.3), top_k(6)), "other-setting", "penalty=1.3"),
    "suppression ignored": (
        {"suppress_tokens": [3, 4]},
        loop(without(3, 4)),
        loop(),
        "setting-ignored",
        "suppress_tokens",
    ),
    "first token dropped": (
        {"top_k": 6},
        K6,
        edited(K6, lambda ids: ids[:START] + ids[START + 1 :]),
        "dropped-token",
        "first new token",
    ),
    "prompt's end echoed": (
        {"top_k": 6},
        K6,
        edited(K6, lambda ids: ids[:START] + ids[START - 1 :]),
        "repeated-token",
        "prompt's last token",
    ),
    "stale logits": (
        {"top_k": 6},
        K6,
        loop(top_k(6), read=lambda ids: next_logits(ids[:-1])),
        "shifted-position",
        "too early",
    ),
    "context lost": (
        {"top_k": 6},
        K6,
        loop(top_k(6), read=lambda ids: next_logits(ids if ids == PROMPT else ids[-1:])),
        "context-lost",
        "newest token",
    ),
}
SOUND = {repr(settings): (settings, sound) for settings, sound, *_ in FAULTS.values()}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_loop_is_same(name):
    settings, sound = SOUND[name]
    report = checked(sound, **settings)
    assert report.verdict == "same", report


@pytest.mark.parametrize("name", FAULTS)
def test_the_variant_that_fits_is_named_and_confirmed(name):
    settings, _, faulty, kind, words = FAULTS[name]
    (finding,) = checked(faulty, **settings).findings
    assert (finding.kind, finding.confirmed) == (kind, True), finding
    assert words in finding.message


def test_an_impossible_token_comes_with_its_step_rank_and_text():
    class Tokenizer:
        def decode(self, ids):
            return f"[red]w{ids[0]}"

    def generate(prompt):
        ids = loop(choose=best, new=2)(prompt)
        return [*ids, int(np.argsort(-next_logits(ids))[19])]

    report = checked(generate, temperature=0, tokenizer=Tokenizer())
    (finding,), token = report.findings, generate(PROMPT)[-1]
    assert (finding.kind, finding.confirmed) == ("impossible-token", False)
    assert {
        "step": 3,
        "token": token,
        "rank": 20,
        "text": f"[red]w{token}",
    }.items() <= finding.evidence.items()
    assert f"[red]w{token}" in str(report)


def test_an_allowed_token_that_never_comes_is_named():
    (finding,) = checked(loop(without(11)), samples=2048).findings
    assert (finding.kind, finding.evidence["token"]) == ("never-drawn", 11)


def test_a_fault_of_the_first_step_alone_is_found():
    (finding,) = checked(best_first).findings
    assert finding.kind == "distribution"
    assert "first new one" in finding.message


@pytest.mark.parametrize("generate", [reseeding(loop()), one_number_a_text])
def test_random_numbers_that_are_used_again_are_named(generate):
    assert [finding.kind for finding in checked(generate).findings] == ["reused-randomness"]


def test_a_generator_of_the_loop_s_own_is_sound_and_is_put_back():
    private = np.random.default_rng(1)
    before = private.bit_generator.state, random.getstate(), np.random.get_state()[1].tobytes()
    assert checked(loop(choose=lambda logits: pick(logits, private.random()))).verdict == "same"
    assert (private.bit_generator.state, random.getstate(), np.random.get_state()[1].tobytes()) == before


@pytest.mark.parametrize("keep_end", [True, False])
@pytest.mark.parametrize("declared", [{}, {"eos_token_id": 11}])
def test_a_loop_may_return_its_end_token_or_not(keep_end, declared):
    report = checked(loop(end=11, keep_end=keep_end), samples=2048, **declared)
    assert report.verdict == "same", report
    assert any("seem to end at token 11" in note for note in report.notes) != keep_end


def test_a_hidden_end_token_does_not_hide_a_fault():
    (finding,) = checked(loop(top_k(5), end=11, keep_end=False), top_k=6).findings
    assert finding.kind == "filter-boundary"


def test_the_end_token_and_the_length_are_held_to_what_is_declared():
    def kinds(generate, **settings):
        return [finding.kind for finding in checked(generate, eos_token_id=11, **settings).findings]

    assert kinds(loop(end=11), max_new_tokens=12) == []
    assert kinds(loop()) == ["runs-past-end"]
    assert kinds(loop(end=11), max_new_tokens=11) == ["text-length"]
    assert kinds(loop(end=11), min_new_tokens=8) == ["setting-ignored"]


@pytest.mark.parametrize(
    ("edit", "kind"),
    [
        (lambda ids: ids[: START - 1] + ids[START:], "prompt-changed"),
        (lambda ids: [*ids, VOCABULARY], "impossible-token"),
        (lambda ids: ids[99], "raises"),
    ],
)
def test_a_malformed_text_is_a_finding(edit, kind):
    assert [finding.kind for finding in checked(edited(loop(), edit)).findings] == [kind]


@pytest.mark.parametrize("choice", [0, 1])
def test_either_side_of_a_tie_is_sound(choice):
    def tied(ids):
        return np.tile(np.float32([2, 2, 0]), (1, ids.shape[1], 1))

    assert stillsame.check_generation(tied, [2], generate=lambda ids: [*ids, choice], temperature=0)
    assert not stillsame.check_generation(tied, [2], generate=lambda ids: [*ids, 2], temperature=0)


def test_same_says_what_backs_it_and_one_seed_gives_one_report():
    report = checked(K6, samples=240, top_k=6)
    assert report.checks[0].reason.startswith("240 tokens of 20 texts fit top_k=6")
    assert any("once in 1,000" in note for note in report.notes)
    assert checked(K6, samples=240, top_k=6).to_dict() == report.to_dict()


@pytest.mark.parametrize(
    ("generate", "settings", "words"),
    [
        (list, {}, "no new token"),
        (loop(), {"typical_p": 0.5}, "typical_p=0.5"),
        (loop(), {"num_beams": 3}, "num_beams"),
    ],
)
def test_what_cannot_be_judged_is_inconclusive(generate, settings, words):
    report = checked(generate, **settings)
    assert report.verdict == "inconclusive"
    assert words in report.checks[0].reason


def test_an_accepted_finding_no_longer_decides():
    assert checked(loop(top_k(7)), top_k=6, accept="filter-boundary").verdict == "same"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"temperature": -1}, "temperature is -1"),
        ({"top_p": 90}, "top_p is 90"),
        ({"top_k": 2.5}, "top_k is 2.5"),
        ({"topk": 5}, "Did you mean 'top_k'"),
        ({"samples": 3}, "samples is 3"),
        ({"prompt": []}, "is empty"),
        ({"prompt": "hello"}, "no tokenizer"),
        ({"prompt": [[1], [2]]}, "one row"),
        ({"prompt": [999]}, "cannot score the prompt"),
        ({"model": "gpt2"}, "model is a str"),
        ({"generate": None}, "no generate method"),
        ({"generate": lambda prompt, length: prompt}, "prompt alone"),
        ({"generate": lambda prompt: "text"}, "returned a str"),
        ({"generate": lambda prompt: [1, 2, 3]}, "does not start with the prompt"),
    ],
)
def test_a_mistaken_call_is_refused(change, words):
    with pytest.raises(stillsame.UsageError, match=words):
        stillsame.check_generation(**{"model": model, "prompt": PROMPT, "generate": loop(), **change})
