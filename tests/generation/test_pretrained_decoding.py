"""transformers models, with their own generate and generation config."""

import pytest

pytest.importorskip("transformers")

import torch
import transformers

import stillsame

PROMPT = [5, 9, 21, 30, 7]
TOP_K, TOP_P = {"temperature": 0.7, "top_k": 40}, {"top_k": 0, "top_p": 0.9}
SMALL = {"vocab_size": 48, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}


def gpt2(kind=None):
    config = transformers.GPT2Config(
        n_embd=16, n_layer=1, n_head=2, n_positions=32, initializer_range=0.4, **SMALL
    )
    return (kind or transformers.GPT2LMHeadModel)(config).eval()


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(initializer_range=0.4, **sizes, **SMALL)
    ).eval()


def bart():
    sizes = {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 16))
    }
    config = transformers.BartConfig(d_model=16, init_std=0.4, **sizes, **SMALL)
    return transformers.BartForConditionalGeneration(config).eval()


def checked(model, **options):
    return stillsame.check_generation(model, PROMPT, samples=256, **options)


@pytest.mark.parametrize("build", [gpt2, llama, bart])
@pytest.mark.parametrize("settings", [{}, {"temperature": 0.7, "top_k": 8, "top_p": 0.9}])
def test_transformers_own_decoding_is_same(build, settings):
    report = checked(build(), **settings)
    assert report.verdict == "same", report
    assert "cached and padded logits match a full pass" in report.checks[0].reason


@pytest.mark.parametrize("build", [llama, bart])
def test_the_generation_config_is_modelled_as_transformers_applies_it(build):
    model = build()
    model.generation_config.update(
        do_sample=True,
        temperature=1.3,
        top_k=6,
        min_p=0.1,
        repetition_penalty=1.6,
        no_repeat_ngram_size=2,
        min_new_tokens=5,
        suppress_tokens=[10, 11, 12],
        begin_suppress_tokens=list(range(20, 44)),
        bad_words_ids=[[13], [14, 15]],
        forced_bos_token_id=3,
        forced_eos_token_id=2,
    )
    report = checked(model)
    assert report.verdict == "same", report
    assert "repetition_penalty=1.6" in report.checks[0].reason


def test_a_loop_that_ignores_the_config_is_told_where_the_setting_came_from():
    model = gpt2()
    model.generation_config.update(do_sample=True, top_k=4)

    def generate(ids):
        for _ in range(8):
            ids.append(int(torch.multinomial(model(torch.tensor([ids])).logits[0, -1].softmax(-1), 1)))
        return ids

    report = stillsame.check_generation(model, PROMPT, generate=generate, samples=128)
    assert [finding.kind for finding in report.findings] == ["setting-ignored"]
    assert any("config supplied top_k=4" in note for note in report.notes)
    assert stillsame.check_generation(model, PROMPT, generate=generate, top_k=0, samples=128)


@pytest.mark.parametrize(
    "form", [lambda ids, new: new, lambda ids, new: ids + new, lambda ids, new: ids + new[1:]]
)
def test_an_encoder_decoder_s_loop_may_return_the_prompt_and_the_start_token(form):
    model = bart()
    model.generation_config.update(forced_eos_token_id=None, suppress_tokens=[2])

    def generate(ids):
        return form(ids, model.generate(torch.tensor([ids]), max_new_tokens=4)[0].tolist())

    report = checked(model, generate=generate)
    assert report.verdict == "same", report


def test_beam_search_is_inconclusive_until_it_is_turned_off():
    model = gpt2()
    model.generation_config.num_beams = 3
    assert (checked(model).verdict, checked(model, num_beams=1).verdict) == ("inconclusive", "same")


class CountsPadding(transformers.GPT2LMHeadModel):
    def prepare_inputs_for_generation(self, *args, **kwargs):
        return {**super().prepare_inputs_for_generation(*args, **kwargs), "position_ids": None}


