"""Loops that call a PyTorch model, so that each step's logits can be watched."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stillsame

PROMPT = [3, 14, 15, 9, 26]


class Attention(nn.Module):
    def __init__(self, stale):
        super().__init__()
        self.qkv, self.out, self.stale = nn.Linear(16, 48), nn.Linear(16, 16), stale

    def forward(self, x, cache, real):
        q, k, v = self.qkv(x).chunk(3, -1)
        if cache is not None:
            if cache:
                k, v = torch.cat([cache["k"], k], 1), torch.cat([cache["v"], v], 1)
            if not (self.stale and cache):
                cache.update(k=k, v=v)
        mask = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(k.shape[1] - q.shape[1])
        mask[:, : k.shape[1] - (real or k.shape[1])] = False
        return self.out(F.scaled_dot_product_attention(q, k, v, mask).nan_to_num())


class Net(nn.Module):
    def __init__(self, *, stale=False, positions=32):
        super().__init__()
        self.tokens, self.places = nn.Embedding(40, 16), nn.Embedding(positions, 16)
        self.attention, self.drop, self.head = Attention(stale), nn.Dropout(0.2), nn.Linear(16, 40)
        nn.init.normal_(self.head.weight, std=0.4)
        self.eval()

    def forward(self, ids, cache=None, start=0, real=None):
        x = self.tokens(ids) + self.places((start + torch.arange(ids.shape[1])).clamp(min=0))
        return self.head(self.drop(x + self.attention(x, cache, real)))


def best(logits):
    return int(logits.argmax())


def draw(logits):
    values, ids = logits.float().topk(5)
    return int(ids[torch.multinomial(values.softmax(-1), 1)])


def cached(model, choose=best, *, shift=0, keep_first=True, kept=None, forget=False, refeed=False):
    def generate(prompt):
        cache, ids = {} if kept is None else kept, list(prompt)
        logits = model(torch.tensor([ids]), cache)
        seen = len(ids)
        if refeed:
            logits, seen = model(torch.tensor([ids[-1:]]), cache, seen), seen + 1
        for step in range(8):
            token = choose(logits[0, -1])
            ids += [token] * (keep_first or step > 0)
            logits = model(torch.tensor([[token]]), *(() if forget else (cache, seen + step + shift)))
        return ids

    return generate


def padded(model, *, masks=True, counts_padding=False):
    def generate(prompt):
        ids = list(prompt)
        for _ in range(6):
            given = torch.tensor([[0, 0, 0, *ids]])
            start = 0 if counts_padding else -3
            ids.append(best(model(given, start=start, real=len(ids) if masks else None)[0, -1]))
        return ids

    return generate


def greedy(model, generate):
    return stillsame.check_generation(model, PROMPT, generate=generate, temperature=0)


def only_finding(report):
    (finding,) = report.findings
    return finding.kind, finding.where, finding.confirmed


@pytest.mark.parametrize("make", [cached, padded])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_sound_loop_matches_the_full_pass(make, dtype):
    model = Net().to(dtype)
    report = greedy(model, make(model))
    assert report.verdict == "same", report
    assert "logits match a full pass" in report.checks[0].reason


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ({"shift": 1}, ("shifted-position", "places", True)),
        ({"keep_first": False}, ("dropped-token", None, True)),
        ({"refeed": True}, ("repeated-token", None, True)),
        ({"forget": True}, ("context-lost", None, True)),
    ],
)
def test_a_slip_of_the_loop_is_named(fault, expected):
    model = Net()
    assert only_finding(greedy(model, cached(model, **fault))) == expected


def test_a_cache_that_is_not_extended_is_found_at_its_module():
    model = Net(stale=True)
    report = greedy(model, cached(model))
    assert only_finding(report) == ("cache-mismatch", "attention", False)
    assert report.findings[0].evidence["step"] == 3


def test_a_cache_that_outlives_a_call_is_found():
    model = Net()
    (finding,) = greedy(model, cached(model, kept={})).findings
    assert "second call" in finding.message


def test_padding_that_is_read_or_counted_is_found():
    model = Net()
    read = padded(model, masks=False, counts_padding=True)
    assert only_finding(greedy(model, read)) == ("left-padding", None, True)
    counted = padded(model, counts_padding=True)
    assert only_finding(greedy(model, counted)) == ("shifted-position", "places", True)


def test_decoding_with_dropout_on_is_named_and_the_model_is_left_as_found():
    model = Net().train()
    weights, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert only_finding(greedy(model, cached(model))) == ("mode", "", True)
    assert all(m.training and not m._forward_hooks and not m._forward_pre_hooks for m in model.modules())
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


def test_near_ties_of_a_16_bit_copy_are_rounding_but_a_slip_there_is_not():
    model = Net()
    with torch.no_grad():  # each token gets a twin that only float32 can tell from it
        model.head.weight[20:], model.head.bias[20:] = model.head.weight[:20], model.head.bias[:20] + 1e-3
    half = copy.deepcopy(model).bfloat16()
    report = greedy(model, cached(half))
    assert report.verdict == "same", report
    assert any("near-tie" in note and "bfloat16" in note for note in report.notes)
    assert greedy(model, cached(half, shift=1)).verdict == "differs"


def test_sampling_in_bfloat16_is_same_and_a_wrong_setting_still_shows():
    model = Net().bfloat16()

    def verdict(**settings):
        generate = cached(model, draw)
        return stillsame.check_generation(model, PROMPT, generate=generate, samples=384, **settings).verdict

    assert (verdict(top_k=5), verdict(top_k=5, temperature=0.4)) == ("same", "differs")


def test_tolerance_allows_a_copy_that_was_changed_on_purpose():
    model = Net()
    with torch.no_grad():
        model.head.weight[20:], model.head.bias[20:] = model.head.weight[:20], model.head.bias[:20] + 1e-2
        coarse = copy.deepcopy(model)
        coarse.head.bias[20:] -= 2e-2
    options = {"generate": cached(coarse), "temperature": 0}
    assert not stillsame.check_generation(model, PROMPT, **options)
    assert stillsame.check_generation(model, PROMPT, tolerance=0.01, **options)


def test_a_model_s_own_generate_is_called_with_the_settings():
    class Small(Net):
        def __init__(self, slip):
            super().__init__(positions=12)
            self.slip = slip

        def forward(self, ids):
            return super().forward(ids)[:, -1:], None

        def generate(self, ids, max_new_tokens, temperature=1.0, top_k=None):
            for _ in range(max_new_tokens):
                values, kept = (self(ids[:, -12:])[0][:, -1] / temperature).topk(top_k + self.slip)
                ids = torch.cat([ids, kept.gather(1, torch.multinomial(values.softmax(-1), 1))], 1)
            return ids

    report = stillsame.check_generation(Small(0), PROMPT, top_k=3, samples=96)
    assert report.verdict == "same", report
    assert any("takes 12 tokens" in note for note in report.notes)
    assert (
        only_finding(stillsame.check_generation(Small(1), PROMPT, top_k=3, samples=96))[0]
        == "filter-boundary"
    )


@pytest.mark.parametrize("layout", [{"batch_first": False}, {"batch_first": True, "bidirectional": True}])
def test_models_that_take_time_first_or_look_ahead_are_scored_as_the_loop_uses_them(layout):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens, self.cell = nn.Embedding(40, 8), nn.GRU(8, 8, **layout)
            self.head = nn.LazyLinear(40)

        def forward(self, ids):
            return self.head(self.cell(self.tokens(ids))[0]) * 9

    model = Recurrent().eval()
    model(torch.tensor([PROMPT]))

    def generate(ids):
        for _ in range(8):
            given = torch.tensor([ids] if layout["batch_first"] else [[token] for token in ids])
            ids.append(best(model(given).flatten(0, 1)[-1]))
        return ids

    report = greedy(model, generate)
    assert report.verdict == "same", report
