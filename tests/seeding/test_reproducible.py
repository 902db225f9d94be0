"""Faults in a function's randomness, each beside a sound twin."""

import copy
import inspect
import itertools
import os
import random
import secrets
import tempfile
import time
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from nets import gist, only_finding
from numpy.random import default_rng
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler

import stillsame
from stillsame import reproducible


def derived():
    return random.getrandbits(31)


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"test_reproducible.py:{first + next(n for n, line in enumerate(lines) if text in line)}"


class Noise:
    def __init__(self, source):
        self.source = source

    def __call__(self):
        offset = torch.rand(4)
        if isinstance(self.source, torch.Generator):
            return offset + torch.rand(4, generator=self.source)
        return offset + self.source.random()


PRIVATE = {
    "torch": (torch.Generator, "manual_seed", "generator=self.source"),
    "NumPy": (np.random.RandomState, "seed", "self.source.random"),
    "Python": (random.Random, "seed", "self.source.random"),
}


@pytest.mark.parametrize("library", PRIVATE)
def test_a_private_generator_is_named_with_its_line(library):
    make, method, text = PRIVATE[library]
    noise = Noise(make())
    finding = only_finding(reproducible(noise))
    assert (finding.kind, finding.where, finding.confirmed) == ("ignores-seed", "Noise.__call__", True)
    assert finding.source == line_of(Noise, text)
    assert f"a private {library} generator" in finding.message

    def seed(n):
        torch.manual_seed(n)
        getattr(noise.source, method)(n + 1)

    assert reproducible(noise, seed=seed).verdict == "same"


@pytest.mark.parametrize(("library", "source"), [("NumPy", np.random), ("Python", random)])
def test_a_global_generator_that_the_users_seeding_forgets(library, source):
    finding = only_finding(reproducible(Noise(source), seed=torch.manual_seed))
    assert (finding.kind, finding.where, finding.confirmed) == ("ignores-seed", "Noise.__call__", True)
    assert f"{library}'s global generator" in finding.message
    assert reproducible(Noise(source)).verdict == "same"


def by_alias(seed):
    return default_rng(seed).random(4)


def by_bit_generator(seed):
    return np.random.Generator(np.random.PCG64(seed)).random(4)


def by_python(seed):
    return random.Random(seed).random()


def by_torch(seed):
    generator = torch.Generator()
    generator.seed() if seed is None else generator.manual_seed(seed)
    return torch.rand(4, generator=generator)


def by_numpys_global(seed):
    np.random.seed(seed)
    return np.random.rand(4)


@pytest.mark.parametrize("draw", [by_alias, by_bit_generator, by_python, by_torch, by_numpys_global])
def test_a_generator_with_no_seed(draw):
    finding = only_finding(reproducible(lambda: draw(None)))
    assert (finding.kind, finding.where, finding.confirmed) == ("ignores-seed", draw.__name__, True)
    assert "entropy" in finding.message
    assert reproducible(lambda: draw(derived())).verdict == "same"


def by_the_second():
    return torch.rand(4) + np.random.RandomState(int(time.time())).rand()


def by_the_nanosecond():
    return random.Random(time.time_ns()).random()


def stamped():
    return torch.rand(4), time.perf_counter()


def salted():
    return torch.rand(4) + secrets.randbelow(2**40)


def from_the_system():
    return os.urandom(8)


@pytest.mark.parametrize(
    ("fn", "word"),
    [
        (by_the_second, "clock"),
        (by_the_nanosecond, "clock"),
        (stamped, "clock"),
        (salted, "entropy"),
        (from_the_system, "entropy"),
    ],
)
def test_the_clock_and_entropy(fn, word):
    finding = only_finding(reproducible(fn))
    assert (finding.kind, finding.where, finding.confirmed) == ("ignores-seed", fn.__name__, True)
    assert word in finding.message


