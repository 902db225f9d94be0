"""No part of the outputs goes unjudged while the rest vouches for it."""

import copy
import math
from types import SimpleNamespace

import pytest
import torch
from nets import only_finding, rows
from torch import nn
from traces.trace_nets import diffed

import stillsame

REAL = torch.arange(6) < torch.tensor([[5], [4]])


@pytest.fixture(params=["compare", "diff"])
def judge(request, tmp_path):
    torch.manual_seed(0)
    return stillsame.compare if request.param == "compare" else lambda *given: diffed(tmp_path, *given)


def padded():
    return {"x": torch.randn(2, 6, 6), "attention_mask": REAL.long()}


def of_one_length(model):
    def fixed(x, attention_mask):
        return model(x.reshape(2, 6, 6), attention_mask)

    return fixed


@pytest.mark.parametrize("wrap", [lambda model: model, of_one_length], ids=["any length", "one length"])
def test_a_mask_lies_on_positions_and_not_on_classes_of_the_same_number(judge, wrap):
    def pooled(shift):
        return wrap(lambda x, attention_mask: (x * attention_mask[..., None]).sum(1) + shift)

    def by_position(shift):
        return wrap(lambda x, attention_mask: x.sum(2) + shift * (1 - attention_mask))

    assert judge(pooled(0), pooled(torch.eye(6)[5]), padded()).verdict == "differs"
    assert judge(by_position(0), by_position(1), padded()).verdict == "same"


def test_positions_are_told_from_as_many_channels(judge):
    def model(padding=0, last_channel=0):
        def channels_first(x, attention_mask):
            y = x + padding * (1 - attention_mask[..., None]) + last_channel * torch.eye(6)[5]
            return y.transpose(1, 2)

        return channels_first

    assert judge(model(), model(last_channel=1), padded()).verdict == "differs"
    assert judge(model(), model(padding=1), padded()).verdict == "same"


def test_rows_are_told_from_as_many_layers(judge):
    def model(shift):
        return lambda x, attention_mask: torch.stack([x, 2 * x + shift(attention_mask)[..., None]])

    def real_in_first_row_only(mask):
        return torch.stack([mask[0] - mask[1], 0 * mask[1]])

    plain = model(torch.zeros_like)
    assert judge(plain, model(real_in_first_row_only), padded()).verdict == "differs"
    assert judge(plain, model(lambda mask: 1 - mask), padded()).verdict == "same"


def test_an_encoders_mask_does_not_cover_a_decoder_of_the_same_length(judge):
    def model(decoded=0, encoded=0):
        def seq2seq(x, attention_mask, decoder_x):
            y = decoder_x + (x * attention_mask[..., None]).sum(1, keepdim=True)
            y[:, -1] += decoded
            return y, x[..., :3] + encoded * (1 - attention_mask[..., None])

        return seq2seq

    inputs = {**padded(), "decoder_x": torch.randn(2, 6, 6)}
    assert judge(model(), model(decoded=1), inputs).verdict == "differs"
    assert judge(model(), model(encoded=1), inputs).verdict == "same"


def test_a_model_of_one_length_that_zeroes_its_padding(judge):
    zeroed = of_one_length(lambda x, attention_mask: x * attention_mask[..., None])
    assert judge(zeroed, of_one_length(lambda x, attention_mask: x), padded()).verdict == "same"
    assert judge(zeroed, of_one_length(lambda x, attention_mask: -x), padded()).verdict == "differs"


def test_eager_and_sdpa_attention_agree_under_left_padding(judge):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 12, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    a = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=6, **sizes)).eval()
    b = copy.deepcopy(a)
    b.set_attn_implementation("eager")
    inputs = {"input_ids": torch.randint(6, (2, 6)), "attention_mask": REAL.flip(1).long()}
    report = judge(a, b, inputs)
    assert report.verdict == "same", report
    b.lm_head.weight.data[0] += 1
    assert judge(a, b, inputs).verdict == "differs"


class Labelled:
    def __init__(self, label, **public):
        vars(self).update(public, _label=label)


def test_keys_with_an_underscore_count_and_private_attributes_do_not(judge):
    def keyed(label):
        return lambda x: SimpleNamespace(y=x, more={"_meta": {"label": label}})

    assert judge(keyed("cat"), keyed("dog"), rows()).verdict == "differs"
    assert judge(keyed("cat"), keyed("cat"), rows()).verdict == "same"
    assert judge(lambda x: Labelled(1, y=x), lambda x: Labelled(2, y=x), rows()).verdict == "same"


def test_an_object_whose_content_is_all_private_cannot_be_compared(judge):
    report = judge(lambda x: (x, Labelled("cat")), lambda x: (x, Labelled("dog")), rows())
    assert report.verdict == "inconclusive"
    assert "a Labelled" in report.checks[0].reason


def test_none_is_not_a_tensor(judge):
    assert judge(lambda x: (x, None), lambda x: (x, -x), rows()).verdict == "differs"
    assert judge(lambda x: (x, None), lambda x: (x, None), rows()).verdict == "same"


def test_images_are_compared_by_their_pixels(judge):
    image = pytest.importorskip("PIL.Image")

    def drawing(change=lambda picture: picture):
        return lambda x: ([change(image.fromarray((x > 0).byte().numpy() * 255).convert("RGB"))], [False])

    def in_palette(red):
        def change(picture):
            picture = picture.convert("L")
            picture.putpalette([red, 0, 0] * 256)
            return picture

        return drawing(change)

    assert judge(drawing(), drawing(), rows()).verdict == "same"
    assert judge(drawing(), drawing(lambda picture: picture.rotate(180)), rows()).verdict == "differs"
    assert judge(drawing(), drawing(lambda picture: picture.crop((0, 0, 4, 4))), rows()).verdict == "differs"
    other_mode = drawing(lambda picture: image.frombytes("HSV", picture.size, picture.tobytes()))
    assert judge(drawing(), other_mode, rows()).verdict == "differs"
    assert judge(in_palette(0), in_palette(9), rows()).verdict == "differs"