class RestartsPositions(transformers.GPT2LMHeadModel):
    def prepare_inputs_for_generation(self, *args, **kwargs):
        inputs = super().prepare_inputs_for_generation(*args, **kwargs)
        return {**inputs, "position_ids": torch.arange(inputs["input_ids"].shape[1])[None]}


@pytest.mark.parametrize(
    ("faulty", "kind"), [(CountsPadding, "left-padding"), (RestartsPositions, "shifted-position")]
)
def test_check_finds_wrong_positions_in_a_model_s_own_decoding(faulty, kind):
    inputs = {"input_ids": torch.tensor([PROMPT])}
    assert stillsame.check(gpt2(), inputs, checks="generation").verdict == "same"
    (finding,) = stillsame.check(gpt2(faulty), inputs, checks="generation").findings
    assert (finding.kind, finding.where, finding.confirmed) == (kind, "transformer.wpe", True)


def test_check_skips_models_that_do_not_generate():
    for model in (gpt2(transformers.GPT2Model), torch.nn.Embedding(48, 4)):
        (check,) = stillsame.check(model, torch.tensor([PROMPT]), checks="generation").checks
        assert check.status == "skipped"


def test_check_skips_a_model_that_decodes_by_filling_in_a_blank():
    config = transformers.XLNetConfig(d_model=16, n_layer=1, n_head=2, d_inner=16, **SMALL)
    model = transformers.XLNetLMHeadModel(config).eval()
    (check,) = stillsame.check(model, torch.tensor([PROMPT]), checks="generation").checks
    assert check.status == "skipped"
    assert "not causal" in check.reason


def test_a_model_with_an_adapter_is_decoded_through_its_wrapper():
    import peft

    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], init_lora_weights=False)
    report = checked(peft.get_peft_model(llama(), config).eval())
    assert report.verdict == "same", report
    assert "cached and padded logits" in report.checks[0].reason


def test_a_model_in_training_mode_is_decoded_in_eval_mode_and_left_as_found():
    model = gpt2().train()
    before = set(vars(model)), model.generation_config.to_dict(), transformers.logging.get_verbosity()
    report = checked(model)
    assert report.verdict == "same", report
    assert any("eval mode" in note for note in report.notes)
    assert model.training
    assert (
        set(vars(model)),
        model.generation_config.to_dict(),
        transformers.logging.get_verbosity(),
    ) == before


@pytest.fixture(scope="module")
def distilgpt2():
    return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")


@pytest.fixture(scope="module")
def t5():
    return transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "settings"),
    # Greedy decoding from distilgpt2 is part of `check`, which test_real_models.py runs.
    [("t5", {}), *((name, settings) for name in ("distilgpt2", "t5") for settings in (TOP_K, TOP_P))],
)
def test_real_models_pass(request, name, settings):
    model = request.getfixturevalue(name)
    report = stillsame.check_generation(model, "I think this works", samples=32, max_new_tokens=2, **settings)
    assert report.verdict == "same", report


@pytest.mark.hub
@pytest.mark.parametrize("kind", ["argsort-as-rank", "dropped-token"])
def test_the_two_faults_of_gluonnlp_are_told_apart_on_a_real_model(distilgpt2, kind):
    def generate(prompt):
        new = []
        for _ in range(6):
            output = distilgpt2(torch.tensor([prompt + new]), logits_to_keep=1)
            logits = output.logits[0, -1] / 0.7
            ranks = logits.argsort(descending=True)
            ranks = ranks if kind == "argsort-as-rank" else ranks.argsort()
            new.append(int(torch.multinomial(logits.masked_fill(ranks >= 40, -torch.inf).softmax(-1), 1)))
        return prompt + new[kind == "dropped-token" :]

    settings = {**TOP_K, "samples": 32}
    (finding,) = stillsame.check_generation(
        distilgpt2, "I think this works", generate=generate, **settings
    ).findings
    assert (finding.kind, finding.confirmed) == (kind, True)
    assert f"token {finding.evidence['token']} ('" in finding.message + finding.evidence["proof"]