def bystanders():
    started = time.time()
    with tempfile.TemporaryDirectory():
        name = random.Random().random(), secrets.token_hex(4)
    assert name and time.time() >= started


def test_randomness_that_reaches_no_result_is_not_blamed():
    def fn(source):
        bystanders()
        return Noise(source)()

    sound = reproducible(lambda: fn(random))
    assert sound.verdict == "same"
    assert "bystanders" in sound.notes[0]
    source = default_rng()
    assert gist(reproducible(lambda: fn(source))) == ("ignores-seed", "Noise.__call__", True)


def test_two_culprits_are_both_named_in_order():
    noise = Noise(random.Random())
    report = reproducible(lambda: (by_alias(None), noise()))
    assert [(f.where, f.confirmed) for f in report.findings] == [("by_alias", True), ("Noise.__call__", True)]


def test_an_effect_that_most_runs_do_not_show():
    source = random.Random(0)
    flips = [source.random() < 0.25 for _ in range(3)]
    assert not any(flips)
    source.seed(0)
    assert only_finding(reproducible(lambda: source.random() < 0.25)).kind == "ignores-seed"


def test_a_seed_of_zero_that_is_taken_for_none():
    seeds = []
    finding = only_finding(reproducible(lambda: by_alias(seeds[-1] or None), seed=seeds.append))
    assert (finding.where, finding.message[:17]) == ("by_alias", "if the seed is 0,")
    assert reproducible(lambda: by_alias(seeds[-1]), seed=seeds.append).verdict == "same"


def set_seed(n):
    random.seed(n)
    np.random.seed(n)
    torch.manual_seed(n)


def everything():
    return random.random(), np.random.rand(4), torch.rand(4)


def test_a_constant_seed_for_the_global_generators_is_one_finding():
    assert gist(reproducible(lambda: (set_seed(42), everything()))) == ("global-reseeded", "set_seed", True)
    assert reproducible(lambda: (set_seed(derived()), everything())).verdict == "same"


def test_a_program_may_start_by_seeding_itself_from_its_settings():
    settings = {}

    def main():
        torch.manual_seed(0)
        weights = torch.randn(4)
        set_seed(settings["seed"])
        return weights, everything()

    assert reproducible(main, seed=lambda n: settings.update(seed=n)).verdict == "same"


def table(scoped):
    with torch.random.fork_rng(devices=[], enabled=scoped):
        torch.manual_seed(7)
        return torch.randn(4)


def numpy_table(scoped):
    state = np.random.get_state()
    np.random.seed(7)
    values = np.random.rand(4)
    if scoped:
        np.random.set_state(state)
    return values


@pytest.mark.parametrize("constant", [table, numpy_table])
def test_a_re_seed_is_harmless_if_the_state_is_put_back(constant):
    assert gist(reproducible(lambda: (everything(), constant(False))))[:2] == (
        "global-reseeded",
        constant.__name__,
    )
    assert reproducible(lambda: (everything(), constant(True))).verdict == "same"


def test_no_draws_and_fixed_constants_are_fine():
    report = reproducible(lambda: torch.arange(4))
    assert (report.verdict, report.notes) == ("same", [])
    for draw in (by_torch, by_alias, by_python):
        report = reproducible(lambda draw=draw: draw(7))
        assert report.verdict == "same"
        assert draw.__name__ in report.notes[0]


def shuffled(seed):
    order = list(range(20))
    random.Random(seed).shuffle(order)
    return order


def forgotten():
    return torch.randn(4, generator=torch.Generator())


def test_a_constant_seed_that_decides_everything():
    assert gist(reproducible(lambda: shuffled(0))) == ("constant-seed", "shuffled", True)
    assert gist(reproducible(forgotten)) == ("constant-seed", "forgotten", True)
    assert reproducible(lambda: (shuffled(0), shuffled(derived()))).verdict == "same"
    assert only_finding(reproducible(everything, seed=lambda n: set_seed(42))).kind == "constant-seed"


