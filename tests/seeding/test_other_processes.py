"""A loader's workers, and fresh interpreters."""

import multiprocessing
import random

import numpy as np
import pytest
import torch
from nets import gist, only_finding, statuses
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from stillsame import reproducible


class Jittered(Dataset):
    """Each item is another, so copied noise leaves no two batches equal."""

    def __init__(self, source):
        self.source = source

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index + (self.source(index) if callable(self.source) else self.source).random()


def load(data, start=None, epochs=1, workers=2):
    loader = DataLoader(
        data, batch_size=2, num_workers=workers, worker_init_fn=start, multiprocessing_context="fork"
    )
    return [list(loader) for _ in range(epochs)]


def own_seed(worker):
    get_worker_info().dataset.source.seed(get_worker_info().seed)


@pytest.mark.parametrize("layout", [{"workers": 2}, {"workers": 1, "epochs": 2}], ids=["workers", "epochs"])
def test_workers_that_start_with_a_copy_of_one_generator(layout):
    data = Jittered(random.Random())

    def seed(n):
        torch.manual_seed(n)
        data.source.seed(n)

    report = reproducible(lambda: load(data, **layout), seed=seed)
    assert gist(report) == ("workers-copy-draws", "Jittered.__getitem__", True)
    assert reproducible(lambda: load(data, own_seed, **layout), seed=seed).verdict == "same"


def seed_by_number(worker):
    np.random.seed(worker)


def test_workers_that_are_seeded_with_their_number():
    data = Jittered(np.random)
    assert gist(reproducible(lambda: load(data, seed_by_number))) == (
        "global-reseeded",
        "seed_by_number",
        True,
    )
    assert reproducible(lambda: load(data)).verdict == "same"


def test_workers_that_persist_miss_the_next_seed():
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
    loader = DataLoader(Jittered(np.random), **options)
    children = multiprocessing.active_children()
    assert gist(reproducible(lambda: list(loader))) == ("ignores-seed", "Jittered.__getitem__", True)
    assert multiprocessing.active_children() == children


def test_a_seed_for_each_item_is_meant():
    assert reproducible(lambda: load(Jittered(np.random.default_rng), epochs=2, workers=1)).verdict == "same"


class Shards(IterableDataset):
    def __init__(self, split):
        self.seed, self.split = random.getrandbits(31), split

    def __iter__(self):
        order = np.random.default_rng(self.seed).permutation(16) + 0.5
        return iter(order[get_worker_info().id :: 2] if self.split else order)


def test_one_order_must_be_split_among_the_workers():
    assert reproducible(lambda: load(Shards(split=True))).verdict == "same"
    assert gist(reproducible(lambda: load(Shards(split=False))))[:2] == (
        "workers-copy-draws",
        "Shards.__iter__",
    )


WORDS = ["the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog"]


def vocabulary(arrange):
    return {word: number for number, word in enumerate(arrange(set(WORDS)))}


def embed(arrange):
    numbers = vocabulary(arrange)
    return torch.randn(len(WORDS), 2)[[numbers[word] for word in WORDS]]


def in_set_order():
    return embed(list)


def in_sorted_order():
    return embed(sorted)


def test_the_order_of_a_set_shows_only_in_new_processes():
    report = reproducible(in_set_order, processes=2)
    assert statuses(report) == {"seeding": "identical", "processes": "differs"}
    finding = only_finding(report)
    assert (finding.kind, finding.where, finding.confirmed) == ("hash-order", "vocabulary", True)
    assert statuses(reproducible(in_sorted_order, processes=2)) == {
        "seeding": "identical",
        "processes": "identical",
    }
