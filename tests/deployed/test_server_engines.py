"""The clients of engines that are not run here, on replies of their shape from a real model."""

import copy
import functools

import pytest
import transformers

import stillsame
from deployed.stand_ins import Engine, listening, words_folder


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    return words_folder(tiny(), tmp_path_factory.mktemp("words"))


@pytest.fixture(scope="module")
def load(folder):
    return functools.partial(transformers.AutoModelForCausalLM.from_pretrained, folder)


@pytest.fixture(scope="module")
def serve(folder, load):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return lambda shape, model=None, **faults: listening(Engine(shape, model or load(), tokenizer, **faults))


@pytest.fixture
def judged(folder, serve):
    def compare(*engine, arguments="", checks=None, **faults):
        with serve(*engine, **faults) as address:
            return stillsame.compare(str(folder), address + arguments, max_length=200, checks=checks)

    return compare


def other_base(load):
    return load(rope_parameters={"rope_type": "default", "rope_theta": 1e4})


def found(report):
    return [(finding.check, finding.kind) for finding in report.findings]


@pytest.mark.parametrize(
    ("shape", "ran"),
    [("vllm", "chat-template"), ("sglang", "tokenizer"), ("ollama", "chat-template"), ("chat", "tokenizer"),
     ("text", "generation")],
)  # fmt: skip
def test_a_healthy_server_of_each_shape_is_the_same(judged, shape, ran):
    report = judged(shape)
    assert report.verdict == "same", report
    passed = {check.name for check in report.checks if check.status in ("identical", "rounding")}
    assert {"outputs", "repeat", "batch", "length", ran} <= passed


@pytest.mark.parametrize("shape", ["vllm", "text"])
def test_another_rotary_base_is_named(judged, load, shape):
    (finding,) = judged(shape, other_base(load), checks="outputs").findings
    assert (finding.kind, finding.confirmed) == ("rotary-base", True)
    assert "100,000 in a and 10,000 in b" in finding.message


def test_16_bits_need_to_be_declared_where_the_server_does_not_show_them(judged, load):
    report = judged("sglang", half := load(dtype="bfloat16"), checks="outputs")
    assert (report.verdict, ",precision=bfloat16" in str(report)) == ("inconclusive", True)
    assert judged("sglang", half, arguments=",precision=bfloat16", checks="outputs")


def test_counts_of_tokens_show_an_added_bos_and_a_cut_prompt(judged):
    assert [f.where for f in judged("ollama", bos=True, checks="outputs").findings] == [
        "tokenizer.add_bos_token"
    ]
    assert found(judged("ollama", reads=100, checks="length")) == [("length", "context-lost")]


def test_a_fault_on_long_prompts_alone_is_found(judged, load):
    model = load()

    def forgets(ids, **options):
        return model(ids[:, -140:], **options)

    assert found(judged("vllm", forgets, checks="length")) == [("length", "unexplained")]


def test_a_fault_under_load_alone_is_found(judged, load):
    assert found(judged("vllm", when_busy=other_base(load))) == [("batch", "batch-dependence")]


def test_a_cache_that_loses_its_start_is_told_from_noise(serve, load):
    model = load()

    def loses(ids, cache, **options):
        return model(ids, **options)

    with serve("sglang") as a, serve("sglang", loses) as b:
        assert ("repeat", "cache-mismatch") in found(stillsame.compare(a, b, checks="outputs"))


@pytest.mark.parametrize(("shape", "verdict"), [("ollama", "same"), ("chat", "inconclusive")])
def test_tokens_that_a_server_leaves_out_raise_no_alarm(judged, shape, verdict):
    assert judged(shape, leaves_out=9, checks="outputs").verdict == verdict


@pytest.mark.parametrize(("samples", "due"), [(False, []), (True, [("generation", "distribution")])])
def test_a_server_that_stays_greedy_differs_if_the_model_samples(serve, load, samples, due):
    model = load()
    model.generation_config.do_sample = samples
    with serve("text", heat=1e-5) as address:
        assert found(stillsame.compare(model, address, checks="outputs")) == due


def test_text_alone_shows_another_temperature(judged):
    assert found(judged("text", heat=0.3, checks="outputs")) == [("generation", "distribution")]


def test_two_engines_agree_until_one_has_other_weights(serve, load):
    changed = copy.deepcopy(load())
    changed.model.norm.weight.data[:8] *= 1.5
    with serve("vllm") as a, serve("sglang") as b, serve("sglang", changed) as c:
        assert stillsame.compare(a, b, ["A short prompt", "And a longer one, too"], max_length=200)
        report = stillsame.compare(a, c, ["A short prompt"], checks="outputs")
    assert [(f.kind, f.where) for f in report.findings] == [("unexplained", None)]