def epochs(seed, set_epoch):
    sampler, orders = DistributedSampler(range(24), num_replicas=2, rank=0, seed=seed), []
    for epoch in range(3):
        if set_epoch:
            sampler.set_epoch(epoch)
        orders.append(list(sampler))
    return orders


def test_epochs_in_one_order():
    finding = only_finding(reproducible(lambda: epochs(derived(), set_epoch=False)))
    assert (finding.kind, finding.where, finding.confirmed) == ("repeated-draws", "epochs", True)
    assert "DistributedSampler" in finding.message
    assert reproducible(lambda: epochs(derived(), set_epoch=True)).verdict == "same"


class Batches:
    def __init__(self, how):
        self.how, self.source = how, np.random.RandomState()

    def set_seed(self, n):
        self.n = n
        self.source.seed(n)
        self.saved = self.source.get_state()

    def draw(self):
        source = copy.deepcopy(self.source) if self.how == "copy" else self.source
        if self.how == "seed":
            source.seed(self.n)
        elif self.how == "set_state":
            source.set_state(self.saved)
        return source.rand(4)


@pytest.mark.parametrize("how", ["copy", "seed", "set_state", None])
def test_a_stream_that_starts_over_for_each_batch(how):
    batches = Batches(how)
    batches.set_seed(1)
    report = reproducible(
        lambda: np.stack([batches.draw() for _ in range(3)]), seed=lambda n: batches.set_seed(n)
    )
    found = [(f.kind, f.where, f.confirmed) for f in report.findings]
    assert found == ([("repeated-draws", "Batches.draw", True)] if how else [])


def test_one_seed_for_an_image_and_its_mask_is_meant():
    def fn():
        seed = derived()
        return [torch.arange(8.0) * scale + by_torch(seed).repeat(2) for scale in (1, 2)]

    assert reproducible(fn).verdict == "same"


def test_training_with_activation_checkpointing_is_sound():
    def train():
        model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5), nn.Linear(4, 1))
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
        for batch in DataLoader(torch.randn(8, 4), batch_size=4, shuffle=True):
            losses.append(checkpoint(model, batch, use_reentrant=False).square().mean())
            losses[-1].backward()
            optimizer.step()
        return losses, model.state_dict()

    report = reproducible(train)
    assert (report.verdict, report.notes) == ("same", [])


class Masking(nn.Module):
    def __init__(self, seed, always=False):
        super().__init__()
        self.seed, self.always = seed, always

    def forward(self, x):
        if self.training or self.always:
            return x * torch.rand(x.shape, generator=torch.Generator().manual_seed(self.seed()))
        return x


def twice(*layers):
    model, x = nn.Sequential(*layers), torch.randn(4, 8)
    return reproducible(lambda: [model(x), model(x)])


def test_noise_with_a_fixed_seed_is_told_from_a_constant_of_the_model():
    assert gist(twice(nn.Dropout(), Masking(lambda: 3))) == ("constant-seed", "Masking.forward", True)
    assert gist(twice(nn.Dropout(), Masking(torch.initial_seed))) == (
        "repeated-draws",
        "Masking.forward",
        True,
    )
    assert twice(Masking(lambda: 3, always=True)).verdict == "same"
    assert twice(Masking(derived)).verdict == "same"


def test_a_seed_that_counts_calls():
    assert gist(twice(Masking(itertools.count().__next__))) == ("ignores-seed", "Masking.forward", True)


