"""The promises themselves, over generated models, dtypes, output structures, masks and options."""

import copy
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from properties.examples import examples
from properties.networks import changed, layer_paths, networks, rewritten
from torch import nn

import stillsame

ROWS, LENGTH, WIDTH = 6, 8, 8  # equal sizes tempt a mask onto the wrong axis


class Encoder(nn.Module):
    """`harm` acts on the features of real positions, and `pack` decides what is returned."""

    def __init__(self, pack, pooled, large):
        super().__init__()
        self.embed, self.mix = nn.Embedding(20, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)
        self.pack, self.pooled, self.large, self.harm = pack, pooled, large, "none"

    def scores(self, input_ids, attention_mask):
        y = self.head(self.norm(self.mix(self.embed(input_ids)).tanh()))
        if self.pooled:
            y = (y * attention_mask[..., None]).sum(1) / attention_mask.sum(1, keepdim=True)
        return HARMS[self.harm](y)

    def forward(self, input_ids, attention_mask):
        y = self.scores(input_ids, attention_mask)
        return PACKS[self.pack](y * torch.tensor([self.large] + [1] * (WIDTH - 1), dtype=y.dtype))


def with_changed(y, index, change):
    y = y.clone()
    y[index] = change(y[index])
    return y


HARMS = {
    "none": lambda y: y,
    "all negated": lambda y: -y,
    "a row zeroed": lambda y: with_changed(y, 0, torch.zeros_like),
    "the last channel shifted": lambda y: with_changed(y, (..., -1), lambda x: x + 4),
    "a row of NaN": lambda y: with_changed(y, 1, lambda x: x * torch.nan),
    "digits cancelled": lambda y: (y + 2 / torch.finfo(y.dtype).eps * 8) - 2 / torch.finfo(y.dtype).eps * 8,
}
PACKS = {
    "tensor": lambda y: y,
    "beside a count": lambda y: (len(y), y),
    "under an underscore": lambda y: {"rows": len(y), "_scores": y},
    "beside its argmax": lambda y: {"logits": y, "label": y.argmax(-1)},
    "nested": lambda y: [{"deep": (y,)}, "text"],
    "as numbers": lambda y: y.flatten().tolist()[: 2 * LENGTH * WIDTH],
    "beside an additive mask": lambda y: torch.cat([y, torch.full_like(y, -1e4)], -1),
}


@dataclass
class Pair:
    a: Encoder
    b: Encoder
    inputs: dict
    options: dict


@st.composite
def pairs(draw, harms):
    torch.manual_seed(draw(st.integers(0, 2**16)))
    a = Encoder(
        draw(st.sampled_from(list(PACKS))), draw(st.booleans()), draw(st.sampled_from([1, 1e3]))
    ).eval()
    dtype, other = draw(st.sampled_from(DTYPES))
    a, b = a.to(dtype), copy.deepcopy(a).to(other)
    b.harm = draw(st.sampled_from(harms))
    lengths = draw(st.sampled_from([[LENGTH] * ROWS, [LENGTH - 2] * ROWS, [8, 7, 3, 5, 8, 4]]))
    mask = (torch.arange(LENGTH) < torch.tensor(lengths)[:, None]).long()
    inputs = {"input_ids": torch.randint(20, (ROWS, LENGTH)), "attention_mask": mask}
    return Pair(
        a, b, inputs, draw(st.sampled_from([{}, {"tolerance": 0.02}, {"accept": "parameter:embed.weight"}]))
    )


_HALVES = (torch.float16, torch.bfloat16)
DTYPES = [(dtype, dtype) for dtype in (torch.float32, *_HALVES)] + [(torch.float32, half) for half in _HALVES]


def through_traces(a, b, inputs, **options):
    with tempfile.TemporaryDirectory() as folder:
        paths = Path(folder, "a"), Path(folder, "b")
        stillsame.record(a, inputs, paths[0])
        stillsame.record(b, inputs, paths[1])
        return stillsame.diff(*paths, **options)


def through_a_block(a, b, inputs, **options):
    model = copy.deepcopy(a)
    guard = stillsame.unchanged(model, inputs, **options)
    with suppress(stillsame.Changed), guard:
        model.to(next(b.parameters()).dtype).harm = b.harm
    return guard.report


def through_a_checkpoint(a, b, inputs, **options):
    return stillsame.check(
        a,
        inputs,
        save=lambda _, path: path.touch(),
        load=lambda _: copy.deepcopy(b),
        checks="checkpoint",
        **options,
    )


@examples(25)
@given(pairs([harm for harm in HARMS if harm != "none"]), st.booleans())
def test_outputs_that_are_grossly_apart_are_never_the_same(pair, swapped):
    x, y = (model.scores(**pair.inputs).detach().double().nan_to_num(1e3) for model in (pair.a, pair.b))
    real = slice(None) if pair.a.pooled else pair.inputs["attention_mask"].bool()
    assume((x - y)[real][..., 1:].abs().max() > x[real].std())
    a, b = (pair.b, pair.a) if swapped else (pair.a, pair.b)
    for entry in (stillsame.compare, through_traces, through_a_block, through_a_checkpoint):
        report = entry(a, b, pair.inputs, **pair.options)
        assert report.verdict != "same", f"{entry.__name__}: {report}"


@examples(10)
@given(pairs(["none"]))
def test_their_sound_twins_do_not_differ(pair):
    for entry in (stillsame.compare, through_traces):
        report = entry(pair.a, pair.b, pair.inputs)
        assert report.verdict != "differs", f"{entry.__name__}: {report}"


@examples(15)
@given(
    networks(), st.sampled_from([1e-3, 1e-1, 1.0]), st.lists(st.booleans(), min_size=1, max_size=3), st.data()
)
def test_what_is_confirmed_closes_when_it_is_undone_here(network, size, in_weights, data):
    model, x = network.with_inputs()
    port = rewritten(model, data.draw(st.lists(st.sampled_from(layer_paths(model)), unique=True)))
    for weights in in_weights:
        port, _ = changed(port, data.draw(st.sampled_from(layer_paths(model))), size, in_weights=weights)
    findings = stillsame.compare(model, port, x).findings
    assume(findings and all(finding.confirmed for finding in findings))
    modules = dict(model.named_modules())
    for finding in findings:
        for place in (finding.where, *finding.evidence.get("also_at", ())):
            path = place if place in modules else place.rpartition(".")[0]
            assert path, finding
            parent, _, name = path.rpartition(".")
            setattr(port.get_submodule(parent), name, copy.deepcopy(modules[path]))
    torch.testing.assert_close(in_float64(port, x), in_float64(model, x), rtol=1e-6, atol=1e-6)


@torch.no_grad()
def in_float64(model, x):
    torch.manual_seed(0)
    return copy.deepcopy(model).double()(x.double() if x.is_floating_point() else x)
