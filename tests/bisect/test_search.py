import itertools

import pytest

from stillsame.cli.bisect.search import Search, Unusable


def line(length):
    names = [str(number) for number in range(length)]
    return {"0": [], **{later: [earlier] for earlier, later in itertools.pairwise(names)}}


def searched(parents, bad, broken=()):
    tried = []

    def has_changed(version):
        tried.append(version)
        if version in broken:
            raise Unusable("broken")
        return version in bad

    return Search.over(parents, has_changed), tried


@pytest.mark.parametrize("length", [2, 3, 4, 33])
def test_every_first_change_is_found_by_halving(length):
    for first in range(1, length):
        search, tried = searched(line(length), {str(n) for n in range(first, length)})
        assert (search.last_good, search.suspects) == (str(first - 1), [str(first)])
        assert len(tried) <= (length - 2).bit_length()


def test_skipped_versions_stay_suspects_only_beside_the_change():
    search, _ = searched(line(9), set("678"), broken="34")
    assert (search.suspects, "4" in search.skipped) == (["6"], True)
    search, _ = searched(line(9), set("5678"), broken="34")
    assert (search.last_good, search.suspects) == ("2", ["3", "4", "5"])


@pytest.mark.parametrize(
    ("bad", "first"),
    [({"b1", "b2", "m"}, "b1"), ({"b2", "m"}, "b2"), ({"a2", "m"}, "a2"), ({"m"}, "m")],
)
def test_both_sides_of_a_merge_are_searched(bad, first):
    parents = {"0": [], "a1": ["0"], "a2": ["a1"], "b1": ["0"], "b2": ["b1"], "m": ["a2", "b2"], "end": ["m"]}
    search, _ = searched(parents, {*bad, "end"})
    assert search.suspects == [first]
    assert search.last_good in parents[first]