class OwnMask(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator()

    def forward(self, x):
        return x * (torch.rand(x.shape, generator=self.generator) > 0.2) if self.training else x


def test_layers_whose_generators_run_in_step():
    model, x = nn.Sequential(OwnMask(), nn.Linear(8, 8), OwnMask()), torch.randn(4, 8)

    def seeded(step):
        return reproducible(
            lambda: model(x), seed=lambda n: [model[i].generator.manual_seed(n + i * step) for i in (0, 2)]
        )

    assert gist(seeded(0)) == ("repeated-draws", "OwnMask.forward", True)
    assert seeded(1).verdict == "same"


def test_dropout_that_does_nothing_in_a_function():
    def run(layers):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return nn.GRU(4, 4, layers, dropout=0.5)(torch.randn(3, 2, 4))[0]

    finding = only_finding(reproducible(lambda: run(1)))
    assert (finding.kind, finding.where.rpartition(".")[2]) == ("dead-dropout", "run")
    assert reproducible(lambda: run(2)).verdict == "same"


class Deck:
    def __init__(self, in_place):
        self.cards, self.in_place = list(range(20)), in_place

    def deal(self):
        cards = self.cards if self.in_place else list(self.cards)
        random.shuffle(cards)
        return cards[:10]


def test_state_that_each_run_leaves_is_not_blamed_on_a_generator():
    deck = Deck(in_place=True)
    assert gist(reproducible(deck.deal)) == ("drift", "Deck.deal", True)
    assert deck.cards == list(range(20))
    assert reproducible(Deck(in_place=False).deal).verdict == "same"


class Lazy:
    basis = None

    def build(self):
        self.basis = torch.randn(4)

    def __call__(self):
        if self.basis is None:
            self.build()
        return F.dropout(self.basis + torch.rand(4), 0.1)


def test_a_draw_that_only_the_first_run_makes():
    lazy = Lazy()
    assert gist(reproducible(lazy)) == ("drift", "Lazy.build", True)
    lazy.build()
    assert reproducible(lazy).verdict == "same"


ORDERS = itertools.count(1)


@torch.library.custom_op("stillsame_tests::racing_sum", mutates_args=())
def racing_sum(x: torch.Tensor) -> torch.Tensor:
    """As atomic additions on a GPU, whose order changes from run to run."""
    return x.sum() + (0 if torch.are_deterministic_algorithms_enabled() else next(ORDERS) * 1e-5)


def pooled():
    return racing_sum(torch.rand(4)) * 2


def test_a_kernel_is_blamed_only_if_it_is_seen_to_differ():
    finding = only_finding(reproducible(pooled))
    assert (finding.kind, finding.where, finding.confirmed) == ("nondeterministic-kernel", "pooled", True)
    assert finding.evidence["operator"] == "racing_sum"
    assert not torch.are_deterministic_algorithms_enabled()


def ticket():
    return next(ORDERS)


def test_a_cause_that_cannot_be_watched_is_placed_but_not_guessed():
    assert gist(reproducible(lambda: torch.rand(4) + ticket())) == ("unrepeatable", "ticket", False)


def test_a_generator_function_is_run_to_its_end():
    def batches():
        yield by_alias(None)

    assert only_finding(reproducible(batches)).where == "by_alias"


@pytest.mark.parametrize("result", [None, object(), (1, object())], ids=["none", "object", "partly"])
def test_what_cannot_be_compared_is_not_the_same(result):
    assert reproducible(lambda: result).verdict == "inconclusive"


def test_a_finding_can_be_accepted():
    assert reproducible(lambda: shuffled(0), accept="constant-seed:shuffled").verdict == "same"


@pytest.mark.parametrize(
    ("fn", "options", "words"),
    [
        (torch.ones(2), {}, "fn is a Tensor"),
        (nn.Linear(2, 2), {}, "lambda: model"),
        (shuffled, {}, "fn needs arguments"),
        (lambda: 1 / 0, {}, r"fn\(\) raised ZeroDivisionError"),
        (everything, {"seed": 42}, "seed is the number 42"),
        (everything, {"seed": lambda: None}, "takes one integer"),
        (everything, {"processes": 1}, "2 or more"),
        (lambda: 1, {"processes": 2}, "top level of a file"),
    ],
)
def test_a_mistaken_call(fn, options, words):
    with pytest.raises(stillsame.UsageError, match=words):
        reproducible(fn, **options)
