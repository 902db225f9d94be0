import itertools
import math

import numpy as np
import pytest

from stillsame.traces.sketch import checksum, sketch

DATA = np.random.default_rng(0).normal(size=(3, 5, 5, 40)).astype(np.float32)


def mix(word):
    word = (word + 0x9E3779B97F4A7C15) % 2**64
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
    return word ^ word >> 31


def test_a_sketch_is_what_the_manual_defines():
    data = DATA[:2, :1, :3, :3].astype(np.float64)
    keys = [mix(mix(0x57115A3E + n) + data.shape[:axis].count(n)) for axis, n in enumerate(data.shape)]
    axes = [axis for axis, n in enumerate(data.shape) if n > 1]
    projections = [
        sum(
            data[index] * math.prod(-1 if mix(keys[a] + index[a]) >> j & 1 else 1 for a in axes)
            for index in np.ndindex(data.shape)
        )
        for j in range(32)
    ]
    samples = [
        data[tuple(mix(k + n + j) % n for k, n in zip(keys, data.shape, strict=True))] for j in range(32)
    ]
    np.testing.assert_allclose(
        sketch(data).row, [np.square(data).sum(), 0, *projections, *samples], atol=1e-13
    )


def test_it_is_linear():
    x, y = DATA.astype(np.float64), DATA[::-1].astype(np.float64)
    np.testing.assert_allclose(
        sketch(x - 3 * y).row[2:], sketch(x).row[2:] - 3 * sketch(y).row[2:], atol=1e-10
    )


@pytest.mark.parametrize("axis", range(4))
def test_the_sketches_of_shards_add_up(axis):
    data = DATA.copy()
    data[0, 0, 0, :3] = np.nan, -np.inf, 1e9
    shards = np.split(data, [1, 1, 2], axis=axis)
    starts = [[first * (a == axis) for a in range(4)] for first in (0, 1, 1, 2)]
    total = sum(sketch(s, whole=data.shape, start=at).row for s, at in zip(shards, starts, strict=True))
    np.testing.assert_allclose(total, sketch(data).row, atol=1e-8)
    assert sum(map(checksum, shards)) % 2**64 == checksum(data)


def test_it_follows_the_axes_wherever_they_go():
    for order in itertools.permutations(range(4)):
        moved = DATA.transpose(order)
        np.testing.assert_allclose(sketch(moved).row, sketch(DATA, order=order).row, atol=1e-10)
        swaps_equal_axes = order.index(1) > order.index(2)
        assert (sketch(moved).distance(sketch(DATA)) > 1) == swaps_equal_axes


@pytest.mark.parametrize("shape", [(), (1,), (5000,), (2, 3000), (70, 1, 3), (300, 300)])
def test_one_wrong_element_shows_at_its_full_size(shape):
    data = np.asarray(np.random.default_rng(1).normal(size=shape))
    for place in {0, data.size // 2, data.size - 1}:
        wrong = data.copy()
        wrong.flat[place] += 0.5
        assert sketch(wrong).distance(sketch(data)) == pytest.approx(0.5)


def test_the_distance_estimates_the_true_one():
    draw = np.random.default_rng(2)
    errors = [draw.normal(size=DATA.shape) for _ in range(20)] + [np.ones(DATA.shape), DATA * 0.01]
    ratios = [sketch(DATA + e).distance(sketch(DATA)) / np.linalg.norm(e) for e in errors]
    assert 0.4 < min(ratios) <= max(ratios) < 2.5


@pytest.mark.parametrize("fill", [-1e9, np.finfo(np.float32).min, -np.inf, np.nan])
def test_a_fill_does_not_hide_a_gap_beside_it(fill):
    data = DATA.copy()
    data[..., 20:] = fill
    wrong = data.copy()
    wrong[0, 0, 0, 0] += 0.125
    assert sketch(wrong).distance(sketch(data)) == pytest.approx(0.125, rel=1e-4)
    assert sketch(data).norm == pytest.approx(np.linalg.norm(DATA[..., :20]), rel=1e-5)
    assert sketch(np.roll(data, 1, axis=-1)).distance(sketch(data)) > 1e4
