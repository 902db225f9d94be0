"""How two results relate. Each relation has twins that come close to it and must not be given its name."""

import numpy as np
import pytest

from stillsame.comparison.clues.relate import relation_between

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(3, 6, 12))
NOISE = RANDOM.normal(size=X.shape)
CHANNELS = RANDOM.normal(size=12)


def changed(where, change):
    def made(x):
        y = x.copy()
        y[where] = change(x[where])
        return y

    return made


RELATIONS = {
    "factor": (lambda x: x * 0.125, "factor", "0.125 times"),
    "tiny factor": (lambda x: x * 1.00002, "factor", "1.00002 times"),
    "sign": (np.negative, "sign", "opposite sign"),
    "offset": (lambda x: x + 3, "offset", "plus 3"),
    "line": (lambda x: 2 * x - 1, "factor", "2 times that of {a} plus -1"),
    "bias": (lambda x: x + CHANNELS, "channel-offset", "one offset for each channel (axis 2)"),
    "gain": (lambda x: x * CHANNELS, "channel-factor", "one factor for each channel (axis 2)"),
    "folded norm": (lambda x: x * CHANNELS + CHANNELS[::-1], "channel-factor", "plus an offset"),
    "position table": (lambda x: x + NOISE[0], "position-offset", "axes (1, 2)"),
    "normalised": (lambda x: x / x.std(-1, keepdims=True), "position-factor", "axes (0, 1)"),
    "clamp": (lambda x: x.clip(-1, 0.5), "clamped", "below -1 and above 0.5"),
    "reversed": (lambda x: x[:, ::-1], "permuted", "positions of {a} in reverse order (axis 1)"),
    "halves": (lambda x: np.roll(x, 6, -1), "permuted", "two halves swapped"),
    "flattened": (lambda x: x.reshape(3, 6, 3, 4).swapaxes(2, 3).reshape(x.shape), "permuted", "[3, 4]"),
    "channels": (lambda x: x[..., np.argsort(CHANNELS)], "permuted", "channels of {a} in a different order"),
    "rows": (lambda x: x[[1, 0, 2]], "permuted", "rows of {a} in a different order"),
    "sorted boxes": (
        lambda x: np.take_along_axis(x, np.argsort(x[..., :1], 1), 1),
        "permuted",
        "each example in an order of its own",
    ),
    "transposed": (lambda x: x.swapaxes(1, 2), "transposed", "axes 1 and 2 swapped"),
    "reshaped for transposed": (lambda x: x.swapaxes(1, 2).reshape(x.shape), "transposed", "then reshaped"),
    "reshaped": (lambda x: x.reshape(18, 12), "reshaped", "same order"),
    "cut": (lambda x: x[:, 1:], "cut", "without the first 1 position"),
    "shifted": (lambda x: np.pad(x, [(0, 0), (1, 0), (0, 0)])[:, :-1], "shifted", "1 position on"),
    "late positions": (changed(np.s_[:, 4:], np.sin), "part", "only in positions 4 to 5 of 6 (axis 1)"),
    "one row": (changed(np.s_[1], np.sin), "part", "only in row 1 of 3"),
    "scaled queries": (
        changed(np.s_[..., :4], lambda x: x / 4),
        "part",
        "0 to 3 of 12 (axis 2), where it is 0.25",
    ),
}


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(("change", "how", "words"), RELATIONS.values(), ids=RELATIONS)
def test_it_is_named_through_rounding(change, how, words, dtype):
    found = relation_between(X.astype(dtype), change(X).astype(dtype))
    assert found.how == how and words in found.words


@pytest.mark.parametrize("change", [entry[0] for entry in RELATIONS.values()], ids=RELATIONS)
def test_with_something_else_on_top_it_is_not(change):
    y = change(X)
    gap = np.abs(y - X).mean() if y.shape == X.shape else 1
    assert relation_between(X, y + 0.2 * gap * NOISE.ravel()[: y.size].reshape(y.shape)) is None


def test_equal_or_unrelated_arrays_have_none():
    assert relation_between(X, X.copy()) is None
    random = np.random.default_rng(1)
    for shape in [(2,), (5,), (1, 8), (2, 2), (2, 3), (3, 4), (2, 1, 16), (40, 50)] * 20:
        assert relation_between(random.normal(size=shape), random.normal(size=shape)) is None


def test_equal_rows_make_no_bias_of_any_function():
    x = np.tile(CHANNELS, (8, 1)) + 1e-4 * RANDOM.normal(size=(8, 12))
    assert relation_between(x, np.sin(3 * x)) is None


def test_one_huge_value_makes_no_factor():
    x, y = X.copy(), NOISE.copy()
    x[0, 0, 0], y[0, 0, 0] = 3e3, 6e3
    assert relation_between(x, y) is None


def test_padding_and_mask_fills_do_not_count():
    keep = (np.arange(6) < 4)[:, None]
    y = np.where(keep, X + CHANNELS, NOISE)
    assert relation_between(X, y, keep).how == "channel-offset"
    assert relation_between(X, y) is None
    for fill in (-np.inf, -1e9):
        assert relation_between(*(np.where(keep, x, fill) for x in (X, 2 * X))).facts["factor"] == 2


def test_a_flatten_is_known_among_the_zeros_of_a_relu():
    x = np.maximum(RANDOM.normal(size=(1, 8, 25)), 0)
    found = relation_between(x.reshape(1, -1), x.swapaxes(1, 2).reshape(1, -1))
    assert "[8, 25] is flattened as [25, 8]" in found.words


def test_a_large_array_is_sampled_and_that_is_said():
    x = RANDOM.normal(size=(2, 64, 9000)).astype(np.float32)
    assert "3 times that of {a} (in a sample" in relation_between(x, 3 * x).words


def test_beside_uninitialised_memory_nothing_is_a_clamp_or_a_constant():
    garbage = np.where(NOISE > 1, 1e30, np.where(NOISE < -1, -1e30, NOISE))
    assert relation_between(X, garbage) is None and relation_between(garbage, X) is None
    assert relation_between(X, NOISE + 1e3) is None


def test_that_only_the_first_token_agrees_points_to_attention():
    assert "only at the first position" in relation_between(X, changed(np.s_[:, 1:], np.sin)(X)).words
    assert relation_between(X, changed(np.s_[..., 1:], np.sin)(X)) is None


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 2, 3, 1)], ids=["channels first", "channels last"])
def test_a_border_is_told_from_a_patch(axes):
    x = RANDOM.normal(size=(2, 3, 10, 10))
    frame, patch = np.sin(x), changed(np.s_[..., :2, :2], np.sin)(x)
    frame[..., 2:-2, 2:-2] = x[..., 2:-2, 2:-2]
    assert "border, 2 pixels wide" in relation_between(x.transpose(axes), frame.transpose(axes)).words
    assert relation_between(x.transpose(axes), patch.transpose(axes)).how == "part"
