"""What must hold of the verdict on any network."""

import copy

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from marks import of_model, of_process
from properties.examples import examples
from properties.networks import changed, layer_paths, networks, rewritten, true_gap

import stillsame

WIDE = (torch.float32, torch.float64)
SIZES = st.sampled_from([1e-2, 1e-1, 1e-3, 1e-4])


def some_of(paths):
    return st.just(paths) | st.lists(st.sampled_from(paths), unique=True)


def both_ways(a, b, x, **options):
    """Neither order leaves a mark, and both give one verdict."""
    before = of_model(a, x), of_model(b), of_process()
    forth, back = stillsame.compare(a, b, x, **options), stillsame.compare(b, a, x, **options)
    assert (of_model(a, x), of_model(b), of_process()) == before
    assert forth.verdict == back.verdict, f"{forth}\n{back}"
    return forth, back


@pytest.fixture(scope="module", autouse=True)
def _imports_done():
    """Importing a library may add warning filters of its own."""
    a, b, x = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2), torch.ones(2, 2)
    stillsame.compare(a, b, x)
    stillsame.check(a, x)


@examples(15)
@given(networks(), st.booleans())
def test_a_model_is_identical_to_itself(network, copied):
    model, x = network.with_inputs()
    report, _ = both_ways(model, copy.deepcopy(model) if copied else model, x)
    assert [check.status for check in report.checks] == ["identical"], report


@examples(30)
@given(networks(), st.data())
def test_an_equal_rewrite_is_the_same(network, data):
    model, x = network.with_inputs()
    report, _ = both_ways(model, rewritten(model, data.draw(some_of(layer_paths(model)))), x)
    assert report.verdict == "same", report


@examples(30)
@given(networks(WIDE), SIZES, st.booleans(), st.data())
def test_a_change_is_found_at_its_place_among_rewrites(network, size, in_weights, data):
    model, x = network.with_inputs()
    port = rewritten(model, data.draw(some_of(layer_paths(model))))
    port, place = changed(port, data.draw(st.sampled_from(layer_paths(model))), size, in_weights=in_weights)
    assume(true_gap(model, port, x) > 1e-5)  # a later layer may cancel it
    for report in both_ways(model, port, x):
        assert [(finding.where, finding.confirmed) for finding in report.findings] == [(place, True)], report


@examples(15)
@given(networks(WIDE), SIZES, st.booleans(), st.data())
def test_traces_tell_a_rewrite_from_a_change(tmp_path, network, size, in_weights, data):
    model, x = network.with_inputs()
    port = rewritten(model, data.draw(some_of(layer_paths(model))))
    faulty, place = changed(port, data.draw(st.sampled_from(layer_paths(model))), size, in_weights=in_weights)
    assume(true_gap(model, faulty, x) > 1e-5)
    before = of_model(model, x), of_process()
    for name, side in {"model": model, "port": port, "faulty": faulty}.items():
        stillsame.record(side, x, tmp_path / name)
    assert (of_model(model, x), of_process()) == before
    for order in (1, -1):
        report = stillsame.diff(*[tmp_path / "model", tmp_path / "port"][::order])
        assert report.verdict == "same", report
        report = stillsame.diff(*[tmp_path / "model", tmp_path / "faulty"][::order])
        assert [finding.where for finding in report.findings] == [place], report


@examples(5)
@given(networks())
def test_a_healthy_model_passes_every_check_unmarked(network):
    model, x = network.with_inputs()
    before = of_model(model, x), of_process()
    report = stillsame.check(model, x, fresh=network.build)
    assert (of_model(model, x), of_process()) == before
    assert report.verdict == "same", report
