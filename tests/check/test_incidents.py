"""Failures that people reported, rebuilt so that they show on any torch."""

import pytest
from incidents import cached_weights, gru_out_of_range
from nets import only_finding, statuses

import stillsame


def check_cached(kind, steps):
    model, inputs = cached_weights.build(kind, steps)
    return stillsame.check(model, inputs, fresh=lambda: cached_weights.build(kind, steps=0)[0])


@pytest.mark.parametrize(("steps", "check"), [(40, "state-dict"), (0, "training")])
def test_a_layers_own_list_of_weights_is_named_trained_or_not(steps, check):
    finding = only_finding(check_cached("cached", steps))
    assert (finding.check, finding.kind) == (check, "detached-weights")
    assert (finding.where, finding.confirmed) == ("inner._cache", True)


@pytest.mark.parametrize("steps", [40, 0])
def test_torchs_mended_lstm_is_sound(steps):
    assert check_cached("lstm", steps).verdict == "same"


def check_gru(**options):
    model, inputs = gru_out_of_range.build(**options)
    return stillsame.check(model, inputs, fresh=lambda: gru_out_of_range.build(seed=1, **options)[0])


def test_the_gru_is_the_same_on_valid_tokens():
    report = check_gru()
    assert report.verdict == "same"
    assert statuses(report)["hdf5"] == "identical"
    assert statuses(report)["batch"] != "skipped"


def test_tokens_past_the_table_are_counted():
    finding = only_finding(check_gru(bad_tokens=True))
    assert (finding.kind, finding.where, finding.confirmed) == ("index-out-of-range", "lookup", True)
    assert (finding.evidence["count"], finding.evidence["value"]) == (37, 128)
    assert finding.message.startswith("37 of 6,400 indices lie outside a table of 128 rows")


def test_an_unchecked_lookup_reads_memory_that_is_never_saved():
    finding = only_finding(check_gru(bad_tokens=True, unchecked=True))
    assert (finding.where, finding.confirmed) == ("lookup._memory", True)