def test_a_finite_output_does_not_vouch_for_one_that_is_all_nan(judge):
    def blank(x):
        return {"logits": x * math.nan, "hidden": x}

    def filtered(x):
        return {"logits": x.masked_fill(x < x.max(), -math.inf), "hidden": x}

    report = judge(blank, blank, rows())
    assert report.verdict == "inconclusive"
    assert "every value of logits" in report.checks[0].reason
    assert judge(filtered, filtered, rows()).verdict == "same"


class Returning(nn.Linear):
    def __init__(self, *names):
        torch.manual_seed(0)
        super().__init__(8, 3)
        self.names = names

    def forward(self, x):
        y = super().forward(x)
        made = {"logits": y, "loss": y.sum(), "mask": x > 0, "past_key_values": ((x + 1, x + 2),)}
        return {name: made[name] for name in self.names}


@pytest.mark.parametrize(
    ("lost", "verdict"), [("logits", "differs"), ("loss", "differs"), ("past_key_values", "same")]
)
def test_an_export_may_lose_only_a_cache(judge, lost, verdict):
    x = rows()
    exported = torch.export.export(Returning("mask").eval(), (x,))
    report = judge(Returning("mask", lost).eval(), exported, x)
    assert report.verdict == verdict
    assert lost in (" ".join(report.notes) if report else only_finding(report).message)


def in_layers(keys, values):
    layers = [
        SimpleNamespace(keys=k, values=v, is_initialized=True) for k, v in zip(keys, values, strict=True)
    ]
    return SimpleNamespace(layers=layers)


def in_tuples(keys, values):
    return tuple(zip(keys, values, strict=True))


def decoder(layout, name="past_key_values", scale=1, shift=0):
    return lambda x: {"logits": scale * x[:, :3], name: layout([x + 1, x + 2], [x + 3, x + 4 + shift])}


def test_the_layout_of_a_cache_is_not_an_answer_and_its_values_are(judge):
    old = decoder(in_tuples)
    report = judge(old, decoder(in_layers, "cache"), rows())
    assert report.verdict == "same"
    assert any("laid out differently" in note for note in report.notes)
    for changed in (decoder(in_layers, scale=2), decoder(in_layers, shift=1)):
        report = judge(old, changed, rows())
        assert report.verdict == "differs"
        assert "output-structure" not in [finding.kind for finding in report.findings]


def test_a_lone_tensor_is_no_cache_whatever_its_name(judge):
    assert (
        judge(lambda x: {"y": x, "cache": x}, lambda x: {"y": x, "past": -x[0]}, rows()).verdict == "differs"
    )


class Rewritten(nn.GELU):
    def forward(self, x):
        return super().forward(x) * 1.01


@pytest.mark.parametrize(
    ("ours", "theirs", "blamed"),
    [
        (nn.GELU(), Rewritten(), False),
        (nn.LeakyReLU(0.1), nn.LeakyReLU(0.3), False),
        (nn.Dropout(), nn.Dropout(), True),
    ],
)
def test_a_mode_is_blamed_only_where_it_acts(judge, ours, theirs, blamed):
    a = nn.Sequential(nn.Linear(8, 8), ours).eval()
    report = judge(a, nn.Sequential(a[0], theirs), rows())
    assert (report.findings[0].kind == "mode") == blamed


def test_a_cache_in_two_lists_pairs_up_with_one_in_layers(judge):
    def in_lists(keys, values):
        return SimpleNamespace(key_cache=keys, value_cache=values, seen_tokens=16)

    assert judge(decoder(in_lists), decoder(in_layers), rows()).verdict == "same"
    assert judge(decoder(in_lists), decoder(in_tuples), rows()).verdict == "same"
    assert judge(decoder(in_lists), decoder(in_layers, shift=1), rows()).verdict == "differs"


def test_finite_padding_does_not_vouch_for_nan_at_every_real_position(judge):
    def nan_at(mark):
        return lambda x, attention_mask: x.masked_fill(attention_mask[..., None] == mark, math.nan)

    assert judge(nan_at(1), nan_at(1), padded()).verdict == "inconclusive"
    assert judge(nan_at(0), nan_at(0), padded()).verdict == "same"


def test_identical_models_are_not_run_again_to_place_the_mask(capsys):
    def model(x, attention_mask):
        print("called")
        return x

    assert stillsame.compare(model, model, padded()).verdict == "same"
    assert capsys.readouterr().out.count("called") == 2


def test_a_cache_that_is_a_module_is_left_out_like_any_other_cache(judge):
    def model(shift, **extra):
        return lambda x: {"logits": x + shift, **extra}

    closed, plain = {"past_key_values": nn.Module()}, {"cache": {"keys": torch.ones(3)}}
    report = judge(model(0, **closed), model(0, **plain), rows())
    assert report.verdict == "same" and "past_key_values" in " ".join(report.notes)
    assert judge(model(0, **closed), model(1, **plain), rows()).verdict == "differs"
    assert judge(model(0, head=nn.Module()), model(0, head=nn.Module()), rows()).verdict == "inconclusive"
